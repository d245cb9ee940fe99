"""Image files: checked once before training, and decoded again whenever a batch needs them."""

import base64
import functools
import hashlib
import io
import os
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import numpy as np
from etils import epath
from PIL import Image, ImageOps

from jaxrl.data.records.record import ImageInfo
from jaxrl.errors import RunError
from jaxrl.storage import is_remote, locate, reading, writing

# Not every format that Pillow knows: some of them start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")

_DATA_URL = re.compile(r"\s*data:", re.IGNORECASE)
_FILE_URL = re.compile(r"file:(?://localhost|//)?(/(?!/).*)", re.IGNORECASE | re.DOTALL)
_LONGEST_PATH = 4096


class BadImage(Exception):
    """An image that cannot be used. The message gives the cause and the remedy."""


class ImageFiles:
    """Reads images of up to `max_pixels` pixels, from files or from memory."""

    def __init__(self, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        # Many records often ask about the same image.
        self._check_file = functools.lru_cache(4096)(self._check_file_anew)

    def check(self, value: Any, folder: epath.Path | None) -> ImageInfo:
        """Checks that an image decodes. One that is given in memory is written to a temporary file.

        Args:
            value: A path, a `file:` or `data:` URL, bytes, a PIL image, or the dict in which Hugging Face datasets
                store one.
            folder: Where a relative path starts.

        Returns:
            Its file, digest and size.

        Raises:
            BadImage: If it is missing, damaged or too large.
        """
        if (path := path_of(value)) is not None:
            return self._check_file(path, folder)
        contents = self._in_memory(value)
        info = self._describe(contents, "the image")
        with writing(copy := Path(self._scratch.name, info.digest)):
            copy.write_bytes(contents)
        return info._replace(path=os.fspath(copy))

    def hold(self, value: Any) -> ImageInfo:
        """As `check`, but the result holds the image's contents. So its file may change, and no copy outlives it."""
        path = path_of(value)
        contents = self._in_memory(value) if path is None else _read(path, None)[1]
        return self._describe(contents, path or "the image")._replace(contents=contents)

    def decode(self, info: ImageInfo) -> Image.Image:
        """Reads a checked image again, upright and in RGB. Raises `RunError` if its file has changed since."""
        if held := info.contents:
            return self._upright(lambda: Image.open(io.BytesIO(held), formats=FORMATS), "the image")
        try:
            with reading(info.path):
                contents = locate(info.path).read_bytes()
        except OSError as error:
            raise RunError(f"Cannot read {info.path} any more. Put it back, and run the same command.") from error
        if hashlib.sha256(contents).hexdigest() != info.digest:
            raise RunError(f"{info.path} has changed since the run began. Put it back, and run the same command.")
        return self._upright(lambda: Image.open(io.BytesIO(contents), formats=FORMATS), info.path)

    @functools.cached_property
    def _scratch(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="jaxrl-images-")

    def _check_file_anew(self, path: str, folder: epath.Path | None) -> ImageInfo:
        file, contents = _read(path, folder)
        return self._describe(contents, file)._replace(path=file)

    def _in_memory(self, value: Any) -> bytes:
        """The contents of an image file, for an image that is not given by its path."""
        value = _unwrapped(value)
        if isinstance(value, str):
            return _contents_of(value)
        if isinstance(value, Image.Image):
            self._upright(lambda: value, "the image").save(buffer := io.BytesIO(), "PNG", compress_level=1)
            return buffer.getvalue()
        if not isinstance(value, bytes | bytearray):
            raise BadImage(f"expected an image's path, its bytes or a PIL image, but found {value!r:.60}.")
        return bytes(value)

    def _describe(self, contents: bytes, name: str) -> ImageInfo:
        image = self._upright(lambda: Image.open(io.BytesIO(contents), formats=FORMATS), name)
        return ImageInfo("", hashlib.sha256(contents).hexdigest(), *image.size)

    def _upright(self, open_image: Callable[[], Image.Image], name: str) -> Image.Image:
        """The image as a viewer shows it, in RGB."""
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = open_image()
            if not 0 < image.width * image.height <= self._max_pixels:
                raise BadImage(
                    f"{name} is {image.width} x {image.height} pixels, but data.max_image_pixels is "
                    f"{self._max_pixels}. Scale it down, or raise that limit."
                )
            return _as_rgb(ImageOps.exif_transpose(image), image.format)
        except Image.DecompressionBombError as error:
            problem = "has more pixels than Pillow opens, far past data.max_image_pixels"
            raise BadImage(f"{name} {problem}. Scale it down.") from error
        except Image.UnidentifiedImageError as error:
            raise BadImage(f"{name} is not an image that we read. Save it as one of {', '.join(FORMATS)}.") from error
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            raise BadImage(f"{name} is damaged ({error}). Copy or save it again.") from error


def path_of(value: Any) -> str | None:
    """The path that `value` gives, alone or in the form that Hugging Face datasets store."""
    value = _unwrapped(value)
    if isinstance(value, str):
        return None if _DATA_URL.match(value) else value
    return os.fspath(value) if isinstance(value, os.PathLike) else None


def _unwrapped(value: Any) -> Any:
    return (value.get("bytes") or value.get("path") or value) if isinstance(value, Mapping) else value


def _read(path: str, folder: epath.Path | None) -> tuple[str, bytes]:
    """The whole path of an image's file, and its contents."""
    path = _located(path, folder)
    try:
        with reading(file := locate(path)):
            return os.fspath(file), file.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        start = "the data file's folder, unless data.image_root names another" if folder else "the working directory"
        raise BadImage(f"cannot read {path!r:.200} ({cause}). A relative path starts at {start}.") from error


def _located(path: str, folder: epath.Path | None) -> str:
    """The local path or `gs://` address for what a record gives."""
    if is_remote(path):
        return path
    if local := _FILE_URL.fullmatch(path):
        return unquote(local[1])
    if path.lower().startswith("file://"):
        raise BadImage(f"{path:.80} names another machine. Write file:///whole/path, or give a plain path.")
    if "://" in path:
        remedy = "Download it and give its path, or put it into a data: URL."
        raise BadImage(f"{path:.80} is a web address, and nothing is fetched. {remedy}")
    if len(path) > _LONGEST_PATH:
        raise BadImage(f"{path:.40}... is too long for a path. If it is base64, put data:image/png;base64, before it.")
    return path if folder is None else os.fspath(folder / os.path.expanduser(path))


def _contents_of(data_url: str) -> bytes:
    """The bytes in a URL of RFC 2397. Its media type is often wrong, so the bytes alone say what the format is."""
    header, comma, payload = data_url.partition(",")
    if not comma:
        raise BadImage("its data: URL has no comma. Write it as data:image/png;base64,DATA.")
    if medium := re.match(r"\s*data:(video|audio)/", header.lower()):
        raise BadImage(f"its data: URL holds {medium[1]}, which jaxrl does not read. Give an image.")
    contents = unquote_to_bytes(payload.encode(errors="replace"))
    if not header.rstrip().lower().endswith(";base64"):
        return contents
    # Encoders may wrap lines, leave out the padding, and use the alphabet for URLs.
    digits = b"".join(contents.split()).rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise BadImage(f"its data: URL is not valid base64 ({error}). Encode the image again.") from error


def _as_rgb(image: Image.Image, file_format: str | None) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # A plain conversion would clip 16 bits to white, and round floats to black.
        values = np.asarray(image, np.float64)
        has_16_bits = image.mode.startswith("I;16") or (image.mode == "I" and file_format == "PPM")
        black, white = (0, 65535) if has_16_bits else _black_and_white(values, is_float=image.mode == "F")
        shades = np.clip((np.nan_to_num(values, nan=black, posinf=white, neginf=black) - black) / (white - black), 0, 1)
        image = Image.fromarray(np.round(255 * shades).astype(np.uint8))
    if image.has_transparency_data:
        # Dropping the alpha channel would bare whatever colour the transparent pixels happen to have.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _black_and_white(values: np.ndarray, is_float: bool) -> tuple[float, float]:
    """32-bit pixels state no range. It is 0 to 1, or that of 8 or 16 bits, where they suit one, and else their own."""
    finite = values[np.isfinite(values)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    # Resampling leaves floats a little outside their range.
    if is_float and low > -0.1 and high < 1.1:
        return 0, 1
    if low >= 0 and high <= 255:
        return 0, 255
    if low >= 0 and 4096 <= high <= 65535:
        return 0, 65535
    return low, high
