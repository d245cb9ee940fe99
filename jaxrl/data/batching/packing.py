"""Examples laid into rows of static width. Every host finds the same packing, and fills only its own rows."""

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
        """This host's rows of each microbatch. Empty rows fill up the last."""
        count = -(-len(rows) // self.rows)
        rows = rows + [[]] * (count * self.rows - len(rows))
        return [[rows[n * self.rows + row] for row in self.local_rows] for n in range(count)]


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def pack(lengths: Sequence[int], row_length: int) -> list[RowMembers]:
    """First fit, longest first, which needs at most 11/9 of the fewest rows possible, plus one."""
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
    """The width at which `batches` of lengths are cheapest to run in microbatches of `rows` rows."""

    def cost(length: int) -> float:
        microbatches = sum(-(-len(pack(batch, length)) // rows) for batch in batches)
        # Attention skips the tiles between examples, so it costs about the same at any width.
        return microbatches * (_PASS_OVER_WEIGHTS + length)

    return min(candidates, key=cost)


def fill_rows(examples: Sequence[Example], rows: list[RowMembers], length: int) -> Packed:
    shape = len(rows), length
    tokens, trained = np.zeros(shape, np.int32), np.zeros(shape, bool)
    numbers, answers = np.full(shape, PADDING, np.int32), np.full(shape, PROMPT, np.int32)
    for row, members in enumerate(rows):
        end = 0
        for number in members:
            example = examples[number]
            start, middle, end = end, end + len(example.prompt), end + len(example)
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
    """The examples' `extras`, each as one array. Zeros fill up a short batch."""
    stacked = {}
    for name, first in examples[0].extras.items() if examples else ():
        stacked[name] = np.zeros((batch_size, *first.shape), first.dtype)
        stacked[name][: len(examples)] = [example.extras[name] for example in examples]
    return stacked
