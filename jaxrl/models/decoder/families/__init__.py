"""What a `config.json` says about a decoder. Each file here has one publisher's `model_type`s."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxrl.models.configs import implemented, parse_config
from jaxrl.models.decoder.families import gemma, gemma4, gpt_oss, granite, llama, mistral, olmo, phi, qwen, qwen3_5
from jaxrl.models.decoder.families.base import Config, Family, Multimodal, usual_layer_type
from jaxrl.models.decoder.spec import DecoderSpec

FAMILIES: dict[str, Family | Multimodal] = {
    model_type: family
    for file in (llama, mistral, qwen, qwen3_5, gemma, gemma4, gpt_oss, granite, olmo, phi)
    for model_type, family in file.FAMILIES.items()
}

# Settings that change the result, with the only values that we implement unless a family reads them.
_FIXED: dict[str, list[Any]] = {
    "per_layer_config": [None],
    "rope_interleaved": [None, False],
    "partial_rotary_factor": [None, 1],
    "is_causal": [None, True],
    "use_bidirectional_attention": [None, False],
}


def read_spec(settings: Mapping[str, Any]) -> DecoderSpec:
    """The decoder that the contents of a `config.json` describe."""
    family = FAMILIES[implemented("model_type", settings.get("model_type"), FAMILIES)]
    if isinstance(family, Multimodal):
        config = parse_config(settings)
        decoder = decoder_inside(config)
        # Mistral 3 is tied by default, for its smallest model. transformers unties the others on seeing their head.
        tied = decoder.tied and settings.get("tie_word_embeddings", config.text_config.tie_word_embeddings)
        return replace(decoder, tied=tied, naming=decoder.naming.then(family.naming))
    for key, values in (_FIXED | {key: [None] for key in family.unset}).items():
        if key not in family.reads:
            implemented(key, settings.get(key), values)
    if settings["model_type"] == "mistral" and "layer_types" in settings:
        # As transformers does when it loads such a file.
        settings = {**settings, "model_type": "ministral"}
    config = parse_config(settings)
    if family.has_one_layer_type:
        for layer_type in settings.get("layer_types") or ():
            implemented("layer_types", layer_type, [usual_layer_type(config)])
    return family.describe(config)


def decoder_inside(config: Config) -> DecoderSpec:
    """The decoder of a `Multimodal` family."""
    family = FAMILIES[config.model_type]
    assert isinstance(family, Multimodal)
    for key in family.unset:
        implemented(key, getattr(config.text_config, key), [None])
    return read_text_config(config, config.text_config.to_dict(), family.placeholders)


def read_text_config(config: Config, settings: Mapping[str, Any], placeholders: Sequence[str]) -> DecoderSpec:
    """The decoder that `settings` describe, as a part of a multimodal model. `placeholders` are as in `Multimodal`."""
    text, tokens = read_spec(settings), [getattr(config, key) for key in placeholders]
    return replace(
        text,
        tied=bool(config.tie_word_embeddings),
        prefix="model.language_model.",
        never_sampled=tuple(token for token in tokens if token is not None and token < text.vocabulary),
    )
