"""What every row format does."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Generic, NamedTuple, final

import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.example import Example, check_vocabulary
from jaxrl.data.records.record import Record
from jaxrl.data.store.dataset import Dataset, PerExample
from jaxrl.data.text.encoding import Encoder
from jaxrl.errors import UserError
from jaxrl.objectives.batches import BatchStats, Microbatch, R
from jaxrl.objectives.display.lengths import Lengths
from jaxrl.objectives.display.shown import Histogram, Row, ToolTurn
from jaxrl.objectives.display.spelling import Member, Speller
from jaxrl.objectives.setup import M, Setup

_HOW_TO_LOAD_TOWER = (
    "Remove the images, or set model.vision=true. A run that began on text cannot gain a tower: "
    "start a new one, with its model/ as model.name."
)


class Layout(NamedTuple):
    """A way of filling rows that gives the same result as the others, and the settings that choose it."""

    name: str
    settings: dict[str, object]


class RowFormat(ABC, Generic[M, R]):
    """How examples lie in the rows `R` of a microbatch of the model `M`, what they cost, and how they are shown."""

    spans_records = False
    """Whether an example runs on from the one before it. Then it is no one record, and its order is fixed."""
    used_shares: tuple[float, ...] = (1.0,)
    """Where `slots` is only a limit, the shares of it that batches are taken to use."""

    def __init__(self, setup: Setup[M]) -> None:
        self.setup, self.model, self.data = setup, setup.model, setup.data

    # From records to examples.

    @property
    @abstractmethod
    def data_keys(self) -> Sequence[str]:
        """The keys of the `data` section that this format reads, beside those of the sources."""

    @cached_property
    def encoder(self) -> Encoder:
        pretrained = self.setup.pretrained
        remedy = _HOW_TO_LOAD_TOWER if pretrained.has_optional_tower else None
        return Encoder(pretrained.tokenizer, self.data, self.setup.now, remedy)

    @property
    def encoding_key(self) -> str:
        """The settings outside `data` and the model that the examples and their `slots` depend on."""
        return ""

    def checked(self, example: Example, record: Record) -> Example:
        """`example`, if the model can read it."""
        spec = self.model.spec
        check_vocabulary(example, record, spec.vocabulary)
        if (length := self.positions(example)) > spec.max_positions:
            counting = ", and data.image_length_mode to total" if self.data.image_length_mode == "text_only" else ""
            raise UserError(
                f"{record.place} has {length} tokens, but the model has {spec.max_positions} positions. "
                f"Set data.max_length to {spec.max_positions} or less{counting}."
            )
        return example

    def positions(self, example: Example) -> int:
        """The length of the longest sequence in `example`."""
        return len(example.prompt) + max(map(len, example.answers), default=0)

    def arrange(self, dataset: Dataset) -> Dataset:
        """The examples that batches are drawn from, given the encoded records."""
        return dataset

    def shuffled_together(self, dataset: Dataset) -> PerExample | None:
        """Each example's group, numbered from 0, if shuffling is to keep some side by side."""
        return None

    # The shape of a microbatch.

    @property
    def default_microbatch_size(self) -> int:
        """The rows that a device takes at once, if its share of the batch has that many."""
        return 1

    @property
    def packs(self) -> bool:
        """Whether several examples may share a row."""
        return False

    @property
    def fixed_row_length(self) -> int | None:
        """The one width of a row, if the config decides it. Otherwise the data decides a few."""
        return None

    @property
    def widest_row(self) -> int:
        """The width of a row when nothing is known of the data. No choice made from the data is wider."""
        return self.fixed_row_length or self.setup.max_length

    def widest_row_for(self, longest: int) -> int:
        """The same for examples of up to `longest` tokens."""
        if self.setup.max_length == self.data.max_length or self.data.row_length:
            return self.widest_row
        # The limit leaves images out, and the processor's largest may be far beyond the data's: 16,384 tokens in Qwen.
        return min(self.widest_row, 2 * (self.data.max_length + longest))

    @property
    def length_keys(self) -> list[str]:
        """The settings that make rows narrower."""
        keys = "max_length", "row_length", "max_source_length", "max_target_length"
        return [f"data.{key}" for key in keys if key in self.data_keys]

    def slots(self, example: Example) -> int:
        """The room that `example` needs in a row."""
        return len(example)

    def most_slots(self, dataset: Dataset) -> PerExample:
        """The room that each example may need in a row, in any batch and any pass."""
        return dataset.sizes

    def tiles_per_row(self, dataset: Dataset | None, row_length: int) -> int:
        """The most image tiles that a row of `dataset` can hold. With none, as in planning, a row is full of tiles."""
        return 0

    def tile_stats(self, tiles: int, pairs: int = 0) -> BatchStats:
        """The FLOPs of that many image tiles, of which that many ordered `pairs` share an image."""
        return BatchStats()

    def abstract_carry(self, mesh: Mesh) -> PyTree:
        """The shapes and shardings of the arrays that pass from one microbatch to the next. They start as zeros."""
        return None

    # From examples to rows.

    @abstractmethod
    def collate(self, examples: Sequence[Example], shape: MicrobatchShape) -> tuple[list[Microbatch[R]], BatchStats]:
        """Lays a batch's examples into this host's rows of as many microbatches as they need."""

    def collate_passes(
        self, examples: Sequence[Example], shape: MicrobatchShape
    ) -> tuple[dict[str, list[R]], BatchStats]:
        """The same for each of the objective's forward passes, in the same shapes, and what they add to the size."""
        return {}, BatchStats()

    def blanks_like(self, rows: R, shape: MicrobatchShape) -> list[R]:  # type: ignore[misc]
        """Rows like these in each shape that the run's microbatches can have, for compiling ahead."""
        return [rows]

    @abstractmethod
    def largest_example(self, row_length: int) -> Example:
        """A stand-in as large as the limits allow, for planning without data."""

    def stand_ins(self, example: Example, row_length: int) -> list[Example]:
        """What is collated for `example` when there are no weights to complete it."""
        return [example]

    # Display.

    @abstractmethod
    def histograms(self, lengths: Lengths) -> list[Histogram]:
        """The lengths before any cut, with the limits that would suit them."""

    @abstractmethod
    def layouts(self, examples: Iterable[Example]) -> list[Layout]:
        """The layouts that are worth comparing on these examples."""

    def tool_turns(self) -> list[ToolTurn]:
        """How the model calls each set of tools, if it has any."""
        return []

    @abstractmethod
    def _show(self, members: Sequence[Member], shape: MicrobatchShape, count: int) -> Iterator[list[Row]]:
        """Collates the members, and reads each row back from the arrays that the model would get."""

    @final
    def show(
        self, dataset: Dataset, indices: Sequence[int], shape: MicrobatchShape, count: int, title: str | None = None
    ) -> list[Row]:
        """Up to `count` rows of the batch of these examples, which is the first step's unless it has a title."""
        shown = self._show(self._members(dataset, indices, shape), _on_one_host(shape), count)
        rows = itertools.chain.from_iterable(itertools.islice(filter(None, shown), count))
        return [replace(row, title=title or f"Step 1, {row.title or f'row {n}'}") for n, row in enumerate(rows, 1)]

    @final
    def measure(self, dataset: Dataset, indices: Sequence[int], shape: MicrobatchShape) -> BatchStats:
        """The size of the batch of these examples, found without weights or pixels."""
        examples = [member.example for member in self._members(dataset, indices, shape)]
        shape = _on_one_host(shape)
        return self.collate(examples, shape)[1].plus(self.collate_passes(examples, shape)[1])

    def _members(self, dataset: Dataset, indices: Sequence[int], shape: MicrobatchShape) -> list[Member]:
        return [
            Member(example, dataset.place(index))
            for index in indices
            for example in self.stand_ins(dataset.examples[index], shape.length)
        ]

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self.setup.pretrained.tokenizer)


def blank_example(prompt: int, *answers: int) -> Example:
    """An example with these lengths."""
    ids = tuple(np.zeros(length, np.int32) for length in answers)
    return Example(np.zeros(prompt, np.int32), ids, np.ones(sum(answers), bool))


def _on_one_host(shape: MicrobatchShape) -> MicrobatchShape:
    """`shape` with every host's rows, and no room for pixels."""
    return replace(shape, local_rows=tuple(range(shape.rows)), tiles=0)
