"""What every reader gives: numbered rows, of which some may be broken."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from etils import epath

from jaxrl.data.records.limits import beyond_limits
from jaxrl.data.records.record import Record


class Broken(NamedTuple):
    """Stands for a row that cannot be read, when the rows after it still can."""

    problem: str
    file: str | None = None
    """Where the fault lies, if the row comes from several files."""


class Remark(NamedTuple):
    """Something about a whole file that its reader passed over or had to decide."""

    text: str


NumberedRows = Iterator[tuple[int, Any]]
"""Each row's number, with its fields or with `Broken`. A `Remark` may stand between the rows."""


class BadRow(NamedTuple):
    """A malformed row, with the whole message about it."""

    number: int
    message: str


@dataclass(frozen=True)
class Source:
    """One file, one split of a named dataset, or rows in memory."""

    name: str
    unit: str
    """What a record's number counts: lines from 1, or rows from 0 as Python indexes them."""
    rows: Callable[[], Iterable[tuple[int, Any]]]
    fingerprint: Callable[[], str | None] = lambda: None
    """Identifies the contents, if they can be found again in a later run."""
    folder: epath.Path | None = None
    remarks: tuple[str, ...] = ()
    """Those that are known before it is read."""
    file_digests: Callable[[], list[str]] | None = None
    """The SHA-256 of each file, for a source that is the user's own files and nothing else."""

    def place(self, number: int) -> str:
        """Such as `train.jsonl line 212`."""
        return f"{self.name} {self.unit} {number}"

    def __iter__(self) -> Iterator[Record | BadRow]:
        return (item for item in self.with_remarks() if not isinstance(item, Remark))

    def with_remarks(self) -> Iterator[Record | BadRow | Remark]:
        """Reads the source: its records and malformed rows in order, and what is to be said about it as a whole."""
        yield from map(Remark, self.remarks)
        for number, fields in self.rows():
            if isinstance(fields, Remark):
                yield fields
            elif isinstance(fields, Broken):
                yield BadRow(number, f"{fields.file or self.name} {self.unit} {number}: {fields.problem}")
            elif problem := beyond_limits(fields):
                yield BadRow(number, f"{self.place(number)}: {problem}")
            elif not isinstance(fields, Mapping):
                problem = f"expected one object with named fields, but found {fields!r:.60}."
                yield BadRow(number, f"{self.place(number)}: {problem}")
            else:
                yield Record(fields, number, self.place(number), self.folder)
