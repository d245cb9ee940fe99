"""The one decoder, of which every family is a variation."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, DTypeLike, Float, Int

from jaxrl.devices.sharding import constrain
from jaxrl.models.decoder.rope import Rotation, rotate, rotation
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.layers import ACTIVATIONS, Embedding, Heads, Linear, RMSNorm, gathered
from jaxrl.ops.remat import Remat, rematerialised, save_for_backward

Hidden = Float[Array, "rows length embed"]

_WIDEST = 2**31 - 1


class Inserted(NamedTuple):
    """Embeddings that take the place of some tokens' own, as an image's do."""

    embeddings: Hidden
    where: Bool[Array, "rows length"]


class KeyValues(NamedTuple):
    """The keys and values of one layer, or of stacked layers."""

    keys: Float[Array, "... kv_heads dim"]
    values: Float[Array, "... kv_heads dim"]


Window = Int[Array, ""] | None
Cache = TypeVar("Cache")
"""Whatever an `Attend` keeps for one layer. The decoder only hands it over."""
Attend = Callable[[Heads, KeyValues, Window, Cache], Heads]
"""`attend(scaled queries, keys and values, the layer's window, its cache)`. It applies the attention mask."""


class LayerInputs(NamedTuple):
    """What differs between kinds of layer, as arrays for the tokens at hand."""

    rope: Rotation
    window: Window


class CentredRMSNorm(nnx.Module):
    """Gemma's norm. Its scale, one plus its weight, is formed and applied in float32."""

    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = nnx.Param(jnp.zeros(width), axes=(None,), start="zeros")
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        # Rounded first, so that a float32 policy and its bfloat16 reference agree.
        return (normed * (1 + self.weight[...].astype(x.dtype).astype(jnp.float32))).astype(x.dtype)


def _norm(spec: DecoderSpec, width: int) -> RMSNorm | CentredRMSNorm:
    return (CentredRMSNorm if spec.centred_norms else RMSNorm)(width, spec.norm_epsilon)


class SelfAttention(nnx.Module):
    """Grouped-query attention with rotary positions."""

    def __init__(self, spec: DecoderSpec) -> None:
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj = Linear(spec.width, queries, ("heads", "embed"), bias=spec.qkv_bias)
        self.k_proj = Linear(spec.width, keys, ("heads", "embed"), bias=spec.qkv_bias)
        self.v_proj = Linear(spec.width, keys, ("heads", "embed"), bias=spec.qkv_bias)
        self.o_proj = Linear(queries, spec.width, ("embed", "heads"), bias=spec.output_bias)
        if spec.qk_norm:
            self.q_norm, self.k_norm = _norm(spec, spec.head_dim), _norm(spec, spec.head_dim)
        self.head_dim, self.qk_norm = spec.head_dim, spec.qk_norm
        self.query_scale = spec.query_scale or spec.head_dim**-0.5

    def __call__(self, x: Hidden, inputs: LayerInputs, attend: Attend[Cache], cache: Cache) -> tuple[Hidden, KeyValues]:
        q, k, v = (
            save_for_backward(
                constrain(linear(x).reshape(*x.shape[:2], -1, self.head_dim), "batch", None, "heads", None)
            )
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rotate(q, _scaled(inputs.rope, self.query_scale)), rotate(k, inputs.rope)
        mixed = attend(q, KeyValues(k, v), inputs.window, cache).reshape(*x.shape[:2], -1)
        return self.o_proj(mixed), KeyValues(k, v)


class GatedMLP(nnx.Module):
    """`down(activation(gate(x)) * up(x))`."""

    def __init__(self, spec: DecoderSpec) -> None:
        self.gate_proj = Linear(spec.width, spec.mlp_width, ("mlp", "embed"), bias=spec.mlp_bias)
        self.up_proj = Linear(spec.width, spec.mlp_width, ("mlp", "embed"), bias=spec.mlp_bias)
        self.down_proj = Linear(spec.mlp_width, spec.width, ("embed", "mlp"), bias=spec.mlp_bias)
        self.activation = spec.activation

    def __call__(self, x: Hidden) -> Hidden:
        gate, up = (
            save_for_backward(constrain(linear(x), "batch", None, "mlp")) for linear in (self.gate_proj, self.up_proj)
        )
        return self.down_proj(ACTIVATIONS[self.activation](gate) * up)


class DecoderLayer(nnx.Module):
    """Attention and then an MLP, each behind a norm and added to the residual stream."""

    def __init__(self, spec: DecoderSpec) -> None:
        self.input_layernorm = _norm(spec, spec.width)
        self.self_attn = SelfAttention(spec)
        self.post_attention_layernorm = _norm(spec, spec.width)
        self.mlp = GatedMLP(spec)
        if spec.branch_norms:
            self.pre_feedforward_layernorm = _norm(spec, spec.width)
            self.post_feedforward_layernorm = _norm(spec, spec.width)
        self.branch_norms = spec.branch_norms

    def __call__(self, x: Hidden, inputs: LayerInputs, attend: Attend[Cache], cache: Cache) -> tuple[Hidden, KeyValues]:
        attended, key_values = self.self_attn(self.input_layernorm(x), inputs, attend, cache)
        # In transformers' names, `post_attention_layernorm` either closes attention or opens the MLP.
        if self.branch_norms:
            x += self.post_attention_layernorm(save_for_backward(_shard_rows(attended)))
            x += self.post_feedforward_layernorm(
                save_for_backward(_shard_rows(self.mlp(self.pre_feedforward_layernorm(x))))
            )
        else:
            x = save_for_backward(_shard_rows(x + attended))
            x += self.mlp(self.post_attention_layernorm(x))
        return _shard_rows(x), key_values


class Decoder(nnx.Module):
    """Token ids to final hidden states. The layers are stacked and scanned, so depth adds no compile time."""

    def __init__(self, spec: DecoderSpec) -> None:
        self.embed_tokens = Embedding(spec.vocabulary, spec.width)
        self.layers = jax.vmap(lambda: DecoderLayer(spec), axis_size=spec.layers)()
        self.norm = _norm(spec, spec.width)
        self.lm_head = None if spec.tied else Embedding(spec.vocabulary, spec.width)
        self.spec = spec

    @property
    def unembedding(self) -> Float[Array, "vocab embed"]:
        return (self.lm_head or self.embed_tokens).table

    def __call__(
        self,
        input_ids: Int[Array, "rows length"],
        positions: Int[Array, "rows length"],
        attend: Attend[None],
        *,
        dtype: DTypeLike,
        remat: Remat = "none",
        inserted: Inserted | None = None,
    ) -> tuple[Hidden, KeyValues]:
        """The hidden states, and every layer's keys and values."""
        inputs_of, kinds = self._layer_inputs(positions)

        def apply_layer(x: Hidden, scanned: tuple[DecoderLayer, Array]) -> tuple[Hidden, KeyValues]:
            layer, kind = scanned
            return gathered(layer, dtype)(x, inputs_of(kind), attend, None)

        x = self._embed(input_ids, dtype)
        if inserted is not None:
            x = jnp.where(inserted.where[..., None], inserted.embeddings, x)
        x, key_values = jax.lax.scan(rematerialised(apply_layer, remat), x, (self.layers, kinds))
        return self.norm(x), key_values

    def decode(
        self,
        input_ids: Int[Array, "rows length"],
        positions: Int[Array, "rows length"],
        attend: Attend[Cache],
        layer_at: Callable[[Int[Array, ""]], DecoderLayer],
        caches: Cache,
        *,
        dtype: DTypeLike,
    ) -> tuple[Hidden, KeyValues]:
        """Runs a few tokens through the layers that `layer_at` gives by number, with their stacked `caches`."""
        inputs_of, kinds = self._layer_inputs(positions)

        def apply_layer(x: Hidden, scanned: tuple[Array, Cache, Array]) -> tuple[Hidden, KeyValues]:
            number, cache, kind = scanned
            return layer_at(number)(x, inputs_of(kind), attend, cache)

        x, key_values = jax.lax.scan(
            apply_layer, self._embed(input_ids, dtype), (jnp.arange(len(kinds)), caches, kinds)
        )
        return self.norm(x), key_values

    def _embed(self, input_ids: Int[Array, "rows length"], dtype: DTypeLike) -> Hidden:
        # The scale is rounded to `dtype`, as it was when Gemma was trained.
        return self.embed_tokens(input_ids, dtype) * jnp.array(self.spec.embedding_scale, dtype)

    def _layer_inputs(
        self, positions: Int[Array, "rows length"]
    ) -> tuple[Callable[[Array], LayerInputs], Int[Array, " layers"]]:
        """A function that gives the inputs of a kind of layer, and each layer's kind to scan over."""
        kinds = list(dict.fromkeys(self.spec.layer_kinds))
        slides = any(kind.window for kind in kinds)
        by_kind = [
            LayerInputs(
                _scaled(rotation(positions, rope.frequencies), rope.amplitude),
                jnp.int32(min(window or _WIDEST, _WIDEST)) if slides else None,
            )
            for rope, window in kinds
        ]

        def inputs_of(kind: Int[Array, ""]) -> LayerInputs:
            return by_kind[0] if len(by_kind) == 1 else jax.tree.map(partial(jax.lax.select_n, kind), *by_kind)

        return inputs_of, jnp.array([kinds.index(kind) for kind in self.spec.layer_kinds])


def _scaled(rope: Rotation, factor: float) -> Rotation:
    """Folds `factor` into a rotation, so that the scaling happens in float32."""
    cos, sin = rope
    return cos * factor, sin * factor


def _shard_rows(x: Hidden) -> Hidden:
    return constrain(x, "batch", None, None)
