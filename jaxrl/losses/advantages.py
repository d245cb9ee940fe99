"""How much better a completion is than the others for its prompt."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.errors import suggest
from jaxrl.losses.weighted import widen

SCALES = ("group", "batch", "none")


def group_advantages(
    rewards: Float[Array, "*batch group"], *, scale_rewards: str = "group", leave_one_out: bool = False
) -> Float[Array, "*batch group"]:
    """Computes each reward less its group's mean, over a standard deviation plus 1e-4 (Shao et al. 2024).

    Args:
        rewards: The rewards of one prompt's completions, two or more, along the last axis. A NaN stands for "not
            scored": it gets 0, and the others ignore it.
        scale_rewards: Whose Bessel-corrected deviation to divide by: the `group`'s, the whole `batch`'s, or `none`.
        leave_one_out: Takes the mean of the group's other rewards as the baseline (Ahmadian et al. 2024).

    Returns:
        Each completion's advantage, in float32. Equal rewards give exactly 0.

    >>> group_advantages(jnp.array([[1.0, 0.0], [0.35, 0.35]]), scale_rewards="none").tolist()
    [[0.5, -0.5], [0.0, 0.0]]
    """
    if scale_rewards not in SCALES:
        raise ValueError(f"Unknown scale_rewards {scale_rewards!r}. {suggest(scale_rewards, SCALES)}")
    if jnp.ndim(rewards) == 0 or jnp.shape(rewards)[-1] < 2:
        raise ValueError(f"A group needs two rewards or more on the last axis, but the shape is {jnp.shape(rewards)}.")
    rewards = widen(rewards)
    advantages, count = _centred(rewards, axis=-1)
    if scale_rewards != "none":
        axis = -1 if scale_rewards == "group" else None
        deviations, total = _centred(rewards, axis)
        variance = jnp.square(deviations).sum(axis, keepdims=True) / jnp.maximum(total - 1, 1)
        # The square root has an infinite slope at 0, which would put NaN into the gradient.
        is_zero = variance == 0
        advantages /= jnp.where(is_zero, 0.0, jnp.sqrt(jnp.where(is_zero, 1.0, variance))) + 1e-4
    return advantages * count / jnp.maximum(count - 1, 1) if leave_one_out else advantages


def _centred(rewards: Array, axis: int | None) -> tuple[Array, Array]:
    """The rewards less their mean, and how many were scored."""
    scored = ~jnp.isnan(rewards)
    count = scored.sum(axis, keepdims=True)
    # Measured from one of the rewards, equal ones are exactly 0, whereas their mean may round.
    shifted = jnp.where(scored, rewards - jnp.where(scored, rewards, -jnp.inf).max(axis, keepdims=True), 0.0)
    return jnp.where(scored, shifted - shifted.sum(axis, keepdims=True) / jnp.maximum(count, 1), 0.0), count
