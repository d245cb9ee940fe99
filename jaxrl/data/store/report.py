"""What happened to the records of a dataset, file by file."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

SKIPPED = "skipped, because it is malformed"
DROPPED = "dropped, because "
_SHOWN = 8


def is_kept(reason: str) -> bool:
    """Whether a record with this finding is still trained on."""
    return reason != SKIPPED and not reason.startswith(DROPPED)


class Finding(NamedTuple):
    """One thing that is reported about one record."""

    file: str
    unit: str
    number: int
    reason: str
    """The same words for every record of which the same is true."""
    kept: bool
    detail: str
    """For a skipped record, the message that would have stopped the run."""


@dataclass
class FileReport:
    """What happened to the records of one source."""

    source: str
    unit: str
    """What the numbers count: lines from 1, or rows from 0."""
    read: int = 0
    kept: int = 0
    shapes: list[str] = field(default_factory=list)
    findings: dict[str, list[int]] = field(default_factory=dict)
    """The numbers of the records that each finding is about."""
    errors: list[str] = field(default_factory=list)
    """What was wrong with each of the skipped records."""
    unused_fields: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """About the file as a whole, such as a title above its header."""

    def place(self, number: int) -> str:
        """Such as `train.jsonl line 212`."""
        return f"{self.source} {self.unit} {number}"

    def divide(self, held_out: Collection[int]) -> tuple[Self, Self]:
        """The reports of the other records, and of those that have these numbers."""

        def findings(is_held_out: bool) -> dict[str, list[int]]:
            parts = {key: [n for n in found if (n in held_out) == is_held_out] for key, found in self.findings.items()}
            return {key: numbers for key, numbers in parts.items() if numbers}

        count = len(held_out)
        return (
            replace(self, read=self.read - count, kept=self.kept - count, findings=findings(False)),
            replace(self, read=count, kept=count, findings=findings(True), errors=[], unused_fields=[], remarks=[]),
        )


@dataclass(frozen=True)
class Report:
    """What happened to the records of one dataset."""

    source: str
    read: int
    kept: int
    files: list[FileReport]
    mixture: list[tuple[str, int, int]] = field(default_factory=list)
    """For each weighted source: its name, its examples, and how many it gives to an epoch."""

    @classmethod
    def of(cls, source: str, files: list[FileReport]) -> Self:
        """Sums up the reports of its files, under the name `source`."""
        return cls(source, sum(file.read for file in files), sum(file.kept for file in files), files)

    @property
    def shapes(self) -> list[str]:
        """Each shape that a record had, in the order in which they first appear."""
        return list(dict.fromkeys(shape for file in self.files for shape in file.shapes))

    @property
    def unused_fields(self) -> list[str]:
        """The fields that some record has and nothing reads."""
        return sorted({name for file in self.files for name in file.unused_fields})

    @property
    def findings(self) -> dict[str, list[int]]:
        """The numbers of the records that each finding is about, in all the files. `rows` tells the files apart."""
        found: dict[str, list[int]] = {}
        for file in self.files:
            for reason, numbers in file.findings.items():
                found.setdefault(reason, []).extend(numbers)
        return found

    def rows(self) -> Iterator[Finding]:
        """Every dropped, skipped, cut or suspicious record, in the order of the data."""
        for file in self.files:
            errors = dict(zip(file.findings.get(SKIPPED, ()), file.errors, strict=True))
            for number, reason in sorted((n, reason) for reason, numbers in file.findings.items() for n in numbers):
                yield Finding(file.source, file.unit, number, reason, is_kept(reason), errors.get(number, ""))

    def summary(self) -> Iterator[str]:
        """Lines that say how much was read, as what, and how it is mixed."""
        yield f"{self.source}: {self.kept} of {self.read} records, read as {'; '.join(self.shapes)}."
        for source, examples, drawn in self.mixture:
            yield f"{source} gives {drawn} examples to an epoch: each of its {examples}, {drawn / examples:.3g} times."

    def warnings(self) -> Iterator[str]:
        """A line for each kind of finding, and for the first few skipped records and remarks."""
        for reason, numbers in self.findings.items():
            yield f"{self.source}: {len(numbers)} of {self.read} records: {reason} ({self._places(reason)})."
        yield from [error for file in self.files for error in file.errors[:_SHOWN]][:_SHOWN]
        yield from [f"{file.source}: {remark}." for file in self.files for remark in file.remarks][:_SHOWN]
        if self.unused_fields:
            yield f"{self.source}: these fields are not used: {', '.join(map(repr, self.unused_fields))}."

    def _places(self, reason: str) -> str:
        places, room = [], _SHOWN
        for file in self.files:
            if numbers := file.findings.get(reason, [])[: max(room, 0)]:
                name = f"{file.source} " if len(self.files) > 1 else ""
                places.append(f"{name}{file.unit} {', '.join(map(str, numbers))}")
            room -= len(file.findings.get(reason, ()))
        return "; ".join(places) + (", ..." if room < 0 else "")
