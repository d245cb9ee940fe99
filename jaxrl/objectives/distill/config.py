"""The `objective` section for distillation."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from jaxrl.data.config import DataConfig
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.objectives.router import RouterKeys
from jaxrl.objectives.sampling.config import SPEED_AND_LOGGING, SamplingKeys
from jaxrl.settings import Section

_SAMPLING = ("max_completion_length", "top_k", "top_p", "min_p", "stop_strings", *SPEED_AND_LOGGING)


class TeachingKeys(Section):
    teacher: str = Field(min_length=1)
    """The [teacher](distill.md#the-teacher), as a hub id or a folder with the student's vocabulary."""
    teacher_model_revision: str | None = None
    """The teacher's branch, tag or commit on the hub."""
    beta: float = Field(1.0, ge=0, le=1)
    """Chooses the divergence: 0 is the forward KL, 1 the reverse KL, and 0.5 Jensen and Shannon's."""
    on_policy: bool = True
    """Whether the student samples the answers. Otherwise they come from the data, as in SFT."""


class DistillConfig(SamplingKeys, TeachingKeys, RouterKeys, ObjectiveConfig):
    name: Literal["distill"]
    max_completion_length: PositiveInt = 512
    """The most tokens in a completion."""

    default_learning_rate = 1e-6
    long_name = "distillation"
    free_on_resume = SPEED_AND_LOGGING

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        self.refuse_unread(dict.fromkeys(_SAMPLING, self.on_policy), "on_policy=false")
        return self

    def resolve_defaults(self, data: DataConfig) -> DataConfig:
        return super().resolve_defaults(data) if self.on_policy else ObjectiveConfig.resolve_defaults(self, data)
