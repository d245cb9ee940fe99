"""The whole config of a run."""

import math
from typing import Annotated, Any, Literal, Self

import optax
from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    SerializeAsAny,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from jaxrl.data.config import DataConfig
from jaxrl.devices.joining import DistributedConfig
from jaxrl.devices.mesh import MeshConfig
from jaxrl.errors import suggest
from jaxrl.hub.config import ModelConfig
from jaxrl.objectives import CONFIGS
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.settings import Section, listed
from jaxrl.training.optimizer import OptimizerConfig, make_schedule
from jaxrl.user_code import UserCode, names_user_code


def _loggers(value: Any) -> Any:
    """Takes TRL's `none`, and its `tensorboard`, which is always written, and names between commas."""
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else listed(value)
    return [name for name in names or () if name not in ("none", "tensorboard")]


class TrainConfig(Section):
    steps: PositiveInt | None = None
    """The length of the run in optimiser steps."""
    epochs: float | None = Field(None, gt=0)
    """The length of the run in passes over the data. With neither this nor `steps`, it is one pass."""
    batch_size: PositiveInt = 8
    """Examples in one optimiser step, over all devices."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The seed of all that is random in the run."""
    resume_from_checkpoint: str | None = Field(None, min_length=1)
    """Another run's folder, or its `checkpoints/STEP`, from which this run [goes on](continuing.md#a-fork)."""
    microbatch_size: PositiveInt | None = None
    """Rows that a device takes at once (pairs, in the concatenated layout). By default 1 for a decoder."""
    remat: Literal["auto", "none", "elementwise", "keep_attention", "full"] = "auto"
    """What the backward pass computes again to save memory: `auto` is `elementwise` on CPU and `full` elsewhere.

    `keep_attention` computes all but attention's output again.
    """
    log_every: PositiveInt = 1
    """Steps between lines of `metrics.jsonl`. The host waits for the devices only then."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations. The last step is always evaluated, if there is `data.eval`."""
    eval_on_start: bool = False
    """Whether there is also an evaluation before the first step."""
    sample_prompts: Annotated[tuple[str | tuple[dict[str, Any], ...], ...], BeforeValidator(listed)] = ()
    """Prompts that the model answers greedily at each evaluation. Each is text, or a list of messages."""
    sample_max_new_tokens: PositiveInt | None = None
    """The most tokens in those answers; by default 128, or an encoder-decoder's own limit."""
    metric_for_best_model: str | None = Field(None, min_length=1)
    """An evaluation's metric, such as `eval/loss`. The checkpoint at its best is kept, and written to `best/`."""
    greater_is_better: bool | None = None
    """That metric's direction. It is known for losses, rewards, accuracies and scores."""
    early_stopping_patience: PositiveInt | None = None
    """The run stops after this many evaluations in a row that were no better than the best."""
    save_every: PositiveInt = 500
    """Steps between checkpoints. The last step is always saved."""
    save_every_minutes: float | None = Field(15.0, gt=0)
    """A checkpoint is also saved when this long has passed since the last; null for never."""
    keep_checkpoints: PositiveInt = 2
    """How many checkpoints are kept: the newest, and then those of `save_every` before any other."""
    max_nonfinite_steps: PositiveInt = 3
    """A step with a non-finite loss or gradient is skipped. This many in a row stop the run."""
    profile_steps: tuple[PositiveInt, PositiveInt] | None = None
    """The first and last step of a profiler trace, which goes to `tensorboard/`."""
    cache_dir: str | None = None
    """Where compiled programs, token ids and reference scores are kept between runs; by default `~/.cache/jaxrl`.
    Unless this is set, a run in a bucket or on several hosts keeps programs and scores in its own `cache/`."""
    callbacks: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """Subclasses of `jaxrl.Callback`, each as `file.py:Class`."""
    report_to: Annotated[tuple[Literal["wandb", "trackio", "mlflow"], ...], BeforeValidator(_loggers)] = ()
    """The [loggers](loggers.md) that get the config, the metrics and GRPO's completions."""
    run_name: str | None = Field(None, min_length=1)
    """The run's name for those loggers; by default that of its folder."""
    project: str | None = Field(None, min_length=1)
    """Their project, or MLflow's experiment; by default the one that their environment names, or `jaxrl`."""

    @property
    def user_code(self) -> list[UserCode]:
        return [UserCode.parse("train.callbacks", name, "class") for name in self.callbacks]

    @field_validator("resume_from_checkpoint", mode="wrap")
    @classmethod
    def _needs_a_path(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        if value is True:
            raise ValueError("the same command resumes a run by itself. Leave it out, or name another run's folder.")
        return validate(value or None if isinstance(value, bool) else value)

    @model_validator(mode="after")
    def _check(self) -> Self:
        needs = {
            "sample_max_new_tokens": "sample_prompts",
            "greater_is_better": "metric_for_best_model",
            "early_stopping_patience": "metric_for_best_model",
        }
        for key, needed in needs.items():
            if self.changed(key) and not self.changed(needed):
                raise ValueError(f"{key} has no effect without {needed}. Set that too, or leave it out.")
        self.refuse_unread(dict.fromkeys(["run_name", "project"], bool(self.report_to)), "an empty report_to")
        if self.steps and self.epochs:
            raise ValueError("steps and epochs are both set. Set one of them to null.")
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            raise ValueError("profile_steps is [first, last], so the smaller comes first.")
        if unclear := [name for name in self.callbacks if not names_user_code(name)]:
            raise ValueError(f"callbacks has {unclear[0]!r}, which names no file. Write it as file.py:Class.")
        return self


# Keys that change speed, memory, reporting or the run's length. Paths too: what they hold is compared by its digest.
_FREE_ON_RESUME = (
    *("output_dir", "mesh.", "distributed.", "model.name", "model.revision", "model.chat_template_path"),
    *("model.adapter", "data.train", "data.eval", "data.columns", "data.skip_bad_rows", "data.max_image_pixels"),
    *("data.image_root", "data.row_length", "data.packing", "data.length_buckets"),
    *("train.microbatch_size", "train.remat", "train.log_every", "train.eval_every", "train.save_every"),
    *("train.save_every_minutes", "train.keep_checkpoints", "train.max_nonfinite_steps", "train.profile_steps"),
    *("train.cache_dir", "train.callbacks", "train.steps", "train.epochs", "train.resume_from_checkpoint"),
    *("train.eval_on_start", "train.sample_prompts", "train.sample_max_new_tokens", "train.metric_for_best_model"),
    *("train.greater_is_better", "train.early_stopping_patience", "train.report_to", "train.run_name", "train.project"),
)


class Config(Section):
    """A run's settings. Build one from dicts: `Config(model={"name": ...}, objective={"name": "dpo"})`."""

    output_dir: str | None = Field(None, min_length=1)
    """The run folder, local or `gs://`; by default `runs/` and the objective's name."""
    model: ModelConfig
    objective: SerializeAsAny[ObjectiveConfig]
    data: DataConfig = Field(DataConfig(), validate_default=True)
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    mesh: MeshConfig = MeshConfig()
    distributed: DistributedConfig = DistributedConfig()

    def steps(self, batches_per_epoch: int, batch_offset: int = 0) -> int:
        """The run's last step. In a fork, the data is `batch_offset` batches further on than the steps say."""
        batches = math.ceil(round((self.train.epochs or 1) * batches_per_epoch, 6)) - batch_offset
        return self.train.steps or batches * self.objective.updates_per_batch

    def schedule(self, steps: int) -> optax.Schedule:
        """The learning rate in a run of that many steps."""
        rate = self.optimizer.learning_rate
        return make_schedule(self.optimizer, self.objective.default_learning_rate if rate is None else rate, steps)

    @field_validator("objective", mode="before")
    @classmethod
    def _choose_objective(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "name" not in value:
            raise ValueError(f"objective.name is required. Choose from: {', '.join(CONFIGS)}.")
        if str(name := value["name"]) not in CONFIGS:
            raise ValueError(f"objective.name {name!r} is unknown. {suggest(name, CONFIGS)}")
        return CONFIGS[name].model_validate(value)

    @field_validator("data")
    @classmethod
    def _suit_data_to_objective(cls, data: DataConfig, info: ValidationInfo) -> DataConfig:
        return info.data["objective"].resolve_defaults(data) if "objective" in info.data else data


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as `{"train.steps": 100, ...}`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def resume_settings(config: Config) -> dict[str, Any]:
    """The settings that decide what a run learns, by their dotted keys."""
    free = _FREE_ON_RESUME + tuple(f"objective.{key}" for key in config.objective.free_on_resume)
    settings = flatten(config.model_dump(mode="json"))
    # An older run has null where its tower was left out.
    settings["model.vision"] = bool(config.model.vision)
    prefixes = tuple(f"{key.removesuffix('.')}." for key in free)
    return {key: value for key, value in settings.items() if not f"{key}.".startswith(prefixes)}
