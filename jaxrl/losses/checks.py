"""Checks of the losses' arguments. A traced number has no value, and so passes."""

from numbers import Real

import jax.numpy as jnp
from jaxtyping import Array


def require_positive(**options: float) -> None:
    for name, value in options.items():
        if isinstance(value, Real) and value <= 0:
            raise ValueError(f"{name} must be greater than 0, but is {value}.")


def require_non_negative(**options: float) -> None:
    for name, value in options.items():
        if isinstance(value, Real) and value < 0:
            raise ValueError(f"{name} must be at least 0, but is {value}.")


def require_one_value_per(example: str, *arrays: Array | None) -> None:
    """Refuses arrays that are not vectors of one length. Scalars are one `example`, as `vmap` passes it."""
    shapes = {jnp.shape(array) for array in arrays if array is not None}
    if len(shapes) > 1 or any(len(shape) > 1 for shape in shapes):
        raise ValueError(f"The loss takes one value per {example} in every array, but got shapes {sorted(shapes)}.")
