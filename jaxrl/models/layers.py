"""Layers with the names and layouts of transformers' weights, so that import and export move nothing.

Weights start as zeros: modules are built for their shapes, and the values come from a checkpoint.
A weight's `start` says how it is drawn where there is none.
Each layer computes in the type of its input.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, repeat
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, DTypeLike, Float, Int, Key, UInt32

from jaxrl.devices.platform import runs_on_cpu
from jaxrl.devices.sharding import columns_to_rows, constrain, gather_weight, moved
from jaxrl.ops.explicit import accepts_explicit_sharding
from jaxrl.ops.remat import save_for_backward

M = TypeVar("M", bound=nnx.Module)
T = TypeVar("T")
Heads = Float[Array, "rows length heads dim"]
DropoutKey = Key[Array, ""] | None


_FEW_TOKENS = 32

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


class Linear(nnx.Module):
    """`x @ weight.T + bias`, with LoRA's update once it is adapted."""

    lora_scale = 0.0

    def __init__(self, inputs: int, outputs: int, axes: tuple[str | None, str | None], *, bias: bool = False) -> None:
        self.weight = nnx.Param(jnp.zeros((outputs, inputs)), axes=axes)
        self.bias = nnx.Param(jnp.zeros(outputs), axes=(None,), start="zeros") if bias else None

    def adapt(self, rank: int, scale: float) -> None:
        """Adds LoRA's factors. `B` starts at 0, so the layer starts as it was."""
        (*stack, outputs, inputs), axes = self.weight.shape, self.weight.get_metadata("axes")
        self.lora_A = nnx.Param(jnp.zeros((*stack, rank, inputs)), axes=(None, axes[1]), start="fan_in")
        self.lora_B = nnx.Param(jnp.zeros((*stack, outputs, rank)), axes=(axes[0], None), start="zeros")
        self.lora_scale = scale

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        # As one matrix: with more axes, XLA's CPU backend transposes a copy of the gradient, which costs a third more.
        flat = self._to_weights(x.reshape(-1, x.shape[-1]))
        y = project(flat, self.weight[...])
        if self.lora_scale:
            y += project(save_for_backward(project(flat, self.lora_A[...]) * self.lora_scale), self.lora_B[...])
        y = self._to_tokens(y).reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)

    def _to_weights(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens inputs"]:
        """Sends the tokens to weights that `shard_for_decode` has split. Other weights have been gathered."""
        match self.weight.get_metadata("axes"):
            case ("decode", _):
                return moved(x, ("batch", None), ("replica", None))
            case (_, "decode"):
                return moved(x, ("batch", "heads"), ("replica", "decode"))
        return x

    def _to_tokens(self, y: Float[Array, "tokens outputs"]) -> Float[Array, "tokens outputs"]:
        match self.weight.get_metadata("axes"):
            case ("decode", _):
                return moved(y, ("replica", "decode"), ("batch", "heads"))
            case (_, "decode"):
                return constrain(y, "batch", None)
        return y


def project(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "outputs inputs"], dtype: DTypeLike | None = None
) -> Float[Array, "tokens outputs"]:
    """`x @ weight.T`, computed in the type of `x`, with a result of that type or of `dtype`."""
    weight = weight.astype(x.dtype)
    product = partial(jnp.einsum, preferred_element_type=dtype)
    if len(x) > _FEW_TOKENS or not runs_on_cpu():
        return product("ti,oi->to", x, weight)
    # A CPU repacks the right operand for each product, which in decoding takes as long as the product itself.
    return jax.lax.optimization_barrier(product("oi,ti->ot", weight, x)).T


def all_logits(
    hidden: Float[Array, "*batch embed"], unembedding: Float[Array, "vocab embed"]
) -> Float[Array, "*batch vocab"]:
    """Computes `hidden @ unembedding.T`, with a result in float32."""
    return project(hidden.reshape(-1, hidden.shape[-1]), unembedding, jnp.float32).reshape(*hidden.shape[:-1], -1)


class Embedding(nnx.Module):
    """A table with a row for each token, which serves as the embedding or the output head."""

    trainable_ids: tuple[int, ...] = ()

    def __init__(self, vocabulary: int, width: int) -> None:
        self.weight = nnx.Param(jnp.zeros((vocabulary, width)), axes=(None, "table"))

    def adapt(self, ids: tuple[int, ...]) -> None:
        """Adds rows that take the place of those tokens' own, so that they can be trained while the rest is frozen."""
        self.token_rows = nnx.Param(jnp.zeros((len(ids), self.weight.shape[1])), axes=(None, "table"))
        self.trainable_ids = ids

    @property
    def table(self) -> Float[Array, "vocab embed"]:
        """The whole table, with any trained rows in place."""
        weight = self.weight[...]
        if not self.trainable_ids:
            return weight
        return _replace_rows(weight, np.array(self.trainable_ids), self.token_rows[...])

    def __call__(self, ids: Int[Array, "rows length"], dtype: DTypeLike) -> Float[Array, "rows length embed"]:
        # Each device looks up its own columns for everyone's tokens, which is far less than gathering the table.
        ids = constrain(ids, "replica", None)
        columns = self.weight[...][ids].astype(dtype)
        if self.trainable_ids:
            # Not from `table`, which decoding would copy for every token.
            row_of_token = np.full(self.weight.shape[0], -1, np.int32)
            row_of_token[list(self.trainable_ids)] = range(len(self.trainable_ids))
            rows = jnp.asarray(row_of_token)[ids]
            columns = jnp.where((rows >= 0)[..., None], self.token_rows[...][rows].astype(dtype), columns)
        return columns_to_rows(columns)


@accepts_explicit_sharding
def _replace_rows(
    table: Float[Array, "vocab embed"], ids: Int[np.ndarray, " rows"], rows: Float[Array, "rows embed"]
) -> Float[Array, "vocab embed"]:
    return table.at[ids].set(rows.astype(table.dtype))


class RMSNorm(nnx.Module):
    """Divides by the root mean square, in float32, and then scales."""

    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = nnx.Param(jnp.zeros(width), axes=(None,), start="ones")
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        return unit_rms(x, self.epsilon).astype(x.dtype) * self.weight[...].astype(x.dtype)


def unit_rms(x: Float[Array, "*batch embed"], epsilon: float) -> Float[Array, "*batch embed"]:
    """`x` over its root mean square, in float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)


def scaled(x: Float[Array, "*shape"], factor: float) -> Float[Array, "*shape"]:
    """`x * factor`, without rounding the factor to the type of `x`."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


class LayerNorm(nnx.Module):
    """Normalises to mean 0 and variance 1, then scales and shifts, all in float32."""

    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = nnx.Param(jnp.zeros(width), axes=(None,), start="ones")
        self.bias = nnx.Param(jnp.zeros(width), axes=(None,), start="zeros")
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        centred = x.astype(jnp.float32) - x.mean(-1, keepdims=True, dtype=jnp.float32)
        normed = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + self.epsilon)
        return (normed * self.weight[...] + self.bias[...]).astype(x.dtype)


def dropout_keys(key: DropoutKey) -> Iterator[DropoutKey]:
    """A new key for each place that drops something, or None for all of them."""
    return repeat(None) if key is None else (jax.random.fold_in(key, place) for place in count())


def dropout(x: Float[Array, "*shape"], rate: float, key: DropoutKey) -> Float[Array, "*shape"]:
    """Zeroes a share `rate` of `x` and scales up the rest. With no key, as in evaluation, nothing is dropped."""
    if key is None or not rate:
        return x
    return jnp.where(_random_bits(key, x.shape) >= jnp.uint32(rate * (2**32 - 1)), x / (1 - rate), 0)


def _random_bits(key: Key[Array, ""], shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    """Each place's number, hashed by two keyed rounds of MurmurHash3's finaliser. It is the same on every mesh.

    `jax.random.bits` takes five times the operations, and on a CPU more time than the layers that are masked.
    """
    bits = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        bits = bits * size + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    for word in jax.random.bits(key, (2,), jnp.uint32):
        bits ^= word
        bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return bits


def gathered(module: M, dtype: DTypeLike) -> M:
    """`module` with its weights cast, and then fetched whole from the devices that split them along `embed`."""

    def gather(param: nnx.Variable) -> nnx.Variable:
        return param.replace(gather_weight(param[...].astype(dtype), axes_of(param)))

    return map_params(gather, module)


def axes_of(param: nnx.Variable) -> tuple[str | None, ...]:
    """The names of all of a weight's axes. That of stacked layers has none, and is not split."""
    axes = param.get_metadata("axes")
    return (None,) * (param.ndim - len(axes)) + axes


def map_params(change: Callable[[nnx.Variable], nnx.Variable], module: T) -> T:
    """Applies `change` to each weight of `module`, together with its metadata."""
    return jax.tree.map(change, module, is_leaf=lambda node: isinstance(node, nnx.Param))
