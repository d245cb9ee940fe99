"""DPO for encoder-decoders. The encoder reads a prompt once, and one decoder pass scores both answers."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl.collate.rows import PADDING
from jaxrl.collate.seq2seq import Seq2SeqRows
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.example import Example
from jaxrl.data.records.pairs import read_pair
from jaxrl.data.records.record import Record
from jaxrl.data.seq2seq.encoding import Seq2SeqEncoder
from jaxrl.data.seq2seq.fields import plain_text
from jaxrl.data.text.drafts import Draft
from jaxrl.errors import UserError
from jaxrl.models.base import Params
from jaxrl.objectives.base import Batch, blank_example
from jaxrl.objectives.dpo.base import PreferenceObjective
from jaxrl.objectives.dpo.config import DPOConfig
from jaxrl.objectives.formats.encoder_decoder import EncoderDecoderObjective
from jaxrl.ops.output_head import TokenScores


class EncoderDecoderDPO(EncoderDecoderObjective[DPOConfig], PreferenceObjective):
    """It runs without dropout, so that the policy starts out equal to the reference."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.config.changed("layout"):
            raise UserError("objective.layout has no effect: an encoder-decoder reads each prompt once. Leave it out.")

    def encode(self, record: Record, encoder: Seq2SeqEncoder) -> Draft:
        encoder.refuse_unread_languages(record)
        prompt, answers = read_pair(record)
        parts = replace(record, fields={"prompt": prompt, **answers})

        def noted(example: Example) -> Example:
            if np.array_equal(example.answers[0], example.answers[1]):
                equal = answers["chosen"] == answers["rejected"] or not any(cut.part for cut in example.cuts)
                record.notes.add("the answers are equal" if equal else "the answers differ only after the cut")
            return example

        return encoder.texts(record, *(plain_text(parts, name) for name in parts.fields)).then(noted)

    def largest_example(self, row_length: int) -> Example:
        return blank_example(self.data.max_source_length, *[self.data.max_target_length] * 2)

    def collate(self, examples: Sequence[Example], grid: MicrobatchShape) -> Batch:
        return self.bucketed_batch(examples, grid, *self.about_pairs(examples))

    def score(self, params: Params, rows: Seq2SeqRows) -> tuple[TokenScores, Float[Array, "pairs 2"]]:
        assert rows.targets is not None
        scores = self.model.score(params, *self.read(params, rows))
        pairs = jnp.where(rows.ids == PADDING, self.batch_size, rows.ids)
        *sums, lengths = (
            jnp.zeros((self.batch_size, 2)).at[pairs].add(values.sum(-1, dtype=jnp.float32), mode="drop")
            for values in (*scores, rows.targets.mask)
        )
        return TokenScores(*sums), lengths
