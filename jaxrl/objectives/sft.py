"""Supervised fine-tuning."""

from collections.abc import Sequence
from typing import Literal

from jaxrl.collate.rows import Packed, decoder_rows
from jaxrl.data.example import Example
from jaxrl.data.records.pairs import refuse_a_misnamed_prompt
from jaxrl.data.records.record import Record
from jaxrl.data.text.drafts import Draft
from jaxrl.data.text.encoding import Encoder
from jaxrl.errors import UserError
from jaxrl.losses.weighted import masked_sum
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.base import Objective
from jaxrl.objectives.batches import Context, Losses, Microbatch
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.objectives.formats.decoder import SequenceFormat
from jaxrl.objectives.router import RouterKeys, router_sums
from jaxrl.ops.masking import IGNORE


class SFTConfig(RouterKeys, ObjectiveConfig):
    name: Literal["sft"]

    default_learning_rate = 2e-5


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


def draft_sequence(encoder: Encoder, record: Record, method: str) -> Draft:
    """Drafts a prompt with its completion, a conversation or a text. `method` names who needs them, for messages."""
    names = [name for name in ("completion", "messages", "text") if name in record.fields]
    if not names:
        raise UserError(
            f"{record.place}: {method} needs the fields 'prompt' and 'completion', or 'messages', or 'text', "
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
