"""The loss of a reward model."""

import jax.numpy as jnp
from jax.nn import log_sigmoid
from jaxtyping import Array, Bool, Float

from jaxrl.losses.checks import require_non_negative
from jaxrl.losses.pairs import PairLosses, read_pairs
from jaxrl.ops.explicit import accepts_explicit_sharding


@accepts_explicit_sharding
def reward_loss(
    chosen_rewards: Float[Array, " batch"],
    rejected_rewards: Float[Array, " batch"],
    *,
    margin: Float[Array, " batch"] | float = 0.0,
    center_rewards_coefficient: float = 0.0,
    example_mask: Bool[Array, " batch"] | None = None,
) -> PairLosses:
    """Computes the Bradley-Terry loss of each pair.

    It is `-log sigmoid(chosen - rejected - margin) + center_rewards_coefficient * (chosen + rejected) ** 2`. The
    margin is that of Touvron et al. 2023 (arXiv:2307.09288), and the last term of Eisenstein et al. 2023
    (arXiv:2312.09244).

    Args:
        chosen_rewards: The model's score of each chosen answer.
        rejected_rewards: Its score of each rejected answer.
        margin: By how much the chosen answer should win: one number, or one for each pair.
        center_rewards_coefficient: The weight of the term that keeps the scores around 0.
        example_mask: False at pairs that do not count, whose loss is then 0.

    Returns:
        The loss of each pair, in float32.

    >>> round(float(reward_loss(1.5, 0.5, margin=1.0)), 4)
    0.6931
    """
    require_non_negative(center_rewards_coefficient=center_rewards_coefficient)
    margins = jnp.asarray(margin)
    (chosen, rejected), mask = read_pairs(
        chosen_rewards, rejected_rewards, example_mask, margins if margins.ndim else None
    )
    losses = -log_sigmoid(chosen - rejected - jnp.where(mask, margins, 0.0))
    return jnp.where(mask, losses + center_rewards_coefficient * jnp.square(chosen + rejected), 0.0)
