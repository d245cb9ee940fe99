"""One layer of a decoder."""

from collections.abc import Callable

from flax import nnx

from jaxrl.devices.sharding import constrain
from jaxrl.models.decoder.attention import SelfAttention
from jaxrl.models.decoder.context import Hidden, LayerContext, LayerInputs, LayerOutputs, Routing
from jaxrl.models.decoder.delta_net import GatedDeltaNet
from jaxrl.models.decoder.feed_forward import GatedMLP, MixtureOfExperts
from jaxrl.models.decoder.norms import norm_of
from jaxrl.models.decoder.spec import AttentionSpec, Block, DecoderSpec
from jaxrl.models.layers import scaled
from jaxrl.ops.remat import save_for_backward


class DecoderLayer(nnx.Module):
    """A mixer and then a feed-forward, each with its norms, and added to the residual stream."""

    def __init__(self, spec: DecoderSpec, block: Block) -> None:
        self.spec, self.block = spec, block
        if isinstance(block.mixer, AttentionSpec):
            self.self_attn = SelfAttention(spec, block.mixer)
        else:
            self.linear_attn = GatedDeltaNet(spec, block.mixer)
        if block.experts:
            self.mlp: GatedMLP | MixtureOfExperts = MixtureOfExperts(spec, block.experts, block.mlp_width)
        elif block.mlp_width:
            self.mlp = GatedMLP(spec, block.mlp_width)
        # In transformers' names, `post_attention_layernorm` either closes the mixer or opens the feed-forward.
        self.input_layernorm = None if spec.branch_norms == "after" else norm_of(spec)
        self.post_attention_layernorm = norm_of(spec)
        self.pre_feedforward_layernorm = norm_of(spec) if spec.branch_norms == "both" else None
        self.post_feedforward_layernorm = None if spec.branch_norms == "before" else norm_of(spec)

    def __call__(self, x: Hidden, inputs: LayerInputs, context: LayerContext) -> tuple[Hidden, LayerOutputs]:
        mixer = self.self_attn if isinstance(self.block.mixer, AttentionSpec) else self.linear_attn
        mixed, cached = mixer(_maybe(self.input_layernorm, x), inputs, context)
        if self.post_feedforward_layernorm:
            x += self.post_attention_layernorm(save_for_backward(shard_rows(mixed)))
            fed, routing = self.feed_forward(x, context)
            x += self.post_feedforward_layernorm(save_for_backward(shard_rows(fed)))
        else:
            x = save_for_backward(shard_rows(x + scaled(mixed, self.spec.residual_scale)))
            fed, routing = self.feed_forward(x, context)
            x += scaled(fed, self.spec.residual_scale)
        return shard_rows(x), LayerOutputs(cached, routing)

    def feed_forward(self, x: Hidden, context: LayerContext) -> tuple[Hidden, Routing | None]:
        """The second branch, from the residual stream up to any norm that closes it."""
        opening = (
            self.post_attention_layernorm if self.spec.branch_norms == "before" else self.pre_feedforward_layernorm
        )
        x = _maybe(opening, x)
        return self.mlp(x, context) if isinstance(self.mlp, MixtureOfExperts) else (self.mlp(x), None)


def shard_rows(x: Hidden) -> Hidden:
    return constrain(x, "batch", None, None)


def _maybe(norm: Callable[[Hidden], Hidden] | None, x: Hidden) -> Hidden:
    return x if norm is None else norm(x)
