"""The forward and backward Pallas kernels, after FlashAttention-2 (Dao 2023, arXiv:2307.08691).

Scores are held as [keys, queries]. A statistic per query is then a row, which a TPU stores densely;
a column would be padded to 128 lanes.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxrl.ops.attention.grid import TILE_AXIS, Buffer, Keys, Queries, is_first_visit, is_last_visit, run_over_tiles
from jaxrl.ops.attention.tiles import Tiles, Visibility, precision_for
from jaxrl.ops.masking import MASKED
from jaxrl.ops.soft_cap import soft_cap_slope, soft_capped


def forward(
    q: Float[Array, "heads tokens dim"],
    k: Float[Array, "kv_heads tokens dim"],
    v: Float[Array, "kv_heads tokens dim"],
    visibility: Visibility,
    cap: float | None,
    interpret: bool,
) -> tuple[Float[Array, "heads tokens dim"], Float[Array, "heads 1 tokens"]]:
    """Attention's output, and the logsumexp of each query's scores."""
    heads, tokens, dim = q.shape
    block = visibility.until.shape[-1]
    until, positions, horizon, since = jax.tree.map(lambda x: x.reshape(1, tokens), visibility)
    out, logsumexp = run_over_tiles(
        partial(_forward_kernel, cap),
        Queries(q, horizon),
        Keys(k, v, until, positions, since),
        visibility,
        outputs=(q, jax.ShapeDtypeStruct((heads, 1, tokens), jnp.float32)),
        accumulators=((dim, block), (1, block), (1, block)),
        name="blockwise_attention_forward",
        interpret=interpret,
    )
    return out, logsumexp


def backward(
    q: Float[Array, "heads tokens dim"],
    k: Float[Array, "kv_heads tokens dim"],
    v: Float[Array, "kv_heads tokens dim"],
    visibility: Visibility,
    d_out: Float[Array, "heads tokens dim"],
    logsumexp: Float[Array, "heads 1 tokens"],
    mean_d_probs: Float[Array, "heads 1 tokens"],
    cap: float | None,
    interpret: bool,
) -> tuple[Float[Array, "heads tokens dim"], Float[Array, "kv_heads tokens dim"], Float[Array, "kv_heads tokens dim"]]:
    """The gradients of `q`, `k` and `v`."""
    _, tokens, dim = q.shape
    block = visibility.until.shape[-1]
    until, positions, horizon, since = jax.tree.map(lambda x: x.reshape(1, tokens), visibility)
    run = partial(
        run_over_tiles,
        queries=Queries(q, horizon, d_out, logsumexp, mean_d_probs),
        keys=Keys(k, v, until, positions, since),
        visibility=visibility,
        interpret=interpret,
    )
    (dq,) = run(partial(_dq_kernel, cap), outputs=(q,), accumulators=((dim, block),), name="blockwise_attention_dq")
    dk, dv = run(
        partial(_dkv_kernel, cap),
        outputs=(k, v),
        accumulators=((block, dim),) * 2,
        name="blockwise_attention_dkv",
        by_key=True,
    )
    return dq, dk, dv


def _forward_kernel(
    cap: float | None,
    tiles: Tiles,
    queries: Queries,
    keys: Keys,
    out: Buffer,
    logsumexp: Buffer,
    numerator: Buffer,
    denominator: Buffer,
    peak: Buffer,
) -> None:
    @pl.when(is_first_visit(tiles.query_block))
    def reset() -> None:
        _clear(numerator, denominator)
        # A query may see nothing in its first tiles. What it gathers there is scaled to 0 by its first visible key.
        peak[...] = jnp.full_like(peak, MASKED)

    @_with_scores(tiles, queries, keys, cap)
    def accumulate(scores: Float[Array, "keys queries"]) -> None:
        new_peak = jnp.maximum(peak[...], scores.max(0, keepdims=True))
        rescale = jnp.exp(peak[...] - new_peak)
        weights = jnp.exp(scores - new_peak)
        numerator[...] = rescale * numerator[...] + _matmul(keys.v[...].T, weights.astype(keys.v.dtype))
        denominator[...] = rescale * denominator[...] + weights.sum(0, keepdims=True)
        peak[...] = new_peak

    @pl.when(is_last_visit(tiles.query_block))
    def write() -> None:
        out[...] = (numerator[...] / denominator[...]).T.astype(out.dtype)
        logsumexp[...] = peak[...] + jnp.log(denominator[...])


def _dq_kernel(cap: float | None, tiles: Tiles, queries: Queries, keys: Keys, dq: Buffer, dq_sum: Buffer) -> None:
    @pl.when(is_first_visit(tiles.query_block))
    def reset() -> None:
        _clear(dq_sum)

    @_with_scores(tiles, queries, keys, cap)
    def accumulate(scores: Float[Array, "keys queries"]) -> None:
        _, d_scores = _probs_and_d_scores(scores, queries, keys, cap)
        dq_sum[...] += _matmul(keys.k[...].T, d_scores)

    @pl.when(is_last_visit(tiles.query_block))
    def write() -> None:
        dq[...] = dq_sum[...].T.astype(dq.dtype)


def _dkv_kernel(
    cap: float | None,
    tiles: Tiles,
    queries: Queries,
    keys: Keys,
    dk: Buffer,
    dv: Buffer,
    dk_sum: Buffer,
    dv_sum: Buffer,
) -> None:
    @pl.when(is_first_visit(tiles.key_block))
    def reset() -> None:
        _clear(dk_sum, dv_sum)

    @_with_scores(tiles, queries, keys, cap)
    def accumulate(scores: Float[Array, "keys queries"]) -> None:
        probs, d_scores = _probs_and_d_scores(scores, queries, keys, cap)
        dk_sum[...] += _matmul(d_scores, queries.q[...])
        dv_sum[...] += _matmul(probs, queries.d_out[...])

    @pl.when(is_last_visit(tiles.key_block))
    def write() -> None:
        dk[...] = dk_sum[...].astype(dk.dtype)
        dv[...] = dv_sum[...].astype(dv.dtype)


def _probs_and_d_scores(
    scores: Float[Array, "keys queries"], queries: Queries, keys: Keys, cap: float | None
) -> tuple[Float[Array, "keys queries"], Float[Array, "keys queries"]]:
    probs = jnp.exp(scores - queries.logsumexp[...])
    d_probs = _matmul(keys.v[...], queries.d_out[...], transpose_right=True)
    d_scores = probs * (d_probs - queries.mean_d_probs[...])
    if cap is not None:
        d_scores *= soft_cap_slope(scores, cap)
    return probs.astype(queries.q.dtype), d_scores.astype(queries.q.dtype)


def _with_scores(
    tiles: Tiles, queries: Queries, keys: Keys, cap: float | None
) -> Callable[[Callable[[Array], None]], None]:
    """A decorator that, like `pl.when`, runs its function at once: on the current tile's masked scores."""
    step = pl.program_id(TILE_AXIS)

    def scores() -> Float[Array, "keys queries"]:
        return soft_capped(_matmul(keys.k[...], queries.q[...], transpose_right=True), cap)

    def masked_scores() -> Float[Array, "keys queries"]:
        block = queries.q.shape[0]
        query = tiles.query_block[step] * block + lax.broadcasted_iota(jnp.int32, (block, block), 1)
        key = tiles.key_block[step] * block + lax.broadcasted_iota(jnp.int32, (block, block), 0)
        since = key if keys.since is None else keys.since[...].T
        visible = (since <= query) & (query < keys.until[...].T) & (queries.horizon[...] < keys.positions[...].T)
        return jnp.where(visible, scores(), MASKED)

    def run(use: Callable[[Array], None]) -> None:
        # Masking takes about as many vector operations as the softmax, and most tiles of a long row need none.
        lax.cond(tiles.needs_mask[step] != 0, lambda: use(masked_scores()), lambda: use(scores()))

    return run


def _matmul(left: Array, right: Array, *, transpose_right: bool = False) -> Array:
    precision = precision_for(left.dtype)
    contracted = ((1,), (1 if transpose_right else 0,))
    return lax.dot_general(left, right, (contracted, ((), ())), precision, preferred_element_type=jnp.float32)


def _clear(*accumulators: Buffer) -> None:
    for accumulator in accumulators:
        accumulator[...] = jnp.zeros_like(accumulator)
