"""The one row format of every decoder objective.

The host lays examples end to end, each as its prompt followed by its answers. Here each slot is turned
into the prediction of the token that it holds, so its input is the token before that one:

    holds    P0  P1  P2  A0  A1  B0  B1  pad
    input    .   P0  P1  P2  A0  P2  B0  .
    position 0   0   1   2   3   2   3   0
    until    1   7   7   5   5   7   7   8
    copies   0   2   2   1   1   1   1   0

The prompt's last token opens each answer, so no slot has two targets. Key `k` is visible to the queries
`k <= q < until[k]`: an answer sees its prompt and itself, and an idle slot (`.`) only itself.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl.ops.masking import IGNORE

T = TypeVar("T")

PADDING = -1
"""The example number of a slot that holds no token."""
PROMPT = -1
"""The answer number of a prompt's token."""
TEXT = -1
"""The source of a token that is not part of an image."""
NEWLINE = -2
"""The source of the token that ends a line of an image in LLaVA-NeXT."""


class ImageInputs(NamedTuple):
    """The images of some rows, cut into square tiles. They have at most one of `pixels` and `features`."""

    sources: Int[Array, "rows length"]
    """Which of its row's image embeddings each token takes, or `TEXT` or `NEWLINE`."""
    filled: Int[Array, " rows"]
    """How many of a row's tiles are real. The others cost no work."""
    pixels: Float[Array, "rows tiles 3 side side"] | None = None
    features: Float[Array, "rows tiles patches width"] | None = None
    """What the vision tower made of the pixels."""
    places: Int[Array, "rows tiles 4"] | None = None
    """If a tile is one token: its row and column in its image, and that image's rows and columns. 0 if empty."""


def map_image_inputs(change: Callable[[ImageInputs], ImageInputs], rows: T) -> T:
    """`rows`, a tree of arrays, with the image inputs anywhere in it changed."""
    return jax.tree.map(
        lambda x: change(x) if isinstance(x, ImageInputs) else x, rows, is_leaf=lambda x: isinstance(x, ImageInputs)
    )


class Packed(NamedTuple):
    """Rows as the host lays them out."""

    tokens: Int[Array, "rows length"]
    example: Int[Array, "rows length"]
    """Which example of the global batch a token belongs to, or `PADDING`."""
    answer: Int[Array, "rows length"]
    """Which of the example's answers a token belongs to, or `PROMPT`."""
    trained: Bool[Array, "rows length"]
    image_inputs: ImageInputs | None = None
    extras: Mapping[str, Shaped[Array, "rows length ..."]] | None = None
    """The examples' `token_extras`, with 0 for padding."""


class DecoderInputs(NamedTuple):
    """Rows as a decoder takes them."""

    input_ids: Int[Array, "rows length"]
    positions: Int[Array, "rows length"]
    until: Int[Array, "rows length"]
    targets: Int[Array, "rows length"]
    image_inputs: ImageInputs | None = None
    copies: Int[Array, "rows length"] | None = None
    """How many sequences hold each input: 0 for an idle slot, and in a prompt the number of its answers."""


def decoder_rows(packed: Packed, is_shifted: bool = True) -> DecoderInputs:
    """Inputs, positions, visibility and targets of packed rows.

    A reward model predicts no token, so its rows are not shifted: a slot's input is the token that it holds, and an
    example needs no prompt.

    >>> tokens, answer = jnp.array([[1, 2, 3, 4, 5, 6, 7]]), jnp.array([[-1, -1, -1, 0, 0, 1, 1]])
    >>> rows = decoder_rows(Packed(tokens, jnp.zeros_like(tokens), answer, answer >= 0))
    >>> rows.input_ids.tolist(), rows.positions.tolist(), rows.until.tolist()
    ([[0, 1, 2, 3, 4, 3, 6]], [[0, 0, 1, 2, 3, 2, 3]], [[1, 7, 7, 5, 5, 7, 7]])
    >>> rows = decoder_rows(Packed(tokens, jnp.zeros_like(tokens), answer, answer >= 0), is_shifted=False)
    >>> rows.input_ids.tolist(), rows.positions.tolist(), rows.until.tolist()
    ([[1, 2, 3, 4, 5, 6, 7]], [[0, 1, 2, 3, 4, 3, 4]], [[7, 7, 7, 5, 5, 7, 7]])
    """
    length = packed.tokens.shape[1]
    slot = jnp.arange(length)
    opens_example = (slot == 0) | (packed.example != jnp.roll(packed.example, 1, axis=1))
    opens_part = opens_example | (packed.answer != jnp.roll(packed.answer, 1, axis=1))
    in_prompt = packed.answer == PROMPT
    idle = (opens_example & is_shifted) | (packed.example == PADDING)

    def latest(flags: Bool[Array, "rows length"]) -> Int[Array, "rows length"]:
        return lax.cummax(jnp.where(flags, slot, 0), axis=1)

    def following(flags: Bool[Array, "rows length"]) -> Int[Array, "rows length"]:
        upcoming = jnp.roll(jnp.where(flags & (slot > 0), slot, length), -1, axis=1)
        return lax.cummin(upcoming, axis=1, reverse=True)

    prompt_end = latest(in_prompt)
    offset = jnp.where(in_prompt, -1, slot - latest(opens_part))
    if is_shifted:
        source, positions = jnp.where(opens_part, prompt_end, slot - 1), prompt_end - latest(opens_example) + offset
    else:
        start = latest(opens_example)
        prompt_length = jnp.where(jnp.take_along_axis(in_prompt, start, axis=1), prompt_end + 1 - start, 0)
        source, positions = jnp.broadcast_to(slot, offset.shape), prompt_length + offset
    until = jnp.where(in_prompt, following(opens_example), following(opens_part))
    answers = jnp.cumsum(opens_part & ~in_prompt, axis=1)
    answers_ahead = jnp.take_along_axis(answers, until - 1, axis=1) - answers

    def shifted(values: Int[Array, "rows length"], blank: int) -> Int[Array, "rows length"]:
        return jnp.where(idle, blank, jnp.take_along_axis(values, source, axis=1))

    image_inputs = packed.image_inputs
    if image_inputs is not None:
        image_inputs = image_inputs._replace(sources=shifted(image_inputs.sources, TEXT))
    return DecoderInputs(
        input_ids=shifted(packed.tokens, 0),
        positions=jnp.where(idle, 0, positions),
        until=jnp.where(idle, slot + 1, until),
        targets=jnp.where(packed.trained & ~idle, packed.tokens, IGNORE),
        image_inputs=image_inputs,
        copies=jnp.where(idle, 0, jnp.where(in_prompt, jnp.maximum(answers_ahead, 1), 1)),
    )


def sum_by_answer(
    values: Shaped[Array, "rows length"], packed: Packed, examples: int, answers: int
) -> Shaped[Array, "examples answers"]:
    """Adds up `values` over the trained tokens of each answer."""
    bins = jnp.where(packed.trained, packed.example * answers + packed.answer, examples * answers)
    return jnp.zeros(examples * answers, values.dtype).at[bins].add(values, mode="drop").reshape(examples, answers)


def by_answer(
    values: Shaped[Array, "rows length"], packed: Packed, answers: int, width: int
) -> Shaped[Array, "lines width"]:
    """Moves the `values` of trained tokens to `[rows * answers, width]`, one answer to a line.

    A row may hold up to `answers` answers of up to `width` tokens. All other places are 0.
    """
    slot = jnp.arange(packed.tokens.shape[1])
    opens = packed.trained & (packed.answer != jnp.roll(packed.answer, 1, axis=1))
    line = jnp.where(packed.trained, jnp.cumsum(opens, axis=1) - 1, answers)
    column = slot - lax.cummax(jnp.where(opens, slot, 0), axis=1)
    blank = jnp.zeros((answers, width), values.dtype)
    # Row by row, so that nothing moves between devices.
    return jax.vmap(lambda x, *place: blank.at[place].set(x, mode="drop"))(values, line, column).reshape(-1, width)
