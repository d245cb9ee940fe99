"""The whole config of a run."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    SerializeAsAny,
    ValidationInfo,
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
from jaxrl.training.optimizer import OptimizerConfig
from jaxrl.user_code import UserCode, names_user_code


class TrainConfig(Section):
    steps: PositiveInt | None = None
    """The length of the run in optimiser steps."""
    epochs: float | None = Field(None, gt=0)
    """The length of the run in passes over the data. With neither this nor `steps`, it is one pass."""
    batch_size: PositiveInt = 8
    """Examples in one optimiser step, over all devices."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The seed of all that is random in the run."""
    microbatch_size: PositiveInt | None = None
    """Rows that a device takes at once (pairs, in the concatenated layout). By default 1 for a decoder."""
    remat: Literal["auto", "none", "elementwise", "full"] = "auto"
    """What the backward pass computes again to save memory: `auto` is `elementwise` on CPU and `full` elsewhere."""
    log_every: PositiveInt = 1
    """Steps between lines of `metrics.jsonl`. The host waits for the devices only then."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations. The last step is always evaluated, if there is `data.eval`."""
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

    @property
    def user_code(self) -> list[UserCode]:
        return [UserCode.parse("train.callbacks", name, "class") for name in self.callbacks]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("steps and epochs are both set. Set one of them to null.")
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            raise ValueError("profile_steps is [first, last], so the smaller comes first.")
        if unclear := [name for name in self.callbacks if not names_user_code(name)]:
            raise ValueError(f"callbacks has {unclear[0]!r}, which names no file. Write it as file.py:Class.")
        return self


# Keys that change speed, memory or reporting. Paths are here too: what they hold is compared by its digest.
_FREE_ON_RESUME = (
    *("output_dir", "mesh.", "distributed.", "model.name", "model.revision", "model.chat_template_path"),
    *("model.adapter", "data.train", "data.eval", "data.columns", "data.skip_bad_rows", "data.max_image_pixels"),
    *("data.row_length", "data.packing", "data.length_buckets"),
    *("train.microbatch_size", "train.remat", "train.log_every", "train.eval_every", "train.save_every"),
    *("train.save_every_minutes", "train.keep_checkpoints", "train.max_nonfinite_steps", "train.profile_steps"),
    *("train.cache_dir", "train.callbacks"),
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
    prefixes = tuple(f"{key.removesuffix('.')}." for key in free)
    return {key: value for key, value in settings.items() if not f"{key}.".startswith(prefixes)}
