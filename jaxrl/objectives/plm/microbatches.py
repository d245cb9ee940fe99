"""Which streams each microbatch holds, and their share of the memory."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from jaxrl.devices.sharding import constrain
from jaxrl.models.xlnet.memory import AXES, Memory


@dataclass(frozen=True)
class StreamMicrobatch:
    """One microbatch of a step. Row `r` takes the streams from `r * count` on, one in each of the `count` microbatches.

    A device's rows then cover one run of streams, the run whose memory that device holds, so no memory travels.
    """

    index: Int[ArrayLike, ""]
    rows: int
    streams: int

    @property
    def count(self) -> int:
        return math.ceil(self.streams / self.rows)

    def members(self) -> Int[np.ndarray, " rows"] | Int[Array, " rows"]:
        """Each row's stream. A number past the last stream marks a filler row."""
        return np.arange(self.rows) * self.count + self.index

    def read(self, everyone: Memory) -> Memory:
        def take(array: Array, axes: tuple[str | None, ...]) -> Array:
            axis = axes.index("batch")
            own = jax.lax.dynamic_index_in_dim(self._by_microbatch(array, axis), self.index, axis + 1, keepdims=False)
            return constrain(own, *axes)

        return jax.tree.map(take, everyone, AXES)

    def write(self, everyone: Memory, own: Memory) -> Memory:
        def put(array: Array, new: Array, axes: tuple[str | None, ...]) -> Array:
            axis = axes.index("batch")
            updated = jax.lax.dynamic_update_index_in_dim(self._by_microbatch(array, axis), new, self.index, axis + 1)
            return jax.lax.slice_in_dim(jax.lax.collapse(updated, axis, axis + 2), 0, self.streams, axis=axis)

        return jax.tree.map(put, everyone, own, AXES)

    def _by_microbatch(self, array: Array, axis: int) -> Array:
        """`array` with its axis of streams split into rows and microbatches."""
        filler = [(0, self.rows * self.count - self.streams if n == axis else 0) for n in range(array.ndim)]
        return jnp.pad(array, filler).reshape(*array.shape[:axis], self.rows, self.count, *array.shape[axis + 1 :])
