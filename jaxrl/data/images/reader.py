"""From checked images to the pixels of rows."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import DTypeLike, Int

from jaxrl.collate.rows import NEWLINE, TEXT, ImageInputs
from jaxrl.data.config import DataConfig
from jaxrl.data.example import Example
from jaxrl.data.images.files import ImageFiles
from jaxrl.data.records.record import ImageInfo
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.text.dialects import ImageSpelling
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.processor import load_image_processor
from jaxrl.hub.tokenizer import takes_parts
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.vision.positions import shift_after
from jaxrl.models.vision.spec import VisionSpec
from jaxrl.models.vision.tiling import ImageTokens, Tiler


class ImageReader:
    """Turns images into the tokens and the pixels, of type `dtype`, that one model takes."""

    def __init__(self, pretrained: Pretrained, config: DataConfig, dtype: DTypeLike) -> None:
        self.pretrained, self.config, self.dtype = pretrained, config, dtype
        self.spec: VisionSpec = pretrained.vision_spec
        self.files = ImageFiles(config.max_image_pixels)

    @cached_property
    def tiler(self) -> Tiler:
        """The tiler of the model's family."""
        processor = load_image_processor(self.pretrained.files, self.pretrained.processor_changes)
        return self.spec.tiler(processor, self.pretrained.tokenizer)

    @cached_property
    def template_takes_parts(self) -> bool:
        """Whether the chat template wants a message's content as a list of text and image parts."""
        return takes_parts(self.pretrained.tokenizer)

    @property
    def spelling(self) -> ImageSpelling:
        """How the chat template is given images."""
        return ImageSpelling(self.template_takes_parts, self.tiler.placeholder, self.tiler.for_tokenizer)

    def image_tokens(self, info: ImageInfo) -> ImageTokens:
        """The tokens that replace the image's placeholder."""
        return self.tiler.image_tokens(info.width, info.height, info.tiling)

    def tiled(self, info: ImageInfo, tiling: int) -> ImageInfo:
        """The image under that tiling, with its counts of tiles and tokens."""
        block = self.image_tokens(info._replace(tiling=tiling))
        return info._replace(tiling=tiling, tiles=block.tiles, tokens=len(block.ids))

    def smaller(self, info: ImageInfo) -> ImageInfo | None:
        """The next tiling that takes fewer tokens, if there is one."""
        others = (self.tiled(info, tiling) for tiling in range(info.tiling + 1, len(self.tiler.tilings)))
        return next((other for other in others if other.tokens < info.tokens), None)

    def position_shift(self, images: Sequence[ImageInfo]) -> int:
        """How far the positions of the tokens after these images lie from their count."""
        if not (isinstance(spec := self.pretrained.spec, DecoderSpec) and spec.has_position_axes):
            return 0
        blocks = [self.image_tokens(info) for info in images]
        return sum(shift_after(block.places) for block in blocks if block.places is not None)

    def image_inputs(
        self,
        rows: Sequence[Sequence[Example]],
        tokens: Int[np.ndarray, "rows length"],
        tiles: int,
        *,
        decode: bool = True,
    ) -> ImageInputs:
        """Collects the images of some rows for the model.

        Args:
            rows: The examples in each row, in order.
            tokens: The rows as token ids.
            tiles: How many tiles each row has room for.
            decode: Whether to read the pixels too.

        Returns:
            Which embedding each token takes, each row's count of tiles, their pixels and their places.
        """
        side = self.spec.tile_size
        sources, filled = np.full(tokens.shape, TEXT, np.int32), np.zeros(len(rows), np.int32)
        pixels = np.zeros((len(rows), tiles, 3, side, side), self.dtype) if decode else None
        places = np.zeros((len(rows), tiles, 4), np.int32) if self.spec.is_packed else None
        for row, examples in enumerate(rows):
            found = []
            for info in (info for example in examples for info in example.images):
                block, room = self.image_tokens(info), slice(filled[row], filled[row] + info.tiles)
                own = block.sources
                found.append(np.where(own == NEWLINE, NEWLINE, own + filled[row] * self.spec.tokens_per_tile))
                if pixels is not None:
                    pixels[row, room] = self.tiler.pixels(self.files.decode(info), info.tiling)
                if places is not None and block.places is not None:
                    places[row, room] = block.places
                filled[row] += info.tiles
            if found:
                sources[row, tokens[row] == self.spec.image_token] = np.concatenate(found)
        return ImageInputs(sources, filled, pixels, places=places)  # type: ignore[arg-type]


def most_tiles(dataset: Dataset, row_length: int, per_row: int) -> int:
    """Bounds the tiles in any row, so that packing need count only tokens.

    Args:
        dataset: The examples.
        row_length: The width of a row.
        per_row: The most examples in a row.

    Returns:
        The bound, which is 0 if there are no images.
    """
    if not (has_images := dataset.tiles > 0).any():
        return 0
    tiles, lengths = dataset.tiles[has_images], dataset.lengths[has_images]
    by_count = tiles.max() * min(per_row, row_length // lengths.min())
    return int(max(tiles.max(), min(by_count, (tiles * row_length // lengths).max())))
