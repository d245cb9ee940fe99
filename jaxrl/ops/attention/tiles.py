"""Which tiles of the attention matrix need work, and in what order.

A block is a run of tokens, and a tile is a block of queries against a block of keys.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, DTypeLike, Int


class Visibility(NamedTuple):
    """Query `q` sees key `k` iff `since[k] <= q < until[k]` and `positions[k] > horizon[q]`.

    The rows lie end to end, so `k`, `q`, `since` and `until` count from the start of the first row.
    """

    until: Int[Array, "rows blocks block"]
    positions: Int[Array, "rows blocks block"]
    horizon: Int[Array, "rows blocks block"]
    since: Int[Array, "rows blocks block"] | None = None
    """None for causal attention, where it is `k`."""


class Tiles(NamedTuple):
    """A list of tiles. Its length has to be static, so it has room for every tile that could be live.

    It lives in the TPU's 1 MiB of scalar memory, where a row of 32k tokens takes 25 kB and one of 128k 395 kB.
    """

    query_block: Int[Array, " capacity"]
    key_block: Int[Array, " capacity"]
    needs_mask: Int[Array, " capacity"]


def list_tiles(visibility: Visibility, *, by_key: bool = False) -> tuple[Tiles, Int[Array, ""]]:
    """The tiles that may hold a visible pair, sorted by query block or by key block, and their count.

    The list is exact without a window. With one, it may keep an empty tile where segments meet in both blocks.
    """
    rows, blocks, _ = visibility.until.shape
    live = _any_visible(visibility)
    capacity = rows * blocks * (blocks + 1) // 2 if visibility.since is None else live.size
    if by_key:
        row, key, query = jnp.nonzero(live.mT, size=capacity)
    else:
        row, query, key = jnp.nonzero(live, size=capacity)
    needs_mask = ~_all_visible(visibility)[row, query, key]
    # Scalar memory holds 32-bit words.
    columns = (column.astype(jnp.int32) for column in (row * blocks + query, row * blocks + key, needs_mask))
    return Tiles(*columns), live.sum(dtype=jnp.int32)


def precision_for(dtype: DTypeLike) -> lax.Precision:
    """Of the products in a tile. By default an accelerator rounds float32 operands."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def _any_visible(visibility: Visibility) -> Bool[Array, "rows query_blocks key_blocks"]:
    until, positions, horizon, since = visibility
    index = jnp.arange(until.size).reshape(until.shape)
    limits = jnp.iinfo(jnp.int32)
    # Only tokens that reach the other block count. Otherwise the low positions of a document that starts
    # in the query block would keep all of the previous document inside the window.
    key_reaches = until[:, None] > index[:, :, None, :1]
    query_reached = index[:, :, None] < until.max(-1)[:, None, :, None]
    if since is not None:
        key_reaches &= since[:, None] <= index[:, :, None, -1:]
    newest_key = jnp.where(key_reaches, positions[:, None], limits.min).max(-1)
    widest_horizon = jnp.where(query_reached, horizon[:, :, None], limits.max).min(-1)
    # The diagonal is unconditional, since an output block that no tile visits would never be written.
    live = newest_key > widest_horizon
    return (jnp.tril(live) if since is None else live) | jnp.eye(until.shape[1], dtype=bool)


def _all_visible(visibility: Visibility) -> Bool[Array, "rows query_blocks key_blocks"]:
    until, positions, horizon, since = visibility
    index = jnp.arange(until.size).reshape(until.shape)
    in_reach = index[:, :, -1:] < until.min(-1)[:, None]
    in_window = positions.min(-1)[:, None] > horizon.max(-1)[:, :, None]
    if since is None:
        return jnp.tril(in_reach & in_window, k=-1)
    return in_reach & in_window & (since.max(-1)[:, None] <= index[:, :, :1])
