"""The compiled side of GRPO: groups in shared-prompt rows, to a loss and TRL's metrics."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float

from jaxrl.collate.rows import Packed, by_answer, decoder_rows
from jaxrl.losses.grpo import VARIANTS, PolicyTerms, grpo_loss, kl_to_reference, policy_terms, vespo_weight
from jaxrl.losses.weighted import Largest, Smallest, Statistic, masked_sum
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.base import Losses
from jaxrl.objectives.grpo.config import GRPOConfig

TERM = "policy"


class SampledRows(NamedTuple):
    packed: Packed
    advantages: Float[Array, "rows length"]
    sampler_logps: Float[Array, "rows length"]


def policy_loss(
    config: GRPOConfig,
    model: LanguageModel,
    params: Params,
    reference: Params | None,
    sampled: SampledRows,
    is_fresh: Bool[Array, ""],
    completions: int,
) -> Losses:
    """`is_fresh` says that `params` drew these samples. A row holds at most `completions` of them."""
    packed, rows = sampled.packed, decoder_rows(sampled.packed)

    def lines(values: Array) -> Array:
        return by_answer(values, packed, min(completions, values.shape[1]), config.max_completion_length)

    ref_logps = None if reference is None else lines(model.score(reference, rows, config.temperature).logps)
    scores = model.score(params, rows, config.temperature)
    logps, mask, advantages = lines(scores.logps), lines(packed.trained), lines(sampled.advantages)[:, 0]
    # The first ratio is exactly 1, whatever rounding parts the sampler from the trainer.
    old_logps = jnp.where(is_fresh, stop_gradient(logps), lines(sampled.sampler_logps))
    loss = grpo_loss(
        logps,
        old_logps,
        advantages,
        mask,
        ref_logps=ref_logps,
        example_mask=mask.any(1),
        **config.model_dump(include={"beta", "epsilon", "epsilon_high", "loss_type", "importance_sampling_level"}),
    )

    level = config.importance_sampling_level
    terms = policy_terms(logps, old_logps, advantages, mask, level, config.epsilon, config.epsilon_high)
    metrics = _clip_metrics(config.loss_type, terms) | {"entropy": masked_sum(scores.entropy, packed.trained)}
    drift = jnp.abs(scores.logps - sampled.sampler_logps)
    metrics["sampling/sampling_logp_difference/mean"] = masked_sum(drift, packed.trained & is_fresh)
    metrics["sampling/sampling_logp_difference/max"] = Largest(jnp.where(packed.trained & is_fresh, drift, 0.0).max())
    if ref_logps is not None:
        metrics["kl"] = masked_sum(kl_to_reference(terms, ref_logps), mask)
    return Losses({TERM: loss}, metrics)


def _clip_metrics(loss_type: str, t: PolicyTerms) -> dict[str, Statistic]:
    present = t.mask.any(1, keepdims=True)
    # A ratio for the whole sequence counts once.
    counted = present if t.ratio.shape[1] == 1 else t.mask
    if loss_type == "cispo":
        return {"cispo_clip_ratio": masked_sum((t.ratio > t.high) & (t.advantages > 0), counted)}
    if loss_type == "vespo":
        return {"vespo/phi_seq_mean": masked_sum(vespo_weight(t), present)}
    if not VARIANTS[loss_type].clips:
        return {}
    low, high = (t.ratio < 1 - t.low) & (t.advantages < 0), (t.ratio > 1 + t.high) & (t.advantages > 0)
    low_share, high_share = ((x & counted).sum(1) / jnp.maximum(counted.sum(1), 1) for x in (low, high))
    return {
        "clip_ratio/low_mean": masked_sum(low, counted),
        "clip_ratio/high_mean": masked_sum(high, counted),
        "clip_ratio/region_mean": masked_sum(low | high, counted),
        "clip_ratio/low_min": Smallest(jnp.where(present[:, 0], low_share, 1.0).min()),
        "clip_ratio/high_max": Largest(high_share.max()),
    }
