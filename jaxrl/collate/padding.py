"""Padding to a static length."""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Shaped

from jaxrl.ops.explicit import accepts_explicit_sharding


@accepts_explicit_sharding
def pad_to_length(
    x: Shaped[Array, "*batch time"], length: int, pad_value: float, *, side: Literal["left", "right"] = "right"
) -> Shaped[Array, "*batch length"]:
    """Pads the last axis to a static length.

    Args:
        x: The array to pad.
        length: The length to reach. A longer input raises `ValueError`: nothing is cut.
        pad_value: What to pad with.
        side: Where the padding goes.

    Returns:
        `x` with a last axis of `length`.

    >>> pad_to_length(jnp.array([[7, 2]]), 4, 0, side="left").tolist()
    [[0, 0, 7, 2]]
    """
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', but is {side!r}.")
    x = jnp.asarray(x)
    missing = length - x.shape[-1]
    if missing < 0:
        raise ValueError(f"Cannot pad {x.shape[-1]} tokens to {length}. Raise the length, or truncate first.")
    last = (0, missing) if side == "right" else (missing, 0)
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [last], constant_values=pad_value)
