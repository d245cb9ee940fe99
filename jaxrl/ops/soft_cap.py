"""Gemma 2's soft cap, which bounds attention scores and logits."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def soft_capped(scores: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    """`cap * tanh(scores / cap)`, or `scores` if there is no cap.

    >>> soft_capped(jnp.array([0.0, 1e4]), 30.0).tolist()
    [0.0, 30.0]
    """
    return scores if cap is None else cap * jnp.tanh(scores * (1 / cap))


def soft_cap_slope(capped: Float[Array, "*shape"], cap: float) -> Float[Array, "*shape"]:
    """The derivative of `soft_capped`, from its result. It is 0 for a score that a mask has moved past the cap."""
    return jnp.maximum(1 - jnp.square(capped * (1 / cap)), 0.0)
