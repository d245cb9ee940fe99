"""What the objectives of an encoder-decoder have in common: their limits, their rows and their forward pass."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from jaxtyping import Array, Int, Key

from jaxrl.collate.rows import PADDING
from jaxrl.collate.seq2seq import Seq2SeqRows, seq2seq_inputs
from jaxrl.data.batching.order import in_batches
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.config import CuttingKeys, Seq2SeqKeys
from jaxrl.data.example import Example
from jaxrl.data.seq2seq.encoding import Seq2SeqEncoder
from jaxrl.data.seq2seq.padding import longest, narrowest, pad_rows, widest_first
from jaxrl.errors import UserError
from jaxrl.models.base import Params
from jaxrl.models.seq2seq.model import EncoderDecoder
from jaxrl.models.seq2seq.transformer import Hidden
from jaxrl.objectives.base import Batch, BatchStats, C, Microbatch, Objective


class EncoderDecoderObjective(Objective[C]):
    """An example takes one row of the encoder, and one row of the decoder for each of its answers."""

    model_class = EncoderDecoder

    def __post_init__(self) -> None:
        super().__post_init__()
        positions = self.model.spec.max_positions
        for key in ("max_source_length", "max_target_length"):
            if (limit := getattr(self.data, key)) > positions:
                raise UserError(
                    f"data.{key} is {limit}, but the model has {positions} positions. Set it to {positions} or less."
                )

    @property
    def data_keys(self) -> Sequence[str]:
        return [*Seq2SeqKeys.model_fields, *CuttingKeys.model_fields]

    @property
    def encoding_key(self) -> Any:
        return [self._encoder.source_frame, self._encoder.target_frame]

    @property
    def default_microbatch_size(self) -> int:
        # A microbatch is as wide as its longest row, so smaller ones fit the buckets better.
        return 4 if self.data.length_buckets else 8

    @property
    def fixed_row_length(self) -> int:
        return self.data.max_source_length + self.data.max_target_length

    def slots(self, example: Example) -> int:
        return sum(longest([example]))

    def positions(self, example: Example) -> int:
        return max(longest([example]))

    def encoder(self, now: datetime | None = None) -> Seq2SeqEncoder:
        return self._encoder

    def bucketed_batch(
        self, examples: Sequence[Example], grid: MicrobatchShape, shared: dict[str, Any], weights: Mapping[str, float]
    ) -> Batch:
        """The batch in microbatches of similar lengths, each padded to the narrowest bucket that holds it."""
        buckets, microbatches, slots = self.data.widths, [], 0
        for numbers in in_batches(widest_first(buckets, examples), grid.rows):
            widths = narrowest(buckets, [examples[number] for number in numbers])
            own = [numbers[row] if row < len(numbers) else PADDING for row in grid.local_rows]
            microbatches.append(Microbatch(pad_rows(examples, own, widths), shared))
            slots += grid.rows * (widths.source + len(examples[0].answers) * widths.target)
        return Batch(microbatches, weights, self.measure(examples, slots))

    def measure(self, examples: Sequence[Example], slots: int) -> BatchStats:
        tokens = sum(len(example.prompt) + len(answer) for example in examples for answer in example.answers)
        flops = sum(self.model.forward_flops(len(x.prompt), list(map(len, x.answers))) for x in examples)
        return BatchStats(tokens, sum(map(len, examples)), slots, flops)

    def read(
        self, params: Params, rows: Seq2SeqRows, dropout_key: Key[Array, ""] | None = None
    ) -> tuple[Hidden, Int[Array, "rows answers length"]]:
        """The decoder's final hidden states, and the labels that they are to predict."""
        batch = seq2seq_inputs(rows, self.model.spec.pad_id, self.model.spec.start_id)
        return self.model.forward(params, batch, dropout_key), batch["labels"]

    @cached_property
    def _encoder(self) -> Seq2SeqEncoder:
        return Seq2SeqEncoder(self.pretrained.tokenizer, self.data)
