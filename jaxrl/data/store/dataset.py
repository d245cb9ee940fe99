"""Encoded examples, which stay on disk until they are asked for, with the report of what happened to their records."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, overload

import numpy as np
from jaxtyping import Int, Shaped

from jaxrl.data.example import Example
from jaxrl.data.store.report import Report
from jaxrl.data.store.store import Store

PerExample = Int[np.ndarray, " examples"]


class Examples(Sequence[Example]):
    """A list of which each item is made when it is asked for. A slice is a plain list."""

    def __init__(self, count: int, make: Callable[[int], Example], digests: bytes) -> None:
        """`digests` identify the items, so that none has to be made for that."""
        self._range = range(count)
        self._make = make
        self.digests = digests

    def __len__(self) -> int:
        return len(self._range)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...

    def __getitem__(self, index: int | slice | np.integer) -> Example | list[Example]:
        at = self._range[index]
        return [self._make(each) for each in at] if isinstance(at, range) else self._make(at)


@dataclass(frozen=True)
class Dataset:
    """The examples of one split, with what is known of each without decoding it."""

    examples: Examples
    files: PerExample
    """Which of `report.files` each example comes from."""
    numbers: PerExample
    """Its line or row there."""
    sizes: PerExample
    """The tokens that it takes up in a packed row."""
    lengths: PerExample
    """Its tokens, with the prompt counted once."""
    prompt_lengths: PerExample
    tiles: PerExample
    columns: list[str]
    """The name of every field that any record has."""
    report: Report
    source_digest: str
    """Identifies what the user gave: the sources' contents, order, weights and columns, and the examples' images.

    It does not depend on where they lie, nor on how they are tokenised.
    """
    records_read: int
    """All records of those sources, with the dropped and the held-out ones."""

    def place(self, index: int) -> str:
        """Such as `train.jsonl line 212`."""
        return self.report.files[self.files[index]].place(self.numbers[index])

    def with_extra(self, name: str, values: Shaped[np.ndarray, "examples ..."]) -> Self:
        """Adds an entry to each example's `extras`, in memory.

        Args:
            name: Its key.
            values: Its value for each example, in their order.

        Returns:
            The new dataset, which has the same digest.
        """
        if len(values) != len(self.examples):
            raise ValueError(f"{name} has {len(values)} values for {len(self.examples)} examples.")

        def extended(index: int) -> Example:
            example = self.examples[index]
            return replace(example, extras={**example.extras, name: values[index, ...]})

        return replace(self, examples=Examples(len(self.examples), extended, self.examples.digests))

    @cached_property
    def digest(self) -> str:
        """Identifies the tokens and their order, in whichever files they were."""
        return hashlib.sha256(self.examples.digests).hexdigest()


class Pool:
    """The examples of several stores, numbered through, from which datasets are drawn."""

    def __init__(self, stores: Sequence[Store], source_digest: str) -> None:
        self._stores, self._source_digest = stores, source_digest
        self._starts = np.cumsum([0, *map(len, stores)])
        self.reports = [report for store in stores for report in store.files]
        self.parts = [np.arange(len(store)) + start for store, start in zip(stores, self._starts, strict=False)]
        """Each store's examples."""
        first_files = np.cumsum([0, *(len(store.files) for store in stores[:-1])])
        self.files = self.column("file") + np.repeat(first_files, np.diff(self._starts))

    def column(self, name: str) -> Shaped[np.ndarray, " examples"]:
        """One entry of the stores' index for each example."""
        return np.concatenate([store.column(name) for store in self._stores])

    def draw(self, drawn: PerExample, report: Report) -> Dataset:
        """The dataset of the examples with these numbers, in that order. A number may be repeated."""
        stores, starts = self._stores, self._starts

        def make(index: int) -> Example:
            store = int(np.searchsorted(starts, drawn[index], side="right")) - 1
            return stores[store][int(drawn[index] - starts[store])]

        def counts(name: str) -> PerExample:
            return self.column(name)[drawn].astype(np.int64)

        return Dataset(
            Examples(len(drawn), make, self.column("digest")[drawn].tobytes()),
            files=self.files[drawn],
            numbers=counts("number"),
            sizes=counts("size"),
            lengths=counts("length"),
            prompt_lengths=counts("prompt_length"),
            tiles=counts("tiles"),
            columns=list(dict.fromkeys(name for store in stores for name in store.columns)),
            report=report,
            source_digest=self._source_digest,
            records_read=sum(file.read for file in self.reports),
        )
