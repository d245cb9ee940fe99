"""Supervised fine-tuning."""

from collections.abc import Sequence
from typing import Literal

from jaxrl.collate.rows import decoder_rows
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.config import SplittingKeys
from jaxrl.data.example import Example
from jaxrl.data.records.pairs import refuse_a_misnamed_prompt
from jaxrl.data.records.record import Record
from jaxrl.data.text.drafts import Draft
from jaxrl.data.text.encoding import Encoder
from jaxrl.errors import UserError
from jaxrl.losses.weighted import masked_sum
from jaxrl.models.base import Params
from jaxrl.objectives.base import Batch, Context, Losses, Microbatch, ObjectiveConfig, blank_example
from jaxrl.objectives.formats.decoder import DecoderObjective
from jaxrl.ops.masking import IGNORE


class SFTConfig(ObjectiveConfig):
    name: Literal["sft"]


class SFT(DecoderObjective[SFTConfig]):
    config_class = SFTConfig
    default_learning_rate = 2e-5
    record_kind = "sft"

    @property
    def data_keys(self) -> Sequence[str]:
        return [*super().data_keys, *SplittingKeys.model_fields]

    def encode(self, record: Record, encoder: Encoder) -> Draft:
        names = [name for name in ("completion", "messages", "text") if name in record.fields]
        if not names:
            raise UserError(
                f"{record.place}: SFT needs the fields 'prompt' and 'completion', or 'messages', or 'text', "
                f"but found {list(record.fields)}. Name the columns in data.columns, as in {{text: NAME}}."
            )
        name = next(filter(record.has, names), names[0])
        content = record.content(name)
        if name == "completion":
            return encoder.answers(record, record.content("prompt"), {name: content})
        if isinstance(content, str) != (name == "text"):
            raise record.error(name, "put plain text in 'text', and a list of messages in 'messages'.")
        refuse_a_misnamed_prompt(record, content, f"Put it into {name!r}, or use 'prompt' and 'completion'.")
        return encoder.text(record, content) if isinstance(content, str) else encoder.conversation(record, content)

    def largest_example(self, row_length: int) -> Example:
        return blank_example(1, min(self.data.max_length, row_length) - 1)

    def collate(self, examples: Sequence[Example], grid: MicrobatchShape) -> Batch:
        return self.packed_batch(examples, grid, {}, {"tokens": sum(example.trained.sum() for example in examples)})

    def loss(self, params: Params, microbatch: Microbatch, context: Context) -> Losses:
        rows = decoder_rows(microbatch.rows)
        scores, trained = self.model.score(params, rows), rows.targets != IGNORE
        metrics = {"entropy": scores.entropy, "mean_token_accuracy": scores.is_top}
        return Losses(
            {"tokens": masked_sum(-scores.logps, trained)},
            {name: masked_sum(values, trained) for name, values in metrics.items()},
        )
