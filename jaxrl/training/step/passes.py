"""Passes without gradients, which add up what a loss must know of the whole batch before its first microbatch."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxrl.devices import stopping
from jaxrl.devices.placement import on_devices, replicated
from jaxrl.models.base import Params, merge
from jaxrl.objectives.batches import Batch, Context, Microbatch, training_keys
from jaxrl.training.step.models import Models
from jaxrl.training.step.state import Accumulator, FrozenParams, State

COUNT_LOAD = "count_load"
"""The name of the pass that counts the tokens of each expert."""


class Passes:
    """The objective's forward passes, and the count of the experts' load if the loss balances them."""

    def __init__(
        self,
        models: Models,
        jit: Callable[..., Any],
        place: Callable[[Microbatch[object]], Microbatch[object]],
        counts_load: bool,
    ) -> None:
        self._models, self._place, self._everywhere = models, place, replicated(models.mesh)
        self._forward_passes = models.objective.forward_passes()
        shares: dict[str, Callable[..., Array]] = {name: partial(self._score, name) for name in self._forward_passes}
        if counts_load:
            shares[COUNT_LOAD] = self._count_load
        self.programs = {
            name: jit(partial(_added, share), out_shardings=self._everywhere, keep_unused=True)
            for name, share in shares.items()
        }
        """Each adds a microbatch's share to a sum over the batch."""

    def empty_sums(self) -> dict[str, Float[np.ndarray, "..."]]:
        """Where the sum of each of the objective's forward passes starts."""
        return {name: np.zeros(each.shape, np.float32) for name, each in self._forward_passes.items()}

    def with_sums(self, batch: Batch[object], params: Params, frozen: FrozenParams) -> Batch[object]:
        """Queues the objective's forward passes, and gives each microbatch their sums."""
        sums = {
            name: self.add_up(name, empty, params, frozen, (Microbatch(rows, {}) for rows in batch.passes[name]))
            for name, empty in self.empty_sums().items()
        }
        if not sums:
            return batch
        return batch._replace(
            microbatches=[Microbatch(rows, {**shared, **sums}) for rows, shared in batch.microbatches]
        )

    def add_up(
        self,
        name: str,
        start: ArrayLike,
        params: Params,
        frozen: FrozenParams,
        microbatches: Iterable[Microbatch[object]],
        step: int = 0,
    ) -> Array:
        """Adds each microbatch's share of that pass to `start`, and does not wait for the last."""
        total = on_devices(start, self._everywhere)
        for microbatch in microbatches:
            previous = total
            arguments = total, params, frozen, self._place(microbatch), np.uint32(step)
            total = stopping.launch(self.programs[name], *arguments)
            # Not further ahead, since a stop must wait for all that is queued. The weights come from the last step.
            jax.block_until_ready((params, previous))
        return total

    def arguments(
        self, name: str, accumulator: Accumulator, state: State, frozen: FrozenParams, microbatch: Microbatch[object]
    ) -> tuple[Any, ...]:
        """Arguments with which to compile that pass, given a microbatch of `accumulate`."""
        if name == COUNT_LOAD:
            return accumulator.load, state.params, frozen, microbatch, np.uint32(0)
        return microbatch.shared[name], state.params, frozen, Microbatch(microbatch.rows, {}), np.uint32(0)

    def _score(
        self, name: str, params: Params, frozen: FrozenParams, microbatch: Microbatch[object], step: Int[Array, ""]
    ) -> Float[Array, "..."]:
        """A microbatch's share of the objective's forward pass of that name."""
        score, _, model = self._forward_passes[name]
        if model is None:
            return score(merge(params, frozen.policy), microbatch.rows)
        return score(self._models.whole(model, frozen.auxiliary[model], frozen.policy), microbatch.rows)

    def _count_load(
        self, params: Params, frozen: FrozenParams, microbatch: Microbatch[object], step: Int[Array, ""]
    ) -> Float[Array, "layers experts"]:
        """A microbatch's load. Of the loss, the compiler keeps only the policy's layers, up to the last router."""
        key, _ = training_keys(self._models.objective.setup.seed, step)
        routing = self._models.loss_function(frozen, microbatch, Context({}, key, None, None))(params).routing
        assert routing
        return jnp.asarray(routing.load)


def _added(share: Callable[..., Array], total: Array, *arguments: Any) -> Array:
    return total + share(*arguments)
