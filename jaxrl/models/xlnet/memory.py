"""The recurrence memory: what each layer took in at the latest tokens of each row's stream."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


class Memory(NamedTuple):
    """Each layer's past inputs, the newest last. `valid` marks filled slots: a key of zeros draws attention too."""

    states: Float[Array, "layers rows slots embed"]
    valid: Bool[Array, "rows slots"]

    def kept_if(self, keep: Bool[Array, " rows"]) -> "Memory":
        """This memory, emptied in the other rows."""
        # The states go too, since a hidden NaN times a weight of zero is NaN.
        return Memory(jnp.where(keep[:, None, None], self.states, 0), self.valid & keep[:, None])

    def followed_by(self, states: Float[Array, "layers rows new embed"]) -> "Memory":
        """The newest slots of both. A row whose new states are not finite starts afresh, or it would never recover."""
        new = states.shape[2]
        joined = jnp.concatenate([self.states, states.astype(self.states.dtype)], axis=2)
        valid = jnp.pad(self.valid, ((0, 0), (0, new)), constant_values=True)
        return Memory(joined[:, :, new:], valid[:, new:]).kept_if(jnp.isfinite(states).all((0, 2, 3)))


AXES: Any = Memory((None, "batch", None, None), ("batch", None))  # type: ignore[arg-type]
"""How each of its arrays is split over a mesh."""
