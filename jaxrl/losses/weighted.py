"""A mean that can be split over microbatches and put together again."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


class WeightedSum(NamedTuple):
    """The numerator and denominator of a mean. Adding them, with `+` or `sum`, gives the mean over all.

    Args:
        total: The sum of the values.
        weight: What it is divided by, such as their count.

    >>> float((WeightedSum(4.0, 1.0) + WeightedSum(8.0, 7.0)).mean())
    1.5
    """

    total: Float[Array, ""]
    weight: Float[Array, ""]

    def mean(self) -> Float[Array, ""]:
        """Divides the sum by its weight.

        Returns:
            `total / weight`, or 0 when there was nothing to average.
        """
        return self.total / jnp.where(self.weight > 0, self.weight, 1)

    def __add__(self, other: "WeightedSum") -> "WeightedSum":  # type: ignore[override]
        return WeightedSum(self.total + other.total, self.weight + other.weight)

    def __radd__(self, other: int) -> "WeightedSum":
        """`sum` starts from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented


class Smallest(NamedTuple):
    """A minimum that can be split over microbatches, as a `WeightedSum` can."""

    value: Float[Array, ""]


class Largest(NamedTuple):
    """A maximum that can be split over microbatches."""

    value: Float[Array, ""]


Statistic = WeightedSum | Smallest | Largest


def masked_sum(values: Float[Array, "*shape"], mask: ArrayLike) -> WeightedSum:
    """The sum of `values` where `mask` is true, weighted by their count."""
    # `where`, not a product: a masked infinity times zero is NaN.
    total = jnp.where(mask, widen(values), 0.0).sum()
    return WeightedSum(total, jnp.sum(mask, dtype=total.dtype))


def widen(values: ArrayLike) -> Array:
    """`values` in float32 at least. In bfloat16, -300.4 and -300.9 are the same number."""
    values = jnp.asarray(values)
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))
