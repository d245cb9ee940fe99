"""XLNet's modules, with the names and shapes of transformers' weights."""

from itertools import islice

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, DTypeLike, Float, Int

from jaxrl.devices.sharding import constrain
from jaxrl.models.layers import (
    ACTIVATIONS,
    DropoutKey,
    Embedding,
    LayerNorm,
    Linear,
    all_logits,
    dropout,
    dropout_keys,
    gathered,
)
from jaxrl.models.xlnet.attention import Relations, RelativeAttention
from jaxrl.models.xlnet.spec import XLNetSpec
from jaxrl.ops.remat import Remat, rematerialised, save_for_backward

Hidden = Float[Array, "rows length embed"]


class FeedForward(nnx.Module):
    """The MLP, with its residual connection and norm."""

    def __init__(self, spec: XLNetSpec) -> None:
        self.layer_1 = Linear(spec.width, spec.mlp_width, ("mlp", "embed"), bias=True)
        self.layer_2 = Linear(spec.mlp_width, spec.width, ("embed", "mlp"), bias=True)
        self.layer_norm = LayerNorm(spec.width, spec.norm_epsilon)
        self.activation, self.rate = spec.activation, spec.dropout

    def __call__(self, x: Hidden, key: DropoutKey) -> Hidden:
        keys = dropout_keys(key)
        inner = ACTIVATIONS[self.activation](save_for_backward(constrain(self.layer_1(x), "batch", None, "mlp")))
        output = dropout(self.layer_2(dropout(inner, self.rate, next(keys))), self.rate, next(keys))
        return self.layer_norm(save_for_backward(constrain(x + output, "batch", None, None)))


class Layer(nnx.Module):
    """Relative attention and then the MLP."""

    def __init__(self, spec: XLNetSpec) -> None:
        self.rel_attn = RelativeAttention(spec)
        self.ff = FeedForward(spec)

    def __call__(
        self, x: Hidden, memory: Float[Array, "rows memory embed"], relations: Relations, key: DropoutKey
    ) -> Hidden:
        keys = dropout_keys(key)
        return self.ff(self.rel_attn(x, memory, relations, next(keys)), next(keys))


class Head(nnx.Module):
    """The output head's own weights."""

    def __init__(self, spec: XLNetSpec) -> None:
        self.weight = None if spec.tied else nnx.Param(jnp.zeros((spec.vocabulary, spec.width)), axes=(None, "table"))
        self.bias = nnx.Param(jnp.zeros(spec.vocabulary), axes=(None,), start="zeros")

    def __call__(self, x: Hidden, embedding: Embedding) -> Float[Array, "rows length vocab"]:
        weight = (embedding.weight if self.weight is None else self.weight)[...]
        return constrain(all_logits(x, weight) + self.bias[...], "batch", None, None)


class XLNet(nnx.Module):
    """The embeddings, layers and head. Both streams pass each layer as one array: the content, then the queries."""

    def __init__(self, spec: XLNetSpec) -> None:
        self.word_embedding = Embedding(spec.vocabulary, spec.width)
        self.mask_emb = nnx.Param(jnp.zeros((1, 1, spec.width)), axes=(None, None, None))
        self.layers = jax.vmap(lambda: Layer(spec), axis_size=spec.layers)()
        self.lm_loss = Head(spec)
        self.spec = spec

    def __call__(
        self,
        input_ids: Int[Array, "rows length"],
        memory: Float[Array, "layers rows memory embed"],
        relations: Relations,
        key: DropoutKey,
        *,
        reuse_len: int,
        dtype: DTypeLike,
        remat: Remat,
    ) -> tuple[Float[Array, "rows slots vocab"], Float[Array, "layers rows reuse embed"]]:
        """The logits of the query stream, and what each layer took in at the first `reuse_len` positions."""
        (rows, length), slots, rate = input_ids.shape, relations.query.visible.shape[1], self.spec.dropout
        for_input, for_distances, for_layers, for_output = islice(dropout_keys(key), 4)
        queries = jnp.broadcast_to(self.mask_emb[...].astype(dtype), (rows, slots, self.spec.width))
        x = dropout(jnp.concatenate([self.word_embedding(input_ids, dtype), queries], axis=1), rate, for_input)
        relations = relations._replace(distances=dropout(relations.distances.astype(dtype), rate, for_distances))

        def apply_layer(x: Hidden, own: tuple[Layer, Hidden, DropoutKey]) -> tuple[Hidden, Hidden]:
            layer, memory, key = own
            output = gathered(layer, dtype)(x, memory.astype(dtype), relations, key)
            return constrain(output, "batch", None, None), jax.lax.stop_gradient(x[:, :reuse_len])

        keys = None if for_layers is None else jax.random.split(for_layers, self.spec.layers)
        x, reused = jax.lax.scan(rematerialised(apply_layer, remat), x, (self.layers, memory, keys))
        return self.lm_loss(dropout(x[:, length:], rate, for_output), self.word_embedding), reused
