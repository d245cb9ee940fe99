"""The base of the `objective` section."""

from typing import ClassVar

from jaxrl.data.config import DataConfig
from jaxrl.hub.pretrained import Head
from jaxrl.settings import Section
from jaxrl.user_code import UserCode


class ObjectiveConfig(Section):
    """An objective's settings, and what follows from them before any model or data is read."""

    name: str

    default_learning_rate: ClassVar[float]
    long_name: ClassVar[str]
    """What the middle of a sentence calls it."""
    head: ClassVar[Head] = "text"
    """What the trained model gives."""
    free_on_resume: ClassVar[tuple[str, ...]] = ()
    """Keys that change speed or memory, and never the result."""
    evaluation_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that only an evaluation reads."""
    metric_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that a resumed run may change, and that change an evaluation's metrics."""

    @property
    def updates_per_batch(self) -> int:
        return 1

    @property
    def batches_per_rollout(self) -> int:
        """How many consecutive batches the feed makes at once, from the same weights."""
        return 1

    @property
    def steps_per_rollout(self) -> int:
        return self.batches_per_rollout * self.updates_per_batch

    def batch_after(self, steps: int) -> int:
        """The number of the batch that is trained on after that many steps. A rollout's batches take turns."""
        return steps // self.steps_per_rollout * self.batches_per_rollout + steps % self.batches_per_rollout

    @property
    def logged_completions(self) -> int:
        """How many of an evaluation's sampled completions go to the log, for each set."""
        return 0

    @property
    def brings_images(self) -> bool:
        """Whether the model may see images that are not in the data."""
        return False

    @property
    def needs_whole_batch(self) -> bool:
        """Whether the loss couples the examples, so that they must share one microbatch."""
        return False

    @property
    def pads_to_max_length(self) -> bool:
        """Whether every row is `data.max_length` wide, whatever the data."""
        return False

    @property
    def user_code(self) -> list[UserCode]:
        """The user's functions that these settings name."""
        return []

    def resolve_defaults(self, data: DataConfig) -> DataConfig:
        """`data` with this objective's defaults. A key that does not suit the objective raises `ValueError`."""
        if data.max_prompt_length and data.max_prompt_length >= data.max_length:
            raise ValueError(f"max_prompt_length leaves no room for an answer. Set it below {data.max_length}.")
        return data
