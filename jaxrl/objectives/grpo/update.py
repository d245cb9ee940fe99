"""The compiled side of GRPO: groups in shared-prompt rows, to a loss and TRL's metrics."""

import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Shaped

from jaxrl.collate.rows import Packed, by_answer, decoder_rows
from jaxrl.errors import UserError
from jaxrl.losses.grpo import VARIANTS, PolicyTerms, grpo_loss, kl_to_reference, policy_terms, vespo_weight
from jaxrl.losses.weighted import Largest, Smallest, Statistic, masked_sum
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.batches import Losses, Microbatch
from jaxrl.objectives.custom_loss import Arrays, CustomLoss
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.format import ADVANTAGES, IS_FRESH, SAMPLER_LOGPS, SAMPLER_ROUTES
from jaxrl.objectives.router import router_sums

_POLICY, _ENTROPY = "policy", "entropy"


def term_weights(config: GRPOConfig, completions: int, tokens: int, share_of_tokens: float) -> dict[str, float]:
    """What each term of a step is divided by. `share_of_tokens` is the rollout's tokens, split as its prompts are."""
    # As in TRL, a token weighs the same in all steps of a rollout, except under bnpo.
    is_even = config.variant.per == "token" and config.loss_type != "bnpo"
    weight = share_of_tokens if is_even else config.variant.weight(completions, tokens, config.max_completion_length)
    return {_POLICY: float(weight)} | ({_ENTROPY: float(tokens)} if config.entropy_coef else {})


def load_custom_loss(config: GRPOConfig) -> CustomLoss | None:
    """The user's own loss, if the config names one, tried out on random completions."""
    if not config.custom_loss:
        return None
    loss = CustomLoss(config.custom_loss, config.beta, "token")
    if config.beta and not loss.takes("ref_logps"):
        raise UserError(
            f"objective.beta has no effect, since {config.custom_loss.name} does not take ref_logps. "
            "Add the KL to that function, or leave objective.beta out."
        )
    rng, shape = np.random.default_rng(0), (5, 7)

    def random_arrays() -> Arrays:
        logps, old_logps, ref_logps = rng.uniform(-1.1, -1, (3, *shape)).astype(np.float32)
        advantages = rng.normal(size=shape[0]).astype(np.float32)
        mask = np.arange(shape[1]) < rng.integers(2, shape[1], (shape[0], 1))
        arrays = {"logps": logps, "old_logps": old_logps, "advantages": advantages, "mask": mask}
        return arrays | {"ref_logps": ref_logps if config.beta else None}

    loss.try_out(random_arrays(), random_arrays(), trained=["logps"])
    return loss


def policy_loss(
    config: GRPOConfig,
    custom_loss: CustomLoss | None,
    model: LanguageModel,
    params: Params,
    reference: tuple[LanguageModel, Params] | None,
    microbatch: Microbatch[Packed],
    completions: int,
) -> Losses:
    """Computes the loss and TRL's metrics of rows that hold at most `completions` answers each."""
    packed, is_fresh = microbatch.rows, microbatch.shared[IS_FRESH]
    assert packed.extras
    rows, sampler_logps = decoder_rows(packed), packed.extras[SAMPLER_LOGPS]

    def by_completion(values: Shaped[Array, "rows length"]) -> Shaped[Array, "completions time"]:
        return by_answer(values, packed, min(completions, values.shape[1]), config.max_completion_length)

    ref_logps = None
    if reference:
        ref_model, ref_params = reference
        ref_logps = by_completion(ref_model.score(ref_params, rows, config.temperature).logps)
    scores, routing = model.score_and_route(params, rows, config.temperature)
    logps, mask = by_completion(scores.logps), by_completion(packed.trained)
    advantages = by_completion(packed.extras[ADVANTAGES])[:, 0]
    # The first ratio is exactly 1, whatever rounding parts the sampler from the trainer.
    old_logps = jnp.where(is_fresh, stop_gradient(logps), by_completion(sampler_logps))
    level = config.importance_sampling_level
    terms = policy_terms(logps, old_logps, advantages, mask, level, config.epsilon, config.epsilon_high)
    if custom_loss:
        # `terms.logps` is masked, so whatever the function makes of the padding stays out of the gradient.
        arrays = {"logps": terms.logps, "old_logps": old_logps, "advantages": advantages, "mask": mask}
        loss = masked_sum(custom_loss(logps.shape, arrays | {"ref_logps": ref_logps}), mask)
        metrics = {}
    else:
        options = config.model_dump(
            include={"beta", "epsilon", "epsilon_high", "loss_type", "importance_sampling_level"}
        )
        loss = grpo_loss(logps, old_logps, advantages, mask, ref_logps=ref_logps, example_mask=mask.any(1), **options)
        metrics = _clip_metrics(config.loss_type, terms)

    drift, is_compared = jnp.abs(scores.logps - sampler_logps), packed.trained & is_fresh
    metrics["entropy"] = masked_sum(scores.entropy, packed.trained)
    metrics["sampling/sampling_logp_difference/mean"] = masked_sum(drift, is_compared)
    metrics["sampling/sampling_logp_difference/max"] = Largest(jnp.where(is_compared, drift, -jnp.inf).max())
    if routing:
        differs = routing.fingerprints() != packed.extras[SAMPLER_ROUTES]
        metrics["sampling/routing_difference"] = masked_sum(differs.mean(-1), is_compared)
    if ref_logps is not None:
        metrics["kl"] = masked_sum(kl_to_reference(terms, ref_logps), mask)
    bonus = {_ENTROPY: masked_sum(-config.entropy_coef * scores.entropy, packed.trained)} if config.entropy_coef else {}
    return Losses({_POLICY: loss} | bonus, metrics, routing=router_sums(routing))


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
