"""Gemma 4: an embedding for each layer, layers that share keys and values, and experts beside the dense MLP."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from jaxrl.errors import UserError
from jaxrl.models.configs import implemented
from jaxrl.models.decoder.context import Hidden, LayerContext, LayerInputs, LayerOutputs, Routing
from jaxrl.models.decoder.experts import Experts, Gates, Router
from jaxrl.models.decoder.families.base import (
    EXPERT_NAMES,
    Config,
    Family,
    Multimodal,
    attention_kind,
    attention_spec,
    biases,
    describe,
    experts_spec,
    soft_cap,
)
from jaxrl.models.decoder.layer import DecoderLayer, shard_rows
from jaxrl.models.decoder.norms import norm_of
from jaxrl.models.decoder.spec import Block, DecoderSpec, ExpertsSpec, LayerKind
from jaxrl.models.decoder.transformer import Decoder, Inserted, LayerEmbeddings
from jaxrl.models.layers import ACTIVATIONS, Embedding, Linear, gathered, scaled, unit_rms
from jaxrl.models.naming import Naming
from jaxrl.ops.remat import save_for_backward


class Gemma4Router(Router):
    """It normalises its input, and scales each expert's gate."""

    def __init__(self, spec: DecoderSpec, own: ExpertsSpec) -> None:
        super().__init__(spec, own)
        self.scale = nnx.Param(jnp.zeros(spec.width), axes=(None,), start="ones")
        self.per_expert_scale = nnx.Param(jnp.zeros(own.count), axes=(None,), start="ones")
        self.epsilon = spec.norm_epsilon

    def __call__(self, x: Hidden, copies: Int[Array, "rows length"]) -> tuple[Gates, Routing]:
        normed = unit_rms(x, self.epsilon) * self.scale[...] * x.shape[-1] ** -0.5
        gates, routing = super().__call__(normed.astype(x.dtype), copies)
        is_chosen = routing.experts[..., None] == jnp.arange(self.own.count)
        return gates * jnp.where(is_chosen, self.per_expert_scale[...], 0).sum(-1), routing


class Gemma4Layer(DecoderLayer):
    """A dense layer, with experts beside its MLP, and then a third branch that reads the layer's own embedding."""

    def __init__(self, spec: DecoderSpec, block: Block) -> None:
        super().__init__(spec, replace(block, experts=None))
        self.layer_scalar = nnx.Param(jnp.zeros(1), axes=(None,), start="ones")
        self.experts = Experts(spec, block.experts) if block.experts else None
        if block.experts:
            self.router = Gemma4Router(spec, block.experts)
            self.pre_feedforward_layernorm_2 = norm_of(spec)
            self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = norm_of(spec), norm_of(spec)
        if width := spec.layer_embedding_width:
            self.per_layer_input_gate = Linear(spec.width, width, (None, "embed"))
            self.per_layer_projection = Linear(width, spec.width, ("embed", None))
            self.post_per_layer_input_norm = norm_of(spec)

    def __call__(self, x: Hidden, inputs: LayerInputs, context: LayerContext) -> tuple[Hidden, LayerOutputs]:
        x, outputs = super().__call__(x, inputs, context)
        if inputs.embeddings is not None:
            gate = ACTIVATIONS[self.spec.activation](save_for_backward(self.per_layer_input_gate(x)))
            x += self.post_per_layer_input_norm(self.per_layer_projection(gate * inputs.embeddings))
        # transformers holds it as a buffer, which is never trained.
        return shard_rows(x * jax.lax.stop_gradient(self.layer_scalar[...])), outputs

    def feed_forward(self, x: Hidden, context: LayerContext) -> tuple[Hidden, Routing | None]:
        dense, _ = super().feed_forward(x, context)
        if self.experts is None:
            return dense, None
        gates, routing = self.router(x, context.copies)
        sparse = self.experts(self.pre_feedforward_layernorm_2(x), routing.experts, gates, context)
        dense, sparse = save_for_backward(shard_rows(dense)), save_for_backward(sparse)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(sparse), routing


class Gemma4Decoder(Decoder):
    layer_class = Gemma4Layer

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__(spec)
        if width := spec.layer_embedding_width:
            self.embed_tokens_per_layer = Embedding(spec.vocabulary, spec.layers * width)
            self.per_layer_model_projection = Linear(spec.width, spec.layers * width, (None, "embed"))
            self.per_layer_projection_norm = norm_of(spec, width)

    def layer_embeddings(
        self, input_ids: Int[Array, "rows length"], embedded: Hidden, inserted: Inserted | None
    ) -> LayerEmbeddings:
        """The mean, in norm, of a table's rows and a projection of the ordinary embedding."""
        if not (width := self.spec.layer_embedding_width):
            return None
        shape, dtype = (*input_ids.shape, -1, width), embedded.dtype
        ids = jnp.where(inserted.where, inserted.stand_in, input_ids) if inserted else input_ids
        looked_up = self.embed_tokens_per_layer(ids, dtype) * jnp.array(width**0.5, dtype)
        if inserted:
            # The stand-in is the pad token, whose row transformers does not train.
            looked_up = jnp.where(inserted.where[..., None], jax.lax.stop_gradient(looked_up), looked_up)
        projected = scaled(gathered(self.per_layer_model_projection, dtype)(embedded), self.spec.width**-0.5)
        both = self.per_layer_projection_norm(projected.reshape(shape)) + looked_up.reshape(shape)
        return jnp.moveaxis(scaled(both, 0.5**0.5), 2, 0)


def gemma4(config: Config) -> DecoderSpec:
    implemented("use_bidirectional_attention", config.use_bidirectional_attention, [None, "vision"])
    # The config of the unified models has no keys for these embeddings or for experts.
    if layer_embedding_width := getattr(config, "hidden_size_per_layer_input", None) or 0:
        implemented("vocab_size_per_layer_input", config.vocab_size_per_layer_input, [config.vocab_size])
    for changes in (config.to_dict().get("per_layer_config") or {}).values():
        for key in changes:
            implemented("per_layer_config", key, ["head_dim", "num_key_value_heads"])
    own_layers = config.num_hidden_layers - config.num_kv_shared_layers
    # The files hold keys' and values' weights for the layers that have no use for them.
    sharing = "|".join(map(str, range(own_layers, config.num_hidden_layers)))
    unused = rf"^model\.(language_model\.)?layers\.({sharing})\.self_attn\.[kv]_" if sharing else Naming.unused
    return describe(
        config,
        [_layer_kind(config, number, own_layers) for number in range(config.num_hidden_layers)],
        activation_key="hidden_activation",
        branch_norms="both",
        qk_norm="head",
        value_norm=True,
        query_scale=1.0,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=soft_cap(config, "final_logit_softcapping"),
        layer_embedding_width=layer_embedding_width,
        modules=Gemma4Decoder,
        naming=EXPERT_NAMES.then(Naming(rules=((r"\.router\.weight$", ".router.proj.weight"),), unused=unused)),
        **biases(config),
    )


def _layer_kind(config: Config, number: int, own_layers: int) -> LayerKind:
    """The layers after the first `own_layers` read the keys and values of the last of those that is of their type."""
    layer_type, mlp_width = config.layer_types[number], config.intermediate_size
    mixer = attention_spec(config.per_layer_config[number])
    if number < own_layers:
        mixer = replace(mixer, keys_are_values=config.attention_k_eq_v and layer_type == "full_attention")
    else:
        sources = [layer for layer in range(own_layers) if config.layer_types[layer] == layer_type]
        if not sources:
            raise UserError(f"In the model's config.json, num_kv_shared_layers leaves no {layer_type} layer to share.")
        mixer = replace(attention_spec(config.per_layer_config[sources[-1]]), source=sources[-1])
        mlp_width *= 2 if config.use_double_wide_mlp else 1
    keys = "num_experts", "top_k_experts", "moe_intermediate_size"
    experts = experts_spec(config, *keys) if getattr(config, "enable_moe_block", False) else None
    return attention_kind(config, layer_type, Block(mixer, mlp_width, experts))


_TEXT = Family(gemma4, unset=("attn_logit_softcapping",), reads=("per_layer_config", "use_bidirectional_attention"))
_WITH_TOWERS = Multimodal(
    Naming(unused=r"^model\.(vision_tower|audio_tower|vision_embedder|embed_vision|embed_audio)\."),
    ("image_token_id", "video_token_id", "audio_token_id"),
)

FAMILIES: dict[str, Family | Multimodal] = {
    "gemma4_text": _TEXT,
    "gemma4_unified_text": _TEXT,
    "gemma4": _WITH_TOWERS,
    "gemma4_unified": _WITH_TOWERS,
}
