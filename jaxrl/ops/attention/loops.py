"""What the kernels compute, as XLA loops over the same tiles, for CPU and GPU."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrl.ops.attention.tiles import Visibility, list_tiles, precision_for
from jaxrl.ops.masking import MASKED
from jaxrl.ops.soft_cap import soft_cap_slope, soft_capped

HeadsFirst = Float[Array, "heads tokens dim"]
KVHeadsFirst = Float[Array, "kv_heads tokens dim"]
Blocks = Float[Array, "blocks kv_heads members dim"]
"""The queries of all heads that share a key head are the members of one matrix."""


class _Softmax(NamedTuple):
    """Over the tiles seen so far, relative to `peak`."""

    numerator: Blocks
    denominator: Blocks
    peak: Blocks


class _Grid:
    def __init__(
        self, q: HeadsFirst, k: KVHeadsFirst, v: KVHeadsFirst, visibility: Visibility, cap: float | None
    ) -> None:
        self.tiles, self.count = list_tiles(visibility)
        self.until, self.positions, self.horizon, self.since = jax.tree.map(lambda x: lax.collapse(x, 0, 2), visibility)
        self.kv_heads, self.cap = len(k), cap
        self.q, self.k, self.v = map(self.in_blocks, (q, k, v))

    def in_blocks(self, x: HeadsFirst) -> Blocks:
        by_block = x.reshape(len(x), *self.until.shape, -1).swapaxes(0, 1)
        return by_block.reshape(len(by_block), self.kv_heads, -1, x.shape[-1])

    def scores(self, step: Int[Array, ""]) -> tuple[Array, Array, Float[Array, "kv_heads members keys"]]:
        """A tile's block of queries, its block of keys, and its masked scores."""
        queries, keys = self.tiles.query_block[step], self.tiles.key_block[step]
        size = self.until.shape[1]
        query, key = queries * size + jnp.arange(size)[:, None], keys * size + jnp.arange(size)
        since = key if self.since is None else self.since[keys]
        visible = (
            (since <= query) & (query < self.until[keys]) & (self.horizon[queries][:, None] < self.positions[keys])
        )
        scores = soft_capped(_matmul(self.q[queries], self.k[keys].mT), self.cap)
        return queries, keys, jnp.where(jnp.tile(visible, (scores.shape[1] // size, 1)), scores, MASKED)


def forward(
    q: HeadsFirst, k: KVHeadsFirst, v: KVHeadsFirst, visibility: Visibility, cap: float | None
) -> tuple[HeadsFirst, Float[Array, "heads 1 tokens"]]:
    """Attention's output, and the logsumexp of each query's scores."""
    grid = _Grid(q, k, v, visibility, cap)

    def visit(step: Int[Array, ""], state: _Softmax) -> _Softmax:
        queries, keys, scores = grid.scores(step)
        numerator, denominator, peak = (x[queries] for x in state)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        rescale, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        numerator = rescale * numerator + _matmul(weights.astype(v.dtype), grid.v[keys])
        denominator = rescale * denominator + weights.sum(-1, keepdims=True)
        return _Softmax(*(_put(x, queries, y) for x, y in zip(state, (numerator, denominator, new_peak), strict=True)))

    zeros = jnp.zeros((*grid.q.shape[:-1], 1))
    start = _Softmax(jnp.zeros(grid.q.shape), zeros, zeros + MASKED)
    numerator, denominator, peak = lax.fori_loop(0, grid.count, visit, start)
    return _by_head(numerator / denominator, len(q)).astype(q.dtype), _by_head(peak + jnp.log(denominator), len(q)).mT


def backward(
    q: HeadsFirst,
    k: KVHeadsFirst,
    v: KVHeadsFirst,
    visibility: Visibility,
    d_out: HeadsFirst,
    logsumexp: Float[Array, "heads 1 tokens"],
    mean_d_probs: Float[Array, "heads 1 tokens"],
    cap: float | None,
) -> tuple[HeadsFirst, KVHeadsFirst, KVHeadsFirst]:
    """The gradients of `q`, `k` and `v`."""
    grid = _Grid(q, k, v, visibility, cap)
    d_out, logsumexp, mean_d_probs = map(grid.in_blocks, (d_out, logsumexp.mT, mean_d_probs.mT))
    # The gradients of keys and values are summed transposed, so that no tile has to be.
    q_transposed, d_out_transposed = grid.q.mT, d_out.mT

    def visit(step: Int[Array, ""], grads: tuple[Blocks, Blocks, Blocks]) -> tuple[Blocks, Blocks, Blocks]:
        dq, dk, dv = grads
        queries, keys, scores = grid.scores(step)
        probs = jnp.exp(scores - logsumexp[queries])
        d_scores = probs * (_matmul(d_out[queries], grid.v[keys].mT) - mean_d_probs[queries])
        d_scores = (d_scores if cap is None else d_scores * soft_cap_slope(scores, cap)).astype(q.dtype)
        return (
            _put(dq, queries, dq[queries] + _matmul(d_scores, grid.k[keys])),
            _put(dk, keys, dk[keys] + _matmul(q_transposed[queries], d_scores)),
            _put(dv, keys, dv[keys] + _matmul(d_out_transposed[queries], probs.astype(q.dtype))),
        )

    zeros = jnp.zeros(grid.k.mT.shape)
    start = jnp.zeros(grid.q.shape), zeros, zeros
    dq, dk, dv = (x.astype(q.dtype) for x in lax.fori_loop(0, grid.count, visit, start))
    return _by_head(dq, len(q)), _by_head(dk.mT, len(k)), _by_head(dv.mT, len(v))


def _by_head(x: Blocks, heads: int) -> HeadsFirst:
    return x.reshape(len(x), heads, -1, x.shape[-1]).swapaxes(0, 1).reshape(heads, -1, x.shape[-1])


def _put(blocks: Blocks, index: Int[Array, ""], block: Array) -> Blocks:
    return lax.dynamic_update_index_in_dim(blocks, block, index, 0)


def _matmul(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision=precision_for(left.dtype), preferred_element_type=jnp.float32)
