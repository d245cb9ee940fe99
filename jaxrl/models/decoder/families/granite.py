"""Granite, dense and with experts: Llama with four multipliers."""

from typing import Any

from jaxrl.models.decoder.families.base import (
    EXPERT_NAMES,
    Config,
    Family,
    biases,
    describe,
    experts_spec,
    layer_kinds,
    positive,
)
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.naming import Naming, respelt

_IN_FILES = respelt(
    ("moe.experts.gate_up_proj", "moe.input_linear.weight"),
    ("moe.experts.down_proj", "moe.output_linear.weight"),
    ("moe.router.weight", "moe.router.layer.weight"),
)


def granite(config: Config) -> DecoderSpec:
    return describe(config, mlp_bias=config.mlp_bias, **_variations(config))


def granitemoe(config: Config) -> DecoderSpec:
    experts = experts_spec(config, "num_local_experts", "num_experts_per_tok", "intermediate_size")
    naming = EXPERT_NAMES.then(Naming(rules=((r"\.mlp\.", ".block_sparse_moe."),))).then(_IN_FILES)
    return describe(config, layer_kinds(config, experts), naming=naming, **_variations(config))


def _variations(config: Config) -> dict[str, Any]:
    return biases(config) | {
        "embedding_scale": positive(config, "embedding_multiplier"),
        "query_scale": positive(config, "attention_multiplier"),
        "residual_scale": positive(config, "residual_multiplier"),
        "output_scale": 1 / positive(config, "logits_scaling"),
    }


FAMILIES = {
    "granite": Family(granite, unset=("sliding_window",)),
    "granitemoe": Family(granitemoe, unset=("sliding_window",)),
}
