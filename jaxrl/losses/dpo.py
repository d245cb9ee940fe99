"""Direct preference optimisation and its variants, under TRL's names."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import jax.numpy as jnp
from jax.nn import log_sigmoid, relu, sigmoid
from jaxtyping import Array, Bool, Float, Int

from jaxrl.errors import suggest
from jaxrl.losses.checks import require_one_value_per, require_positive
from jaxrl.losses.overflow import LARGEST_EXPONENT, capped_exponent
from jaxrl.losses.pairs import PairLosses, Pairs, logistic
from jaxrl.losses.weighted import widen
from jaxrl.ops.explicit import accepts_explicit_sharding


@accepts_explicit_sharding
def dpo_loss(
    chosen_logps: Float[Array, " batch"],
    rejected_logps: Float[Array, " batch"],
    ref_chosen_logps: Float[Array, " batch"],
    ref_rejected_logps: Float[Array, " batch"],
    *,
    beta: float = 0.1,
    loss_type: str = "sigmoid",
    label_smoothing: float = 0.0,
    f_divergence_type: str = "reverse_kl",
    chosen_lengths: Int[Array, " batch"] | None = None,
    rejected_lengths: Int[Array, " batch"] | None = None,
    example_mask: Bool[Array, " batch"] | None = None,
    f_alpha_divergence_coef: float = 0.5,
    discopop_tau: float = 0.05,
) -> PairLosses:
    """Computes the DPO loss of each pair (Rafailov et al. 2023), or one of its variants.

    With `h = log(policy / reference)`, the default is `-log sigmoid(beta * (h_chosen - h_rejected))`. An option that
    `loss_type` would ignore raises `ValueError`.

    Args:
        chosen_logps: Each chosen answer's log-probability under the policy, summed over its tokens.
        rejected_logps: The same for each rejected answer.
        ref_chosen_logps: The same for each chosen answer under the reference.
        ref_rejected_logps: The same for each rejected answer under the reference.
        beta: How strongly the policy is held to the reference.
        loss_type: The variant, under TRL's name.
        label_smoothing: The share of pairs that are taken to be labelled the wrong way round, below 0.5.
        f_divergence_type: `reverse_kl`, `forward_kl`, `js_divergence` or `alpha_divergence`.
        chosen_lengths: The tokens in each chosen answer, which `ipo` and `sigmoid_norm` need.
        rejected_lengths: The tokens in each rejected answer.
        example_mask: False at pairs that do not count. They have loss 0 and no effect on the others.
        f_alpha_divergence_coef: The alpha of `alpha_divergence`.
        discopop_tau: The temperature of `discopop`'s gate.

    Returns:
        The loss of each pair, in float32. `aot` and `aot_unpaired` sort the batch, so only their sum has a meaning.

    >>> logps = jnp.array([-3.0])
    >>> round(float(dpo_loss(logps, logps, logps, logps)[0]), 4)
    0.6931
    """
    variant = check_dpo_options(loss_type, beta, label_smoothing, f_divergence_type)
    for name, value, default, is_read in [
        ("f_alpha_divergence_coef", f_alpha_divergence_coef, 0.5, f_divergence_type == "alpha_divergence"),
        ("discopop_tau", discopop_tau, 0.05, loss_type == "discopop"),
    ]:
        if isinstance(value, Real) and value != default and not is_read:
            raise ValueError(f"{name} has no effect with this loss_type and f_divergence_type: leave it out.")
    require_positive(discopop_tau=discopop_tau)
    if variant.uses_lengths and (chosen_lengths is None or rejected_lengths is None):
        raise ValueError(f"loss_type={loss_type!r} divides by length: pass chosen_lengths and rejected_lengths.")
    arrays = chosen_logps, rejected_logps, ref_chosen_logps, ref_rejected_logps
    require_one_value_per("pair", *arrays, chosen_lengths, rejected_lengths, example_mask)

    shape = jnp.shape(chosen_logps)
    mask = jnp.ones(shape, bool) if example_mask is None else jnp.asarray(example_mask, bool)
    policy, reference = jnp.where(mask, widen(jnp.stack(arrays)), 0.0).reshape(2, 2, -1)
    scores = DIVERGENCES[f_divergence_type](policy - reference, f_alpha_divergence_coef)
    if variant.uses_lengths:
        scores /= jnp.maximum(jnp.array([chosen_lengths, rejected_lengths]).reshape(2, -1), 1)
    terms = _Terms(policy, reference, scores[0] - scores[1], mask.reshape(-1), beta, label_smoothing, discopop_tau)
    return jnp.where(mask, variant.formula(terms).reshape(shape), 0.0)


class _Terms(NamedTuple):
    """What the variants compute their losses from."""

    policy: Pairs
    reference: Pairs
    margin: Float[Array, " batch"]
    mask: Bool[Array, " batch"]
    beta: float
    smoothing: float
    tau: float

    @property
    def logit(self) -> Float[Array, " batch"]:
        """The log-odds that the chosen answer wins."""
        return self.beta * self.margin

    @property
    def rewards(self) -> Pairs:
        return self.beta * (self.policy - self.reference)


def _sigmoid(t: _Terms) -> PairLosses:
    return logistic(t.logit, t.smoothing)


def _hinge(t: _Terms) -> PairLosses:
    return relu(1 - t.logit)


def _ipo(t: _Terms) -> PairLosses:
    return (t.margin - 0.5 / t.beta) ** 2


def _exo_pair(t: _Terms) -> PairLosses:
    """KL from the model's preference to the smoothed label."""
    win, lose = log_sigmoid(t.logit), log_sigmoid(-t.logit)
    return jnp.exp(win) * (win - jnp.log1p(-t.smoothing)) + jnp.exp(lose) * (lose - jnp.log(t.smoothing))


def _nca_pair(t: _Terms) -> PairLosses:
    return -log_sigmoid(t.rewards[0]) - log_sigmoid(-t.rewards).mean(0)


def _robust(t: _Terms) -> PairLosses:
    """The logistic loss, corrected to be unbiased when a share `smoothing` of the labels is flipped."""
    return (t.smoothing * log_sigmoid(-t.logit) - (1 - t.smoothing) * log_sigmoid(t.logit)) / (1 - 2 * t.smoothing)


def _bco_pair(t: _Terms) -> PairLosses:
    return -log_sigmoid(t.rewards[0]) - log_sigmoid(-t.rewards[1])


def _sppo_hard(t: _Terms) -> PairLosses:
    return ((t.rewards[0] - 0.5) ** 2 + (t.rewards[1] + 0.5) ** 2) / t.beta**2


def _quantile_gaps(upper: Array, lower: Array, mask: Bool[Array, " batch"]) -> Float[Array, " batch"]:
    """The n-th smallest of `upper` less the n-th smallest of `lower`, at the n-th unmasked place."""
    rank = jnp.maximum(jnp.cumsum(mask) - 1, 0)
    upper, lower = (jnp.where(mask, jnp.sort(jnp.where(mask, x, jnp.inf))[rank], 0.0) for x in (upper, lower))
    return upper - lower


def _aot(t: _Terms) -> PairLosses:
    gaps = _quantile_gaps(t.policy[0] - t.policy[1], t.reference[0] - t.reference[1], t.mask)
    return logistic(t.beta * gaps, t.smoothing)


def _aot_unpaired(t: _Terms) -> PairLosses:
    return logistic(_quantile_gaps(t.rewards[0], t.rewards[1], t.mask), t.smoothing)


def _apo_zero(t: _Terms) -> PairLosses:
    return sigmoid(-t.rewards[0]) + sigmoid(t.rewards[1])


def _apo_down(t: _Terms) -> PairLosses:
    return sigmoid(t.rewards[0]) + sigmoid(t.rewards[1] - t.rewards[0])


def _discopop(t: _Terms) -> PairLosses:
    gate = t.logit / t.tau
    # The gate goes inside the exponential, which would otherwise overflow just where the gate is 0.
    return -log_sigmoid(t.logit) * sigmoid(-gate) + jnp.exp(log_sigmoid(gate) - t.logit)


def _udpo(t: _Terms) -> PairLosses:
    odds = t.smoothing / (1 - t.smoothing)
    scale = (1 + odds**0.5) / (1 - odds**0.5)
    return -scale * jnp.logaddexp(log_sigmoid(t.logit), jnp.log(odds) + log_sigmoid(-t.logit))


@dataclass(frozen=True)
class Variant:
    """A loss, and which of the options it reads."""

    formula: Callable[[_Terms], PairLosses]
    uses_smoothing: bool = False
    uses_divergence: bool = True
    uses_lengths: bool = False
    sorts_batch: bool = False


VARIANTS = {
    "sigmoid": Variant(_sigmoid, uses_smoothing=True),
    "sigmoid_norm": Variant(_sigmoid, uses_smoothing=True, uses_lengths=True),
    "hinge": Variant(_hinge),
    "ipo": Variant(_ipo, uses_lengths=True),
    "exo_pair": Variant(_exo_pair, uses_smoothing=True),
    "robust": Variant(_robust, uses_smoothing=True),
    "discopop": Variant(_discopop),
    "udpo": Variant(_udpo, uses_smoothing=True),
    "nca_pair": Variant(_nca_pair, uses_divergence=False),
    "bco_pair": Variant(_bco_pair, uses_divergence=False),
    "sppo_hard": Variant(_sppo_hard, uses_divergence=False),
    "apo_zero": Variant(_apo_zero, uses_divergence=False),
    "apo_down": Variant(_apo_down, uses_divergence=False),
    "aot": Variant(_aot, uses_smoothing=True, uses_divergence=False, sorts_batch=True),
    "aot_unpaired": Variant(_aot_unpaired, uses_smoothing=True, uses_divergence=False, sorts_batch=True),
}


def _alpha_divergence(log_ratio: Pairs, alpha: float) -> Pairs:
    near_one = abs(alpha - 1) < 1e-6
    power = jnp.where(near_one, 1.0, alpha - 1)
    return jnp.where(near_one, log_ratio, jnp.expm1(jnp.minimum(power * log_ratio, LARGEST_EXPONENT)) / power)


# f'(policy / reference) of each f-divergence (Wang et al. 2023), as a function of the log-ratio.
DIVERGENCES: dict[str, Callable[[Pairs, float], Pairs]] = {
    "reverse_kl": lambda log_ratio, _: log_ratio,
    "forward_kl": lambda log_ratio, _: -jnp.expm1(capped_exponent(-log_ratio)),
    "js_divergence": lambda log_ratio, _: math.log(2) + log_sigmoid(log_ratio),
    "alpha_divergence": _alpha_divergence,
}


def check_dpo_options(loss_type: str, beta: float, label_smoothing: float, f_divergence_type: str) -> Variant:
    """The variant named `loss_type`, if the options suit it. Traced numbers cannot be checked."""
    if loss_type not in VARIANTS:
        raise ValueError(f"Unknown loss_type {loss_type!r}. {suggest(loss_type, VARIANTS)}")
    if f_divergence_type not in DIVERGENCES:
        raise ValueError(f"Unknown f_divergence_type {f_divergence_type!r}. {suggest(f_divergence_type, DIVERGENCES)}")
    variant = VARIANTS[loss_type]
    if f_divergence_type != "reverse_kl" and not variant.uses_divergence:
        raise ValueError(f"loss_type {loss_type!r} is defined for reverse_kl only: leave f_divergence_type out.")
    require_positive(beta=beta)
    if isinstance(label_smoothing, Real):
        if not 0 <= label_smoothing < 0.5:
            raise ValueError(f"label_smoothing must be at least 0 and below 0.5, but is {label_smoothing}.")
        if label_smoothing and not variant.uses_smoothing:
            raise ValueError(f"loss_type {loss_type!r} has no label smoothing: leave label_smoothing out.")
        if not label_smoothing and loss_type == "exo_pair":
            raise ValueError("loss_type 'exo_pair' is infinite without label_smoothing: set it, for example to 0.001.")
    return variant
