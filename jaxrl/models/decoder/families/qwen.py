"""Qwen2 and Qwen3, dense and with experts."""

from dataclasses import replace

from jaxrl.models.decoder.families.base import (
    EXPERT_NAMES,
    GATE_NAMES,
    Config,
    Family,
    biases,
    describe,
    experts_spec,
    layer_kinds,
    positive,
)
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.naming import expert_by_expert

MOE_NAMES = EXPERT_NAMES.then(GATE_NAMES).then(expert_by_expert("gate_proj", "up_proj", "down_proj"))


def qwen2(config: Config) -> DecoderSpec:
    return describe(config, qkv_bias=True)


def qwen3(config: Config) -> DecoderSpec:
    return describe(config, qk_norm="head", **biases(config))


def qwen3_moe(config: Config) -> DecoderSpec:
    keys = "num_experts", "num_experts_per_tok", "moe_intermediate_size"
    experts = experts_spec(config, *keys, renormalised=config.norm_topk_prob)
    step, kinds = positive(config, "decoder_sparse_step"), layer_kinds(config)
    for number, kind in enumerate(kinds):
        if (number + 1) % step == 0 and number not in config.mlp_only_layers:
            kinds[number] = kind._replace(block=replace(kind.block, mlp_width=None, experts=experts))
    return describe(config, kinds, qk_norm="head", naming=MOE_NAMES, **biases(config))


FAMILIES = {"qwen2": Family(qwen2), "qwen3": Family(qwen3), "qwen3_moe": Family(qwen3_moe, has_one_layer_type=True)}
