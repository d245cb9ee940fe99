"""CSV and TSV, as spreadsheets and scripts save them. Every cell stays text."""

import csv
import io
import itertools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from jaxrl.data.records.columns import first_repeated, plain_name
from jaxrl.data.records.literals import parse_cell
from jaxrl.data.records.record import IMAGE_FIELDS
from jaxrl.data.sources.base import Broken, NumberedRows, Remark
from jaxrl.data.sources.file import File
from jaxrl.data.sources.readers.cells import split_cells
from jaxrl.errors import UserError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_QUOTED_FOR_NOTHING = re.compile(r'"[^",;]+"')


class Header(NamedTuple):
    """A table's line of column names."""

    line: int
    delimiter: str
    cells: list[str]
    known: int
    """How many of the cells name a field."""

    @property
    def width(self) -> int:
        """How many of its cells are not blank."""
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


def table_rows(file: File, names: Collection[str]) -> NumberedRows:
    """Reads the rows below the header, which is the line that has the most of `names`."""
    if not file.opening.strip():
        return
    if (header := find_header(file, names)) is None:
        raise UserError(
            f"{file.name}: no line near the top names a field, such as prompt or text; the first is "
            f"{file.opening.strip().splitlines()[0]!r:.80}. Add a header, or map its names in data.columns."
        )
    columns = _columns(file, header)
    quoted, doubt = _quotes_its_cells(file, header) if header.delimiter == "\t" else (True, None)
    if doubt:
        yield header.line, doubt
    titles = [cell.strip("\ufeff ") for cell in header.cells]
    named = max(number for number, title in enumerate(header.cells, 1) if title.strip())
    with file.text() as text:
        above = [text.readline() for _ in range(header.line)]
        if any(line.strip(_DELIMITERS + ' \n"') and not line.lower().startswith("sep=") for line in above[:-1]):
            yield header.line, Remark(f"the header is on line {header.line}, and what stands above it is not read")
        if is_padded := _is_padded(file, header):
            yield (
                header.line,
                Remark("every separator has a space after it, so spaces at the start of a cell are not read"),
            )
        for number, cells in split_cells(text, header.line, header.delimiter, quoted=quoted, padded=is_padded):
            if isinstance(cells, Broken):
                yield number, cells
            elif len(cells) == len(titles) and [cell.strip("\ufeff ") for cell in cells] == titles:
                yield number, Remark(f"line {number} repeats the header, and is not read")
            elif (joined := "".join(cells)).strip():
                yield number, file.check(joined) or _row(columns[:named], cells, header)


def _columns(file: File, header: Header) -> list[str]:
    columns = [cell.strip("\ufeff ") or f"column {number}" for number, cell in enumerate(header.cells, 1)]
    if repeated := first_repeated(columns):
        raise UserError(f"{file.name} line {header.line}: the column {repeated!r:.60} appears twice. Rename one.")
    return columns


def _is_padded(file: File, header: Header) -> bool:
    """Whether it is typed as `a, b, c`. If only the header or only the rows are, the spaces belong to the text."""
    lines = io.StringIO(file.opening, None).readlines()[header.line - 1 :]
    if lines[0].startswith(" ") or lines[0].count(f"{header.delimiter} ") < header.width - 1:
        return False
    # The opening may end inside a quoted cell.
    bare = _QUOTED.sub(" ", "".join(lines)).partition('"')[0]
    return header.width > 1 and not re.search(rf"{re.escape(header.delimiter)}[^\s{header.delimiter}]", bare)


def _quotes_its_cells(file: File, header: Header) -> tuple[bool, Remark | None]:
    """Whether a TSV's quotes enclose its cells, with a remark if the file leaves that in doubt.

    Spreadsheets quote cells as in CSV, and scripts write them bare, with any quotes as part of the text.
    """
    votes, first_doubt = 0, None
    for number, line in file.lines():
        if number < header.line or isinstance(line, Broken) or '"' not in line:
            continue
        cells = [cell for cell in line.split("\t") if '"' in cell]
        if number == header.line:
            return True, None
        if line.count("\t") + 1 != len(header.cells):
            votes += 2
        elif all(_QUOTED.fullmatch(cell) and not _QUOTED_FOR_NOTHING.fullmatch(cell) for cell in cells):
            votes += any('""' in cell for cell in cells)
            first_doubt = first_doubt or number
        else:
            votes -= 1
    if votes < 0 and not first_doubt:
        first_doubt = _first_cell_of_several_lines(file, header)
    if first_doubt and votes <= 0:
        reading = "are kept as text" if votes else "are taken for a spreadsheet's, and removed"
        return votes >= 0, Remark(
            f"the quotes round a cell, as on line {first_doubt}, may or may not be part of its text. "
            f"They {reading}; as CSV or JSON Lines the file would leave no doubt"
        )
    return votes >= 0, None


def _first_cell_of_several_lines(file: File, header: Header) -> int | None:
    """The line of the first such cell, if the file is a sound table when its quotes are read as a spreadsheet's."""
    first = None
    with file.text() as text:
        for number, cells in split_cells(text, 0, header.delimiter, quoted=True, padded=False):
            if number > header.line and cells:
                if isinstance(cells, Broken) or len(cells) != len(header.cells):
                    return None
                if not first and any("\n" in cell for cell in cells):
                    first = number
    return first


def _row(columns: list[str], cells: list[str], header: Header) -> dict[str, Any] | Broken:
    named = len(columns)
    if len(cells) < named or "".join(cells[named:]).strip():
        remedy = "Fill in the rest" if len(cells) < named else "Name every column"
        return Broken(
            f"the row has {len(cells)} cells, but the header names {named}. "
            f"{remedy}, and put quotes round any text that holds {header.delimiter!r} or a line break."
        )
    row: dict[str, Any] = dict(zip(columns, cells, strict=False))
    for column, cell in row.items():
        name = plain_name(column)
        if name in IMAGE_FIELDS and not cell.strip():
            row[column] = None
        elif _MESSAGES.match(cell) or (name in ("images", "history", "translation") and cell.startswith(("[", "{"))):
            if (parsed := parse_cell(cell)) is None:
                problem = "starts like a list or an object, but is not one. Write it as JSON."
                return Broken(f"the column {column!r:.60} {problem}")
            row[column] = parsed
    return row
