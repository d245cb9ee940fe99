"""The examples that show a finding, or a line of a file."""

from collections.abc import Iterator

import numpy as np

from jaxrl.data.store.dataset import Dataset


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
