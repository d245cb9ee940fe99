"""Examples with their images, as the rows that a decoder reads."""

from collections.abc import Sequence

import numpy as np

from jaxrl.collate.rows import Packed
from jaxrl.data.batching.packing import RowMembers, fill_rows
from jaxrl.data.example import Example
from jaxrl.data.images.reader import ImageReader
from jaxrl.inference.engine.engine import GroupKeys, Request
from jaxrl.inference.engine.programs import PromptRows


def packed_rows(
    examples: Sequence[Example],
    rows: list[RowMembers],
    width: int,
    images: ImageReader | None,
    tiles: int,
    *,
    decode: bool = True,
) -> Packed:
    """`fill_rows` with the inputs of up to `tiles` tiles a row. Without `decode`, those hold no pixels."""
    packed = fill_rows(examples, rows, width)
    if not (images and tiles):
        return packed
    members = [[examples[number] for number in row] for row in rows]
    return packed._replace(image_inputs=images.image_inputs(members, np.asarray(packed.tokens), tiles, decode=decode))


def prompt_rows(
    prompts: Sequence[Example], rows: Sequence[int], width: int, images: ImageReader | None, tiles: int
) -> PromptRows:
    """Those `rows` of the arrays that hold one of `prompts` in each row, and then filler."""
    members = [prompts[row : row + 1] for row in rows]
    tokens, lengths = np.zeros((len(rows), width), np.int32), np.zeros(len(rows), np.int32)
    for row, member in enumerate(members):
        for example in member:
            lengths[row] = len(example.prompt)
            tokens[row, : lengths[row]] = example.prompt
    return PromptRows(tokens, lengths, images.image_inputs(members, tokens, tiles) if images and tiles else None)


def request_for(
    number: int, prompt: Example, members: Sequence[int], keys: GroupKeys, images: ImageReader | None
) -> Request:
    """What the engine is to draw after the `number`-th prompt."""
    return Request(number, len(prompt.prompt), members, keys, images.position_shift(prompt.images) if images else 0)
