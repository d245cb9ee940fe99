"""Reading a `config.json`, for any family."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxrl.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def parse_config(settings: Mapping[str, Any]) -> "PreTrainedConfig":
    """transformers' config, which supplies the defaults and translates the keys that older versions wrote."""
    from transformers import AutoConfig

    implemented("quantization_config", settings.get("quantization_config"), [None])
    try:
        # A copy, because transformers fills in nested settings, and an export should keep them as they were.
        return AutoConfig.for_model(**copy.deepcopy(dict(settings)))
    except Exception as error:
        raise UserError(f"The model's config.json is not valid: {error}") from error


def implemented(key: str, value: Any, choices: Mapping[str, Any] | list[Any]) -> Any:
    """Returns the `value` of a `config.json`'s `key` if it is among the `choices`, and raises `UserError` otherwise."""
    if value not in list(choices):
        supported = ", ".join(str(choice) for choice in choices if choice is not None)
        raise UserError(
            f"The model's config.json has {key}={value!r}, which jaxrl does not implement. "
            + (f"Choose a model whose {key} is one of: {supported}." if supported else f"Choose one without {key}.")
        )
    return value
