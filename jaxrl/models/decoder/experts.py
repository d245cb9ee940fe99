"""A mixture of experts: a router picks a few small MLPs for each token.

The mesh axes `expert` and `tensor` split the experts between devices. Each takes all the tokens of those devices,
computes its own experts' share of them, and the shares are added up on the way back.
"""

import math
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxrl.devices.sharding import axis_names, partition
from jaxrl.models.decoder.context import Hidden, LayerContext, Routing
from jaxrl.models.decoder.spec import DecoderSpec, ExpertsSpec
from jaxrl.models.expert_linear import ExpertLinear
from jaxrl.models.layers import ACTIVATIONS, all_logits, axes_of, map_params
from jaxrl.ops.attention.attention import Kernel
from jaxrl.ops.experts.dispatch import Dispatched, through_experts
from jaxrl.ops.remat import save_for_backward, save_routing

Choices = Int[Array, "rows length active"]
Gates = Float[Array, "rows length active"]

_SPARE_CAPACITY = 2
"""A device takes up to this many times its even share of the tokens in one round."""


class _Split(NamedTuple):
    """The mesh axes that split each thing."""

    rows: tuple[str, ...] = ()
    experts: tuple[str, ...] = ()
    width: tuple[str, ...] = ()


class Router(nnx.Module):
    """Scores the experts for each token, in float32, and gives the best their gates."""

    def __init__(self, spec: DecoderSpec, own: ExpertsSpec) -> None:
        self.weight = nnx.Param(jnp.zeros((own.count, spec.width)), axes=(None, "embed"))
        self.bias = nnx.Param(jnp.zeros(own.count), axes=(None,), start="zeros") if own.bias else None
        self.own = own

    def __call__(self, x: Hidden, copies: Int[Array, "rows length"]) -> tuple[Gates, Routing]:
        logits = all_logits(x, self.weight[...])
        if self.bias is not None:
            logits += self.bias[...]
        experts = save_routing(lax.top_k(lax.stop_gradient(logits), self.own.active)[1])
        is_chosen = experts[..., None] == jnp.arange(self.own.count)
        logps = jax.nn.log_softmax(logits)
        chosen = jnp.where(is_chosen, logps[..., None, :], 0.0).sum(-1)
        gates = jax.nn.softmax(chosen) if self.own.renormalised else jnp.exp(chosen)
        load, probability = ((each * copies[..., None]).sum((0, 1)) for each in (is_chosen.any(-2), jnp.exp(logps)))
        return gates, Routing(experts, load.astype(jnp.float32), probability)


class Experts(nnx.Module):
    """Gated MLPs of one size, with their matrices stacked."""

    def __init__(self, spec: DecoderSpec, own: ExpertsSpec) -> None:
        linear = partial(ExpertLinear, own.count, bias=own.bias, inputs_first=own.inputs_first)
        self.gate_up_proj = linear(spec.width, 2 * own.width, (None, "expert_embed"))
        self.down_proj = linear(own.width, spec.width, ("expert_embed", None))
        self.layer = nnx.data(None)
        self.own, self.activation = own, spec.activation

    def at_layer(self, index: Int[Array, ""]) -> Self:
        """One layer of stacked experts. Unlike a slice, it copies none, so decoding reads only those that it uses."""
        picked = jax.tree.map(lambda x: x, self)
        picked.layer = nnx.data(index)
        return picked

    def __call__(self, x: Hidden, choices: Choices, gates: Gates, context: LayerContext) -> Hidden:
        choices = jnp.where(context.copies[..., None] > 0, choices, -1)
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            return self._own_share(x, choices, gates, context.kernel, _Split())
        rows = partition(mesh, x.shape, ("batch", None, None))
        experts, width = partition(mesh, (self.own.count, x.shape[-1]), ("experts", "expert_embed"))
        split = _Split(*(tuple(a for a in axis_names(each) if mesh.shape[a] > 1) for each in (rows[0], experts, width)))
        weights = jax.tree.map(_spec_of, self, is_leaf=lambda node: isinstance(node, nnx.Param))

        def on_a_device(own: Self, x: Hidden, choices: Choices, gates: Gates) -> Hidden:
            return map_params(partial(_gathered, split.width), own)._own_share(x, choices, gates, context.kernel, split)

        apply = jax.shard_map(on_a_device, in_specs=(weights, rows, rows, rows), out_specs=rows, check_vma=False)
        return apply(self, x, choices, gates)

    def _own_share(self, x: Hidden, choices: Choices, gates: Gates, kernel: Kernel, split: _Split) -> Hidden:
        """One device's part of `__call__`."""
        traded = tuple(axis for axis in split.experts if axis in split.rows)
        if traded:
            x, choices, gates = lax.all_gather((x, choices, gates), traded, tiled=True)
        devices = math.prod(map(lax.axis_size, split.experts))
        count = self.own.count // devices
        if split.experts:
            choices -= count * lax.axis_index(split.experts)
        capacity = min(choices.size, math.ceil(_SPARE_CAPACITY * choices.size / devices))
        tokens, choices, gates = (lax.collapse(each, 0, 2) for each in (x, choices, gates))
        out = through_experts(partial(self._mlp, kernel), tokens, choices, gates, count, capacity).reshape(x.shape)
        if traded:
            out = lax.psum_scatter(out, traded, tiled=True)
        return lax.psum(out, tuple(axis for axis in split.experts if axis not in traded))

    def _mlp(self, kernel: Kernel, rows: Dispatched) -> Float[Array, "rows embed"]:
        both = save_for_backward(self.gate_up_proj(rows.x, rows, kernel, self.layer))
        if self.own.activation:
            hidden = self.own.activation(both)
        else:
            gate, up = jnp.split(both, 2, axis=-1)
            hidden = ACTIVATIONS[self.activation](gate) * up
        # The gates come before the last product, so that their gradient does not need its result.
        return self.down_proj((hidden * rows.gates).astype(both.dtype), rows, kernel, self.layer, rows.gates)


def _spec_of(leaf: nnx.Param | Array) -> nnx.Param | PartitionSpec:
    if not isinstance(leaf, nnx.Param):
        return PartitionSpec()
    spec = partition(jax.sharding.get_abstract_mesh(), leaf.shape, axes_of(leaf))
    return jax.tree.map(lambda _: spec, leaf)


def _gathered(mesh_axes: tuple[str, ...], leaf: nnx.Variable) -> nnx.Variable:
    """A weight whole along the model's width. Its gradient is then a reduce-scatter."""
    axes = axes_of(leaf) if isinstance(leaf, nnx.Param) else ()
    if "expert_embed" not in axes or not mesh_axes:
        return leaf
    return leaf.replace(lax.all_gather(leaf[...], mesh_axes, axis=axes.index("expert_embed"), tiled=True))
