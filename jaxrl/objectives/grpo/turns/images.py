"""The images that tools and environments return: taking them in, and sending them to other hosts and to checkpoints."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from jaxrl.data.images.files import BadImage
from jaxrl.data.images.reader import ImageReader
from jaxrl.data.records.messages import is_image_part, parts_of, read_message
from jaxrl.data.records.record import ImageInfo, Record
from jaxrl.errors import UserError
from jaxrl.inference.completions import PlacedImage, Reply
from jaxrl.models.vision.spec import VisionSpec
from jaxrl.models.vision.tiling import UnfitImage

Pieces = tuple[str | ImageInfo, ...]
"""Texts and images, in the order in which the model reads them. Each image holds its file's contents."""

_KEY = "objective.max_tool_image_length"
_ANOTHER_MODEL = "Choose a vision-language model, or set model.vision=true if this one has a tower."
_PART_KEYS = {"type", "text", "image", "image_url", "detail", "path", "url"}


class UnexpectedImage(UserError):
    """An image in a run that has no room for one. It is no failure of the tool, so it ends the run."""


class ToolImages:
    """Takes images of up to `limit` tokens for the model of `reader`. With no limit, it refuses them."""

    def __init__(self, reader: ImageReader | None, limit: int | None) -> None:
        self._reader, self._limit = reader, limit
        if limit is None:
            return
        if reader is None:
            raise UserError(f"{_KEY} is set, but the model takes only text. {_ANOTHER_MODEL}")
        side = reader.spec.tile_size
        try:
            self._fitted(ImageInfo("", "", side, side), limit)
        except UnfitImage as problem:
            raise UserError(f"No tool could return an image: {problem} Raise that limit.") from problem

    @property
    def reader(self) -> ImageReader:
        assert self._reader
        return self._reader

    def pieces(self, value: Any) -> Pieces:
        """What a tool or a `reset` returned, which `has_image`. Raises `ValueError` if the model cannot read it."""
        if self._limit is None:
            remedy = f"Set {_KEY} to the most tokens that one may take."
            if self._reader is None:
                raise UnexpectedImage(f"returned an image, but the model takes only text. {_ANOTHER_MODEL} {remedy}")
            raise UnexpectedImage(f"returned an image, but the run has no room for one. {remedy}")
        content = [_as_part(item) for item in _items(value)]
        if any(has_image(part) and not is_image_part(part) for part in content):
            raise ValueError('An image stands in a dict. Return it alone, in a list, or as {"type": "image", ...}.')
        message = read_message(Record({}, 0, "The result"), "content", {"role": "user", "content": content})
        assert message
        pieces: list[str | ImageInfo] = []
        for part in parts_of(message):
            if "text" not in part:
                pieces.append(self._taken(part.get("image"), self._limit))
            elif pieces and isinstance(pieces[-1], str):
                # Or a control token could be spelt in two halves.
                pieces[-1] += part["text"]
            else:
                pieces.append(part["text"])
        return tuple(pieces)

    def content(self, pieces: Pieces) -> str | list[dict[str, Any]]:
        """A message's content as a reward gets it: text, or else parts with PIL images."""
        if not images_of(pieces):
            return text_of(pieces)
        return [_as_part(x if isinstance(x, str) else self.reader.files.decode(x)) for x in pieces]

    def reply(self, ids: Sequence[int], images: Sequence[ImageInfo]) -> Reply:
        """`ids` with a block for the placeholder of each of `images`. It is empty if they differ in number."""
        if not images:
            return Reply(ids)
        reader = self.reader
        if ids.count(reader.tiler.placeholder_id) != len(images):
            return Reply([])
        tokens: list[int] = []
        placed: list[PlacedImage] = []
        for token in ids:
            if token == reader.tiler.placeholder_id:
                info = images[len(placed)]
                placed.append(PlacedImage(len(tokens), info, reader.position_shift([info])))
                tokens += reader.image_tokens(info).ids.tolist()
            else:
                tokens.append(token)
        return Reply(tokens, placed)

    def _taken(self, image: Any, limit: int) -> ImageInfo:
        try:
            return self._fitted(self.reader.files.hold(image), limit)
        except (BadImage, UnfitImage) as problem:
            raise ValueError(f"The image cannot be read: {problem}") from problem

    def _fitted(self, info: ImageInfo, limit: int) -> ImageInfo:
        """The image under the first tiling that is within `limit`, and for whose tiles its tokens bring room."""
        reader = self.reader
        info = reader.tiled(info, 0)
        while info.tokens > limit or info.tiles > tiles_in(info.tokens, reader.spec):
            if (smaller := reader.smaller(info)) is None:
                raise UnfitImage(f"it takes {info.tokens} tokens at least, but {_KEY} is {limit}.")
            info = smaller
        return info


def tiles_in(tokens: int, spec: VisionSpec) -> int:
    """The most tiles that tools' images may have in so many tokens."""
    # A family that reads its grid by lines gives no tokens to the padding in its tiles.
    return (2 if spec.has_newline else 1) * tokens // spec.tokens_per_tile


def has_image(value: Any) -> bool:
    """Whether what a tool returned is a PIL image, a dict with one, or a list with either or with an image part."""

    def is_image(item: Any) -> bool:
        if not isinstance(item, Mapping):
            return isinstance(item, Image.Image)
        # A search may well give `{"type": "image", "title": ...}`, which is text.
        is_part = is_image_part(item) and item.keys() <= _PART_KEYS
        return (is_part and item is not value) or any(isinstance(x, Image.Image) for x in item.values())

    return any(map(is_image, _items(value)))


def images_of(pieces: Pieces) -> list[ImageInfo]:
    return [piece for piece in pieces if not isinstance(piece, str)]


def text_of(pieces: Pieces) -> str:
    return "".join(piece for piece in pieces if isinstance(piece, str))


def as_parts(pieces: Pieces) -> list[dict[str, Any]]:
    """The parts of a message, in which each image is as it was checked."""
    return [_as_part(piece) for piece in pieces]


class ImageCodec:
    """Writes held images as plain JSON, and reads them back in the same order. Equal ones have their contents once."""

    def __init__(self) -> None:
        self._written: set[str] = set()
        self._read: dict[str, bytes] = {}

    def write(self, pieces: Pieces) -> list[Any]:
        return [piece if isinstance(piece, str) else self.write_image(piece) for piece in pieces]

    def read(self, written: Sequence[Any]) -> Pieces:
        return tuple(piece if isinstance(piece, str) else self.read_image(piece) for piece in written)

    def write_image(self, info: ImageInfo) -> dict[str, Any]:
        assert info.contents
        contents = None if info.digest in self._written else base64.b64encode(info.contents).decode()
        self._written.add(info.digest)
        return info._asdict() | {"contents": contents}

    def read_image(self, written: Mapping[str, Any]) -> ImageInfo:
        if written["contents"]:
            self._read[written["digest"]] = base64.b64decode(written["contents"])
        return ImageInfo(**written)._replace(contents=self._read[written["digest"]])


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _as_part(item: Any) -> Any:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    return {"type": "image", "image": item} if isinstance(item, Image.Image | ImageInfo) else item
