"""What happened to a split's records, reason by reason."""

from collections.abc import Iterator

import numpy as np

from jaxrl.data.store.dataset import Dataset
from jaxrl.data.store.report import SKIPPED, Report, is_kept
from jaxrl.objectives.display.shown import Places, ShownFinding, Split


def summarise_split(name: str, report: Report) -> Split:
    """Records that are left out come first."""
    _, *remarks = report.summary()
    remarks += [f"{file.source}: {remark}." for file in report.files for remark in file.remarks]
    if report.unused_fields:
        remarks.append(f"These fields are not used: {', '.join(map(repr, report.unused_fields))}.")
    findings = [
        ShownFinding(
            reason,
            kept=is_kept(reason),
            count=len(numbers),
            places=[Places(x.source, x.unit, sorted(x.findings[reason])) for x in report.files if reason in x.findings],
            errors=[error for file in report.files for error in file.errors] if reason == SKIPPED else [],
        )
        for reason, numbers in report.findings.items()
    ]
    findings.sort(key=lambda finding: (finding.kept, -finding.count))
    return Split(name, report.source, report.read, report.kept, report.shapes, remarks, findings)


def first_of_each(dataset: Dataset) -> dict[int, list[str]]:
    """The first example of each finding, with the reasons for which it was chosen."""
    firsts: dict[str, int] = {}
    for number, file in enumerate(dataset.report.files):
        for reason, lines in file.findings.items():
            if reason not in firsts and (index := next(examples_at(dataset, lines[0], number), None)) is not None:
                firsts[reason] = index
    return {index: [reason for reason, first in firsts.items() if first == index] for index in firsts.values()}


def examples_at(dataset: Dataset, line: int, file: int | None = None) -> Iterator[int]:
    """The example of that line in each file, or in one. A mixture's repeats count once."""
    found = np.flatnonzero(dataset.numbers == line)
    for own, first in zip(*np.unique(dataset.files[found], return_index=True), strict=True):
        if file in (None, own):
            yield int(found[first])
