"""Keeping exponentials finite. An infinite one puts NaN into the gradient, even where the loss does not use it."""

import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float

# float32 overflows past exp(88.7).
LARGEST_EXPONENT = 80.0


def capped_exponent(exponent: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`minimum(exponent, 80)`, but with a slope of 1 everywhere, so that a capped term keeps its gradient's sign.

    >>> capped_exponent(jnp.array([-3.0, 100.0])).tolist()
    [-3.0, 80.0]
    """
    return jnp.where(exponent > LARGEST_EXPONENT, LARGEST_EXPONENT + (exponent - stop_gradient(exponent)), exponent)
