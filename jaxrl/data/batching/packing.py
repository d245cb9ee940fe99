"""Examples laid into rows of static width. Every host finds the same packing, and fills only its own rows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Shaped

from jaxrl.collate.rows import PADDING, PROMPT, Packed
from jaxrl.data.example import Example

RowMembers = list[int]
"""The examples in a row, by their number in the batch."""

_PASS_OVER_WEIGHTS = 64
"""What a microbatch costs beside its tokens, in tokens."""


@dataclass(frozen=True)
class MicrobatchShape:
    """The static shape of a microbatch."""

    rows: int
    length: int
    local_rows: tuple[int, ...]
    """The rows that this host's devices hold."""
    tiles: int = 0
    """How many tiles of images a row has room for."""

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


def best_row_length(batches: Sequence[Sequence[int]], candidates: Iterable[int], rows: int) -> int:
    """Chooses the width of row at which some batches are cheapest to run.

    Args:
        batches: For each batch, the lengths of its examples.
        candidates: The widths to try.
        rows: The rows in a microbatch.

    Returns:
        The best of `candidates`.
    """

    def cost(length: int) -> float:
        microbatches = sum(math.ceil(len(pack(batch, length)) / rows) for batch in batches)
        # Attention skips the blocks between examples, so it costs about the same at any width.
        return microbatches * (_PASS_OVER_WEIGHTS + length)

    return min(candidates, key=cost)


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
