"""Gemma 2 and Gemma 3."""

from dataclasses import replace

from jaxrl.models.decoder.families.base import (
    LLAVA_NAMES,
    Config,
    Family,
    Multimodal,
    biases,
    describe,
    positive,
    soft_cap,
)
from jaxrl.models.decoder.spec import DecoderSpec


def gemma2(config: Config) -> DecoderSpec:
    return describe(
        config,
        activation_key="hidden_activation",
        branch_norms="both",
        centred_norms=True,
        embedding_scale=config.hidden_size**0.5,
        query_scale=positive(config, "query_pre_attn_scalar") ** -0.5,
        attention_cap=soft_cap(config, "attn_logit_softcapping"),
        logit_cap=soft_cap(config, "final_logit_softcapping"),
        **biases(config),
    )


def gemma3(config: Config) -> DecoderSpec:
    return replace(gemma2(config), qk_norm="head")


FAMILIES: dict[str, Family | Multimodal] = {
    "gemma2": Family(gemma2),
    "gemma3_text": Family(gemma3, unset=("attn_logit_softcapping",)),
    # transformers applies that cap to a text checkpoint only.
    "gemma3": Multimodal(LLAVA_NAMES, ("image_token_id",), unset=("final_logit_softcapping",)),
}
