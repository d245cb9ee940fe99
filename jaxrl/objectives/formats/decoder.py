"""What the objectives of a decoder have in common: shared-prompt rows, and the images in them."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from jaxrl.collate.rows import Packed
from jaxrl.data.batching.packing import MicrobatchShape, RowMembers, fill_rows, pack
from jaxrl.data.config import CuttingKeys, ImageKeys, RowKeys, TemplateKeys
from jaxrl.data.example import Example
from jaxrl.data.images.encoding import VisionEncoder
from jaxrl.data.images.reader import most_tiles
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.text.encoding import Encoder
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.base import Batch, BatchStats, C, Microbatch, Objective


class DecoderObjective(Objective[C]):
    """An example is a prompt with its answers, and several examples may share a row."""

    model_class = LanguageModel

    @property
    def data_keys(self) -> Sequence[str]:
        images = ImageKeys.model_fields if self.images else ()
        return [*RowKeys.model_fields, *CuttingKeys.model_fields, *TemplateKeys.model_fields, *images]

    @property
    def packs(self) -> bool:
        return self.data.packing

    @property
    def fixed_row_length(self) -> int | None:
        return self.data.row_length

    @property
    def widest_row(self) -> int:
        return self.fixed_row_length or 2 * self.data.max_length

    @property
    def rows_hold_pixels(self) -> bool:
        return True

    def tiles_per_row(self, dataset: Dataset | None, row_length: int) -> int:
        if self.images is None:
            return 0
        if dataset is None:
            return -(-row_length // self.images.spec.tokens_per_tile)
        return most_tiles(dataset, row_length, self.batch_size if self.packs else 1)

    def tile_flops(self, tiles: int) -> int:
        """A frozen tower runs once, whatever the other passes."""
        return tiles and tiles * self.model.tile_flops() // (self.forward_passes if self.model.tower_is_frozen else 1)

    def encoder(self, now: datetime | None = None) -> Encoder:
        return VisionEncoder(self.images, now) if self.images else super().encoder(now)

    def packed_batch(
        self, examples: Sequence[Example], grid: MicrobatchShape, shared: dict[str, Any], weights: Mapping[str, float]
    ) -> Batch:
        """The batch in shared-prompt rows."""
        rows = pack([len(x) for x in examples], grid.length) if self.packs else [[n] for n in range(len(examples))]
        microbatches = [Microbatch(self.fill(examples, part, grid), shared) for part in grid.deal(rows)]
        work = self.measure(examples, slots=len(microbatches) * grid.rows * grid.length)
        return Batch(microbatches, weights, work)

    def fill(self, examples: Sequence[Example], rows: list[RowMembers], grid: MicrobatchShape) -> Any:
        """The arrays of one microbatch's rows."""
        packed = fill_rows(examples, rows, grid.length)
        if not (self.images and grid.tiles):
            return packed
        members = [[examples[number] for number in row] for row in rows]
        image_inputs = self.images.image_inputs(
            members, np.asarray(packed.tokens), grid.tiles, decode=self.rows_hold_pixels
        )
        return packed._replace(image_inputs=image_inputs)

    def packed(self, rows: Any) -> Packed:
        """A microbatch's rows as a decoder's loss reads them."""
        return rows

    def measure(self, examples: Sequence[Example], slots: int) -> BatchStats:
        """The work in `examples`, each of which has its prompt computed once."""
        tokens = attended = 0
        for example in examples:
            prompt = len(example.prompt)
            tokens += sum(prompt + len(answer) for answer in example.answers)
            attended += prompt**2 // 2 + sum(len(x) * prompt + len(x) ** 2 // 2 for x in example.answers)
        used, targets = sum(map(len, examples)), sum(int(example.trained.sum()) for example in examples)
        flops = self.model.forward_flops(used, targets, attended) + self.tile_flops(sum(x.tiles for x in examples))
        return BatchStats(tokens, used, slots, flops)
