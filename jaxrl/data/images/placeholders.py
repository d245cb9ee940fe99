"""Finds a record's images, and gives each exactly one placeholder in its text."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxrl.data.images.files import BadImage, path_of
from jaxrl.data.images.reader import ImageReader
from jaxrl.data.records.messages import parts_of
from jaxrl.data.records.record import IMAGE_FIELDS, Content, ImageInfo, Messages, Record, images_in
from jaxrl.models.vision.tiling import UnfitImage

_USUAL_PLACEHOLDER = "<image>"
_STORED = "image_sha256"


def attach_images(record: Record, content: Content, reader: ImageReader) -> Content:
    """Checks a record's images, and makes its text name each of them exactly once.

    Args:
        record: Gets the checked images as its `images`. In its fields, stand-ins replace them.
        content: Its prompt or its conversation.
        reader: The model's image reader.

    Returns:
        `content`, with one placeholder or image part for each image.
    """
    stand_ins: dict[int, Any] = {}

    def check(name: str, value: Any) -> ImageInfo:
        try:
            # An environment's image is checked and fitted already.
            info = value if isinstance(value, ImageInfo) else reader.tiled(reader.files.check(value, record.folder), 0)
        except (BadImage, UnfitImage) as problem:
            raise record.error(name, str(problem)) from problem
        stand_ins[id(value)] = {_STORED: info.digest, "is_path": path_of(value) is not None}
        return info

    name, listed = _listed_images(record)
    pending = [check(name, value) for value in listed]
    content = _with_one_placeholder_each(content, pending, reader)
    if reader.template_takes_parts and not isinstance(content, str):
        content = [_with_leading_parts(message, reader.tiler.placeholder) for message in content]
    slots = _image_slots(content, reader.tiler.placeholder)
    if (wanted := sum(slot is None for slot in slots)) != len(pending):
        raise record.error(
            name,
            f"it has {len(pending)} image(s), but the text has {wanted} placeholder(s). Give each image one "
            f'{reader.tiler.placeholder} or one {{"type": "image"}} part.',
        )
    texts = (part.get("text", "") for part in all_parts(content))
    if reader.tiler.placeholder != _USUAL_PLACEHOLDER and any(_USUAL_PLACEHOLDER in text for text in texts):
        record.notes.add(f"no image is left for an {_USUAL_PLACEHOLDER} in the text, which the model reads as words")
    record.images = [pending.pop(0) if slot is None else check("content", slot) for slot in slots]
    # A record may be kept for its other fields, and must not keep its images alive.
    record.fields = _mapped(record.fields, lambda value: stand_ins.get(id(value), value))
    return content


def with_images_restored(record: Record, images: tuple[ImageInfo, ...], reader: ImageReader) -> dict[str, Any]:
    """Undoes the stand-ins of `attach_images`, for a reward function.

    Args:
        record: A record that was kept with its example.
        images: The example's images.
        reader: The model's image reader.

    Returns:
        The record's fields, with each image as a whole path, or as a PIL image if it was given in memory.
    """
    by_digest = {info.digest: info for info in images}

    def restore(value: Any) -> Any:
        if not (isinstance(value, Mapping) and _STORED in value):
            return value
        info = by_digest[value[_STORED]]
        return info.path if value["is_path"] else reader.files.decode(info)

    return _mapped(record.fields, restore)


def all_parts(content: Content) -> list[dict[str, Any]]:
    """The text and image parts of every turn. Plain text is one part."""
    return [{"text": content}] if isinstance(content, str) else [x for turn in content for x in parts_of(turn)]


def _listed_images(record: Record) -> tuple[str, list[Any]]:
    given = {name: images for name in IMAGE_FIELDS if (images := images_in(record.take(name)))}
    if len(given) > 1:
        raise record.error("image", "the record has 'images' too. Keep one of them.")
    return next(iter(given.items()), ("images", []))


def _with_one_placeholder_each(content: Content, images: list[ImageInfo], reader: ImageReader) -> Content:
    """Undoes an earlier expansion. Where the text says nothing of its images, they open the first user's turn."""
    placeholder, collapse = reader.tiler.placeholder, reader.tiler.collapse_blocks
    content = _rewritten(content, collapse)
    if images and not _image_slots(content, placeholder):
        content = _rewritten(content, lambda text: collapse(text.replace(_USUAL_PLACEHOLDER, placeholder)))
    slots = _image_slots(content, placeholder)
    if not slots and images:
        return placeholder * len(images) + content if isinstance(content, str) else _opened(content, len(images))
    count = sum(slot is None for slot in slots)
    if count <= len(images):
        return content
    sizes = [len(reader.image_tokens(info).sources) for info in images]
    if count == sum(sizes):
        # Runs may touch, so they are told apart by their lengths.
        opens = (n == 0 for size in sizes for n in range(size))
        return _rewritten(
            content, lambda text: re.sub(re.escape(placeholder), lambda x: x[0] if next(opens) else "", text)
        )
    # Two placeholders side by side are more likely a mistake than a block of another size.
    return _rewritten(content, lambda text: re.sub(f"(?:{re.escape(placeholder)}){{4,}}", lambda _: placeholder, text))


def _opened(messages: Messages, images: int) -> Messages:
    first = next((turn for turn, message in enumerate(messages) if message["role"] == "user"), None)
    return [
        message | {"parts": [{"type": "image"}] * images + parts_of(message)} if turn == first else message
        for turn, message in enumerate(messages)
    ]


def _with_leading_parts(message: dict[str, Any], placeholder: str) -> dict[str, Any]:
    """`<image>\\nWhat is this?` means an image and then a question, which the template lays out in its own way."""
    first, *rest = parts_of(message)
    if not (found := re.match(rf"(?:{re.escape(placeholder)}\n?)+", first.get("text", ""))):
        return message
    images = [{"type": "image"}] * found[0].count(placeholder)
    return message | {"parts": [*images, first | {"text": first["text"][found.end() :]}, *rest]}


def _image_slots(content: Content, placeholder: str) -> list[Any]:
    """For each placeholder or image part, in order, the image that stands there itself, or None."""
    return [
        x
        for part in all_parts(content)
        for x in ([None] * part["text"].count(placeholder) if "text" in part else [part.get("image")])
    ]


def _rewritten(content: Content, rewrite: Callable[[str], str]) -> Content:
    if isinstance(content, str):
        return rewrite(content)
    turns = [[x | {"text": rewrite(x["text"])} if "text" in x else x for x in parts_of(turn)] for turn in content]
    return [
        message | {"parts": parts, "content": "".join(part.get("text", "") for part in parts)}
        for message, parts in zip(content, turns, strict=True)
    ]


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if (changed := change(value)) is not value:
        return changed
    if isinstance(value, Mapping):
        return {key: _mapped(x, change) for key, x in value.items()}
    return [_mapped(x, change) for x in value] if isinstance(value, list | tuple) or _holds_objects(value) else value


def _holds_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
