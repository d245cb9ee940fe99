"""The shape of a run's microbatches, chosen from its data, and how well its batches fill them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jaxrl.data.batching.order import Order, in_batches
from jaxrl.data.batching.packing import MicrobatchShape, round_up
from jaxrl.data.batching.widths import WidthCosts, choose_widths

_SAMPLED_EXAMPLES, _LEAST_BATCHES, _MOST_BATCHES = 2048, 16, 256
_CANDIDATES = 64
_WORTH_A_COMPILATION = 1e12
"""The FLOPs that a further width must save in an epoch. The run's length has no say, since it may change."""


def sampled_batches(order: Order) -> list[list[int]]:
    """The first batches, by which the widths are chosen."""
    count = min(max(_SAMPLED_EXAMPLES // order.batch_size, _LEAST_BATCHES), _MOST_BATCHES)
    return [order[step] for step in range(min(count, _LEAST_BATCHES * order.steps_per_epoch))]


@dataclass(frozen=True)
class Geometry:
    """All that decides the widths of a run's rows. It is the same on every host."""

    sizes: Int[np.ndarray, " examples"]
    """The slots that each training example takes."""
    order: Order
    longest: int
    """The most slots that an example of any set takes."""
    widest: int
    multiple: int
    rows: int
    packs: bool
    overhead: float
    """What a microbatch costs beside its slots, in slots of one row."""
    flops_per_slot: float
    shares: Sequence[float] = (1.0,)
    """Where the sizes are only limits, the shares of them that batches are taken to use."""

    def widths(self) -> tuple[int, ...]:
        batches = self._batches()
        if self.packs:
            units, rows, top = batches, self.rows, max(self.widest, self.longest)
        else:
            # Each microbatch then costs what its longest example does.
            units = [[part[0]] for batch in batches for part in in_batches(sorted(batch, reverse=True), self.rows)]
            rows, top = 1, self.longest
        costs = WidthCosts(units, self._candidates(top, max(map(sum, units))), rows, self.overhead)
        units_in_an_epoch = len(units) / len(batches) * self.order.steps_per_epoch
        least_saving = _WORTH_A_COMPILATION / (units_in_an_epoch * self.rows * self.flops_per_slot)
        return choose_widths(costs, self.longest, least_saving)

    def shape(self) -> MicrobatchShape:
        """The shape for a host that holds every row."""
        *narrower, widest = self.widths()
        return MicrobatchShape(self.rows, widest, tuple(range(self.rows)), 0, tuple(narrower), self.overhead)

    def filled_share(self, shape: MicrobatchShape) -> float:
        """The share of slots that hold a token, in the first batches."""
        batches = self._batches()
        slots = sum(width * shape.rows for batch in batches for width, _ in shape.lay_out(batch, self.packs))
        return sum(map(sum, batches)) / slots

    def _batches(self) -> list[list[int]]:
        batches = enumerate(sampled_batches(self.order))
        return [np.ceil(self.sizes[x] * self.shares[n % len(self.shares)]).astype(int).tolist() for n, x in batches]

    def _candidates(self, top: int, largest_batch: int) -> list[int]:
        """Even steps, up to a width at which one microbatch surely holds a batch, if rows may be that wide."""
        top = round_up(top, self.multiple)
        useful = min(top, 2 * largest_batch // self.rows + self.longest)
        stride = round_up(math.ceil(useful / _CANDIDATES), self.multiple)
        steps = {min(width, top) for width in range(stride, useful + stride, stride)}
        return sorted({*steps, round_up(self.longest, self.multiple)})
