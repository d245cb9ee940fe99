"""Mistral, Ministral and Mixtral."""

from jaxrl.errors import UserError
from jaxrl.models.decoder.families.base import (
    EXPERT_NAMES,
    GATE_NAMES,
    LLAVA_NAMES,
    Config,
    Family,
    Multimodal,
    describe,
    experts_spec,
    layer_kinds,
)
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.naming import expert_by_expert, respelt


def ministral3(config: Config) -> DecoderSpec:
    """Its queries grow with their position, as Llama 4's do."""
    keys = "llama_4_scaling_beta", "original_max_position_embeddings"
    growth, length = map(config.rope_parameters.get, keys)
    if growth is None or not length:
        raise UserError(f"The model's config.json needs {' and '.join(keys)} in its rope_parameters. Correct it.")
    kinds = [
        kind._replace(rope=kind.rope and kind.rope._replace(query_growth=growth, original_length=length))
        for kind in layer_kinds(config)
    ]
    return describe(config, kinds)


def mixtral(config: Config) -> DecoderSpec:
    experts = experts_spec(config, "num_local_experts", "num_experts_per_tok", "intermediate_size")
    naming = EXPERT_NAMES.then(GATE_NAMES).then(respelt((".mlp.", ".block_sparse_moe.")))
    return describe(config, layer_kinds(config, experts), naming=naming.then(expert_by_expert("w1", "w3", "w2")))


FAMILIES: dict[str, Family | Multimodal] = {
    "mistral": Family(describe),
    "ministral": Family(describe),
    "ministral3": Family(ministral3, has_one_layer_type=True),
    "mixtral": Family(mixtral, has_one_layer_type=True),
    "mistral3": Multimodal(LLAVA_NAMES, ("image_token_id",)),
}
