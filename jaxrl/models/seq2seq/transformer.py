"""The layers that T5, BART and mBART share.

Hidden states have an axis for the `answers` to one source: a pair in DPO, the beams in a search. They attend to
one copy of the source's keys and values.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, DTypeLike, Float, Int

from jaxrl.devices.sharding import constrain
from jaxrl.models.layers import (
    ACTIVATIONS,
    DropoutKey,
    Embedding,
    LayerNorm,
    Linear,
    RMSNorm,
    dropout,
    dropout_keys,
    gathered,
)
from jaxrl.models.seq2seq.positions import LearnedPositions, RelativeBias
from jaxrl.models.seq2seq.spec import EncoderDecoderSpec, StackSpec
from jaxrl.ops.masking import MASKED
from jaxrl.ops.remat import Remat, rematerialised, save_attention, save_for_backward

Hidden = Float[Array, "rows answers length embed"]
Heads = Float[Array, "rows heads tokens dim"]


class KeyValues(NamedTuple):
    """The keys and values of one attention layer."""

    keys: Heads
    values: Heads


class AttentionMask(NamedTuple):
    """Which keys a query sees, and what is added to their scores."""

    visible: Bool[Array, "#rows 1 #queries keys"]
    bias: Float[Array, "heads #queries keys"] | None = None


class Encoded(NamedTuple):
    """The encoder's output, and which of its positions are real."""

    hidden: Float[Array, "rows 1 source embed"]
    mask: AttentionMask


class Attention(nnx.Module):
    """Multi-head attention, to a sequence's own keys and values or to the source's."""

    def __init__(self, spec: EncoderDecoderSpec, stack: StackSpec) -> None:
        inner = stack.heads * stack.head_dim
        self.q_proj = Linear(spec.width, inner, ("heads", "embed"), bias=spec.biases)
        self.k_proj = Linear(spec.width, inner, ("heads", "embed"), bias=spec.biases)
        self.v_proj = Linear(spec.width, inner, ("heads", "embed"), bias=spec.biases)
        self.out_proj = Linear(inner, spec.width, ("embed", "heads"), bias=spec.biases)
        self.head_dim, self.rate = stack.head_dim, spec.attention_dropout
        self.scale = stack.head_dim**-0.5 if spec.scales_queries else 1.0

    def key_values(self, x: Float[Array, "rows ... embed"]) -> KeyValues:
        return KeyValues(self._split(self.k_proj(x)), self._split(self.v_proj(x)))

    def __call__(
        self, x: Float[Array, "rows ... embed"], key_values: KeyValues, mask: AttentionMask, key: DropoutKey = None
    ) -> Float[Array, "rows ... embed"]:
        q = self._split(self.q_proj(x) * self.scale)
        scores = jnp.einsum("rhqd,rhkd->rhqk", q, key_values.keys, preferred_element_type=jnp.float32)
        scores = jnp.where(mask.visible, scores if mask.bias is None else scores + mask.bias, MASKED)
        weights = dropout(jax.nn.softmax(scores).astype(x.dtype), self.rate, key)
        mixed = jnp.einsum("rhqk,rhkd->rhqd", weights, key_values.values)
        return self.out_proj(save_attention(mixed.swapaxes(1, 2).reshape(*x.shape[:-1], -1)))

    def _split(self, x: Float[Array, "rows ... inner"]) -> Heads:
        heads = x.reshape(len(x), -1, x.shape[-1] // self.head_dim, self.head_dim).swapaxes(1, 2)
        return save_for_backward(constrain(heads, "batch", "heads", None, None))


class MLP(nnx.Module):
    """The feed-forward block, gated or plain."""

    def __init__(self, spec: EncoderDecoderSpec, stack: StackSpec) -> None:
        self.fc1 = Linear(spec.width, stack.mlp_width, ("mlp", "embed"), bias=spec.biases)
        self.gated = Linear(spec.width, stack.mlp_width, ("mlp", "embed")) if spec.gated else None
        self.fc2 = Linear(stack.mlp_width, spec.width, ("embed", "mlp"), bias=spec.biases)
        self.activation, self.rate = spec.activation, spec.activation_dropout

    def __call__(self, x: Hidden, key: DropoutKey) -> Hidden:
        def widened(linear: Linear) -> Array:
            return save_for_backward(constrain(linear(x), "batch", None, None, "mlp"))

        inner = ACTIVATIONS[self.activation](widened(self.fc1))
        return self.fc2(dropout(inner if self.gated is None else inner * widened(self.gated), self.rate, key))


def _norm(spec: EncoderDecoderSpec) -> LayerNorm | RMSNorm:
    return (LayerNorm if spec.biases else RMSNorm)(spec.width, spec.norm_epsilon)


class Layer(nnx.Module):
    """Self-attention, in the decoder cross-attention, and an MLP."""

    def __init__(self, spec: EncoderDecoderSpec, stack: StackSpec) -> None:
        self.self_attn, self.self_attn_layer_norm = Attention(spec, stack), _norm(spec)
        self.encoder_attn = Attention(spec, stack) if stack.is_decoder else None
        self.encoder_attn_layer_norm = _norm(spec) if stack.is_decoder else None
        self.mlp, self.final_layer_norm = MLP(spec, stack), _norm(spec)
        self.norm_first, self.rate = spec.norm_first, spec.dropout

    def cross_key_values(self, source: Encoded) -> KeyValues:
        assert self.encoder_attn
        return self.encoder_attn.key_values(source.hidden)

    def __call__(
        self,
        x: Hidden,
        attend_to_self: Callable[[Hidden], Hidden],
        source: tuple[KeyValues, AttentionMask] | None,
        keys: Iterator[DropoutKey],
    ) -> Hidden:
        """Applies the layer. The caller runs self-attention, since it alone knows whether there is a cache."""

        def add(x: Hidden, branch: Callable[[Hidden], Hidden], norm: Callable[[Hidden], Hidden]) -> Hidden:
            x += dropout(branch(norm(x) if self.norm_first else x), self.rate, next(keys))
            x = save_for_backward(constrain(x, "batch", None, None, None))
            return x if self.norm_first else norm(x)

        x = add(x, attend_to_self, self.self_attn_layer_norm)
        if source and (attend := self.encoder_attn) and self.encoder_attn_layer_norm:
            x = add(x, lambda x: attend(x, *source, next(keys)), self.encoder_attn_layer_norm)
        return add(x, lambda x: self.mlp(x, next(keys)), self.final_layer_norm)


class Stack(nnx.Module):
    """The encoder or the decoder. The layers are stacked and scanned, so depth adds no compile time."""

    def __init__(self, spec: EncoderDecoderSpec, stack: StackSpec) -> None:
        relative = spec.relative_attention
        self.relative_bias = RelativeBias(*relative, stack.heads, causal=stack.is_decoder) if relative else None
        self.embed_positions = None if relative else LearnedPositions(spec.max_positions, spec.width)
        self.layernorm_embedding = None if relative else _norm(spec)
        self.layers = jax.vmap(lambda: Layer(spec, stack), axis_size=stack.layers)()
        self.layer_norm = _norm(spec) if spec.norm_first else None
        self.spec, self.stack = spec, stack

    def add_positions(self, embedded: Hidden, first: int | Int[Array, ""] = 0) -> Hidden:
        """The input of the first layer, for tokens whose positions count from `first`."""
        if not (self.embed_positions and self.layernorm_embedding):
            return embedded
        positions = self.embed_positions(first, embedded.shape[2])
        return self.layernorm_embedding(embedded + positions.astype(embedded.dtype))

    def final_norm(self, x: Hidden) -> Hidden:
        return self.layer_norm(x) if self.layer_norm else x

    def __call__(
        self,
        embedded: Hidden,
        visible: Bool[Array, "#rows 1 #queries keys"],
        source: Encoded | None,
        remat: Remat,
        key: DropoutKey,
    ) -> Hidden:
        keys = dropout_keys(key)
        positions = jnp.arange(embedded.shape[2])
        mask = AttentionMask(visible, self.relative_bias(positions, positions) if self.relative_bias else None)

        def apply_layer(x: Hidden, inputs: tuple[Layer, DropoutKey]) -> tuple[Hidden, None]:
            layer = gathered(inputs[0], x.dtype)
            keys = dropout_keys(inputs[1])

            def attend_to_self(x: Hidden) -> Hidden:
                apart = x.reshape(-1, *x.shape[2:])
                return layer.self_attn(apart, layer.self_attn.key_values(apart), mask, next(keys)).reshape(x.shape)

            cross = None if source is None else (layer.cross_key_values(source), source.mask)
            y = layer(x, attend_to_self, cross, keys)
            if self.stack.layerdrop and (key := next(keys)) is not None:
                y = jnp.where(jax.random.bernoulli(key, self.stack.layerdrop), x, y)
            return y, None

        x = dropout(self.add_positions(embedded), self.spec.dropout, next(keys))
        layer_keys = None if (key := next(keys)) is None else jax.random.split(key, self.stack.layers)
        x, _ = jax.lax.scan(rematerialised(apply_layer, remat), x, (self.layers, layer_keys))
        return dropout(self.final_norm(x), self.spec.final_dropout, next(keys))


class Transformer(nnx.Module):
    """The shared embedding, the encoder, the decoder and the output head."""

    def __init__(self, spec: EncoderDecoderSpec) -> None:
        self.shared = Embedding(spec.vocabulary, spec.width)
        self.encoder, self.decoder = Stack(spec, spec.encoder), Stack(spec, spec.decoder)
        self.lm_head = None if spec.tied else Embedding(spec.vocabulary, spec.width)
        self.spec = spec

    @property
    def unembedding(self) -> Float[Array, "vocab embed"]:
        return (self.lm_head or self.shared).weight[...]

    def embed(self, ids: Int[Array, "rows answers length"], dtype: DTypeLike) -> Hidden:
        return self.shared(ids.reshape(len(ids), -1), dtype).reshape(*ids.shape, -1) * self.spec.embedding_scale
