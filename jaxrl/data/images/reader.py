"""From checked images to the pixels of rows."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import DTypeLike, Int

from jaxrl.collate.rows import NEWLINE, TEXT, ImageInputs
from jaxrl.data.config import DataConfig
from jaxrl.data.example import Example, ImageInfo
from jaxrl.data.images.files import ImageFiles
from jaxrl.data.images.tiling import TILERS, ImageTokens, Tiler
from jaxrl.data.store.dataset import Dataset
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.tokenizer import takes_parts
from jaxrl.models.vision.spec import VisionSpec


class ImageReader:
    def __init__(self, pretrained: Pretrained, config: DataConfig, dtype: DTypeLike) -> None:
        self.pretrained, self.config, self.dtype = pretrained, config, dtype
        self.spec: VisionSpec = pretrained.vision_spec
        self.files = ImageFiles(config.max_image_pixels)

    @cached_property
    def tiler(self) -> Tiler:
        return TILERS[self.spec.family](self.pretrained)

    @cached_property
    def template_takes_parts(self) -> bool:
        return takes_parts(self.pretrained.tokenizer)

    def layout(self, picture: ImageInfo) -> ImageTokens:
        return self.tiler.layout(picture.width, picture.height, picture.tiling)

    def tiled(self, picture: ImageInfo, tiling: int) -> ImageInfo:
        layout = self.layout(picture._replace(tiling=tiling))
        return picture._replace(tiling=tiling, tiles=layout.tiles, tokens=len(layout.ids))

    def smaller(self, picture: ImageInfo) -> ImageInfo | None:
        """The next tiling that takes fewer tokens, if there is one."""
        others = (self.tiled(picture, tiling) for tiling in range(picture.tiling + 1, len(self.tiler.tilings)))
        return next((other for other in others if other.tokens < picture.tokens), None)

    def image_inputs(
        self,
        rows: Sequence[Sequence[Example]],
        tokens: Int[np.ndarray, "rows length"],
        tiles: int,
        *,
        decode: bool = True,
    ) -> ImageInputs:
        """The images of rows that hold these examples as `tokens`, with room for that many tiles each."""
        side = self.spec.tower.tile_size
        sources, filled = np.full(tokens.shape, TEXT, np.int32), np.zeros(len(rows), np.int32)
        pixels = np.zeros((len(rows), tiles, 3, side, side), self.dtype) if decode else None
        for row, examples in enumerate(rows):
            found = []
            for picture in (picture for example in examples for picture in example.images):
                own = self.layout(picture).sources
                found.append(np.where(own == NEWLINE, NEWLINE, own + filled[row] * self.spec.tokens_per_tile))
                if pixels is not None:
                    image = self.files.decode(picture)
                    pixels[row, filled[row] : filled[row] + picture.tiles] = self.tiler.pixels(image, picture.tiling)
                filled[row] += picture.tiles
            if found:
                sources[row, tokens[row] == self.spec.image_token] = np.concatenate(found)
        return ImageInputs(sources, filled, pixels)  # type: ignore[arg-type]


def most_tiles(dataset: Dataset, row_length: int, per_row: int) -> int:
    """A bound on the tiles in any row of up to `per_row` examples, so that packing need count only tokens."""
    if not (has_images := dataset.tiles > 0).any():
        return 0
    tiles, lengths = dataset.tiles[has_images], dataset.lengths[has_images]
    by_count = tiles.max() * min(per_row, row_length // lengths.min())
    return int(max(tiles.max(), min(by_count, (tiles * row_length // lengths).max())))
