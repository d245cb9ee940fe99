"""Attention over the row format in plain XLA, for CPU and GPU.

Queries go in bands, each of which skips the keys after it. As in FlashAttention (Dao 2023), the backward pass
rebuilds the probabilities from each query's logsumexp, which takes far fewer passes over them than autodiff.
"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float, Int

from jaxrl.losses.soft_cap import soft_cap_slope, soft_capped
from jaxrl.models.layers import MASKED, Heads, costly

Grouped = Float[Array, "rows kv_heads length group dim"]
"""The queries that share a key head lie together, so that they make one matrix."""
Keys = Float[Array, "rows kv_heads length dim"]
Mask = Float[Array, "rows 1 queries 1 keys"]
"""Added to a band's scores. Its keys end where its queries do."""

# More bands would skip little more, and each is compiled on its own.
_MOST_BANDS, _NARROWEST_BAND = 4, 128


def dense_attention(
    q: Heads,
    k: Heads,
    v: Heads,
    until: Int[Array, "rows length"],
    positions: Int[Array, "rows length"],
    *,
    window: int | Int[Array, ""] | None = None,
    soft_cap: float | None = None,
) -> Heads:
    """Takes what `blockwise_attention` does, at any length."""
    rows, length = until.shape

    def mask(start: int, end: int) -> Mask:
        queries = jnp.arange(start, end)[:, None]
        visible = (jnp.arange(end) <= queries) & (queries < until[:, None, :end])
        if window is not None:
            visible &= positions[:, start:end, None] - positions[:, None, :end] < window
        return jnp.where(visible, jnp.float32(0), MASKED)[:, None, :, None]

    bands = min(_MOST_BANDS, -(-length // _NARROWEST_BAND))
    masks = [mask(length * band // bands, length * (band + 1) // bands) for band in range(bands)]
    grouped = q.reshape(rows, length, k.shape[2], -1, q.shape[3])
    return _attend(*(x.swapaxes(1, 2) for x in (grouped, k, v)), masks, soft_cap).swapaxes(1, 2).reshape(q.shape)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(q: Grouped, k: Keys, v: Keys, masks: list[Mask], cap: float | None) -> Grouped:
    return _forward(q, k, v, masks, cap)[0]


def _forward(q: Grouped, k: Keys, v: Keys, masks: list[Mask], cap: float | None) -> tuple[Grouped, tuple]:
    outs, logsumexps = [], []
    for band, mask in _bands(masks):
        scores = soft_capped(_compare(q[:, :, band], k[:, :, : band.stop]), cap) + mask
        peak = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        total = weights.sum(-1, keepdims=True)
        outs.append((_mix(weights, v[:, :, : band.stop]) / total).astype(q.dtype))
        logsumexps.append(peak + jnp.log(total))
    out, logsumexp = (costly(jnp.concatenate(parts, axis=2)) for parts in (outs, logsumexps))
    return out, (q, k, v, masks, out, logsumexp)


def _backward(cap: float | None, residuals: tuple, d_out: Grouped) -> tuple[Grouped, Keys, Keys, None]:
    q, k, v, masks, out, logsumexp = residuals
    # The softmax gradient needs sum(probs * d_probs) over all keys, which equals out . d_out.
    mean_d_probs = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)
    dq, dk, dv = [], jnp.zeros(k.shape), jnp.zeros(v.shape)
    for band, mask in _bands(masks):
        keys, values, later = k[:, :, : band.stop], v[:, :, : band.stop], k.shape[2] - band.stop
        scores = soft_capped(_compare(q[:, :, band], keys), cap)
        probs = jnp.exp(scores + mask - logsumexp[:, :, band])
        d_scores = probs * (_compare(d_out[:, :, band], values) - mean_d_probs[:, :, band])
        if cap is not None:
            d_scores *= soft_cap_slope(scores, cap)
        dq.append(_mix(d_scores, keys))
        dk += _spread(d_scores, q[:, :, band], later)
        dv += _spread(probs, d_out[:, :, band], later)
    return jnp.concatenate(dq, axis=2), dk.astype(k.dtype), dv.astype(v.dtype), None


_attend.defvjp(_forward, _backward)


def _bands(masks: list[Mask]) -> Iterator[tuple[slice, Mask]]:
    return ((slice(mask.shape[-1] - mask.shape[2], mask.shape[-1]), mask) for mask in masks)


def _as_matrices(x: Float[Array, "rows kv_heads queries group n"]) -> Float[Array, "rows kv_heads queries*group n"]:
    return jax.lax.collapse(x, 2, 4)


def _compare(queries: Grouped, keys: Keys) -> Float[Array, "rows kv_heads queries group keys"]:
    products = jnp.matmul(_as_matrices(queries), keys.mT, preferred_element_type=jnp.float32)
    return products.reshape(*queries.shape[:-1], -1)


def _mix(weights: Float[Array, "rows kv_heads queries group keys"], keys: Keys) -> Grouped:
    """For each query, a weighted sum over the keys."""
    return (_as_matrices(weights).astype(keys.dtype) @ keys).reshape(*weights.shape[:-1], -1)


def _spread(weights: Float[Array, "rows kv_heads queries group keys"], queries: Grouped, later: int) -> Keys:
    """For each key, a weighted sum over the queries, followed by zeros for the `later` keys."""
    # The barriers make XLA transpose the two small matrices, and not the large one.
    turned = optimization_barrier(_as_matrices(queries).mT) @ _as_matrices(weights).astype(queries.dtype)
    return jnp.pad(optimization_barrier(turned).mT, ((0, 0), (0, 0), (0, later), (0, 0)))
