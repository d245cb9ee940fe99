"""From a batch's examples to the batches of its updates."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.example import Example
from jaxrl.data.store.dataset import Dataset
from jaxrl.models.base import Params
from jaxrl.objectives.base import Batch
from jaxrl.objectives.on_policy import TrainerState
from jaxrl.training.job import Job


class Updates(NamedTuple):
    batches: list[Batch]
    record: Callable[[], bytes] | None = None
    """Gives what was sampled for them, from which `Feed.prepare` makes the same batches with later weights."""


Pending = Callable[[Params, TrainerState], Updates]
"""The part of making batches that has to wait for the current weights."""


class Predictions(NamedTuple):
    metrics: dict[str, float]
    lines: list[dict[str, Any]]
    """What was generated for each example, in the data's order."""


class Feed:
    """Collation alone. A subclass also runs the model, to sample or to predict."""

    predicts = False
    samples = False

    def __init__(self, job: Job, grid: MicrobatchShape) -> None:
        self.job, self.grid = job, grid

    @property
    def cache_bytes(self) -> int:
        """The keys and values that one device holds while it generates."""
        return 0

    @property
    def held_bytes(self) -> int:
        """What one device keeps for the feed during a step."""
        return 0

    def prepare(
        self, examples: Sequence[Example], number: int, *, training: bool, record: bytes | None = None
    ) -> Pending:
        """Starts on the `number`-th batch of training or of an evaluation. Safe on a prefetching thread."""
        batch = self.job.objective.collate(examples, self.grid)
        return lambda params, state: Updates([batch])

    def predict(self, dataset: Dataset, params: Params) -> Predictions:
        """The part of an evaluation that generates text. Every host calls it."""
        return Predictions({}, [])

    def abstract_rows(self, rows: Any) -> Any:
        """The shapes of collated `rows` by the time a step gets them."""
        return rows

    def lowered(self, params: Params) -> Iterator[tuple[str, jax.stages.Lowered]]:
        """The feed's own programs for these abstract weights, by name. This needs no tokenizer."""
        return iter(())
