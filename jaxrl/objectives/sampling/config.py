"""The keys of the `objective` section that say how completions are sampled."""

from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field, PositiveInt

from jaxrl.data.config import DataConfig
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.settings import listed

SPEED_AND_LOGGING = ("sampling_microbatch_size", "kv_cache_tokens", "num_completions_to_log")
_DEFAULT_PROMPT_LENGTH = 512


class Draw(NamedTuple):
    """How a prompt's completions are sampled."""

    generations: int
    temperature: float


class SamplingKeys(ObjectiveConfig):
    max_completion_length: PositiveInt = 256
    """The most tokens in a completion."""
    temperature: float = Field(1.0, gt=0)
    """Used alike by the sampler and by every model in the loss."""
    top_k: int = Field(0, ge=0)
    """Sample from this many of the likeliest tokens; 0 for all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this mass."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Skip tokens below this share of the likeliest one's probability."""
    stop_strings: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(listed)] = ()
    """A completion [ends](sampling.md#where-a-completion-ends) with the token that completes one of these."""
    sampling_microbatch_size: PositiveInt | None = None
    """A device decodes as many completions at once as this many prompts have; by default its whole share."""
    kv_cache_tokens: PositiveInt | None = None
    """The most tokens in the [KV cache](sampling.md#the-kv-cache), over all sequences; by default set by the memory."""
    num_completions_to_log: int = Field(32, ge=0)
    """How many completions of a logged step go to `completions.jsonl`, and of a set to `eval_completions.jsonl`."""

    @property
    def logged_completions(self) -> int:
        return self.num_completions_to_log

    def resolve_defaults(self, data: DataConfig) -> DataConfig:
        completion, prompt = self.max_completion_length, data.max_prompt_length
        if "max_length" not in data.model_fields_set:
            length = (prompt or _DEFAULT_PROMPT_LENGTH) + completion
        elif (length := data.max_length) < (prompt or 1) + completion:
            raise ValueError(
                f"max_length is {length}, which cannot hold a prompt of {prompt or 1} and a completion of "
                f"{completion} tokens. Leave it out, or lower the other limits."
            )
        return data.model_copy(update={"max_length": length, "max_prompt_length": prompt or length - completion})
