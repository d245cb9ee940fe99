"""From the scores of a microbatch's pairs to the loss that the config names, and its metrics."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxrl.errors import UserError
from jaxrl.losses.dpo import dpo_loss
from jaxrl.losses.reference_free import cpo_loss, log_odds_ratio, per_token, simpo_loss
from jaxrl.losses.weighted import WeightedSum, masked_sum
from jaxrl.objectives.batches import Losses
from jaxrl.objectives.custom_loss import Arrays, CustomLoss
from jaxrl.objectives.dpo.config import SFT_TERM, DPOConfig
from jaxrl.ops.output_head import TokenScores

PerAnswer = Float[Array, "pairs 2"]
"""The arrays span the whole batch. The pairs of other microbatches have lengths of 0."""


def load_custom_losses(config: DPOConfig) -> dict[str, CustomLoss]:
    """The user's own losses by their names in `loss_type`, each tried out on random pairs."""
    losses = {name: CustomLoss(code, config.beta, "pair") for name, code in config.custom_losses.items()}
    rng, pairs = np.random.default_rng(0), 5

    def random_arrays() -> Arrays:
        logps, ref_logps = rng.uniform(-12, -8, (2, pairs, 2)).astype(np.float32)
        return _keywords(logps, ref_logps, rng.integers(2, 20, (pairs, 2)).astype(np.float32))

    for loss in losses.values():
        loss.try_out(random_arrays(), random_arrays(), trained=["chosen_logps", "rejected_logps"])
    reads_beta = any(name not in losses or losses[name].takes("beta") for name in config.pair_losses)
    if losses and config.changed("beta") and not reads_beta:
        raise UserError("objective.beta has no effect, since your loss does not take beta. Add it, or leave it out.")
    return losses


def preference_losses(
    config: DPOConfig,
    custom_losses: Mapping[str, CustomLoss],
    scores: TokenScores,
    lengths: PerAnswer,
    ref_logps: PerAnswer | None,
    prompt_nll: WeightedSum | None,
) -> Losses:
    """Averages preferences over pairs, and cross-entropies over tokens. ORPO's may include `prompt_nll`."""
    weights, present = config.weights, lengths[:, 0] > 0
    preference = jnp.zeros(len(lengths))
    for name in config.pair_losses:
        if name in custom_losses:
            assert ref_logps is not None
            # A pair of another microbatch has no length to divide by, and `where` keeps its NaN out of the gradient.
            logps = jnp.where(present[:, None], scores.logps, -1.0)
            losses = custom_losses[name](present.shape, _keywords(logps, ref_logps, jnp.maximum(lengths, 1)))
        else:
            losses = _preference(config, name, scores.logps, ref_logps, lengths)
        preference += weights[name] * losses
    terms = {"pairs": masked_sum(preference, present)}

    nll = WeightedSum(-scores.logps[:, 0].sum(), lengths[:, 0].sum())
    nll_weight = weights.get(SFT_TERM, 0.0) + weights.get("cpo", 0.0) * config.cpo_alpha
    nll_weight += weights.get("orpo", 0.0) if prompt_nll is None else 0.0
    terms["chosen_tokens"] = nll._replace(total=nll_weight * nll.total)
    if prompt_nll is not None:
        nll += prompt_nll
        terms["prompt_and_chosen_tokens"] = nll._replace(total=weights["orpo"] * nll.total)

    metrics = _metrics(config, scores, ref_logps, lengths)
    return Losses(terms, metrics | ({"nll_loss": nll} if weights.keys() & {"cpo", "orpo"} else {}))


def _keywords(logps: ArrayLike, ref_logps: ArrayLike, lengths: ArrayLike) -> Arrays:
    """Arrays of `[pairs, 2]`, under the names of `dpo_loss`'s arguments."""
    arrays = {"{}_logps": logps, "ref_{}_logps": ref_logps, "{}_lengths": lengths}
    return {
        name.format(side): jnp.asarray(array)[:, column]
        for name, array in arrays.items()
        for column, side in enumerate(("chosen", "rejected"))
    }


def _preference(
    config: DPOConfig, name: str, logps: PerAnswer, ref_logps: PerAnswer | None, lengths: PerAnswer
) -> Float[Array, " pairs"]:
    """One loss of the mixture, without the cross-entropy that ORPO and CPO add."""
    (chosen, rejected), (chosen_lengths, rejected_lengths) = logps.T, lengths.T
    beta, smoothing = config.beta, config.label_smoothing
    if name == "simpo":
        gamma = config.simpo_gamma
        return simpo_loss(*logps.T, *lengths.T, beta=beta, simpo_gamma=gamma, label_smoothing=smoothing)
    if name == "orpo":
        return -beta * jax.nn.log_sigmoid(log_odds_ratio(per_token(logps, lengths).T))
    if name == "cpo":
        return cpo_loss(chosen, rejected, beta=beta, cpo_alpha=0.0, label_smoothing=smoothing)
    assert ref_logps is not None
    return dpo_loss(
        chosen,
        rejected,
        *ref_logps.T,
        chosen_lengths=chosen_lengths,
        rejected_lengths=rejected_lengths,
        example_mask=chosen_lengths > 0,
        **config.options(name),
    )


def _metrics(
    config: DPOConfig, scores: TokenScores, ref_logps: PerAnswer | None, lengths: PerAnswer
) -> dict[str, WeightedSum]:
    # As in TRL, the losses that compare log-probabilities per token also report them so.
    logps = per_token(scores.logps, lengths) if ref_logps is None and config.pair_losses[0] != "cpo" else scores.logps
    rewards = config.beta * (logps if ref_logps is None else logps - ref_logps)
    per_pair = {
        "rewards/chosen": rewards[:, 0],
        "rewards/rejected": rewards[:, 1],
        "rewards/margins": rewards[:, 0] - rewards[:, 1],
        "rewards/accuracies": rewards[:, 0] > rewards[:, 1],
        "logps/chosen": logps[:, 0],
        "logps/rejected": logps[:, 1],
        "logps/accuracies": logps[:, 0] > logps[:, 1],
    }
    if "orpo" in config.loss_type:
        odds = log_odds_ratio(per_token(scores.logps, lengths).T)
        per_pair |= {"log_odds_chosen": odds, "log_odds_ratio": jax.nn.log_sigmoid(odds)}
    return {name: masked_sum(values, lengths[:, 0] > 0) for name, values in per_pair.items()} | {
        "logits/chosen": WeightedSum(scores.mean_logit[:, 0].sum(), lengths[:, 0].sum()),
        "logits/rejected": WeightedSum(scores.mean_logit[:, 1].sum(), lengths[:, 1].sum()),
        "mean_token_accuracy": WeightedSum(scores.is_top[:, 0].sum(), lengths[:, 0].sum()),
        "entropy": WeightedSum(scores.entropy.sum(), lengths.sum()),
    }
