"""What the loop needs from an objective."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Key

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.config import DataConfig
from jaxrl.data.example import Example, check_vocabulary
from jaxrl.data.images.reader import ImageReader
from jaxrl.data.records.record import Record
from jaxrl.data.sources.config import SourceKeys
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.text.drafts import Draft
from jaxrl.data.text.encoding import Encoder
from jaxrl.errors import UserError
from jaxrl.hub.pretrained import Pretrained
from jaxrl.losses.weighted import Statistic, WeightedSum
from jaxrl.models.base import Model, Params
from jaxrl.settings import Section

RecordKind = Literal["preference", "sft", "prompt", "seq2seq", "text"]


class ObjectiveConfig(Section):
    name: str

    free_on_resume: ClassVar[tuple[str, ...]] = ()
    """Keys that change speed or memory, and never the result."""

    def resolve_defaults(self, data: DataConfig) -> DataConfig:
        """`data` with this objective's defaults. A key that does not suit the objective raises `ValueError`."""
        if data.max_prompt_length and data.max_prompt_length >= data.max_length:
            raise ValueError(f"max_prompt_length leaves no room for an answer. Set it below {data.max_length}.")
        return data


class Microbatch(NamedTuple):
    rows: Any
    """Arrays whose first axis is split over the devices. A host holds only its own rows."""
    shared: dict[str, Any]
    """Arrays about the whole batch, which every device holds."""


class BatchStats(NamedTuple):
    """The size of a batch, for the metrics."""

    tokens: int
    """As TRL counts them: a prompt once for each of its answers."""
    used_slots: int
    slots: int
    forward_flops: int


class Batch(NamedTuple):
    microbatches: list[Microbatch]
    weights: Mapping[str, float]
    """Each loss term's weight over the whole batch, so that no split of it changes the result."""
    work: BatchStats
    rollout: Any = None
    """What was sampled to make this batch, if anything."""


class Losses(NamedTuple):
    terms: dict[str, WeightedSum]
    """The loss is the sum of these means."""
    metrics: Mapping[str, Statistic]
    carry: Any = None
    """What the next microbatch gets as `Context.carry`."""


class Context(NamedTuple):
    """What a loss may need beside the weights and the microbatch."""

    reference: Params | None
    key: Key[Array, ""]
    """Follows from the seed and the batch's number, and so is the same for all of its microbatches."""
    dropout_key: Key[Array, ""] | None
    """None in evaluation."""
    carry: Any


C = TypeVar("C", bound=ObjectiveConfig)


@dataclass(frozen=True)
class Objective(ABC, Generic[C]):
    """Says how a record becomes an example, how examples become a batch, and what the loss is."""

    config: C
    data: DataConfig
    model: Any
    """An instance of `model_class`."""
    batch_size: int
    pretrained: Pretrained
    seed: int = 0
    images: ImageReader | None = None
    """For a model that sees."""

    config_class: ClassVar[type[ObjectiveConfig]]
    default_learning_rate: ClassVar[float]
    record_kind: ClassVar[RecordKind]
    model_class: ClassVar[type[Model[Any]]]

    def __post_init__(self) -> None:
        read = {*SourceKeys.model_fields, *self.data_keys}
        if unread := self.data.changed(*(key for key in DataConfig.model_fields if key not in read)):
            raise UserError(f"data.{unread[0]} has no effect on {self.config.name} with this model. Leave it out.")

    @property
    @abstractmethod
    def data_keys(self) -> Sequence[str]:
        """The keys of the `data` section that this objective reads, beside those of the sources."""

    @property
    def encoding_key(self) -> Any:
        """As plain JSON, the settings outside `data` and the model that `encode` and `slots` depend on."""
        return self.config.model_dump(mode="json")

    @property
    def shuffles(self) -> bool:
        return self.data.shuffle

    @property
    def default_microbatch_size(self) -> int:
        """The rows that a device takes at once, if its share of the batch has that many."""
        return 1

    @property
    def reference(self) -> Literal["held", "precomputed"] | None:
        """Whether the loss needs the starting model, and in which form."""
        return None

    @property
    def forward_passes(self) -> int:
        """A step's cost in forward passes. The backward pass counts as two, or one under LoRA; remat as none."""
        return (2 if self.model.lora else 3) + (self.reference == "held")

    @property
    def needs_whole_batch(self) -> bool:
        """Whether the loss couples the examples, so that they must share one microbatch."""
        return False

    @property
    def packs(self) -> bool:
        """Whether several examples may share a row."""
        return False

    @property
    def fixed_row_length(self) -> int | None:
        """The width of a row, if the config decides it. Otherwise the data does."""
        return None

    @property
    def widest_row(self) -> int:
        """The width of a row when nothing is known of the data. No choice made from the data is wider."""
        return self.fixed_row_length or self.data.max_length

    @property
    def updates_per_batch(self) -> int:
        return 1

    def summarise(self, rollouts: Sequence[Any]) -> dict[str, float]:
        """The metrics of what was sampled for some batches."""
        return {}

    def derive(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Metrics that follow from the pooled ones, as perplexity does from the loss."""
        return {}

    def slots(self, example: Example) -> int:
        """The room that `example` needs in a row."""
        return len(example)

    def tiles_per_row(self, dataset: Dataset | None, row_length: int) -> int:
        """The most tiles that a row of `dataset` can hold. With none, as in planning, a row is full of tiles."""
        return 0

    def tile_flops(self, tiles: int) -> int:
        """Their share of `BatchStats.forward_flops`."""
        return 0

    def abstract_carry(self, mesh: Mesh) -> Any:
        """The shapes and shardings of the arrays that pass from one microbatch to the next. They start as zeros."""
        return None

    def encoder(self, now: datetime | None = None) -> Encoder:
        return Encoder(self.pretrained.tokenizer, self.data, now)

    @abstractmethod
    def encode(self, record: Record, encoder: Any) -> Draft: ...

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

    @abstractmethod
    def largest_example(self, row_length: int) -> Example:
        """A stand-in as large as the limits allow, for planning without data."""

    @abstractmethod
    def collate(self, examples: Sequence[Example], grid: MicrobatchShape) -> Batch:
        """Runs on the host, ahead of the step."""

    @abstractmethod
    def loss(self, params: Params, microbatch: Microbatch, context: Context) -> Losses:
        """Runs compiled."""

    def answer_logps(self, params: Params, microbatch: Microbatch) -> Float[Array, "examples answers"]:
        """What a precomputed reference stores; 0 for the examples of other microbatches."""
        raise NotImplementedError


def blank_example(prompt: int, *answers: int) -> Example:
    """An example with these lengths."""
    ids = tuple(np.zeros(length, np.int32) for length in answers)
    return Example(np.zeros(prompt, np.int32), ids, np.ones(sum(answers), bool))
