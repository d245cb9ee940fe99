"""What a run's model card says, from its manifest and a line of its metrics."""

import math
import re
from collections.abc import Mapping
from typing import Any

from jaxrl.data.config import DataConfig
from jaxrl.hub.card import Card, Training
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.names import may_be_hub_id
from jaxrl.objectives import CONFIGS
from jaxrl.runs.redaction import NOT_SHOWN, Redactor

# The other keys of `train` concern speed, saving and reporting.
_TRAIN_KEYS = (
    *("steps", "epochs", "batch_size", "seed", "resume_from_checkpoint"),
    *("metric_for_best_model", "greater_is_better", "early_stopping_patience"),
)
# These describe the machine. Without them, the same weights get the same card.
_SPEED = r"(\w+_time|time/.+|\w+_per_second|mfu|padding_fraction)"


def card_of(manifest: Mapping[str, Any], metrics: Mapping[str, Any], moved: str | None = None) -> Card:
    """The card for the step of `metrics`. `moved` is where the starting model is now."""
    config, step = manifest["config"], metrics["step"]
    redactor = Redactor(config)
    base, revision = base_on_the_hub(manifest, moved)
    best = manifest.get("best") or {}
    method = config["objective"]["name"]
    training = Training(
        method=method,
        title=CONFIGS[method].long_name,
        step=step,
        settings=_settings(redactor.settings, base),
        metrics=redactor.by_name(_scores(metrics)),
        datasets=tuple(redactor.datasets),
        forked_at=(manifest.get("forked_from") or {}).get("step"),
        best_by=redactor.text(best["metric"]) if best.get("step") == step else None,
    )
    return Card(base, revision, config["model"]["from_scratch"], training)


def base_on_the_hub(manifest: Mapping[str, Any], moved: str | None) -> tuple[str | None, str | None]:
    """The starting model's hub id and revision, if it has them."""
    if moved and may_be_hub_id(moved):
        return moved, None
    name = manifest["base_model"]
    # A folder is recorded by its absolute path, but in format 1 it may be a bare name.
    if may_be_hub_id(name) and ("/" in name or manifest["format_version"] > 1):
        return name, manifest["base_revision"]
    return None, None


def _settings(config: Mapping[str, Any], base: str | None) -> dict[str, Any]:
    """The settings that decide what was learnt. Most keys of `model` and `data` are for other runs than this."""
    rate = config["optimizer"]["learning_rate"]
    if rate is None:
        rate = CONFIGS[config["objective"]["name"]].default_learning_rate
    model = _changed(config["model"], ModelConfig(name=NOT_SHOWN).model_dump(mode="json"))
    # The card names the base in its own place. Another name is that of an adapter from which the run started.
    if model.get("name", base) == base:
        model = {key: value for key, value in model.items() if key not in ("name", "revision")}
    sections = {
        "model": model,
        "objective": config["objective"],
        "data": _changed(config["data"], DataConfig().model_dump(mode="json")),
        "optimizer": config["optimizer"] | {"learning_rate": rate},
        "train": {key: config["train"].get(key) for key in _TRAIN_KEYS},
    }
    return {name: _set_only(section) for name, section in sections.items() if section}


def _changed(section: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value != defaults.get(key)}


def _set_only(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _set_only(each) for key, each in value.items() if each is not None}
    return [_set_only(each) for each in value] if isinstance(value, list) else value


def _scores(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    """The evaluation's metrics and then the training's, with None for what was not finite."""
    names = [name for name in metrics if name != "step" and not re.fullmatch(_SPEED, name)]
    numbers = {name: metrics[name] for name in names if isinstance(metrics[name], int | float | None)}
    ordered = sorted(numbers.items(), key=lambda item: not item[0].startswith("eval/"))
    return {name: value if value is not None and math.isfinite(value) else None for name, value in ordered}
