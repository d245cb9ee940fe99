"""What images change about the order of a row's tokens."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int


def image_starts(is_image: Bool[Array, "rows length"]) -> Int[Array, "rows length"]:
    """The first query that sees each key, if an image's tokens see each other in both directions.

    >>> image_starts(jnp.array([[False, True, True, False]])).tolist()
    [[0, 1, 1, 3]]
    """
    continues = is_image & jnp.roll(is_image, 1, axis=1)
    return jax.lax.cummax(jnp.where(continues, 0, jnp.arange(is_image.shape[1])), axis=1)


def position_offsets(
    places: Int[Array, "rows length 4"], is_image: Bool[Array, "rows length"], until: Int[Array, "rows length"]
) -> Int[Array, "rows length 3"]:
    """What to add to a token's position for its time, height and width (M-RoPE: Wang et al. 2024, arXiv:2409.12191).

    An image's tokens count their row and column from where it starts, and it takes as many positions as its longer
    side. That shifts the tokens that see it, and so each answer goes on from its prompt.
    """
    row, column, rows, columns = jnp.unstack(jnp.where(is_image[..., None], places, 0), axis=-1)
    index = row * columns + column
    shift = jnp.where(index == rows * columns - 1, jnp.maximum(rows, columns) - rows * columns, 0)
    expired = jax.vmap(lambda shift, until: jnp.zeros_like(shift).at[until].add(shift, mode="drop"))(shift, until)
    so_far = jnp.cumsum(shift - expired, axis=1) - shift
    return jnp.stack([jnp.zeros_like(row), row, column], axis=-1) + (so_far - index)[..., None]


def shift_after(places: Int[np.ndarray, "tiles 4"]) -> int:
    """The offset of the tokens that follow one image."""
    return int(places[0, 2:].max()) - len(places)
