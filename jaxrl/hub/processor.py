"""transformers' image processors, and their files."""

from collections.abc import Mapping
from typing import Any

from jaxrl.errors import UserError, suggest
from jaxrl.hub.files import Files

# Qwen's processor takes these in place of `size`.
_PIXEL_BOUNDS = ("min_pixels", "max_pixels")


def load_image_processor(files: Files, changes: Mapping[str, Any]) -> Any:
    """The model's processor on its Pillow back end, with `changes` to its settings."""
    from transformers import AutoImageProcessor

    def load(**changes: Any) -> Any:
        return AutoImageProcessor.from_pretrained(**files.for_transformers, backend="pil", **changes)

    try:
        processor = load()
    except Exception as error:
        raise UserError(
            f"{files.key}: cannot load the image processor of {files.name}. Check its files.\n{error}"
        ) from error
    keys = processor.valid_kwargs.__annotations__
    known = [key for key in keys if key in _PIXEL_BOUNDS or getattr(processor, key, None) is not None]
    if "size" in changes and any(key in changes or key in _image_settings(files) for key in _PIXEL_BOUNDS):
        raise UserError("data.processor_kwargs.size has no effect beside min_pixels and max_pixels. Set those instead.")
    if unknown := next((key for key in changes if key not in known), None):
        raise UserError(
            f"data.processor_kwargs.{unknown} is not a setting of this processor. {suggest(unknown, known)}"
        )
    try:
        return load(**changes) if changes else processor
    except Exception as error:
        raise UserError(f"data.processor_kwargs: the image processor refuses these settings ({error}).") from error


def _image_settings(files: Files) -> dict[str, Any]:
    nested = (files.read_json("processor_config.json") or {}).get("image_processor")
    return nested or files.read_json("preprocessor_config.json") or {}


def processor_files(files: Files, changes: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The contents of the processor's files, with `changes`. The chat template is saved with the tokenizer."""
    found = {}
    for name in ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"):
        if settings := files.read_json(name):
            settings.pop("chat_template", None)
            image_settings = settings if name == "preprocessor_config.json" else settings.get("image_processor", {})
            image_settings.update(changes)
            found[name] = settings
    return found
