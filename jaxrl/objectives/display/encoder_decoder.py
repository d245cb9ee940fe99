"""An encoder-decoder's rows, read back from the arrays that the model gets."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxrl.collate.rows import PADDING
from jaxrl.collate.seq2seq import Seq2SeqRows, seq2seq_inputs
from jaxrl.models.seq2seq.spec import EncoderDecoderSpec
from jaxrl.objectives.display.masks import draw_mask
from jaxrl.objectives.display.shown import Entry, Part, Row, Token
from jaxrl.objectives.display.spelling import Member, Speller
from jaxrl.ops.masking import IGNORE

_seq2seq_inputs = jax.jit(seq2seq_inputs, static_argnums=(1, 2))


def show_seq2seq_row(
    speller: Speller, spec: EncoderDecoderSpec, rows: Seq2SeqRows, members: Sequence[Member], names: Sequence[str]
) -> list[Row]:
    """The one row of `rows`, or none if it is filler. `names` are those of its answers."""
    batch = {key: x[0] for key, x in jax.device_get(_seq2seq_inputs(rows, spec.pad_id, spec.start_id)).items()}
    if batch["ids"] == PADDING:
        return []
    example, place, _ = members[batch["ids"]]

    def padded(number: int, tokens: list[Token], width: int) -> list[Token]:
        padding = [Token("padding")] * (width - len(tokens))
        return speller.part(tokens + padding, [cut for cut in example.cuts if cut.part == number])

    source = batch["input_ids"][batch["attention_mask"] > 0]
    parts = [Part("source", padded(0, speller.tokens(source, ["prompt"] * len(source)), len(batch["input_ids"])))]
    owners = [0] * len(source)
    for number, (inputs, labels) in enumerate(zip(batch["decoder_input_ids"], batch["labels"], strict=True), 1):
        count = int((labels != IGNORE).sum())
        read = speller.tokens(inputs[:count], ["prompt"] * count)
        scored = speller.tokens(labels[:count], ["trained"] * count)
        tokens = [replace(token, input=read[at], position=at) for at, token in enumerate(scored)]
        parts.append(Part(names[number - 1], padded(number, tokens, len(labels)), beside_inputs=True))
        owners += [number] * count

    owner = np.array(owners)
    mask = draw_mask(
        "Every slot sees the whole source. A label's slot also sees the decoder's inputs up to its own.",
        ["trained" if number else "prompt" for number in owners],
        lambda query, key: (owner[key] == 0) | ((owner[key] == owner[query]) & (key <= query)),
    )
    return [Row("", batch["input_ids"].size + batch["labels"].size, [Entry(place, parts)], mask)]
