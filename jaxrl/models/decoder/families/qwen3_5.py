"""Qwen3.5 and 3.6: gated delta nets among layers of gated attention, dense or with experts."""

from jaxrl.errors import UserError
from jaxrl.models.configs import implemented
from jaxrl.models.decoder.families.base import (
    Config,
    Family,
    Multimodal,
    attention_kind,
    attention_spec,
    biases,
    describe,
    experts_spec,
    positive,
)
from jaxrl.models.decoder.families.qwen import MOE_NAMES
from jaxrl.models.decoder.spec import Block, DecoderSpec, DeltaNetSpec, ExpertsSpec, LayerKind
from jaxrl.models.naming import Naming

_DELTA_NET_KEYS = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
_NAMES = MOE_NAMES.then(
    Naming(
        # transformers keeps this prefix when it saves the decoder of a multimodal checkpoint alone.
        older=((r"^model\.language_model\.", "model."),),
        # The layers that predict further tokens serve speculative decoding.
        unused=r"^mtp\.",
    )
)


def dense(config: Config) -> DecoderSpec:
    return _describe(config, config.intermediate_size, None)


def sparse(config: Config) -> DecoderSpec:
    experts = experts_spec(config, "num_experts", "num_experts_per_tok", "moe_intermediate_size")
    return _describe(config, positive(config, "shared_expert_intermediate_size"), experts)


def _describe(config: Config, mlp_width: int, experts: ExpertsSpec | None) -> DecoderSpec:
    implemented("attn_output_gate", getattr(config, "attn_output_gate", None), [None, True])
    implemented("output_gate_type", getattr(config, "output_gate_type", None), [None, "silu", "swish"])
    delta_net = DeltaNetSpec(*(positive(config, f"linear_{key}") for key in _DELTA_NET_KEYS))
    if delta_net.value_heads % delta_net.key_heads:
        raise UserError("In the model's config.json, linear_num_key_heads must divide linear_num_value_heads.")
    # On text the three axes of its positions are equal, so its rope is a plain one.
    block = Block(attention_spec(config), mlp_width, experts)
    by_type = {
        "linear_attention": LayerKind(Block(delta_net, mlp_width, experts)),
        "full_attention": attention_kind(config, "full_attention", block, partial_rope=True),
    }
    kinds = [by_type[implemented("layer_types", layer_type, by_type)] for layer_type in config.layer_types]
    return describe(
        config, kinds, qk_norm="head", gated_attention=True, centred_norms=True, naming=_NAMES, **biases(config)
    )


_WITH_TOWER = Multimodal(
    Naming(
        # An adapter that was trained on the decoder alone has its names.
        older=((r"^model\.(?=layers|embed_tokens|norm)", "model.language_model."),),
        unused=r"^model\.visual\.",
        # As Qwen publishes them.
        exports_fused=True,
    ),
    ("image_token_id", "video_token_id"),
)

FAMILIES: dict[str, Family | Multimodal] = {
    "qwen3_5_text": Family(dense, reads=("partial_rotary_factor",)),
    "qwen3_5_moe_text": Family(sparse, reads=("partial_rotary_factor",)),
    "qwen3_5": _WITH_TOWER,
    "qwen3_5_moe": _WITH_TOWER,
}
