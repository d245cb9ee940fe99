"""A layer's feed-forward: a dense MLP, or a mixture of experts."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrl.devices.sharding import constrain
from jaxrl.models.decoder.context import Hidden, LayerContext, Routing
from jaxrl.models.decoder.experts import Experts, Router
from jaxrl.models.decoder.spec import DecoderSpec, ExpertsSpec
from jaxrl.models.layers import ACTIVATIONS, Linear
from jaxrl.ops.remat import save_for_backward


class GatedMLP(nnx.Module):
    """`down(activation(gate(x)) * up(x))`."""

    def __init__(self, spec: DecoderSpec, width: int) -> None:
        if spec.fused_projections:
            self.gate_up_proj = Linear(spec.width, 2 * width, ("mlp", "embed"), bias=spec.mlp_bias)
        else:
            self.gate_proj = Linear(spec.width, width, ("mlp", "embed"), bias=spec.mlp_bias)
            self.up_proj = Linear(spec.width, width, ("mlp", "embed"), bias=spec.mlp_bias)
        self.down_proj = Linear(width, spec.width, ("embed", "mlp"), bias=spec.mlp_bias)
        self.activation, self.is_fused = spec.activation, spec.fused_projections

    def __call__(self, x: Hidden) -> Hidden:
        parts = jnp.split(self.gate_up_proj(x), 2, axis=-1) if self.is_fused else [self.gate_proj(x), self.up_proj(x)]
        gate, up = (save_for_backward(constrain(part, "batch", None, "mlp")) for part in parts)
        return self.down_proj(ACTIVATIONS[self.activation](gate) * up)


class MixtureOfExperts(nnx.Module):
    """Routed experts, and with a `shared_width` one more that takes every token, behind a gate of its own."""

    def __init__(self, spec: DecoderSpec, own: ExpertsSpec, shared_width: int | None) -> None:
        self.router, self.experts = Router(spec, own), Experts(spec, own)
        self.shared_expert = GatedMLP(spec, shared_width) if shared_width else None
        if shared_width:
            self.shared_expert_gate = Linear(spec.width, 1, (None, "embed"))

    def __call__(self, x: Hidden, context: LayerContext) -> tuple[Hidden, Routing]:
        gates, routing = self.router(x, context.copies)
        out = self.experts(x, routing.experts, gates, context)
        if self.shared_expert:
            out += jax.nn.sigmoid(self.shared_expert_gate(x)) * save_for_backward(self.shared_expert(x))
        return out, routing
