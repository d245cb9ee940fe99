"""CSV and TSV, as spreadsheets and scripts save them. Every cell stays text."""

import ast
import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from jaxrl.data.columns import plain_name
from jaxrl.data.records import IMAGE_FIELDS
from jaxrl.data.sources.base import MAX_CHARACTERS, TOO_LONG, Broken, Rows
from jaxrl.data.sources.file import File
from jaxrl.errors import UserError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_QUOTED_FOR_NOTHING = re.compile(r'"[^",;]+"')


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    known: int
    """How many of the cells name a field."""

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(file: File, names: Collection[str]) -> Header | None:
    """The first line that names fields, unless it is only a title that happens to mention one."""
    best = None
    delimiters = sorted(_DELIMITERS, key=lambda delimiter: (delimiter == "\t") != (file.suffix == ".tsv"))
    for number, line in enumerate(itertools.islice(io.StringIO(file.opening, None), _HEADER_WITHIN), 1):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = Header(number, delimiter, cells, len({plain_name(cell) for cell in cells} & set(names)))
            if header.known and (best is None or (header.known > best.known and header.width >= best.width)):
                best = header
    return best


def table_rows(file: File, names: Collection[str], remarks: list[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    if not file.opening.strip():
        return
    if (header := find_header(file, names)) is None:
        raise UserError(
            f"{file.name}: no line near the top names a field, such as prompt or text; the first is "
            f"{file.opening.strip().splitlines()[0]!r:.80}. Add a header, or map its names in data.columns."
        )
    columns = _columns(file, header)
    quoted = header.delimiter != "\t" or _quotes_its_cells(file, header)
    with file.text() as text:
        above = [text.readline() for _ in range(header.line)]
        if any(line.strip(_DELIMITERS + ' \n"') and not line.lower().startswith("sep=") for line in above[:-1]):
            remarks.append(f"the header is on line {header.line}, and what stands above it is not read")
        if is_padded := _is_padded(file, header):
            remarks.append("every separator has a space after it, so spaces at the start of a cell are not read")
        for number, cells in _cells(text, header, quoted, is_padded):
            if isinstance(cells, Broken):
                yield number, cells
            elif [cell.strip("\ufeff ") for cell in cells] == [cell.strip("\ufeff ") for cell in header.cells]:
                remarks.append(f"line {number} repeats the header, and is not read")
            elif (joined := "".join(cells)).strip():
                yield number, file.check(joined) or _row(columns, cells, header)


def _columns(file: File, header: Header) -> list[str]:
    columns = [cell.strip("\ufeff ") or f"column {number}" for number, cell in enumerate(header.cells, 1)]
    if repeated := next((name for name in columns if columns.count(name) > 1), None):
        raise UserError(f"{file.name} line {header.line}: the column {repeated!r} appears twice. Rename one.")
    return columns


def _is_padded(file: File, header: Header) -> bool:
    """Whether it is typed as `a, b, c`. If only the header or only the rows are, the spaces belong to the text."""
    lines = io.StringIO(file.opening, None).readlines()[header.line - 1 :]
    if lines[0].startswith(" ") or lines[0].count(f"{header.delimiter} ") < header.width - 1:
        return False
    # The opening may end inside a quoted cell.
    bare = _QUOTED.sub(" ", "".join(lines)).partition('"')[0]
    return header.width > 1 and not re.search(rf"{re.escape(header.delimiter)}[^\s{header.delimiter}]", bare)


def _quotes_its_cells(file: File, header: Header) -> bool:
    """Spreadsheets quote a TSV's cells as in CSV, and scripts write them bare, with any quotes as part of the text."""
    votes = 0
    for number, line in file.lines():
        if number < header.line or isinstance(line, Broken) or '"' not in line:
            continue
        cells = [cell for cell in line.split("\t") if '"' in cell]
        if number == header.line:
            return True
        if line.count("\t") + 1 != len(header.cells):
            votes += 2
        elif all(_QUOTED.fullmatch(cell) and not _QUOTED_FOR_NOTHING.fullmatch(cell) for cell in cells):
            votes += any('""' in cell for cell in cells)
        else:
            votes -= 1
    return votes >= 0


def _cells(text: IO[str], header: Header, quoted: bool, is_padded: bool) -> Iterator[tuple[int, list[str] | Broken]]:
    """Each row after the header, with the line on which it starts."""
    lines = iter(lambda: text.readline(MAX_CHARACTERS + 1), "")
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=header.delimiter, quoting=quoting, skipinitialspace=is_padded, strict=True)
    while True:
        number = header.line + reader.line_num + 1
        try:
            cells: list[str] | Broken = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last = header.line + reader.line_num
            quote = f"a quote that opens here is not closed properly by line {last}. Double any quote inside a cell."
            cells = Broken(TOO_LONG if "field limit" in str(error) else quote)
        yield number, cells


def _row(columns: list[str], cells: list[str], header: Header) -> dict[str, Any] | Broken:
    named = max(number for number, cell in enumerate(header.cells, 1) if cell.strip())
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        remedy = "Fill in the rest" if len(cells) < named else "Name every column"
        return Broken(
            f"the row has {len(cells)} cells, but the header names {named}. "
            f"{remedy}, and put quotes round any text that holds {header.delimiter!r} or a line break."
        )
    row: dict[str, Any] = dict(zip(columns[:named], cells, strict=False))
    for column, cell in row.items():
        name = plain_name(column)
        if name in IMAGE_FIELDS and not cell.strip():
            row[column] = None
        elif _MESSAGES.match(cell) or (name in ("images", "history", "translation") and cell.startswith(("[", "{"))):
            if (parsed := _structure(cell)) is None:
                problem = "starts like a list or an object, but is not one. Write it as JSON."
                return Broken(f"the column {column!r} {problem}")
            row[column] = parsed
    return row


def _structure(cell: str) -> Any:
    """A list in a cell is written as JSON, or by pandas as Python. `literal_eval` runs no code."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    return None
