"""A stream's row in permutation language modelling, read back from the arrays that the model gets."""

import jax

from jaxrl.collate.permutation import PermutationBatch
from jaxrl.data.batching.streams import StreamRow
from jaxrl.objectives.display.masks import draw_mask
from jaxrl.objectives.display.shown import Entry, Kind, Part, Row
from jaxrl.objectives.display.spelling import Speller


def show_stream_row(
    speller: Speller, rows: StreamRow, batch: PermutationBatch, reuse_len: int, stream: int, place: str
) -> Row:
    """The one row of `rows`, with the targets and the order that `batch` drew for it."""
    drawn = {key: x[0] for key, x in jax.device_get(batch).items()}
    kinds: list[Kind] = ["trained" if is_target else "prompt" for is_target in drawn["target_mapping"].any(0)]
    tokens = speller.tokens(drawn["input_ids"], kinds)
    split = int((rows.segment_ids == 0).sum())
    parts = [Part("reused", tokens[:reuse_len]), Part("A", tokens[reuse_len:split]), Part("B", tokens[split:])]
    mask = draw_mask(
        "Each line is a token, and shows the tokens that it sees, memory aside. A target does not see itself.",
        kinds,
        lambda query, key: ~drawn["perm_mask"][query, key],
    )
    title = f"stream {stream + 1}, read backwards" if rows.is_reversed[0] else f"stream {stream + 1}"
    return Row(title, len(tokens), [Entry(f"from {place}", parts)], mask)
