"""An encoder-decoder's rows: an example takes one of the encoder, and one of the decoder for each of its answers."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Array, Int, Key

from jaxrl.collate.rows import PADDING
from jaxrl.collate.seq2seq import Seq2SeqRows, seq2seq_inputs
from jaxrl.data.batching.order import in_batches
from jaxrl.data.batching.packing import MicrobatchShape, round_up, stack_extras
from jaxrl.data.config import CuttingKeys, Seq2SeqKeys
from jaxrl.data.example import Example
from jaxrl.data.seq2seq.encoding import Seq2SeqEncoder
from jaxrl.data.seq2seq.padding import longest, narrowest, pad_rows, widest_first
from jaxrl.errors import UserError
from jaxrl.models.base import Params
from jaxrl.models.seq2seq.model import EncoderDecoder
from jaxrl.models.seq2seq.transformer import Hidden
from jaxrl.objectives.batches import BatchStats, Microbatch
from jaxrl.objectives.display.encoder_decoder import show_seq2seq_row
from jaxrl.objectives.display.lengths import Lengths
from jaxrl.objectives.display.shown import Histogram, Row
from jaxrl.objectives.display.spelling import Member, single_rows
from jaxrl.objectives.formats.base import Layout, RowFormat, blank_example
from jaxrl.objectives.setup import Setup

_BUCKET_PERCENTILES = 50, 80, 95, 100
_BUCKET_MULTIPLE = 8


class EncoderDecoderFormat(RowFormat[EncoderDecoder, Seq2SeqRows]):
    def __init__(self, setup: Setup[EncoderDecoder], answer_names: Sequence[str]) -> None:
        super().__init__(setup)
        self.answer_names = answer_names
        positions = self.model.spec.max_positions
        for key in ("max_source_length", "max_target_length"):
            if (limit := getattr(self.data, key)) > positions:
                raise UserError(
                    f"data.{key} is {limit}, but the model has {positions} positions. Set it to {positions} or less."
                )

    @property
    def data_keys(self) -> Sequence[str]:
        return [*Seq2SeqKeys.model_fields, *CuttingKeys.model_fields]

    @cached_property
    def encoder(self) -> Seq2SeqEncoder:
        return Seq2SeqEncoder(self.setup.pretrained.tokenizer, self.data)

    @property
    def encoding_key(self) -> str:
        return repr([self.encoder.source_frame, self.encoder.target_frame])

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

    def largest_example(self, row_length: int) -> Example:
        return blank_example(self.data.max_source_length, *[self.data.max_target_length] * len(self.answer_names))

    def collate(
        self, examples: Sequence[Example], shape: MicrobatchShape
    ) -> tuple[list[Microbatch[Seq2SeqRows]], BatchStats]:
        """Makes microbatches of similar lengths, each padded to the narrowest bucket that holds it."""
        buckets, shared = self.data.widths, stack_extras(examples, self.setup.batch_size)
        microbatches, slots = [], 0
        for numbers in in_batches(widest_first(buckets, examples), shape.rows):
            widths = narrowest(buckets, [examples[number] for number in numbers])
            own = [numbers[row] if row < len(numbers) else PADDING for row in shape.local_rows]
            microbatches.append(Microbatch(pad_rows(examples, own, widths), shared))
            slots += shape.rows * (widths.source + len(self.answer_names) * widths.target)
        tokens = sum(len(example.prompt) + len(answer) for example in examples for answer in example.answers)
        flops = sum(self.model.forward_flops(len(x.prompt), list(map(len, x.answers))) for x in examples)
        return microbatches, BatchStats(tokens, sum(map(len, examples)), slots, flops)

    def blanks_like(self, rows: Seq2SeqRows, shape: MicrobatchShape) -> list[Seq2SeqRows]:
        example = blank_example(1, *[1] * len(self.answer_names))
        return [pad_rows([example], [PADDING] * len(rows.ids), widths) for widths in self.data.widths]

    def forward(
        self,
        params: Params,
        rows: Seq2SeqRows,
        dropout_key: Key[Array, ""] | None = None,
        model: EncoderDecoder | None = None,
    ) -> tuple[Hidden, Int[Array, "rows answers length"]]:
        """The decoder's final hidden states, and the labels that they are to predict. By default, the policy's."""
        model = model or self.model
        batch = seq2seq_inputs(rows, model.spec.pad_id, model.spec.start_id)
        return model.forward(params, batch, dropout_key), batch["labels"]

    def histograms(self, lengths: Lengths) -> list[Histogram]:
        positions, name = self.model.spec.max_positions, "longer answer" if len(self.answer_names) > 1 else "target"
        return [
            lengths.against_limit("source", lengths.prompts, "max_source_length", positions),
            lengths.against_limit(name, lengths.answers.max(1), "max_target_length", positions),
        ]

    def layouts(self, examples: Iterable[Example]) -> list[Layout]:
        layouts = [Layout("padded to the limits", {"data.length_buckets": []})]
        if self.data.length_buckets:
            layouts.append(Layout("the config's buckets", {}))
        suited = self._buckets_for(examples)
        if suited and suited != [list(bucket) for bucket in self.data.widths[:-1]]:
            layouts.append(Layout("buckets that suit the data", {"data.length_buckets": suited}))
        return layouts

    def _buckets_for(self, examples: Iterable[Example]) -> list[list[int]]:
        limits, lengths = self.data.widths[-1], [longest([example]) for example in examples]
        buckets = {
            tuple(min(round_up(int(x), _BUCKET_MULTIPLE), limit) for x, limit in zip(widths, limits, strict=True))
            for widths in np.percentile(lengths, _BUCKET_PERCENTILES, axis=0, method="inverted_cdf")
        }
        return [list(bucket) for bucket in sorted(buckets - {limits})]

    def _show(self, members: Sequence[Member], shape: MicrobatchShape, count: int) -> Iterator[list[Row]]:
        for microbatch in self.collate([member.example for member in members], shape)[0]:
            for rows in single_rows(microbatch.rows):
                yield show_seq2seq_row(self._speller, self.model.spec, rows, members, self.answer_names)
