"""What the losses of a chosen and a rejected answer share."""

import jax.numpy as jnp
from jax.nn import log_sigmoid
from jaxtyping import Array, Bool, Float

from jaxrl.losses.checks import require_one_value_per
from jaxrl.losses.weighted import widen

Pairs = Float[Array, "2 batch"]
"""A value for the chosen answers, then for the rejected ones."""
PairLosses = Float[Array, " batch"]


def read_pairs(
    chosen: Array, rejected: Array, example_mask: Array | None, *others: Array | None
) -> tuple[Pairs, Bool[Array, " batch"] | Bool[Array, ""]]:
    """Both values of each pair in float32, with 0 in place of whatever a masked pair holds, and the mask.

    The `others` are only checked to have a value for each pair.
    """
    require_one_value_per("pair", chosen, rejected, example_mask, *others)
    mask = jnp.asarray(True if example_mask is None else example_mask, bool)
    return jnp.where(mask, widen(jnp.array([chosen, rejected])), 0.0), mask


def logistic(logit: Float[Array, " batch"], smoothing: float) -> PairLosses:
    """Binary cross-entropy of the chosen answer's win, against a label of `1 - smoothing`."""
    return -(1 - smoothing) * log_sigmoid(logit) - smoothing * log_sigmoid(-logit)
