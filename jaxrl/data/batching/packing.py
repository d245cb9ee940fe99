"""Examples laid into rows of static width. Every host finds the same packing, and fills only its own rows."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Shaped

from jaxrl.collate.rows import PADDING, PROMPT, Packed
from jaxrl.data.batching.order import in_batches
from jaxrl.data.example import Example

RowMembers = list[int]
"""The examples in a row, by their number in the batch."""


@dataclass(frozen=True)
class MicrobatchShape:
    """The few static shapes that a run's microbatches have."""

    rows: int
    length: int
    """The width of the widest rows."""
    local_rows: tuple[int, ...]
    """The rows that this host's devices hold."""
    tiles: int = 0
    """How many tiles of images a row has room for."""
    narrower: tuple[int, ...] = ()
    """The other widths, in rising order."""
    overhead: float = 0.0
    """What a microbatch costs beside its slots, in slots of one row."""

    @property
    def widths(self) -> tuple[int, ...]:
        return (*self.narrower, self.length)

    def lay_out(self, lengths: Sequence[int], packs: bool) -> list[tuple[int, list[RowMembers]]]:
        """Lays a batch into the microbatches that are cheapest to run.

        Args:
            lengths: Each example's tokens.
            packs: Whether examples may share a row.

        Returns:
            For each microbatch, its width and this host's rows.
        """
        if packs:
            usable = [width for width in self.widths if width >= max(lengths, default=0)]
            options = [pack_microbatches(lengths, width, self.rows) for width in usable]
        else:
            numbers = sorted(range(len(lengths)), key=lambda number: -lengths[number] if self.narrower else number)
            options = [[[[number] for number in part] for part in in_batches(numbers, self.rows)]]

        def width_of(rows: list[RowMembers]) -> int:
            return self.widths[bisect.bisect_left(self.widths, _fullest(lengths, rows))]

        best = min(options, key=lambda microbatches: sum(self.overhead + width_of(rows) for rows in microbatches))
        return [(width_of(rows), self.deal(rows)[0]) for rows in best]

    def deal(self, rows: list[RowMembers]) -> list[list[RowMembers]]:
        """Divides a batch's rows into microbatches. Empty rows fill up the last.

        Args:
            rows: All rows of the batch.

        Returns:
            For each microbatch, this host's rows.
        """
        count = math.ceil(len(rows) / self.rows)
        rows = rows + [[]] * (count * self.rows - len(rows))
        return [[rows[n * self.rows + row] for row in self.local_rows] for n in range(count)]


def round_up(length: int, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `length`."""
    return math.ceil(length / multiple) * multiple


def pack(lengths: Sequence[int], row_length: int) -> list[RowMembers]:
    """Packs examples into rows by first fit, longest first, which needs at most 11/9 of the fewest rows, plus one.

    Args:
        lengths: Each example's tokens. None may be over `row_length`.
        row_length: The width of a row.

    Returns:
        The examples in each row.
    """
    rows: list[RowMembers] = []
    room = np.full(len(lengths), row_length)
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        row = int(np.argmax(room >= lengths[number]))
        if row == len(rows):
            rows.append([])
        rows[row].append(number)
        room[row] -= lengths[number]
    return rows


def balance(lengths: Sequence[int], numbers: Iterable[int], rows: int) -> list[RowMembers]:
    """Deals examples over rows, the longest first and each to the emptiest row.

    Args:
        lengths: Each example's tokens.
        numbers: The examples to deal.
        rows: How many rows there are.

    Returns:
        The examples in each row that has any.
    """
    members: list[RowMembers] = [[] for _ in range(rows)]
    loads = [(0, row) for row in range(rows)]
    for number in sorted(numbers, key=lambda number: (-lengths[number], number)):
        load, row = loads[0]
        members[row].append(number)
        heapq.heapreplace(loads, (load + lengths[number], row))
    return [row for row in members if row]


def pack_microbatches(lengths: Sequence[int], row_length: int, rows: int) -> list[list[RowMembers]]:
    """Packs examples into as few microbatches as `pack` needs, and spreads those of the last over all its rows.

    Args:
        lengths: Each example's tokens. None may be over `row_length`.
        row_length: The width of a row.
        rows: The rows in a microbatch.

    Returns:
        The rows of each microbatch.
    """
    microbatches = [list(part) for part in in_batches(pack(lengths, row_length), rows)]
    if microbatches and rows > 1:
        # Attention and the output head skip padding, so the fullest device decides how long they take.
        even = balance(lengths, itertools.chain.from_iterable(microbatches[-1]), rows)
        microbatches[-1] = min(even, microbatches[-1], key=lambda rows: _fullest(lengths, rows))
    return microbatches


def _fullest(lengths: Sequence[int], rows: Sequence[RowMembers]) -> int:
    return max(sum(lengths[number] for number in row) for row in rows)


def fill_rows(examples: Sequence[Example], rows: list[RowMembers], length: int) -> Packed:
    """Lays examples' tokens and `token_extras` into padded rows.

    Args:
        examples: All examples of the batch.
        rows: Which of them each row holds.
        length: The width of a row.

    Returns:
        NumPy arrays of `[rows, length]`, in which each token knows its example and its answer.
    """
    shape = len(rows), length
    tokens, trained = np.zeros(shape, np.int32), np.zeros(shape, bool)
    numbers, answers = np.full(shape, PADDING, np.int32), np.full(shape, PROMPT, np.int32)
    for row, members in enumerate(rows):
        end = 0
        for number in members:
            example = examples[number]
            start = end
            middle, end = start + len(example.prompt), start + len(example)
            tokens[row, start:end] = np.concatenate([example.prompt, *example.answers])
            numbers[row, start:end] = number
            answers[row, middle:end] = np.repeat(range(len(example.answers)), [len(x) for x in example.answers])
            trained[row, middle:end] = example.trained
    extras = {}
    for name, first in examples[0].token_extras.items() if examples else ():
        extras[name] = np.zeros((*shape, *first.shape[1:]), first.dtype)
        values = [examples[number].token_extras[name] for members in rows for number in members]
        extras[name][numbers != PADDING] = np.concatenate([first[:0], *values])
    return Packed(tokens, numbers, answers, trained, extras=extras)  # type: ignore[arg-type]


def stack_extras(examples: Sequence[Example], batch_size: int) -> dict[str, Shaped[np.ndarray, "batch ..."]]:
    """Stacks the examples' `extras`.

    Args:
        examples: The examples of a batch, which all have the same extras.
        batch_size: The length of the result. Zeros fill up a short batch.

    Returns:
        One array for each name.
    """
    stacked = {}
    for name, first in examples[0].extras.items() if examples else ():
        stacked[name] = np.zeros((batch_size, *first.shape), first.dtype)
        stacked[name][: len(examples)] = [example.extras[name] for example in examples]
    return stacked
