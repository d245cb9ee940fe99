"""Learning to write each source's target."""

from collections.abc import Sequence
from functools import partial

from jax.sharding import Mesh

from jaxrl.collate.seq2seq import Seq2SeqRows
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.example import Example
from jaxrl.data.records.record import Record
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.text.drafts import Draft
from jaxrl.losses.weighted import masked_sum
from jaxrl.models.base import Params
from jaxrl.models.seq2seq.model import EncoderDecoder
from jaxrl.objectives.base import Objective
from jaxrl.objectives.batches import Context, Losses, Microbatch
from jaxrl.objectives.feed import Feed
from jaxrl.objectives.formats.encoder_decoder import EncoderDecoderFormat
from jaxrl.objectives.seq2seq.config import Seq2SeqConfig
from jaxrl.objectives.seq2seq.feed import PredictionFeed
from jaxrl.ops.masking import IGNORE


class Seq2Seq(Objective[Seq2SeqConfig, EncoderDecoderFormat]):
    model_class = EncoderDecoder
    record_kind = "seq2seq"

    def make_format(self) -> EncoderDecoderFormat:
        return EncoderDecoderFormat(self.setup, ["target"])

    def encode(self, record: Record) -> Draft:
        return self.format.encoder.pair(record)

    def term_weights(self, examples: Sequence[Example]) -> dict[str, float]:
        return {"tokens": sum(len(example.trained) for example in examples)}

    def make_feed(self, mesh: Mesh, shape: MicrobatchShape, datasets: Sequence[Dataset]) -> Feed:
        if not self.config.predict_with_generate:
            return super().make_feed(mesh, shape, datasets)
        collate = partial(self.collate, shape=shape)
        return PredictionFeed(collate, self.format, self.config.generation_config, mesh, shape)

    def loss(self, params: Params, microbatch: Microbatch[Seq2SeqRows], context: Context) -> Losses:
        model, dropout_key = self.format.model, None if self.config.disable_dropout else context.dropout_key
        hidden, labels = self.format.forward(params, microbatch.rows, dropout_key)
        scores, trained = model.score(params, hidden, labels), labels != IGNORE
        losses, metrics = -scores.logps, {"entropy": scores.entropy, "mean_token_accuracy": scores.is_top}
        if smoothing := self.config.label_smoothing:
            metrics["nll_loss"] = losses
            losses = losses + smoothing * model.lead_over_mean(params, hidden, labels)
        return Losses(
            {"tokens": masked_sum(losses, trained)},
            {name: masked_sum(values, trained) for name, values in metrics.items()},
        )
