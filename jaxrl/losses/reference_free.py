"""Preference losses that need no reference model: SimPO, ORPO and CPO."""

import jax.numpy as jnp
from jax.nn import log_sigmoid
from jaxtyping import Array, Bool, Float, Int

from jaxrl.losses.checks import require_non_negative
from jaxrl.losses.dpo import check_dpo_options
from jaxrl.losses.pairs import PairLosses, Pairs, logistic, read_pairs
from jaxrl.ops.explicit import accepts_explicit_sharding

# The odds of a certain answer are infinite. Nearer to 0 than this, a float32 log-softmax is only rounding.
_LARGEST_LOGP = -1e-7


@accepts_explicit_sharding
def simpo_loss(
    chosen_logps: Float[Array, " batch"],
    rejected_logps: Float[Array, " batch"],
    chosen_lengths: Int[Array, " batch"],
    rejected_lengths: Int[Array, " batch"],
    *,
    beta: float = 0.1,
    simpo_gamma: float = 0.5,
    label_smoothing: float = 0.0,
    example_mask: Bool[Array, " batch"] | None = None,
) -> PairLosses:
    """Computes the SimPO loss of each pair (Meng et al. 2024).

    With `r = beta * logps / lengths`, it is `-log sigmoid(r_chosen - r_rejected - simpo_gamma)`.

    Args:
        chosen_logps: Each chosen answer's log-probability under the policy, summed over its tokens.
        rejected_logps: The same for each rejected answer.
        chosen_lengths: The tokens in each chosen answer.
        rejected_lengths: The tokens in each rejected answer.
        beta: Scales the rewards. The default is TRL's; 2 or more is usual.
        simpo_gamma: The margin by which the chosen answer should win.
        label_smoothing: The share of pairs that are taken to be labelled the wrong way round, below 0.5.
        example_mask: False at pairs that do not count, whose loss is then 0.

    Returns:
        The loss of each pair, in float32.

    >>> round(float(simpo_loss(-2.0, -6.0, 2, 3, beta=2.0, simpo_gamma=2.0)), 4)
    0.6931
    """
    _check_options(beta, label_smoothing, simpo_gamma=simpo_gamma)
    logps, mask = read_pairs(chosen_logps, rejected_logps, example_mask, chosen_lengths, rejected_lengths)
    chosen, rejected = beta * per_token(logps, jnp.array([chosen_lengths, rejected_lengths]))
    return jnp.where(mask, logistic(chosen - rejected - simpo_gamma, label_smoothing), 0.0)


@accepts_explicit_sharding
def orpo_loss(
    chosen_logps: Float[Array, " batch"],
    rejected_logps: Float[Array, " batch"],
    chosen_lengths: Int[Array, " batch"],
    rejected_lengths: Int[Array, " batch"],
    *,
    beta: float = 0.1,
    example_mask: Bool[Array, " batch"] | None = None,
) -> PairLosses:
    """Computes the ORPO loss of each pair (Hong et al. 2024).

    With `p = exp(logps / lengths)` and `odds = p / (1 - p)`, it is
    `-log p_chosen - beta * log sigmoid(log(odds_chosen / odds_rejected))`.

    Args:
        chosen_logps: Each chosen answer's log-probability under the policy, summed over its tokens.
        rejected_logps: The same for each rejected answer.
        chosen_lengths: The tokens in each chosen answer.
        rejected_lengths: The tokens in each rejected answer.
        beta: The weight of the odds ratio's term, which the paper calls lambda.
        example_mask: False at pairs that do not count, whose loss is then 0.

    Returns:
        The loss of each pair, in float32.

    >>> round(float(orpo_loss(-2.0, -3.0, 2, 3)), 4)
    1.0693
    """
    _check_options(beta)
    logps, mask = read_pairs(chosen_logps, rejected_logps, example_mask, chosen_lengths, rejected_lengths)
    logps = per_token(logps, jnp.array([chosen_lengths, rejected_lengths]))
    return jnp.where(mask, -logps[0] - beta * log_sigmoid(log_odds_ratio(logps)), 0.0)


@accepts_explicit_sharding
def cpo_loss(
    chosen_logps: Float[Array, " batch"],
    rejected_logps: Float[Array, " batch"],
    *,
    beta: float = 0.1,
    cpo_alpha: float = 1.0,
    label_smoothing: float = 0.0,
    chosen_lengths: Int[Array, " batch"] | None = None,
    example_mask: Bool[Array, " batch"] | None = None,
) -> PairLosses:
    """Computes the CPO loss of each pair (Xu et al. 2024).

    It is `-log sigmoid(beta * (chosen_logps - rejected_logps)) - cpo_alpha * chosen_logps`.

    Args:
        chosen_logps: Each chosen answer's log-probability under the policy, summed over its tokens.
        rejected_logps: The same for each rejected answer.
        beta: Scales the difference of the log-probabilities.
        cpo_alpha: The weight of the chosen answer's likelihood.
        label_smoothing: The share of pairs that are taken to be labelled the wrong way round, below 0.5.
        chosen_lengths: The tokens in each chosen answer. If given, the likelihood is per token, as in TRL.
        example_mask: False at pairs that do not count, whose loss is then 0.

    Returns:
        The loss of each pair, in float32.

    >>> [round(float(cpo_loss(-2.0, -2.0, chosen_lengths=n)), 4) for n in (None, 2)]
    [2.6931, 1.6931]
    """
    _check_options(beta, label_smoothing, cpo_alpha=cpo_alpha)
    (chosen, rejected), mask = read_pairs(chosen_logps, rejected_logps, example_mask, chosen_lengths)
    likelihood = chosen if chosen_lengths is None else per_token(chosen, chosen_lengths)
    return jnp.where(mask, logistic(beta * (chosen - rejected), label_smoothing) - cpo_alpha * likelihood, 0.0)


def per_token(logps: Float[Array, "*shape"], lengths: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Divides summed log-probabilities by their lengths. An empty answer counts as one token."""
    return logps / jnp.maximum(lengths, 1)


def log_odds_ratio(logps: Pairs) -> Float[Array, " batch"]:
    """The log of the chosen answer's odds over the rejected one's."""
    logps = jnp.minimum(logps, _LARGEST_LOGP)
    chosen, rejected = logps - jnp.log(-jnp.expm1(logps))
    return chosen - rejected


def _check_options(beta: float, label_smoothing: float = 0.0, **non_negative: float) -> None:
    check_dpo_options("sigmoid", beta, label_smoothing, "reverse_kl")
    require_non_negative(**non_negative)
