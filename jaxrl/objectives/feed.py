"""From a batch's examples to the batches of its updates."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from jaxrl.data.example import Example
from jaxrl.data.store.dataset import Dataset
from jaxrl.models.base import Params
from jaxrl.objectives.batches import Batch


class TrainerState(NamedTuple):
    """What a reward function gets as `trainer_state`, with transformers' names."""

    global_step: int
    max_steps: int
    epoch: float

    @property
    def is_world_process_zero(self) -> bool:
        return jax.process_index() == 0

    @property
    def is_local_process_zero(self) -> bool:
        """A host runs one process."""
        return True


class Updates(NamedTuple):
    batches: Sequence[Batch[object]]
    """One for each optimiser step of a rollout, in order."""
    serialise: Callable[[], bytes] | None = None
    """Gives what was sampled for them, from which `Feed.prepare_steps` makes the same batches with later weights."""


Collate = Callable[[Sequence[Example]], Batch[object]]

Pending = Callable[[Params, TrainerState], Updates]
"""The part of making batches that has to wait for the current weights."""


class Predictions(NamedTuple):
    metrics: dict[str, float]
    lines: list[dict[str, str]]
    """What was generated for each example, in the data's order."""


class MetricNames(NamedTuple):
    """How a feed changes the names that an evaluation gives, from "loss" and the names of the loss's metrics."""

    names: frozenset[str] = frozenset()
    """Those that it adds."""
    is_open: bool = False
    """Whether a user's function may add further ones."""
    omitted: frozenset[str] = frozenset()
    """Those that it leaves out."""


class KVCache(NamedTuple):
    """The keys and values that one device holds while it generates, and how a plan can shrink them."""

    bytes: int
    advice: str
    """What else shrinks it."""
    tokens_key: str | None = None
    """The setting of how many tokens it holds. None if it follows the microbatch."""
    tokens: int = 0
    prompts_key: str | None = None
    """The setting of how many prompts a device takes at once."""
    prompts: int = 0


class Feed:
    """Collates, and nothing more. A subclass also runs the model, to sample or to predict."""

    predicts = False
    samples = False
    evaluates_loss = True
    """Whether an evaluation's batches have rows for the loss."""
    kv_cache: KVCache | None = None
    held_bytes = 0
    """What one device keeps for the feed during a step."""
    model_bytes = 0
    """What one device holds of the feed's own models, which are reward models."""

    def __init__(self, collate: Collate) -> None:
        self._collate = collate

    def prepare(self, examples: Sequence[Example], number: int, *, training: bool) -> Pending:
        """Starts on the `number`-th batch of training or of an evaluation. Safe on a prefetching thread."""
        batch = self._collate(examples)
        return lambda params, state: Updates([batch])

    def prepare_steps(
        self, batches: Sequence[Sequence[Example]], number: int, spares: Iterable[Example], stored: bytes | None
    ) -> Pending:
        """Starts on the training steps of the `number`-th rollout, which is one batch unless the feed samples.

        The endless `spares` may take the place of examples that teach nothing. `stored` is from `Updates.serialise`.
        """
        (examples,) = batches
        return self.prepare(examples, number, training=True)

    def predict(self, dataset: Dataset, params: Params) -> Predictions:
        """Generates text for an evaluation, and scores it. Every host calls it."""
        return Predictions({}, [])

    def metric_names(self) -> MetricNames:
        """What is known of an evaluation's metrics before it runs."""
        return MetricNames()

    def abstract_rows(self, rows: PyTree) -> PyTree:
        """The shapes of collated `rows` by the time a step gets them."""
        return rows

    def lowered(self, params: Params) -> Iterator[tuple[str, jax.stages.Lowered, int]]:
        """The feed's own programs for these abstract weights, by name. This needs no tokenizer.

        Each comes with the bytes of `params` and of the feed's arrays that a device holds beside its arguments.
        """
        return iter(())
