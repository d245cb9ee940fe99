"""Cutting an image into square tiles, and saying which token takes which of their embeddings.

An image's tokens follow from its size alone, so lengths are known without touching a pixel.
"""

import functools
import re
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from jaxrl.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tiles = Float[np.ndarray, "tiles 3 side side"]


class UnfitImage(Exception):
    """An image of a shape that the model cannot take. The message gives the numbers and the remedy."""


class ImageTokens(NamedTuple):
    """What one image becomes in a row."""

    tiles: int
    ids: Int[np.ndarray, " block"]
    """What replaces the image's placeholder."""
    sources: Int[np.ndarray, " image_tokens"]
    """For each image token among them, its embedding's index in the tiles laid end to end, or `NEWLINE`."""
    places: Int[np.ndarray, "tiles 4"] | None = None
    """As in `ImageInputs`."""


class Tiler(ABC):
    """One family's way to cut an image into tiles. `image_tokens(width, height, tiling)` gives its tokens."""

    def __init__(self, processor: Any, tokenizer: "PreTrainedTokenizerBase", image_token: int, tile_size: int) -> None:
        self.processor, self.tokenizer, self.image_token, self.tile_size = processor, tokenizer, image_token, tile_size
        self.image_tokens = functools.lru_cache(4096)(self._image_tokens)

    @property
    def tilings(self) -> list[dict[str, Any]]:
        """Changes to the processor's settings that give ever fewer tiles. The first is no change."""
        return [{}]

    @property
    def placeholder_id(self) -> int:
        """The token that stands for an image until its block takes its place."""
        return self.image_token

    @functools.cached_property
    def placeholder(self) -> str:
        """That token's text."""
        return self.text_of(self.placeholder_id)

    @property
    def most_tokens(self) -> int:
        """The longest block of any image."""
        return len(self.image_tokens(self.tile_size, self.tile_size, 0).ids)

    def text_of(self, token: int) -> str:
        if (text := self.tokenizer.convert_ids_to_tokens(token)) is None:
            raise UserError(f"model.name: the tokenizer lacks the image token {token}. Use the model's own.")
        return str(text)

    def try_out(self) -> None:
        """Refuses, before any record is read, a processor whose tiles the model cannot take."""
        self.pixels(Image.new("RGB", (48, 32)), 0)

    def collapse_blocks(self, text: str) -> str:
        """A user's `text` with one placeholder for each block that has markers of its own."""
        return text

    def for_tokenizer(self, text: str) -> str:
        """A whole prompt as the processor would tokenise it, but with one placeholder for each block."""
        return text

    def pixels(self, image: Image.Image, tiling: int) -> Tiles:
        """The image's tiles under that tiling, from the model's image processor."""
        try:
            block = self.image_tokens(*image.size, tiling)
            processed = self.processor([image], **self.tilings[tiling])
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"data.processor_kwargs: the image processor refuses its settings ({error}).") from error
        tiles = self._tiles(np.asarray(processed["pixel_values"], np.float32), block)
        if len(tiles) != block.tiles:
            raise UserError(
                f"The image processor made {len(tiles)} tiles, not {block.tiles}. Leave data.processor_kwargs out."
            )
        return tiles

    @abstractmethod
    def _image_tokens(self, width: int, height: int, tiling: int) -> ImageTokens: ...

    def _tiles(self, pixels: Float[np.ndarray, "..."], block: ImageTokens) -> Tiles:
        """The tiles in what the processor made of an image."""
        side = self.tile_size
        if pixels.shape[-3:] != (3, side, side):
            raise UserError(
                f"The image processor makes tiles of {pixels.shape[-1]} x {pixels.shape[-2]} pixels, but the model "
                f"takes {side} x {side}. Mend data.processor_kwargs, or the model's preprocessor_config.json."
            )
        return pixels.reshape(-1, 3, side, side)

    def _plain(self, tiles: int, sources: Int[np.ndarray, " image_tokens"]) -> ImageTokens:
        return ImageTokens(tiles, np.full(len(sources), self.image_token, np.int32), sources)

    def _require_settings(self, **wanted: Any) -> None:
        for key, value in wanted.items():
            if (found := getattr(self.processor, key, None)) != value and (found or value):
                raise UserError(
                    f"The image processor has {key}={found}, but jaxrl needs {value} for this model. "
                    "Mend data.processor_kwargs, or the model's preprocessor_config.json."
                )


class MarkedTiler(Tiler):
    """For a block of image tokens between an opening and a closing marker."""

    def __init__(
        self,
        processor: Any,
        tokenizer: "PreTrainedTokenizerBase",
        image_token: int,
        tile_size: int,
        markers: tuple[int, int],
    ) -> None:
        super().__init__(processor, tokenizer, image_token, tile_size)
        self.markers = markers

    def collapse_blocks(self, text: str) -> str:
        opening, closing, token = self._patterns
        return re.sub(f"{opening}(?:{token})+{closing}", lambda _: self.placeholder, text)

    @functools.cached_property
    def _patterns(self) -> list[str]:
        """Of the opening marker, the closing one and the image token."""
        return [re.escape(self.text_of(id)) for id in (*self.markers, self.image_token)]

    def _marked(self, tiles: int, sources: Int[np.ndarray, " image_tokens"]) -> ImageTokens:
        ids = np.array([self.markers[0], *[self.image_token] * len(sources), self.markers[1]], np.int32)
        return ImageTokens(tiles, ids, sources)

    def _grid(self, rows: int, columns: int, window: int | None = None) -> ImageTokens:
        """A token for each tile, line by line. The tiles of each square `window` lie together."""
        row, column = np.divmod(np.arange(rows * columns), columns)
        order = np.lexsort((column // window, row // window)) if window else np.arange(rows * columns)
        places = np.stack(np.broadcast_arrays(row, column, rows, columns), axis=1)[order]
        return self._marked(len(order), np.argsort(order))._replace(places=places)
