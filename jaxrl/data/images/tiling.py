"""How each family cuts an image into tiles, and which token takes which of their embeddings.

An image's tokens follow from its size alone, so lengths are known without touching a pixel.
"""

import functools
import math
import re
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from jaxrl.collate.rows import NEWLINE
from jaxrl.errors import UserError
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.processor import load_image_processor
from jaxrl.models.vision.spec import VisionSpec


class ImageTokens(NamedTuple):
    """What one image becomes in a row."""

    tiles: int
    ids: Int[np.ndarray, " block"]
    """What replaces the image's placeholder."""
    sources: Int[np.ndarray, " image_tokens"]
    """For each image token among them, its embedding's index in the tiles laid end to end, or `NEWLINE`."""


class Tiler(ABC):
    """One family's way to cut an image into tiles. `image_tokens(width, height, tiling)` gives its tokens."""

    def __init__(self, pretrained: Pretrained) -> None:
        self.spec: VisionSpec = pretrained.vision_spec
        self.pretrained = pretrained
        self.processor = load_image_processor(pretrained.files, pretrained.processor_changes)
        self.image_tokens = functools.lru_cache(4096)(self._image_tokens)

    @property
    def tilings(self) -> list[dict[str, Any]]:
        """Changes to the processor's settings that give ever fewer tiles. The first is no change."""
        return [{}]

    @functools.cached_property
    def placeholder(self) -> str:
        """The text that stands for an image."""
        if (token := self.pretrained.tokenizer.convert_ids_to_tokens(self.spec.image_token)) is None:
            raise UserError(
                f"model.name: the tokenizer lacks the image token {self.spec.image_token}. Use the model's own."
            )
        return str(token)

    @property
    def most_tokens(self) -> int:
        """The longest block of any image."""
        return len(self.image_tokens(self.spec.tower.tile_size, self.spec.tower.tile_size, 0).ids)

    def try_out(self) -> None:
        """Refuses, before any record is read, a processor whose tiles the model cannot take."""
        self.pixels(Image.new("RGB", (48, 32)), 0)

    def collapse_blocks(self, text: str) -> str:
        """`text` with one placeholder for each block that has markers of its own."""
        return text

    def pixels(self, image: Image.Image, tiling: int) -> Float[np.ndarray, "tiles 3 side side"]:
        """The image's tiles under that tiling, from the model's image processor."""
        side = self.spec.tower.tile_size
        try:
            tiles = self.image_tokens(*image.size, tiling).tiles
            processed = self.processor([image], **self.tilings[tiling])
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"data.processor_kwargs: the image processor refuses its settings ({error}).") from error
        pixels = np.asarray(processed["pixel_values"], np.float32)
        if pixels.shape[-3:] != (3, side, side):
            raise UserError(
                f"The image processor makes tiles of {pixels.shape[-1]} x {pixels.shape[-2]} pixels, but the model "
                f"takes {side} x {side}. Mend data.processor_kwargs, or the model's preprocessor_config.json."
            )
        return self._in_use(pixels.reshape(-1, 3, side, side), tiles)

    def _in_use(
        self, pixels: Float[np.ndarray, "made 3 side side"], tiles: int
    ) -> Float[np.ndarray, "tiles 3 side side"]:
        if len(pixels) != tiles:
            raise UserError(
                f"The image processor made {len(pixels)} tiles, not {tiles}. Leave data.processor_kwargs out."
            )
        return pixels

    @abstractmethod
    def _image_tokens(self, width: int, height: int, tiling: int) -> ImageTokens: ...

    def _plain(self, tiles: int, sources: Int[np.ndarray, " image_tokens"]) -> ImageTokens:
        return ImageTokens(tiles, np.full(len(sources), self.spec.image_token, np.int32), sources)


class LlavaTiler(Tiler):
    """One tile, whatever the image."""

    def _image_tokens(self, width: int, height: int, tiling: int) -> ImageTokens:
        return self._plain(1, np.arange(self.spec.tokens_per_tile))


class LlavaNextTiler(Tiler):
    """An overview, and then a grid of tiles that is read line by line, without its padding."""

    @functools.cached_property
    def tilings(self) -> list[dict[str, Any]]:
        grids = [list(grid) for grid in self.processor.image_grid_pinpoints]
        areas = sorted({math.prod(grid) for grid in grids}, reverse=True)
        fewer = [{"image_grid_pinpoints": [grid for grid in grids if math.prod(grid) <= area]} for area in areas]
        # Last of all, the overview alone. The processor always makes a grid, which is then left unused.
        return [*fewer, fewer[-1]]

    @property
    def most_tokens(self) -> int:
        return max(
            len(self.image_tokens(width, height, 0).ids) for height, width in self.processor.image_grid_pinpoints
        )

    def _in_use(
        self, pixels: Float[np.ndarray, "made 3 side side"], tiles: int
    ) -> Float[np.ndarray, "tiles 3 side side"]:
        return pixels[:1] if tiles == 1 else super()._in_use(pixels, tiles)

    def _image_tokens(self, width: int, height: int, tiling: int) -> ImageTokens:
        from transformers.image_processing_utils import select_best_resolution

        side, overview = self.spec.tower.side, np.arange(self.spec.tokens_per_tile)
        if tiling == len(self.tilings) - 1:
            return self._plain(1, np.append(overview, NEWLINE))
        best = select_best_resolution((height, width), self.tilings[tiling]["image_grid_pinpoints"])
        rows, columns = (size // self.spec.tower.tile_size for size in best)
        tiles = side**2 + np.arange(rows * columns * side**2).reshape(rows, columns, side, side)
        grid = tiles.swapaxes(1, 2).reshape(rows * side, columns * side)
        high, wide = grid.shape
        if width / height > wide / high:
            margin = (high - int(round(height * (wide / width), 7))) // 2
            grid = grid[margin : high - margin]
        else:
            margin = (wide - int(round(width * (high / height), 7))) // 2
            grid = grid[:, margin : wide - margin]
        lines = np.pad(grid, ((0, 0), (0, 1)), constant_values=NEWLINE)
        return self._plain(1 + rows * columns, np.append(overview, lines))


class Idefics3Tiler(Tiler):
    """A grid of tiles and then an overview, each between markers."""

    _EDGE, _OVERVIEW = "<fake_token_around_image>", "<global-img>"

    @functools.cached_property
    def tilings(self) -> list[dict[str, Any]]:
        side = self.spec.tower.tile_size
        if not self.processor.do_image_splitting:
            return [{}]
        edges = range((self.processor.size["longest_edge"] - 1) // side * side, side, -side)
        return [{}, *({"do_resize": True, "size": {"longest_edge": x}} for x in edges), {"do_image_splitting": False}]

    @property
    def most_tokens(self) -> int:
        edge = self.processor.size["longest_edge"]
        return len(self.image_tokens(edge, edge, 0).ids)

    def collapse_blocks(self, text: str) -> str:
        run = f"(?:{re.escape(self.placeholder)})+"
        block = rf"(?:{self._EDGE}<row_\d+_col_\d+>{run}\n*)*{self._EDGE}{self._OVERVIEW}{run}{self._EDGE}"
        return re.sub(block, lambda _: self.placeholder, text)

    def _image_tokens(self, width: int, height: int, tiling: int) -> ImageTokens:
        changes, side = self.tilings[tiling], self.spec.tower.tile_size
        if self.processor.do_resize or not self.processor.do_image_splitting or changes:
            _, rows, columns = self.processor.get_number_of_image_patches(height, width, changes)
        else:
            rows, columns = (math.ceil(height / side), math.ceil(width / side)) if max(width, height) > side else (0, 0)
        run = self.placeholder * self.spec.tokens_per_tile
        lines = [
            "".join(f"{self._EDGE}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join(lines) + ("\n" if lines else "") + f"{self._EDGE}{self._OVERVIEW}{run}{self._EDGE}"
        ids = self.pretrained.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        tiles = 1 + rows * columns
        return ImageTokens(tiles, np.array(ids, np.int32), np.arange(tiles * self.spec.tokens_per_tile))


TILERS: dict[str, type[Tiler]] = {"idefics3": Idefics3Tiler, "llava": LlavaTiler, "llava_next": LlavaNextTiler}
