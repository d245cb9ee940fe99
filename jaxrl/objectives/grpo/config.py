"""The `objective` section for GRPO."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, PositiveInt, field_validator, model_validator

from jaxrl.errors import UserError, suggest
from jaxrl.losses.grpo import VARIANTS, Variant, check_grpo_options
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.objectives.grpo.turns.config import ToolKeys
from jaxrl.objectives.reference import ReferenceKeys
from jaxrl.objectives.router import RouterKeys
from jaxrl.objectives.sampling.config import SPEED_AND_LOGGING, Draw, SamplingKeys
from jaxrl.settings import Section, listed
from jaxrl.user_code import UserCode, names_user_code

# Each built-in reward, and the one option that it reads.
BUILT_IN = {
    "final_number": "column",
    "math": "column",
    "exact_match": "column",
    "regex": "pattern",
    "length": "target_length",
    "soft_overlong_punishment": "soft_punish_cache",
}
TRAINER_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
"""What a reward function gets beside the data's columns."""


def names_a_model(name: str) -> bool:
    """Whether a reward is a hub id or a folder. Its form alone tells, so a config means the same everywhere."""
    is_code = names_user_code(name) or name.endswith(".py") or re.search(r":[A-Za-z_]\w*$", name)
    return "/" in name and not is_code


class RewardConfig(Section):
    name: str
    """A built-in reward, `file.py:function`, `module:function`, or a [reward model](reward.md#in-grpo) with a `/`."""
    options: dict[str, JsonValue] | None = None
    """[Keyword arguments](grpo.md#options) for a function of your own."""
    column: str = "answer"
    """The field that holds the right answer, for `final_number`, `math` and `exact_match`. It may be nested: `a.b`."""
    pattern: str | None = None
    """What `regex` searches for."""
    target_length: int = Field(0, ge=0)
    """The number of tokens that `length` rewards most."""
    soft_punish_cache: PositiveInt | None = None
    """Over how many tokens before `max_completion_length` the `soft_overlong_punishment` falls from 0 to -1."""

    @property
    def user_code(self) -> UserCode | None:
        return UserCode.parse("objective.rewards", self.name) if names_user_code(self.name) else None

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return {"name": os.path.abspath(value)}
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.name in BUILT_IN or self.user_code or names_a_model(self.name)):
            raise ValueError(
                f"{self.name!r} is neither built in, nor file.py:function, nor a reward model, which is written as "
                f"OWNER/NAME or ./FOLDER. {suggest(self.name, BUILT_IN)}"
            )
        self.refuse_unread({key: key == BUILT_IN.get(self.name) for key in BUILT_IN.values()}, self.name)
        self.refuse_unread({"options": self.user_code is not None}, self.name)
        if taken := [name for name in self.options or () if name in TRAINER_ARGUMENTS]:
            raise ValueError(f"the trainer passes {taken[0]} itself, so it cannot be an option. Rename it.")
        if self.name == "soft_overlong_punishment" and self.soft_punish_cache is None:
            raise ValueError(f"{self.name} needs a length. Write it as {{name: {self.name}, soft_punish_cache: ...}}.")
        if self.name == "regex":
            if self.pattern is None:
                raise ValueError("regex needs a pattern. Write it as {name: regex, pattern: ...}.")
            try:
                re.compile(self.pattern)
            except re.error as error:
                raise ValueError(f"the pattern is not a valid regular expression: {error}.") from error
        return self


class RewardKeys(Section):
    rewards: Annotated[tuple[RewardConfig, ...], BeforeValidator(listed)] = ()
    """The reward functions and models. `reward_funcs`, from Python, takes their place."""
    reward_weights: Annotated[tuple[float, ...] | None, BeforeValidator(listed)] = None
    """One weight for each reward; by default all are 1."""
    reward_retries: int = Field(3, ge=0, le=1000)
    """How often a reward that raises is called again: after 2, 8 and 32 seconds, and then every two minutes."""
    reward_timeout: float | None = Field(None, gt=0, le=1e6)
    """The seconds after which a call of a reward counts as failed; by default there is no limit."""
    concurrent_rewards: bool = False
    """Whether your rewards get [each group as soon as it has ended](grpo.md#rewards-while-sampling), on threads."""


class GRPOConfig(SamplingKeys, RewardKeys, RouterKeys, ToolKeys, ReferenceKeys, ObjectiveConfig):
    name: Literal["grpo"]
    num_generations: int = 8
    """Completions for each prompt."""
    loss_type: str = "dapo"
    """`dapo`, `grpo`, `bnpo`, `dr_grpo`, `luspo`, `cispo`, `sapo`, `vespo`, or your own `file.py:function`."""
    beta: float = Field(0.0, ge=0)
    """The weight of the KL to the reference, which is `ref_model` or else the starting model. At 0 none is held."""
    entropy_coef: float = 0.0
    """The weight of a bonus for the policy's mean entropy for each token."""
    epsilon: float = Field(0.2, ge=0)
    """How far the ratio may fall before it is clipped."""
    epsilon_high: float | None = Field(None, ge=0)
    """How far it may rise; by default `epsilon`. For `cispo`, the cap on the ratio itself."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Whether each token has its own ratio, or the geometric mean of its completion's."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the advantages."""
    leave_one_out: bool = False
    """Whether a completion's baseline is the mean of the other completions only."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    """`normalize_then_sum` scales each reward within its group, adds them, and scales the sum over the batch."""
    mask_truncated_completions: bool = False
    """Whether completions that reach the length limit are left out of the loss."""
    num_iterations: PositiveInt = 1
    """Passes over each rollout."""
    steps_per_generation: PositiveInt = 1
    """The batches of `train.batch_size` prompts in [one rollout](grpo.md#several-steps-on-a-rollout)."""
    dynamic_sampling: bool = False
    """Whether groups whose rewards are all equal are [replaced by other prompts'](grpo.md#dynamic-sampling)."""
    max_sampling_rounds: int = Field(4, ge=2)
    """The most rounds of sampling in a rollout under `dynamic_sampling`, the first included."""
    pass_threshold: float = 1.0
    """For pass@k, a completion passes when its first reward is at least this."""
    num_generations_eval: PositiveInt | None = None
    """Completions for each held-out prompt; by default `num_generations`, or 1 if they are greedy."""
    eval_temperature: float | None = Field(None, ge=0)
    """The temperature of [held-out completions](evaluation.md#grpo); by default `temperature`. 0 is greedy."""

    default_learning_rate = 1e-6
    long_name = "GRPO"
    evaluation_keys = ("num_generations_eval", "eval_temperature")
    metric_keys = (*evaluation_keys, "pass_threshold")
    free_on_resume = (
        *metric_keys,
        "ref_model",
        "reward_retries",
        "reward_timeout",
        "concurrent_rewards",
        "tool_timeout",
        *SPEED_AND_LOGGING,
    )

    @property
    def updates_per_batch(self) -> int:
        return self.num_iterations

    @property
    def batches_per_rollout(self) -> int:
        return self.steps_per_generation

    @property
    def training_draw(self) -> Draw:
        return Draw(self.num_generations, self.temperature)

    @property
    def evaluation_draw(self) -> Draw:
        temperature = self.temperature if self.eval_temperature is None else self.eval_temperature
        return Draw(self.num_generations_eval or (self.num_generations if temperature else 1), temperature)

    @property
    def custom_loss(self) -> UserCode | None:
        return UserCode.parse("objective.loss_type", self.loss_type) if names_user_code(self.loss_type) else None

    @property
    def variant(self) -> Variant:
        """The built-in loss. A loss of one's own is averaged as `dapo` is."""
        return VARIANTS["dapo" if self.custom_loss else self.loss_type]

    @property
    def user_code(self) -> list[UserCode]:
        rewards = [reward.user_code for reward in self.rewards]
        return [code for code in (*rewards, self.custom_loss, *self.tool_code, self.environment_code) if code]

    def weights_of(self, names: list[str]) -> tuple[float, ...]:
        """The weights of the rewards with these names. No validator can check them, as Python may give the rewards."""
        if not names:
            raise UserError(
                "objective.rewards is required. Name a built-in, such as final_number, or file.py:function."
            )
        if self.reward_weights and len(self.reward_weights) != len(names):
            raise UserError(f"objective.reward_weights needs one weight for each of {names}.")
        return self.reward_weights or (1.0,) * len(names)

    @field_validator("num_generations")
    @classmethod
    def _needs_a_group(cls, count: int) -> int:
        if count < 2:
            raise ValueError("a completion is judged against the others of its group. Set it to 2 or more.")
        return count

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        is_built_in = self.custom_loss is None
        if is_built_in:
            check_grpo_options(self.loss_type, self.importance_sampling_level, self.epsilon_high)
        clips = is_built_in and self.variant.clips
        is_read = {
            "epsilon": clips,
            "epsilon_high": clips or self.loss_type == "cispo",
            "importance_sampling_level": is_built_in and self.loss_type != "vespo",
            "scale_rewards": self.multi_objective_aggregation == "sum_then_normalize",
            "leave_one_out": self.multi_objective_aggregation == "sum_then_normalize",
        }
        self.refuse_unread(is_read, "this loss_type and multi_objective_aggregation")
        self.refuse_unread({"ref_model": self.beta > 0}, "beta=0")
        self.refuse_unread({"max_sampling_rounds": self.dynamic_sampling}, "dynamic_sampling=false")
        if any((reward.soft_punish_cache or 0) > self.max_completion_length for reward in self.rewards):
            raise ValueError(
                f"soft_punish_cache is over max_completion_length, {self.max_completion_length}. Lower it."
            )
        if self.eval_temperature == 0 and self.evaluation_draw.generations > 1:
            raise ValueError(
                "eval_temperature=0 makes all completions of a held-out prompt equal. Leave num_generations_eval out, "
                "or raise eval_temperature."
            )
        if self.top_k == 1:
            raise ValueError("top_k=1 makes all completions of a prompt equal. Raise it, or leave it out.")
        return self
