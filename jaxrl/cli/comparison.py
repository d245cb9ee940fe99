"""`jaxrl compare` in a terminal."""

import itertools
import shutil
import sys
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, chop_cells

from jaxrl.pages.comparison import Comparison, Table
from jaxrl.wording import plain

_GAP = 2
_WIDEST_CELL, _NARROWEST_KEY, _NARROWEST_SETTING = 36, 28, 14


def print_comparison(comparison: Comparison) -> None:
    """Prints the runs, the settings that differ, and the best and final metrics."""
    runs = comparison.runs
    # A pipe gets each row whole, on one line.
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    overview = [[run.name, run.objective, run.progress, run.state] for run in runs]
    _print_table([["Run", "objective", "steps", "state"], *overview], width)
    for run in runs:
        if run.origin:
            print(_as_text(f"{run.name} was {run.origin}."))
    if len(runs) > 1 and not comparison.settings:
        print("\nNo setting differs.")
    tables = {"Differences": comparison.settings, "Best, at step": comparison.best, "Final": comparison.final}
    for title, table in tables.items():
        if table:
            print()
            rows = [[title, *(run.name for run in runs)], *_rows(table)]
            if comparison.is_a_sweep:
                _print_table(list(zip(*rows, strict=True)), width)
            else:
                _print_table(rows, width, _NARROWEST_SETTING if table is comparison.settings else _WIDEST_CELL)


def _rows(table: Table) -> Iterator[list[str]]:
    for key, cells in table.items():
        yield [key, *(" ".join(filter(None, cell)) if cell else "-" for cell in cells)]


def _print_table(rows: Sequence[Sequence[str]], width: int, narrowest: int = _WIDEST_CELL) -> None:
    """The first row is the heading. Columns that do not fit go on below, beside the first column again."""
    columns = [[_as_text(text) for text in column] for column in zip(*rows, strict=True)]
    widths = _narrowed([max(map(cell_len, column)) for column in columns], width, narrowest)
    for part, numbers in enumerate(_parts_that_fit(widths, width)):
        if part:
            print()
        sizes = [widths[number] for number in numbers]
        heading, *body = zip(*(columns[number] for number in numbers), strict=True)
        for row in [heading, ["-" * size for size in sizes], *body]:
            _print_row(row, sizes)


def _narrowed(widths: list[int], width: int, narrowest: int) -> list[int]:
    """The greatest widths, down to `narrowest`, at which all columns fit. Failing that, those at which two do."""
    first, *rest = widths
    for limit in range(max(*widths, narrowest), narrowest - 1, -1):
        narrowed = [min(first, max(limit, _NARROWEST_KEY)), *(min(each, limit) for each in rest)]
        if sum(narrowed) + _GAP * len(rest) <= width:
            return narrowed
    return [min(each, _WIDEST_CELL, max((width - _GAP) // 2, 2)) for each in widths]


def _parts_that_fit(widths: Sequence[int], width: int) -> list[list[int]]:
    """The numbers of the columns in each part of a table."""
    parts = [[0, 1]]
    for number in range(2, len(widths)):
        if sum(widths[each] + _GAP for each in parts[-1]) + widths[number] > width:
            parts.append([0])
        parts[-1].append(number)
    return parts


def _print_row(texts: Sequence[str], widths: Sequence[int]) -> None:
    """A text that is wider than its column is folded, since a cut could hide what differs."""
    folded = [chop_cells(text, width) for text, width in zip(texts, widths, strict=True)]
    for line in itertools.zip_longest(*folded, fillvalue=""):
        padded = (text + " " * (width + _GAP - cell_len(text)) for text, width in zip(line, widths, strict=True))
        print("".join(padded).rstrip())


def _as_text(text: str) -> str:
    """One line, in which controls and the characters that the terminal lacks are spelt out."""
    encoding = sys.stdout.encoding or "utf-8"
    return plain(text).replace("\n", "\\n").replace("\t", "\\t").encode(encoding, "backslashreplace").decode(encoding)
