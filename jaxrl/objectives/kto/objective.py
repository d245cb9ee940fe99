"""KTO, which learns from answers that are only marked as good or bad."""

from collections.abc import Mapping, Sequence
from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.collate.rows import Packed, decoder_rows
from jaxrl.data.batching.order import Order
from jaxrl.data.example import Example
from jaxrl.data.records.labels import read_labelled
from jaxrl.data.records.record import Record
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.text.drafts import Draft
from jaxrl.errors import UserError
from jaxrl.losses.kto import kto_loss
from jaxrl.losses.weighted import WeightedSum, masked_sum
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.base import REFERENCE, AuxiliaryModel, ForwardPass, Objective
from jaxrl.objectives.batches import Context, Losses, Microbatch
from jaxrl.objectives.kto.config import KTOConfig
from jaxrl.objectives.kto.format import HAS_PARTNER, MISMATCHED, MISMATCHED_LOGPS, OWN, REFERENCE_LOGPS, UnpairedFormat
from jaxrl.objectives.kto.sequences import LABEL, labelled, second_halves
from jaxrl.objectives.reference import open_reference
from jaxrl.objectives.router import router_sums
from jaxrl.objectives.setup import Setup
from jaxrl.ops.output_head import TokenScores

_BALANCED = 1.0, 4 / 3
"""The range that the paper recommends for the good answers' total weight over the bad ones'."""
_SLACK = 1.05
_MOST_COUNTED = 50_000


class KTO(Objective[KTOConfig, UnpairedFormat]):
    model_class = LanguageModel
    record_kind = "unpaired"

    def __init__(self, config: KTOConfig, setup: Setup[LanguageModel]) -> None:
        super().__init__(config, setup)
        if config.estimates_kl and setup.batch_size == 1:
            raise UserError(
                "train.batch_size is 1, but the KL estimate of kto needs answers to other prompts of the batch. "
                "Raise it, which takes no more memory, or set objective.loss_type=apo_zero_unpaired."
            )
        self._reference_files, self._reference = open_reference(config.ref_model, setup)

    def make_format(self) -> UnpairedFormat:
        return UnpairedFormat(self.setup, self.config.estimates_kl)

    def encode(self, record: Record) -> Draft:
        prompt, answers, labels = read_labelled(record)
        return self.format.encoder.answers(record, prompt, answers)._replace(split=partial(labelled, labels=labels))

    def term_weights(self, examples: Sequence[Example]) -> dict[str, float]:
        return {"answers": len(examples)}

    def loss(self, params: Params, microbatch: Microbatch[Packed], context: Context) -> Losses:
        config, rows = self.config, microbatch.rows
        ref_logps, kl = self._reference_and_kl(microbatch, context)
        by_token, routing = self.format.model.score_and_route(params, decoder_rows(rows))
        *sums, lengths = (self.format.sums(values, rows)[:, OWN] for values in (*by_token, jnp.ones(rows.tokens.shape)))
        scores, labels, present = TokenScores(*sums), jnp.asarray(microbatch.shared[LABEL]), lengths > 0
        options = config.model_dump(include={"beta", "desirable_weight", "undesirable_weight"})
        losses = kto_loss(scores.logps, ref_logps, labels, kl, example_mask=present, **options)

        metrics = {"entropy": WeightedSum(scores.entropy.sum(), lengths.sum())}
        if config.estimates_kl:
            metrics["kl"] = masked_sum(kl, present)
        for side, is_on_it in [("chosen", present & labels), ("rejected", present & ~labels)]:
            metrics[f"rewards/{side}"] = masked_sum(config.beta * (scores.logps - ref_logps), is_on_it)
            metrics[f"logps/{side}"] = masked_sum(scores.logps, is_on_it)
            metrics[f"logits/{side}"] = WeightedSum(scores.mean_logit.sum(where=is_on_it), lengths.sum(where=is_on_it))
        return Losses({"answers": masked_sum(losses, present)}, metrics, routing=router_sums(routing))

    def auxiliary_models(self) -> dict[str, AuxiliaryModel]:
        precompute = self._own_reference_logps if self.config.precompute_ref_log_probs else None
        freed_by = None if self.config.estimates_kl else "objective.precompute_ref_log_probs=true"
        return {REFERENCE: AuxiliaryModel(self._reference_files, self._reference, precompute, freed_by)}

    def forward_passes(self) -> dict[str, ForwardPass]:
        if not self.config.estimates_kl:
            return {}
        shape = self.setup.batch_size, 2
        return {
            MISMATCHED_LOGPS: ForwardPass(partial(self._logps, self.format.model), shape),
            REFERENCE_LOGPS: ForwardPass(partial(self._logps, self._reference), shape, REFERENCE),
        }

    def data_warnings(self, train: Dataset) -> list[str]:
        warnings = [_imbalance(self.config, train)]
        if self.config.estimates_kl and self.setup.batch_size == 2 and second_halves(train).any():
            warnings.append(
                "train.batch_size counts answers, so a batch of 2 that holds a pair has only one prompt, and its KL "
                "estimate is 0. Raise train.batch_size."
            )
        return list(filter(None, warnings))

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        if not {"rewards/chosen", "rewards/rejected"} <= metrics.keys():
            return {}
        return {"rewards/margins": metrics["rewards/chosen"] - metrics["rewards/rejected"]}

    def _reference_and_kl(
        self, microbatch: Microbatch[Packed], context: Context
    ) -> tuple[Float[Array, " batch"], Float[Array, ""]]:
        """The reference's log-probability of each example's own answer, and the batch's KL estimate."""
        shared = {name: jnp.asarray(values) for name, values in microbatch.shared.items()}
        if self.config.estimates_kl:
            log_ratios = (shared[MISMATCHED_LOGPS] - shared[REFERENCE_LOGPS])[:, MISMATCHED]
            return shared[REFERENCE_LOGPS][:, OWN], masked_sum(log_ratios, shared[HAS_PARTNER]).mean().clip(min=0)
        if self.config.precompute_ref_log_probs:
            return shared[REFERENCE], jnp.zeros(())
        return self._own_reference_logps(context.auxiliary[REFERENCE], microbatch), jnp.zeros(())

    def _own_reference_logps(self, params: Params, microbatch: Microbatch[Packed]) -> Float[Array, " batch"]:
        return self._logps(self._reference, params, microbatch.rows)[:, OWN]

    def _logps(self, model: LanguageModel, params: Params, rows: Packed) -> Float[Array, "batch 2"]:
        return self.format.sums(model.score(params, decoder_rows(rows)).logps, rows)


def _imbalance(config: KTOConfig, train: Dataset) -> str | None:
    """A warning if one class outweighs the other. Of large data, a random sample is counted."""
    counted = sorted(Order(len(train.examples), _MOST_COUNTED, seed=0)[0])
    good = sum(bool(train.examples[index].extras[LABEL]) for index in counted)
    bad = len(counted) - good
    sample = f" in a sample of {len(counted):,}" if len(counted) < len(train.examples) else ""
    counts = f"{train.report.source} has {good:,} good and {bad:,} bad answers{sample}"
    if not (good and bad):
        return f"{counts}, so KTO can push only one way. Check the labels."
    (low, high), of_good, of_bad = _BALANCED, config.desirable_weight * good, config.undesirable_weight * bad
    if low / _SLACK * of_bad <= of_good <= high * _SLACK * of_bad:
        return None
    remedies = []
    if of_bad:
        remedies.append(f"objective.desirable_weight from {low * of_bad / good:.3g} to {high * of_bad / good:.3g}")
    if of_good:
        remedies.append(f"objective.undesirable_weight from {of_good / high / bad:.3g} to {of_good / low / bad:.3g}")
    return f"{counts}, which the weights leave out of balance. Set {', or else '.join(remedies)}."
