"""Choosing a run's few row widths, from a sample of its batches."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxrl.data.batching.packing import pack_microbatches

MOST_WIDTHS = 4
"""Each is a program to compile."""
_LEAST_SAVING = 0.002


class WidthCosts:
    """What the batches would cost under any set of widths, counted in slots of one row."""

    def __init__(self, batches: Sequence[Sequence[int]], candidates: Sequence[int], rows: int, overhead: float) -> None:
        """Packs each batch at each width.

        Args:
            batches: For each batch, the lengths of its examples.
            candidates: The widths to try, in rising order.
            rows: The rows in a microbatch.
            overhead: What a microbatch costs beside its slots.
        """
        self.candidates, self._overhead = np.array(candidates), overhead
        self._full = np.full((len(batches), len(candidates)), math.inf)
        """The cost of all microbatches but the last, by batch and width."""
        self._last = np.zeros(self._full.shape, int)
        """The fullest row of the last, which may take a narrower width."""
        for number, lengths in enumerate(batches):
            for column, width in enumerate(candidates):
                if width >= max(lengths):
                    *full, last = pack_microbatches(lengths, width, rows)
                    self._full[number, column] = len(full) * (overhead + width)
                    self._last[number, column] = fullest = max(sum(lengths[x] for x in row) for row in last)
                    # Wider rows change nothing once one microbatch holds the batch with room to spare.
                    if not full and fullest < width / 2:
                        self._full[number, column:], self._last[number, column:] = 0, fullest
                        break

    def of(self, widths: Sequence[int]) -> float:
        """The mean cost of a batch, each at the width that suits it best."""
        return float(self._by_batch(np.array(sorted(widths))).mean())

    def _by_batch(self, widths: np.ndarray) -> Float[np.ndarray, " batches"]:
        columns = np.searchsorted(self.candidates, widths)
        last = widths[np.searchsorted(widths, self._last[:, columns])]
        # Attention skips the blocks between examples, so a slot costs about the same at any width.
        return (self._full[:, columns] + self._overhead + last).min(axis=1)


def choose_widths(costs: WidthCosts, longest: int, least_saving: float = 0.0) -> tuple[int, ...]:
    """Finds up to four widths at which the batches are cheap to run.

    Args:
        costs: The batches' costs.
        longest: What the widest must hold, whether or not it is in the sample.
        least_saving: By how much a further width must lower the cost of a batch, to be worth its compilation.

    Returns:
        The widths, in rising order.
    """
    chosen: tuple[int, ...] = ()
    cost = math.inf
    while len(chosen) < MOST_WIDTHS:
        more = _improved(costs, _with_the_best_addition(costs, chosen, longest), longest)
        if cost - costs.of(more) <= max(least_saving, _LEAST_SAVING * costs.of(more)):
            break
        chosen, cost = more, costs.of(more)
    return chosen


def _with_the_best_addition(costs: WidthCosts, widths: Sequence[int], longest: int) -> tuple[int, ...]:
    options = [tuple(sorted({*widths, int(width)})) for width in costs.candidates]
    return min((option for option in options if option[-1] >= longest), key=costs.of)


def _improved(costs: WidthCosts, widths: tuple[int, ...], longest: int) -> tuple[int, ...]:
    """Exchanges one width at a time, for as long as that helps."""
    while True:
        others = [[width for width in widths if width != left_out] for left_out in widths]
        best = min((_with_the_best_addition(costs, each, longest) for each in others), key=costs.of)
        if costs.of(best) >= costs.of(widths):
            return widths
        widths = best
