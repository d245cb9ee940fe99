"""What a `config.json` says about a vision-language model. Each file here is one family, whole."""

from collections.abc import Mapping
from typing import Any

from jaxrl.models.configs import parse_config
from jaxrl.models.vision.families import gemma3, gemma4, idefics3, llava, qwen
from jaxrl.models.vision.spec import VisionLanguageSpec

FAMILIES = idefics3.FAMILIES | llava.FAMILIES | qwen.FAMILIES | gemma3.FAMILIES | gemma4.FAMILIES


def read_spec(settings: Mapping[str, Any]) -> VisionLanguageSpec:
    """The architecture that the contents of a `config.json` describe."""
    config = parse_config(settings)
    decoder, vision = FAMILIES[config.model_type](config)
    return VisionLanguageSpec(**vars(decoder), vision=vision)
