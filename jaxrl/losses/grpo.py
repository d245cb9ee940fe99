"""Group relative policy optimisation and its variants, under TRL's names."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.nn import sigmoid
from jaxtyping import Array, Bool, Float, Shaped

from jaxrl.errors import suggest
from jaxrl.losses.overflow import capped_exponent
from jaxrl.losses.weighted import WeightedSum, widen

Tokens = Float[Array, "*batch time"]
LEVELS = ("token", "sequence")
_WIDE_GAP = 10.0


def grpo_loss(
    logps: Tokens,
    old_logps: Tokens,
    advantages: Float[Array, "*batch"] | Tokens,
    mask: Shaped[Array, "*batch time"],
    *,
    ref_logps: Tokens | None = None,
    beta: float = 0.0,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    loss_type: str = "dapo",
    importance_sampling_level: str = "token",
    max_completion_length: int | None = None,
    example_mask: Shaped[Array, "*batch"] | None = None,
) -> WeightedSum:
    """Computes the policy-gradient loss of sampled completions. Only `logps` gets a gradient.

    With `r = exp(logps - old_logps)`, the default is `-min(r * A, clip(r, 1 - epsilon, 1 + epsilon_high) * A)`,
    averaged over all tokens (Yu et al. 2025). `r` stops growing at `exp(80)`, short of float32's limit.

    Args:
        logps: Each token's log-probability under the policy.
        old_logps: The same under the policy that drew it.
        advantages: `A`, for each completion or for each token.
        mask: True at the tokens that count.
        ref_logps: Each token's log-probability under the reference.
        beta: The weight of the KL to the reference.
        epsilon: How far `r` may fall below 1.
        epsilon_high: How far it may rise above 1; by default `epsilon`. For `cispo` it is the cap on `r` itself.
        loss_type: `dapo`, `bnpo`, `grpo`, `dr_grpo`, `luspo` or `cispo`, or `sapo` or `vespo`, which do not clip.
        importance_sampling_level: `token`, or `sequence` for the geometric mean of a completion's ratios.
        max_completion_length: What `dr_grpo` divides by; by default the arrays' width.
        example_mask: False at rows that are no completions. Any other row counts as one, even with no tokens.

    Returns:
        The loss as a sum and its weight. Take its `.mean()`.

    >>> logps = jnp.zeros((2, 3))
    >>> float(grpo_loss(logps, logps, jnp.array([1.0, -1.0]), jnp.array([[1, 0, 0], [1, 1, 1]])).mean())
    0.5
    """
    variant = check_grpo_options(loss_type, importance_sampling_level, epsilon_high)
    if ref_logps is None and not (isinstance(beta, Real) and beta == 0):
        raise ValueError("beta weighs the KL to a reference: pass ref_logps, or leave beta at 0.")
    shape = jnp.shape(logps)
    shapes = {jnp.shape(x) for x in (logps, old_logps, mask, ref_logps) if x is not None}
    if jnp.shape(advantages) != shape:
        shapes.add((*jnp.shape(advantages), shape[-1]))
    if example_mask is not None:
        shapes.add((*jnp.shape(example_mask), shape[-1]))
    if len(shapes) > 1:
        given = {"logps": logps, "old_logps": old_logps, "advantages": advantages, "mask": mask}
        optional = {"ref_logps": ref_logps, "example_mask": example_mask}
        found = ", ".join(f"{name} {jnp.shape(x)}" for name, x in (given | optional).items() if x is not None)
        raise ValueError(f"grpo_loss takes [N, T] arrays, and [N] or [N, T] advantages, but got {found}.")

    real = jnp.ones(shape[:-1], bool) if example_mask is None else jnp.asarray(example_mask, bool)
    mask = jnp.asarray(mask, bool) & real[..., None]
    terms = policy_terms(logps, old_logps, advantages, mask, importance_sampling_level, epsilon, epsilon_high)
    losses = variant.formula(terms)
    if ref_logps is not None:
        # A KL that has no weight is made 0, since it may be infinite.
        losses += beta * kl_to_reference(terms, jnp.where(beta == 0, terms.logps, ref_logps))

    sums, lengths = jnp.where(mask, losses, 0.0).sum(-1), mask.sum(-1)
    total = (sums / jnp.maximum(lengths, 1) if variant.averages_each else sums).sum()
    weight = variant.weight(real.sum(), lengths.sum(), max_completion_length or mask.shape[-1])
    return WeightedSum(total, jnp.asarray(weight, total.dtype))


class PolicyTerms(NamedTuple):
    """What the variants compute their losses from. All of these are finite at masked tokens."""

    logps: Tokens
    log_ratio: Tokens
    ratio: Float[Array, "*batch #time"]
    """The importance weight, of each token or of the whole sequence."""
    advantages: Float[Array, "*batch #time"]
    mask: Bool[Array, "*batch time"]
    low: float
    high: float


def policy_terms(
    logps: Tokens,
    old_logps: Tokens,
    advantages: Float[Array, "*batch"] | Tokens,
    mask: Bool[Array, "*batch time"],
    level: str,
    epsilon: float,
    epsilon_high: float | None,
) -> PolicyTerms:
    """Computes the importance ratios, and zeroes whatever lies at masked tokens."""
    # Masked before `exp`, where an overflow would put NaN into the gradient.
    logps = jnp.where(mask, widen(logps), 0.0)
    log_ratio = logps - jnp.where(mask, stop_gradient(widen(old_logps)), 0.0)
    mean = log_ratio.sum(-1, keepdims=True) / jnp.maximum(mask.sum(-1, keepdims=True), 1)
    advantages = stop_gradient(widen(advantages))
    if advantages.ndim == mask.ndim:
        advantages = jnp.where(mask, advantages, 0.0)
    else:
        advantages = jnp.where(mask.any(-1), advantages, 0.0)[..., None]
    ratio = jnp.exp(capped_exponent(log_ratio if level == "token" else mean))
    return PolicyTerms(
        logps, log_ratio, ratio, advantages, mask, epsilon, epsilon if epsilon_high is None else epsilon_high
    )


def kl_to_reference(t: PolicyTerms, ref_logps: Tokens) -> Tokens:
    """Schulman's k3 estimate, times the token's ratio, which makes its gradient unbiased too."""
    gap = jnp.where(t.mask, stop_gradient(widen(ref_logps)), 0.0) - t.logps
    ratio = jnp.exp(capped_exponent(t.log_ratio))
    is_wide = gap > _WIDE_GAP
    narrow_gap = jnp.where(is_wide, 0.0, gap)
    # `exp(gap) * ratio` does not depend on `logps`. As a product it overflows, and its gradient is all rounding.
    constant = jnp.exp(capped_exponent(stop_gradient(gap + t.log_ratio)))
    return jnp.where(is_wide, constant - (1 + gap) * ratio, (jnp.expm1(narrow_gap) - narrow_gap) * ratio)


def _clipped(t: PolicyTerms) -> Tokens:
    return -jnp.minimum(t.ratio * t.advantages, jnp.clip(t.ratio, 1 - t.low, 1 + t.high) * t.advantages)


def _cispo(t: PolicyTerms) -> Tokens:
    """Weighs each token's log-probability by its capped ratio, so that no token's gradient is clipped to 0."""
    return -stop_gradient(jnp.minimum(t.ratio, t.high)) * t.advantages * t.logps


def _sapo(t: PolicyTerms) -> Tokens:
    """A soft gate in place of the clip, which closes sooner on bad completions."""
    sharpness = jnp.where(t.advantages > 0, 1.0, 1.05)
    return -4 / sharpness * sigmoid(sharpness * (t.ratio - 1)) * t.advantages


def vespo_weight(t: PolicyTerms) -> Float[Array, "*batch #time"]:
    """`w**k * exp(rate * (1 - w))` of the whole sequence's ratio `w`."""
    log_w = jnp.clip(jnp.clip(t.log_ratio, -20, 20).sum(-1, keepdims=True), math.log(1e-8), 20)
    k, rate = jnp.where(t.advantages >= 0, 2.0, 3.0), jnp.where(t.advantages >= 0, 3.0, 2.0)
    return stop_gradient(jnp.exp(k * log_w - rate * jnp.expm1(log_w)))


def _vespo(t: PolicyTerms) -> Tokens:
    return -vespo_weight(t) * t.advantages * t.logps


@dataclass(frozen=True)
class Variant:
    """A loss for each token, and what their sum is divided by."""

    formula: Callable[[PolicyTerms], Tokens]
    per: Literal["token", "completion", "slot"]
    averages_each: bool = False
    """Whether a completion's tokens are averaged first."""

    @property
    def clips(self) -> bool:
        return self.formula is _clipped

    def weight(self, completions: int | Array, tokens: int | Array, width: int) -> int | Array:
        """What the sum of the losses is divided by, in a batch of these sizes."""
        return {"token": tokens, "completion": completions, "slot": completions * width}[self.per]


VARIANTS = {
    "dapo": Variant(_clipped, "token"),
    # TRL's bnpo averages within each microbatch. Over the whole batch, as here, it is dapo.
    "bnpo": Variant(_clipped, "token"),
    "grpo": Variant(_clipped, "completion", averages_each=True),
    "dr_grpo": Variant(_clipped, "slot"),
    "luspo": Variant(_clipped, "completion"),
    "cispo": Variant(_cispo, "token"),
    "sapo": Variant(_sapo, "completion", averages_each=True),
    "vespo": Variant(_vespo, "token"),
}


def check_grpo_options(loss_type: str, importance_sampling_level: str, epsilon_high: float | None) -> Variant:
    """The variant named `loss_type`, if the options suit it."""
    if loss_type not in VARIANTS:
        raise ValueError(f"Unknown loss_type {loss_type!r}. {suggest(loss_type, VARIANTS)}")
    if (level := importance_sampling_level) not in LEVELS:
        raise ValueError(f"Unknown importance_sampling_level {level!r}. {suggest(level, LEVELS)}")
    if loss_type == "cispo" and epsilon_high is None:
        raise ValueError("loss_type 'cispo' caps the ratio at epsilon_high: set it, for example to 5.")
    return VARIANTS[loss_type]
