"""The `objective` section for distillation."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from jaxrl.data.config import DataConfig
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.router import RouterKeys
from jaxrl.settings import listed

_SPEED_AND_LOGGING = ("sampling_microbatch_size", "kv_cache_tokens", "num_completions_to_log")
_SAMPLING = ("max_completion_length", "top_k", "top_p", "min_p", "stop_strings", *_SPEED_AND_LOGGING)


class DistillConfig(RouterKeys, ObjectiveConfig):
    name: Literal["distill"]
    teacher: str = Field(min_length=1)
    """The [teacher](distill.md#the-teacher), as a hub id or a folder with the student's vocabulary."""
    teacher_model_revision: str | None = None
    """The teacher's branch, tag or commit on the hub."""
    beta: float = Field(1.0, ge=0, le=1)
    """Chooses the divergence: 0 is the forward KL, 1 the reverse KL, and 0.5 Jensen and Shannon's."""
    temperature: float = Field(1.0, gt=0)
    """Used by the sampler, the student and the teacher alike."""
    on_policy: bool = True
    """Whether the student samples the answers. Otherwise they come from the data, as in SFT."""
    max_completion_length: PositiveInt = 512
    """The most tokens in a completion."""
    top_k: int = Field(0, ge=0)
    """Sample from this many of the likeliest tokens; 0 for all, and 1 for greedy completions."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this mass."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Skip tokens below this share of the likeliest one's probability."""
    stop_strings: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(listed)] = ()
    """A completion [ends](sampling.md#where-a-completion-ends) with the token that completes one of these."""
    sampling_microbatch_size: PositiveInt | None = None
    """The completions that a device decodes at once; by default its whole share."""
    kv_cache_tokens: PositiveInt | None = None
    """The most tokens in the [KV cache](sampling.md#the-kv-cache), over all sequences; by default set by the memory."""
    num_completions_to_log: int = Field(32, ge=0)
    """How many completions of a logged step go to `completions.jsonl`, and of a set to `eval_completions.jsonl`."""

    default_learning_rate = 1e-6
    free_on_resume = _SPEED_AND_LOGGING

    @property
    def logged_completions(self) -> int:
        return self.num_completions_to_log

    @property
    def sampling(self) -> GRPOConfig:
        """The student samples as GRPO does with groups of one. Not validated, since GRPO could learn nothing there."""
        settings = {key: getattr(self, key) for key in (*_SAMPLING, "temperature")}
        return GRPOConfig.model_construct(name="grpo", num_generations=1, **settings)

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        self.refuse_unread(dict.fromkeys(_SAMPLING, self.on_policy), "on_policy=false")
        return self

    def resolve_defaults(self, data: DataConfig) -> DataConfig:
        return self.sampling.resolve_defaults(data) if self.on_policy else super().resolve_defaults(data)
