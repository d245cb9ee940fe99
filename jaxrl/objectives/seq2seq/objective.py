"""Learning to write each source's target."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.example import Example
from jaxrl.data.records.record import Record
from jaxrl.data.seq2seq.encoding import Seq2SeqEncoder
from jaxrl.data.text.drafts import Draft
from jaxrl.inference.search.config import GenerationConfig
from jaxrl.losses.weighted import masked_sum
from jaxrl.models.base import Params
from jaxrl.objectives.base import Batch, Context, Losses, Microbatch, ObjectiveConfig, blank_example
from jaxrl.objectives.formats.encoder_decoder import EncoderDecoderObjective
from jaxrl.ops.masking import IGNORE


class Seq2SeqConfig(ObjectiveConfig):
    name: Literal["seq2seq"]
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """The share of each label that is spread evenly over the vocabulary."""
    disable_dropout: bool = False
    """Whether to train without the dropout that the model's `config.json` asks for."""
    predict_with_generate: bool = True
    """Whether an evaluation also generates, for BLEU, ROUGE and `predictions.jsonl`."""
    generation_config: GenerationConfig = GenerationConfig()
    """Changes to the model's own generation config, such as `{num_beams: 4}`. See seq2seq.md."""

    free_on_resume = ("predict_with_generate", *(f"generation_config.{key}" for key in GenerationConfig.model_fields))

    @model_validator(mode="after")
    def _generation_is_on(self) -> Self:
        self.refuse_unread({"generation_config": self.predict_with_generate}, "predict_with_generate=false")
        return self


class Seq2Seq(EncoderDecoderObjective[Seq2SeqConfig]):
    config_class = Seq2SeqConfig
    default_learning_rate = 5e-5
    record_kind = "seq2seq"

    def encode(self, record: Record, encoder: Seq2SeqEncoder) -> Draft:
        return encoder.pair(record)

    def largest_example(self, row_length: int) -> Example:
        return blank_example(self.data.max_source_length, self.data.max_target_length)

    def collate(self, examples: Sequence[Example], grid: MicrobatchShape) -> Batch:
        return self.bucketed_batch(examples, grid, {}, {"tokens": sum(len(example.trained) for example in examples)})

    def loss(self, params: Params, microbatch: Microbatch, context: Context) -> Losses:
        dropout_key = None if self.config.disable_dropout else context.dropout_key
        hidden, labels = self.read(params, microbatch.rows, dropout_key)
        scores, trained = self.model.score(params, hidden, labels), labels != IGNORE
        losses, metrics = -scores.logps, {"entropy": scores.entropy, "mean_token_accuracy": scores.is_top}
        if smoothing := self.config.label_smoothing:
            metrics["nll_loss"] = losses
            losses = losses + smoothing * self.model.lead_over_mean(params, hidden, labels)
        return Losses(
            {"tokens": masked_sum(losses, trained)},
            {name: masked_sum(values, trained) for name, values in metrics.items()},
        )
