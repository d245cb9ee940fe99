"""A decoder's rows: each example is a prompt followed by its answers, and may hold images."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxrl.collate.rows import Packed
from jaxrl.data.batching.packing import MicrobatchShape, RowMembers, round_up, stack_extras
from jaxrl.data.config import CuttingKeys, ImageKeys, RowKeys, TemplateKeys
from jaxrl.data.example import Example
from jaxrl.data.images.encoding import VisionEncoder
from jaxrl.data.images.reader import most_tiles
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.text.encoding import Encoder
from jaxrl.inference.rows import packed_rows
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.vision.model import VisionLanguageModel
from jaxrl.objectives.batches import BatchStats, Microbatch, R
from jaxrl.objectives.display.decoder import PackedDisplay
from jaxrl.objectives.display.lengths import Lengths, histogram
from jaxrl.objectives.display.shown import Histogram, Kind, Row
from jaxrl.objectives.display.spelling import Member, single_rows
from jaxrl.objectives.formats.base import Layout, RowFormat


class DecoderFormat(RowFormat[LanguageModel, R]):
    """What the decoders' formats have in common. Their rows `R` become `Packed` ones on the device, if not before."""

    answer_names: Sequence[str] = ("answer",)
    scored_kind: Kind = "trained"
    is_shifted = True
    """As in `decoder_rows`."""

    @abstractmethod
    def packed(self, rows: R) -> Packed:  # type: ignore[misc]
        """A microbatch's rows as the loss reads them."""

    @property
    def data_keys(self) -> Sequence[str]:
        images = ImageKeys.model_fields if self.setup.images else ()
        return [*RowKeys.model_fields, *CuttingKeys.model_fields, *TemplateKeys.model_fields, *images]

    @cached_property
    def encoder(self) -> Encoder:
        return VisionEncoder(self.setup.images, self.setup.now) if self.setup.images else super().encoder

    @property
    def packs(self) -> bool:
        return self.data.packing

    @property
    def widest_row(self) -> int:
        return self.fixed_row_length or self.data.row_length or 2 * self.setup.max_length

    @property
    def rows_hold_pixels(self) -> bool:
        return True

    def tiles_per_row(self, dataset: Dataset | None, row_length: int) -> int:
        if self.setup.images is None:
            return 0
        if dataset is None:
            tokens = self.setup.images.spec.tokens_per_tile
            return round_up(row_length, tokens) // tokens
        return most_tiles(dataset, row_length, self.setup.batch_size if self.packs else 1)

    def tile_stats(self, tiles: int, pairs: int = 0) -> BatchStats:
        if not isinstance(self.model, VisionLanguageModel):
            return BatchStats()
        flops = self.model.spec.vision.flops(tiles, pairs)
        return BatchStats(frozen_flops=flops) if self.model.tower_is_frozen else BatchStats(forward_flops=flops)

    def histograms(self, lengths: Lengths) -> list[Histogram]:
        positions, prompts = self.model.spec.max_positions, lengths.prompts
        if self.data.max_prompt_length:
            prompt = lengths.against_limit("prompt", prompts, "max_prompt_length", positions - 1)
        else:
            prompt = histogram("prompt", prompts)
        # The config refuses a max_length that the prompt's own limit would fill.
        least = prompt.suggested.value + 1 if prompt.suggested else 1
        name = "prompt + longer answer" if len(self.answer_names) > 1 else "prompt + answer"
        whole = lengths.against_limit(name, prompts + lengths.answers.max(1), "max_length", positions, least)
        return [whole, prompt, *map(histogram, self.answer_names, lengths.answers.T)]

    def layouts(self, examples: Iterable[Example]) -> list[Layout]:
        return [Layout("packed", {"data.packing": True}), Layout("an example to a row", {"data.packing": False})]

    def _show(self, members: Sequence[Member], shape: MicrobatchShape, count: int) -> Iterator[list[Row]]:
        microbatches, _ = self.collate([member.example for member in members], shape)
        return self._read_back([microbatch.rows for microbatch in microbatches], members)

    def _read_back(self, microbatches: Iterable[R], members: Sequence[Member]) -> Iterator[list[Row]]:
        display = PackedDisplay(
            self._speller, self.model.spec, self.setup.images, self.answer_names, self.scored_kind, self.is_shifted
        )
        for microbatch in microbatches:
            for rows in single_rows(microbatch):
                yield display.rows(self.packed(rows), members)

    def _fill(self, examples: Sequence[Example], rows: list[RowMembers], width: int, tiles: int) -> Packed:
        """The arrays of one microbatch's rows."""
        return packed_rows(examples, rows, width, self.setup.images, tiles, decode=self.rows_hold_pixels)

    def _stats(self, examples: Sequence[Example], slots: int) -> BatchStats:
        """The size of `examples`, each of which has its prompt computed once."""
        tokens = attended = 0
        for example in examples:
            prompt = len(example.prompt)
            tokens += sum(prompt + len(answer) for answer in example.answers)
            attended += prompt**2 // 2 + sum(len(x) * prompt + len(x) ** 2 // 2 for x in example.answers)
        used = sum(map(len, examples))
        targets = sum(int(example.trained.sum()) for example in examples)
        tiles = [image.tiles for example in examples for image in example.images]
        images = self.tile_stats(sum(tiles), sum(count**2 for count in tiles))
        flops = self.model.forward_flops(used, targets, attended) + images.forward_flops
        return BatchStats(tokens, used, slots, flops, images.frozen_flops)


class PackedFormat(DecoderFormat[Packed]):
    """Examples lie end to end in a row, each with its prompt once."""

    def packed(self, rows: Packed) -> Packed:
        return rows

    def collate(
        self, examples: Sequence[Example], shape: MicrobatchShape
    ) -> tuple[list[Microbatch[Packed]], BatchStats]:
        parts = shape.lay_out([len(example) for example in examples], self.packs)
        shared = stack_extras(examples, self.setup.batch_size)
        microbatches = [Microbatch(self._fill(examples, rows, width, shape.tiles), shared) for width, rows in parts]
        return microbatches, self._stats(examples, slots=shape.rows * sum(width for width, _ in parts))

    def blanks_like(self, rows: Packed, shape: MicrobatchShape) -> list[Packed]:
        def at(width: int) -> Packed:
            def blank(array: Array) -> Any:
                return np.zeros((len(array), width, *array.shape[2:]), array.dtype)

            images = rows.image_inputs and rows.image_inputs._replace(sources=blank(rows.image_inputs.sources))
            return jax.tree.map(blank, rows._replace(image_inputs=None))._replace(image_inputs=images)

        return [at(width) for width in shape.widths]
