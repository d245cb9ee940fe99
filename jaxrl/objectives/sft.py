"""Supervised fine-tuning."""

from collections.abc import Sequence
from typing import Literal

from jaxrl.collate.rows import Packed, decoder_rows
from jaxrl.data.example import Example
from jaxrl.data.records.record import Record
from jaxrl.data.text.drafts import Draft
from jaxrl.losses.weighted import masked_sum
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.base import Objective
from jaxrl.objectives.batches import Context, Losses, Microbatch
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.objectives.formats.sequences import SequenceFormat, draft_sequence
from jaxrl.objectives.router import RouterKeys, router_sums
from jaxrl.ops.masking import IGNORE


class SFTConfig(RouterKeys, ObjectiveConfig):
    name: Literal["sft"]

    default_learning_rate = 2e-5
    long_name = "SFT"


class SFT(Objective[SFTConfig, SequenceFormat]):
    model_class = LanguageModel
    record_kind = "sft"

    def make_format(self) -> SequenceFormat:
        return SequenceFormat(self.setup)

    def encode(self, record: Record) -> Draft:
        return draft_sequence(self.format.encoder, record, "SFT")

    def term_weights(self, examples: Sequence[Example]) -> dict[str, float]:
        return {"tokens": sum(example.trained.sum() for example in examples)}

    def loss(self, params: Params, microbatch: Microbatch[Packed], context: Context) -> Losses:
        rows = decoder_rows(microbatch.rows)
        scores, routing = self.format.model.score_and_route(params, rows)
        trained = rows.targets != IGNORE
        metrics = {"entropy": scores.entropy, "mean_token_accuracy": scores.is_top}
        return Losses(
            {"tokens": masked_sum(-scores.logps, trained)},
            {name: masked_sum(values, trained) for name, values in metrics.items()},
            routing=router_sums(routing),
        )
