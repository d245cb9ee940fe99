"""Reading a `config.json`, for any family."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxrl.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_QUANTISATION = "quantization_config"


class Quantisation(NamedTuple):
    """A quantisation whose weights we can widen."""

    name: str
    block_size: tuple[int, ...] = ()
    """The rows and columns that share a scale, if the config says."""


def parse_config(settings: Mapping[str, Any]) -> "PreTrainedConfig":
    """transformers' config, which supplies the defaults and translates the keys that older versions wrote."""
    from transformers import AutoConfig

    read_quantisation(settings)
    try:
        # A copy, because transformers fills in nested settings, and an export should keep them as they were.
        return AutoConfig.for_model(**copy.deepcopy(without_quantisation(settings)))
    except Exception as error:
        raise UserError(f"The model's config.json is not valid: {error}") from error


def read_quantisation(settings: Mapping[str, Any]) -> Quantisation | None:
    """How the files' weights are quantised, if they are. Any scheme but FP8 and MXFP4 is refused."""
    if not (config := settings.get(_QUANTISATION)):
        return read_quantisation(text) if isinstance(text := settings.get("text_config"), Mapping) else None

    def require(section: Any, key: str, choices: list[Any]) -> Any:
        value = section.get(key) if isinstance(section, Mapping) else None
        if (value or None) not in choices:
            raise UserError(
                f"The model's config.json has a {_QUANTISATION} with {key}={value!r}, which jaxrl does not implement. "
                "Use the unquantised model, or one in FP8 or MXFP4."
            )
        return value

    method = require(config, "quant_method", ["mxfp4", "fp8", "compressed-tensors"])
    if method == "mxfp4":
        return Quantisation("MXFP4")
    if method == "fp8":
        require(config, "scale_fmt", [None, "float"])
        require(config, "expert_dtype", [None, "fp8"])
        return Quantisation("FP8", tuple(config.get("weight_block_size") or ()))
    require(config, "format", ["float-quantized", "naive-quantized"])
    require(config, "transform_config", [None])
    block_size = ()
    for group in (config.get("config_groups") or {}).values():
        weights = group.get("weights")
        require(weights, "type", ["float"])
        require(weights, "num_bits", [8])
        require(weights, "strategy", ["tensor", "channel", "block"])
        block_size = weights.get("block_structure") or block_size
    return Quantisation("FP8", tuple(block_size))


def without_quantisation(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of a `config.json` for the same model with its weights widened."""
    return {
        key: without_quantisation(value) if key.endswith("_config") and isinstance(value, Mapping) else value
        for key, value in settings.items()
        if key != _QUANTISATION
    }


def with_vocabulary(settings: Mapping[str, Any], size: int) -> dict[str, Any]:
    """The contents of a `config.json` for the same model with `size` tokens."""
    changed = dict(settings)
    # A vision-language model has the size in its `text_config`, and may repeat it outside.
    if "text_config" in settings:
        changed["text_config"] = settings["text_config"] | {"vocab_size": size}
    if "text_config" not in settings or "vocab_size" in settings:
        changed["vocab_size"] = size
    return changed


def implemented(key: str, value: Any, choices: Mapping[str, Any] | list[Any]) -> Any:
    """Returns the `value` of a `config.json`'s `key` if it is among the `choices`, and raises `UserError` otherwise."""
    if value not in list(choices):
        supported = ", ".join(str(choice) for choice in choices if choice is not None)
        raise UserError(
            f"The model's config.json has {key}={value!r}, which jaxrl does not implement. "
            + (f"Choose a model whose {key} is one of: {supported}." if supported else f"Choose one without {key}.")
        )
    return value
