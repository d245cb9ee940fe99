"""What the loop needs from an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar, final

from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.config import DataConfig
from jaxrl.data.example import Example
from jaxrl.data.records.record import Record
from jaxrl.data.sources.config import SourceKeys
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.store.preparation import Preparation
from jaxrl.data.text.drafts import Draft
from jaxrl.errors import UserError
from jaxrl.hub.pretrained import Pretrained
from jaxrl.models.base import Model, Params, Spec
from jaxrl.models.sizes import active_parameter_count
from jaxrl.objectives.batches import Batch, BatchStats, Context, Losses, Microbatch
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.objectives.feed import Feed
from jaxrl.objectives.formats.base import RowFormat
from jaxrl.objectives.router import load_balancing
from jaxrl.objectives.setup import Setup

C = TypeVar("C", bound=ObjectiveConfig)
F = TypeVar("F", bound=RowFormat[Any, Any])

REFERENCE = "reference"
"""The name of the auxiliary model that the policy is held to."""


@dataclass(frozen=True)
class AuxiliaryModel:
    """A model that a loss reads and does not train, such as a reference or a teacher. It may be any architecture."""

    pretrained: Pretrained
    """If this is the policy's, the two share their frozen weights."""
    model: Model[Spec]
    precompute: Callable[[Params, Microbatch[Any]], Float[Array, "examples ..."]] | None = None
    """If given, the model scores the data once and is not held. The scores become an extra of the model's name.

    They are 0 for the examples of other microbatches.
    """
    freed_by: str | None = None
    """The override with which the model would not be held."""


class ForwardPass(NamedTuple):
    """A pass without gradients over the whole batch, on rows of its own from `RowFormat.collate_passes`.

    It runs before the loss, which finds its sum in `Microbatch.shared` under the pass's name.
    """

    score: Callable[[Params, Any], Float[Array, "..."]]
    """From a model's weights and a microbatch's rows to their share of the sum."""
    shape: tuple[int, ...]
    model: str | None = None
    """The auxiliary model whose weights it gets, which must be held. By default they are the policy's."""


class Objective(ABC, Generic[C, F]):
    """Says how a record becomes an example, and what the loss is. Its `format` lays the examples into rows.

    A subclass defines `make_format`, `encode`, `term_weights` and `loss`, and the later methods as it needs them.
    """

    model_class: ClassVar[type[Model[Spec]]]
    record_kind: Literal["preference", "unpaired", "sft", "prompt", "seq2seq", "text"]

    def __init__(self, config: C, setup: Setup[Any]) -> None:
        self.config, self.setup = config, setup
        self.format = self.make_format()
        self.balancing = load_balancing(config, setup.model)
        read = {*SourceKeys.model_fields, *self.format.data_keys}
        unread = setup.data.changed(*(key for key in DataConfig.model_fields if key not in read))
        if unread := unread or ([] if setup.images else setup.data.image_settings):
            raise UserError(f"data.{unread[0]} has no effect on {config.name} with this model. Leave it out.")

    @abstractmethod
    def make_format(self) -> F:
        """Chooses the row format, once."""

    @abstractmethod
    def encode(self, record: Record) -> Draft:
        """Drafts a record's example, with `format.encoder`."""

    @abstractmethod
    def term_weights(self, examples: Sequence[Example]) -> dict[str, float]:
        """What each term of the loss is divided by, for a batch of these examples."""

    @abstractmethod
    def loss(self, params: Params, microbatch: Microbatch[Any], context: Context) -> Losses:
        """Computes one microbatch's terms and metrics. It runs compiled."""

    def auxiliary_models(self) -> dict[str, AuxiliaryModel]:
        return {}

    def feed_models(self) -> list[Pretrained]:
        """The files of the models that the feed holds and runs, and no loss reads."""
        return []

    def forward_passes(self) -> dict[str, ForwardPass]:
        return {}

    def data_warnings(self, train: Dataset) -> list[str]:
        """Where these settings do not suit the training data as a whole."""
        return []

    def make_feed(self, mesh: Mesh, shape: MicrobatchShape, datasets: Sequence[Dataset]) -> Feed:
        """Builds what turns examples into batches. With no datasets, as in planning, it is sized by the limits."""
        return Feed(lambda examples: self.collate(examples, shape))

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Metrics that follow from the pooled ones, as perplexity does from the loss."""
        return {}

    def resume_facts(self) -> dict[str, list[str] | list[int]]:
        """What decides the result and is not in the config. A resumed run warns if one of these has changed."""
        return {}

    @final
    def collate(self, examples: Sequence[Example], shape: MicrobatchShape) -> Batch[Any]:
        """Makes a batch's arrays on the host."""
        microbatches, stats = self.format.collate(examples, shape)
        passes, further = self.format.collate_passes(examples, shape)
        return Batch(microbatches, self.term_weights(examples), stats.plus(further), passes=passes)

    @final
    def preparation(self) -> Preparation:
        """How the data package is to turn records into this objective's examples."""
        rows = self.format
        key = repr([type(self).__name__, type(rows).__name__, rows.encoding_key, rows.model.spec])
        skips = self.setup.data.skip_bad_rows
        has_tower = None if self.setup.pretrained.awaits_images else self.setup.images is not None
        return Preparation(self.record_kind, rows.encoder, self.encode, rows.checked, rows.slots, skips, key, has_tower)

    @final
    def training_flops(self, stats: BatchStats) -> int:
        """A step's FLOPs. The backward pass counts as two forward passes, or one under LoRA; remat as none.

        A held auxiliary model counts as a forward pass, scaled by its active weights if it is not the policy's.
        """
        policy = self.setup.model
        held = [each.model for each in self.auxiliary_models().values() if not each.precompute]
        passes = (2 if policy.lora else 3) + sum(map(active_parameter_count, held)) / active_parameter_count(policy)
        return round(passes * stats.forward_flops) + stats.frozen_flops


AnyObjective = Objective[ObjectiveConfig, RowFormat[Model[Spec], object]]
"""An objective as other packages see it."""
