"""Splitting a table's text into rows of cells, and finding where a broken row ends."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from typing import IO, Any, Self

from jaxrl.data.records.limits import MAX_CHARACTERS, TOO_LONG
from jaxrl.data.sources.base import Broken


class _TooLong(Exception):
    pass


class _Lines:
    """The lines of a text, with a count of what the current row has taken. Lines can be put back."""

    def __init__(self, text: IO[str], number: int) -> None:
        self._text, self._put_back = text, deque[str]()
        self.number = number
        """Of the last whole line that was taken."""
        self.last = ""
        self.start_row()

    def start_row(self) -> None:
        self.characters = self.quotes = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if not (line := self.take()):
            raise StopIteration
        if self.characters > MAX_CHARACTERS:
            raise _TooLong
        return line

    def take(self) -> str:
        """The next line, or as much of it as the limit allows. At the end of the text, it is empty."""
        line = self._put_back.popleft() if self._put_back else self._text.readline(MAX_CHARACTERS + 1)
        if line:
            self.last = line
            self.number += _is_whole(line)
            self.characters += len(line)
            self.quotes += line.count('"')
        return line

    def put_back(self, lines: list[str]) -> None:
        self._put_back.extendleft(reversed(lines))
        self.number -= sum(map(_is_whole, lines))


def _is_whole(line: str) -> bool:
    return line.endswith("\n") or len(line) <= MAX_CHARACTERS


def split_cells(
    text: IO[str], lines_read: int, delimiter: str, *, quoted: bool, padded: bool
) -> Iterator[tuple[int, list[str] | Broken]]:
    """Each row that is left in `text`, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = _Lines(text, lines_read)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True)
    while True:
        number = lines.number + 1
        lines.start_row()
        try:
            cells: list[str] | Broken = next(reader)
        except StopIteration:
            return
        except _TooLong:
            _skip_long_row(lines, quoted)
            cells = Broken(TOO_LONG)
        except csv.Error:
            _skip_broken_cell(lines, delimiter)
            problem = f"a quote that opens here is not closed properly by line {lines.number}"
            cells = Broken(f"{problem}. Double any quote inside a cell.")
        yield number, cells


def _skip_long_row(lines: _Lines, quoted: bool) -> None:
    while not _is_whole(lines.last) or (quoted and lines.quotes % 2):
        if not lines.take():
            return


def _skip_broken_cell(lines: _Lines, delimiter: str) -> None:
    """Takes the rest of a quoted cell whose own quotes are not doubled, so that none of its lines becomes a row.

    It surely ends on a line with a closing quote, if the row's quotes then pair up. Otherwise it ends with the
    last closing quote before another cell opens.
    """
    separator = re.escape(delimiter)
    start, end = f"(?:^|(?<={separator})) *", f"(?={separator}|$)"
    sound_cell = re.compile(f'{start}"(?:[^"]++|"")*+"{end}')
    opening, closing = re.compile(f'{start}"'), re.compile(f'"{end}')

    is_paired = lines.quotes % 2 == 0
    # In `"He said "hi"`, the last quote closes the speech and not the cell.
    has_closed = bool(closing.search(lines.last)) and (is_paired or not re.search(r' "\w', lines.last))
    doubtful: list[str] = []
    while not (has_closed and is_paired) and lines.characters <= MAX_CHARACTERS and (line := lines.take()):
        doubtful.append(line)
        rest = sound_cell.sub("", line) if '"' in line else ""
        if opening.search(rest) and (has_closed or is_paired):
            break
        if closing.search(rest):
            has_closed, is_paired = True, lines.quotes % 2 == 0
            doubtful.clear()
    lines.put_back(doubtful)
