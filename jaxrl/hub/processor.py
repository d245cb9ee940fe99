"""transformers' image processors, and their files."""

import copy
from collections.abc import Mapping
from typing import Any

from jaxrl.errors import UserError, suggest
from jaxrl.hub.files import Files

# Qwen's processor takes these in place of `size`.
_PIXEL_BOUNDS = ("min_pixels", "max_pixels")
# Gemma's processors hold this, but the model decides it.
_UNREAD = ("image_seq_length",)
# Qwen2.5-VL came out with a class that transformers then dropped, and many tuned models still name it.
_DROPPED_CLASS, _ITS_SUCCESSOR = "Qwen2_5_VLImageProcessor", "Qwen2VLImageProcessor"


def load_image_processor(files: Files, changes: Mapping[str, Any]) -> Any:
    """The model's processor on its Pillow back end, with `changes` to its settings."""
    import transformers

    settings = _image_settings(files)

    def load(**changes: Any) -> Any:
        if _names_dropped_class(settings):
            return getattr(transformers, f"{_ITS_SUCCESSOR}Pil").from_dict(copy.deepcopy(settings | changes))
        return transformers.AutoImageProcessor.from_pretrained(**files.for_transformers, backend="pil", **changes)

    try:
        processor = load()
    except Exception as error:
        raise UserError(
            f"{files.key}: cannot load the image processor of {files.name}. Check its files.\n{error}"
        ) from error
    keys = [key for key in processor.valid_kwargs.__annotations__ if key not in _UNREAD]
    known = [key for key in keys if key in _PIXEL_BOUNDS or getattr(processor, key, None) is not None]
    if "size" in changes and any(key in changes or settings.get(key) for key in _PIXEL_BOUNDS):
        raise UserError("data.processor_kwargs.size has no effect beside min_pixels and max_pixels. Set those instead.")
    for key in changes:
        if key not in keys:
            raise UserError(f"data.processor_kwargs.{key} is not a setting of this processor. {suggest(key, known)}")
        if key not in known:
            raise UserError(f"data.processor_kwargs: jaxrl does not implement {key} for this model. Leave it out.")
    try:
        return load(**changes) if changes else processor
    except Exception as error:
        raise UserError(f"data.processor_kwargs: the image processor refuses these settings ({error}).") from error


def _image_settings(files: Files) -> dict[str, Any]:
    nested = (files.read_json("processor_config.json") or {}).get("image_processor")
    return nested or files.read_json("preprocessor_config.json") or {}


def _names_dropped_class(settings: Mapping[str, Any]) -> bool:
    return str(settings.get("image_processor_type")).startswith(_DROPPED_CLASS)


def processor_files(files: Files, changes: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The contents of the processor's files, with `changes`. The chat template is saved with the tokenizer."""
    found = {}
    for name in ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"):
        if settings := files.read_json(name):
            settings.pop("chat_template", None)
            image_settings = settings if name == "preprocessor_config.json" else settings.get("image_processor", {})
            image_settings.update(changes)
            if _names_dropped_class(image_settings):
                image_settings["image_processor_type"] = _ITS_SUCCESSOR
            found[name] = settings
    return found
