"""The gated delta net: a mixer that keeps a state of fixed size in place of keys and values."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from jaxrl.devices.sharding import constrain, partition
from jaxrl.models.decoder.context import Hidden, LayerContext, LayerInputs, RecurrentState
from jaxrl.models.decoder.spec import DecoderSpec, DeltaNetSpec
from jaxrl.models.layers import ACTIVATIONS, Heads, Linear, RMSNorm
from jaxrl.ops.delta_rule import DeltaInputs, State, gated_delta_rule
from jaxrl.ops.lineage import causal_convolution
from jaxrl.ops.remat import save_for_backward

_L2_EPSILON = 1e-6


class Convolution(nnx.Module):
    """The weight of a causal convolution of each channel, in torch's layout."""

    def __init__(self, channels: int, width: int) -> None:
        self.weight = nnx.Param(jnp.zeros((channels, 1, width)), axes=("heads", None, None))


class GatedDeltaNet(nnx.Module):
    """A short convolution, the gated delta rule in float32, and a gated norm."""

    def __init__(self, spec: DecoderSpec, own: DeltaNetSpec) -> None:
        values = own.value_heads * own.value_dim
        self.in_proj_qkv = Linear(spec.width, own.channels, ("heads", "embed"))
        self.in_proj_z = Linear(spec.width, values, ("heads", "embed"))
        self.in_proj_b = Linear(spec.width, own.value_heads, ("heads", "embed"))
        self.in_proj_a = Linear(spec.width, own.value_heads, ("heads", "embed"))
        self.conv1d = Convolution(own.channels, own.convolution_width)
        self.dt_bias = nnx.Param(jnp.zeros(own.value_heads), axes=(None,), start="ones")
        self.A_log = nnx.Param(jnp.zeros(own.value_heads), axes=(None,), start="log_rate")
        self.norm = RMSNorm(own.value_dim, spec.norm_epsilon)
        self.out_proj = Linear(values, spec.width, ("embed", "heads"))
        self.own, self.activation = own, spec.activation

    def __call__(self, x: Hidden, _inputs: LayerInputs, context: LayerContext) -> tuple[Hidden, RecurrentState]:
        """The output, and the state of the sequence that ends each row."""
        own, (memory, tail) = self.own, context.state or (None, None)
        qkv, z, b, a = (
            save_for_backward(constrain(linear(x), "batch", None, "heads"))
            for linear in (self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)
        )
        convolved, tail = causal_convolution(qkv, self.conv1d.weight[...][:, 0], context.until, tail)
        keys = own.key_heads * own.key_dim
        q, k, v = jnp.split(ACTIVATIONS[self.activation](convolved), [keys, 2 * keys], axis=-1)

        def unit_heads(x: Array) -> Heads:
            x = x.reshape(*x.shape[:2], own.key_heads, -1)
            x *= jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _L2_EPSILON)
            return x.repeat(own.value_heads // own.key_heads, axis=2)

        rate, bias, b, a = (each.astype(jnp.float32) for each in (self.A_log[...], self.dt_bias[...], b, a))
        inputs = DeltaInputs(
            q=unit_heads(q) * own.key_dim**-0.5,
            k=unit_heads(k),
            v=v.reshape(*x.shape[:2], own.value_heads, -1),
            log_decay=-jnp.exp(rate) * jax.nn.softplus(a + bias),
            beta=jax.nn.sigmoid(b),
        )
        mixed, memory = _on_each_device(inputs, context.until, memory)
        gated = self.norm(mixed).reshape(z.shape) * jax.nn.silu(z.astype(jnp.float32))
        return self.out_proj(gated.astype(x.dtype)), RecurrentState(memory, tail)


def _on_each_device(inputs: DeltaInputs, until: Int[Array, "rows length"], state: State | None) -> tuple[Heads, State]:
    """Rows and heads are independent, so no device needs anything of another."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return gated_delta_rule(inputs, until, state)
    heads = partition(mesh, inputs.beta.shape, ("batch", None, "heads"))
    rows, states = PartitionSpec(heads[0]), PartitionSpec(heads[0], heads[2])
    rule = jax.shard_map(gated_delta_rule, in_specs=(heads, rows, states), out_specs=(heads, states), check_vma=False)
    return rule(inputs, until, state)
