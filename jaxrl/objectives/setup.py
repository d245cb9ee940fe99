"""What an objective is built from, beside its own settings."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Generic, TypeVar

from jaxrl.data.config import DataConfig
from jaxrl.data.images.reader import ImageReader
from jaxrl.hub.pretrained import Pretrained
from jaxrl.models.base import Model, Spec

M = TypeVar("M", bound=Model[Spec], covariant=True)

RewardFunction = Callable[..., Any]
Reward = RewardFunction | str | os.PathLike[str]
"""A function, or a reward model's hub id or folder."""
Tool = Callable[..., Any]
EnvironmentFactory = Callable[[], Any]
EnvironmentFactories = EnvironmentFactory | Mapping[str, EnvironmentFactory]


@dataclass(frozen=True)
class Setup(Generic[M]):
    model: M
    pretrained: Pretrained
    data: DataConfig
    batch_size: int
    seed: int = 0
    images: ImageReader | None = None
    """For a vision-language model."""
    now: datetime = field(default_factory=datetime.now)
    """The time for chat templates that write the date."""
    reward_funcs: Sequence[Reward] | None = None
    """Given from Python, in place of the config's. So are the next two."""
    tools: Sequence[Tool] | None = None
    environment_factory: EnvironmentFactories | None = None

    @cached_property
    def max_length(self) -> int:
        """`data.max_length` in the tokens that the model reads. The config may count an image as one."""
        return self.data.max_length + self._uncounted_tokens

    @cached_property
    def max_prompt_length(self) -> int | None:
        """The same for `data.max_prompt_length`."""
        return self.data.max_prompt_length and self.data.max_prompt_length + self._uncounted_tokens

    @property
    def _uncounted_tokens(self) -> int:
        if self.images is None or self.data.image_length_mode == "total":
            return 0
        return self.images.tiler.most_tokens - 1
