"""Attention that scores a key by its content, its distance and its segment (Dai et al. 2019, arXiv:1901.02860)."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxrl.devices.sharding import constrain
from jaxrl.models.layers import DropoutKey, LayerNorm, dropout, dropout_keys
from jaxrl.models.xlnet.spec import XLNetSpec
from jaxrl.ops.masking import MASKED
from jaxrl.ops.remat import save_attention, save_for_backward

Heads = Float[Array, "rows heads length dim"]
KeyHeads = Float[Array, "rows heads keys dim"]


class Stream(NamedTuple):
    """The attention mask, segments and positions of one stream's queries. The keys are the memory and then the row."""

    visible: Bool[Array, "rows queries keys"]
    other_segment: Bool[Array, "rows queries keys"]
    positions: Int[Array, "#rows queries"] | None
    """None stands for a query at every position, as the content stream has."""


class Relations(NamedTuple):
    """The masks and relative positions that all layers share."""

    content: Stream
    query: Stream
    distances: Float[Array, "2 distances embed"]
    """Sinusoids of a query's position less a key's, from `keys` down to `1 - length`: forwards, and negated."""
    is_reversed: Bool[Array, " rows"]


def distance_sinusoids(spec: XLNetSpec, length: int, keys: int) -> Float[Array, "2 distances embed"]:
    """Encodes every distance from a query to a key, for rows that are read forwards and backwards."""
    distances = jnp.arange(keys, -length, -1)
    if spec.clamp_len > 0:
        distances = distances.clip(-spec.clamp_len, spec.clamp_len)
    frequencies = 10_000 ** -(jnp.arange(0, spec.width, 2) / spec.width)
    angles = jnp.stack([distances, -distances])[..., None] * frequencies
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


class RelativeAttention(nnx.Module):
    """Two-stream attention, with its residual connection and norm."""

    def __init__(self, spec: XLNetSpec) -> None:
        def weight(*leading: int, axes: tuple[str | None, ...] = ()) -> nnx.Param:
            zeros = jnp.zeros((*leading, spec.heads, spec.head_dim))
            return nnx.Param(zeros, axes=(*axes, "heads", None), start="normal")

        self.q, self.k, self.v, self.o, self.r = (weight(spec.width, axes=("embed",)) for _ in range(5))
        self.r_w_bias, self.r_r_bias, self.r_s_bias = weight(), weight(), weight()
        self.seg_embed = weight(2, axes=(None,))
        self.layer_norm = LayerNorm(spec.width, spec.norm_epsilon)
        self.rate = spec.dropout

    def __call__(
        self,
        x: Float[Array, "rows queries embed"],
        memory: Float[Array, "rows memory embed"],
        relations: Relations,
        key: DropoutKey,
    ) -> Float[Array, "rows queries embed"]:
        """`x` holds the content stream and then the query stream. Keys and values come from the content alone."""
        length = relations.content.visible.shape[1]
        keys = dropout_keys(key)
        seen = jnp.concatenate([memory, x[:, :length]], axis=1)
        q, k, v = (
            save_for_backward(constrain(_to_heads(source, weight[...]), "batch", "heads", None, None))
            for source, weight in [(x, self.q), (seen, self.k), (seen, self.v)]
        )
        # Distances are projected once for each direction, not once for each row.
        forwards, backwards = save_for_backward(_to_heads(relations.distances, self.r[...]))
        r = jnp.where(relations.is_reversed[:, None, None, None], backwards, forwards)
        content = self._attend(q[:, :, :length], k, v, r, relations.content, next(keys))
        query = self._attend(q[:, :, length:], k, v, r, relations.query, next(keys))
        mixed = jnp.concatenate([content, query], axis=2)
        mixed = save_attention(mixed.swapaxes(1, 2).reshape(-1, self.o[0].size))
        output = jnp.einsum("th,eh->te", mixed, self.o[...].reshape(x.shape[-1], -1)).reshape(x.shape)
        return self.layer_norm(
            save_for_backward(constrain(x + dropout(output, self.rate, next(keys)), "batch", None, None))
        )

    def _attend(
        self,
        q: Heads,
        k: KeyHeads,
        v: KeyHeads,
        r: Float[Array, "rows heads distances dim"],
        stream: Stream,
        key: DropoutKey,
    ) -> Heads:
        def biased(bias: nnx.Param) -> Heads:
            return (q + bias[...][:, None]) * q.shape[-1] ** -0.5

        score = partial(jnp.einsum, "rhqd,rhkd->rhqk", preferred_element_type=jnp.float32)
        keys = k.shape[2]
        by_distance = score(biased(self.r_r_bias), r).astype(q.dtype)
        if stream.positions is None:
            by_distance = _skew(by_distance, keys)
        else:
            by_distance = _windows(by_distance, r.shape[2] - keys - stream.positions, keys)
        # A softmax ignores what all of a query's keys have in common, so only the segments' difference counts.
        difference = (self.seg_embed[1] - self.seg_embed[0])[:, None]
        by_segment = (biased(self.r_s_bias) * difference).sum(-1, keepdims=True, dtype=jnp.float32)
        scores = score(biased(self.r_w_bias), k) + by_distance + jnp.where(stream.other_segment[:, None], by_segment, 0)
        weights = jax.nn.softmax(jnp.where(stream.visible[:, None], scores, MASKED)).astype(v.dtype)
        # Fusing both products with a gather of weights overflows the TPU compiler's stack, at XLNet-large's sizes.
        weights = jax.lax.optimization_barrier(dropout(weights, self.rate, key))
        mixed = jnp.einsum("rhqk,rhkd->rhqd", weights, v)
        # With nothing visible the softmax is uniform, and would show a target its own token.
        return jnp.where(stream.visible.any(-1)[:, None, :, None], mixed, 0)


def _to_heads(x: Float[Array, "rows length embed"], weight: Float[Array, "embed heads dim"]) -> Heads:
    flat = x.reshape(-1, x.shape[-1]) @ weight.reshape(len(weight), -1)
    return flat.reshape(*x.shape[:2], *weight.shape[1:]).swapaxes(1, 2)


def _skew(scores: Float[Array, "rows heads length distances"], keys: int) -> Float[Array, "rows heads length keys"]:
    """For query `i`, the `keys` scores from column `length - i` on: Transformer-XL's relative shift.

    The scores are flattened and reshaped to rows that are one column shorter, which moves each row one further right.
    """
    *batch, length, distances = scores.shape
    return scores.reshape(*batch, -1)[..., length:].reshape(*batch, length, distances - 1)[..., :keys]


def _windows(
    scores: Float[Array, "rows heads queries distances"], starts: Int[Array, "#rows queries"], keys: int
) -> Float[Array, "rows heads queries keys"]:
    """For each query, the `keys` scores from its own start on.

    Each round shifts them by half of what may remain, or not at all. A gather's gradient would be a slow scatter.
    """
    remaining, starts = scores.shape[-1] - keys, starts[:, None, :, None]
    while remaining:
        shift = (remaining + 1) // 2
        moves = starts >= shift
        scores = jnp.where(moves, scores[..., shift:], scores[..., :-shift])
        remaining -= shift
        starts -= shift * moves
    return scores
