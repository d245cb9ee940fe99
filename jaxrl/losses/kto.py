"""Kahneman-Tversky optimisation: a loss for answers that are only marked as good or bad."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl.losses.checks import require_non_negative, require_one_value_per, require_positive
from jaxrl.losses.weighted import widen
from jaxrl.ops.explicit import accepts_explicit_sharding


@accepts_explicit_sharding
def kto_loss(
    logps: Float[Array, " batch"],
    ref_logps: Float[Array, " batch"],
    labels: Bool[Array, " batch"] | Int[Array, " batch"],
    kl: Float[Array, ""] | float,
    *,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
    example_mask: Bool[Array, " batch"] | None = None,
) -> Float[Array, " batch"]:
    """Computes the KTO loss of each answer (Ethayarajh et al. 2024, arXiv:2402.01306).

    With `r = logps - ref_logps` and `z = max(kl, 0)`, it is `desirable_weight * sigmoid(beta * (z - r))` for a good
    answer, and `undesirable_weight * sigmoid(beta * (r - z))` for a bad one.

    Args:
        logps: Each answer's log-probability under the policy, summed over its tokens.
        ref_logps: The same under the reference.
        labels: True or 1 for a good answer, and False or 0 for a bad one.
        kl: The whole batch's mean of `logps - ref_logps` with each answer after another's prompt. It gets no gradient.
            With 0, the loss is TRL's `apo_zero_unpaired`.
        beta: How tightly the policy is held to the reference.
        desirable_weight: The weight of the good answers.
        undesirable_weight: The weight of the bad ones.
        example_mask: False at answers that do not count, whose loss is then 0.

    Returns:
        The loss of each answer, in float32.

    >>> logps, labels = jnp.array([-1.0, -1.0]), jnp.array([True, False])
    >>> [round(float(loss), 4) for loss in kto_loss(logps, logps - 3, labels, kl=1.0, beta=0.5)]
    [0.2689, 0.7311]
    """
    require_one_value_per("answer", logps, ref_logps, labels, example_mask)
    if jnp.ndim(kl):
        raise ValueError(f"kl is one number for the whole batch, but has the shape {jnp.shape(kl)}. Take its mean.")
    require_positive(beta=beta)
    require_non_negative(desirable_weight=desirable_weight, undesirable_weight=undesirable_weight)

    mask = jnp.asarray(True if example_mask is None else example_mask, bool)
    log_ratios = jnp.where(mask, widen(logps) - widen(ref_logps), 0.0)
    gains = beta * (log_ratios - jax.lax.stop_gradient(jnp.maximum(widen(kl), 0.0)))
    good, bad = desirable_weight * jax.nn.sigmoid(-gains), undesirable_weight * jax.nn.sigmoid(gains)
    return jnp.where(mask, jnp.where(labels > 0, good, bad), 0.0)
