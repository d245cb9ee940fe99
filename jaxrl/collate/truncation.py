"""Shortening prompts without losing the tokens that must stay."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from jaxrl.ops.explicit import accepts_explicit_sharding


class Truncated(NamedTuple):
    """Shortened rows, and whether each one kept all of its protected tokens."""

    ids: Int[Array, "*batch target_length"]
    mask: Shaped[Array, "*batch target_length"]
    fits: Bool[Array, "*batch"]


@accepts_explicit_sharding
def truncate_with_protected_tokens(
    ids: Int[Array, "*batch time"],
    mask: Shaped[Array, "*batch time"],
    target_length: int,
    protected_tokens: Sequence[int] | Int[Array, " protected"],
    *,
    pad_token_id: int = 0,
) -> Truncated:
    """Shortens each row to its protected tokens and the rightmost others, in their order.

    Args:
        ids: The tokens, padded on either side.
        mask: 0 at padding, which does not count, whatever its id.
        target_length: The length of the result.
        protected_tokens: The ids that are never dropped, such as an image's.
        pad_token_id: The token that pads the result.

    Returns:
        `ids` and `mask`, padded on the left, and `fits`, which is false where the protected tokens alone are too many.
        Such a row holds the rightmost of them, and no longer matches its images: drop it.

    >>> ids = jnp.array([[9, 9, 1, 2, 3, 0]])
    >>> [x.tolist() for x in truncate_with_protected_tokens(ids, ids > 0, 3, [9])]
    [[[9, 9, 3]], [[True, True, True]], [True]]
    """
    ids, mask = jnp.asarray(ids), jnp.asarray(mask)
    if ids.shape != mask.shape or not ids.ndim:
        raise ValueError(f"ids {ids.shape} and mask {mask.shape} must both be [batch, time].")
    if target_length < 1:
        raise ValueError(f"target_length must be at least 1, but is {target_length}.")

    def from_the_right(flags: Bool[Array, "*batch time"]) -> Int[Array, "*batch time"]:
        return jnp.flip(jnp.flip(flags, -1).cumsum(-1), -1)

    real = mask != 0
    protected = real & (ids[..., None] == jnp.asarray(protected_tokens, int).ravel()).any(-1)
    room = target_length - protected.sum(-1, keepdims=True)
    kept = protected | (real & (from_the_right(real & ~protected) <= room))

    # A stable sort moves the kept tokens to the right, in their order.
    spare = [(0, 0)] * (ids.ndim - 1) + [(target_length, 0)]
    ids, kept = jnp.pad(ids, spare), jnp.pad(kept, spare)
    order = jnp.argsort(kept, axis=-1, stable=True)[..., -target_length:]
    ids, kept = (jnp.take_along_axis(x, order, axis=-1) for x in (ids, kept))
    return Truncated(jnp.where(kept, ids, pad_token_id), kept.astype(mask.dtype), room[..., 0] >= 0)
