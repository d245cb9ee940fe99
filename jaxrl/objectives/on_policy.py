"""What the loop needs from an objective that trains on the model's own samples."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.example import Example
from jaxrl.inference.sampler import Completions, Sampling
from jaxrl.objectives.base import Batch, C
from jaxrl.objectives.formats.decoder import DecoderObjective

RewardFunction = Callable[..., Any]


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


@dataclass(frozen=True)
class OnPolicy(DecoderObjective[C]):
    """Its examples are prompts. The loop samples, each host judges a share, and all build the same batches."""

    reward_funcs: Sequence[RewardFunction] | None = None
    """Given from Python, in place of the config's."""

    @property
    @abstractmethod
    def sampling(self) -> Sampling: ...

    @property
    @abstractmethod
    def group_size(self) -> int: ...

    @property
    @abstractmethod
    def prompts_at_once(self) -> int | None:
        """How many prompts a device samples together; None for its whole share."""

    @abstractmethod
    def judge(self, prompts: Sequence[Example], completions: Completions, state: TrainerState) -> Any:
        """The verdict on some of a batch's groups, as plain JSON."""

    @abstractmethod
    def batches(
        self, prompts: Sequence[Example], completions: Completions, verdicts: Sequence[Any], grid: MicrobatchShape
    ) -> list[Batch]:
        """One batch for each update. Each has a `rollout` with `warnings` and `samples`."""
