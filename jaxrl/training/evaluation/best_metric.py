"""`train.metric_for_best_model`: the metric that it names, found before any weights load."""

import dataclasses
import difflib
import hashlib
import json
from collections.abc import Mapping

import numpy as np

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.store.dataset import Dataset
from jaxrl.errors import UserError, suggest
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.objectives.feed import Feed
from jaxrl.objectives.router import ROUTER_METRICS
from jaxrl.runs.best import Best, greater_is_better
from jaxrl.training.config import TrainConfig
from jaxrl.training.step import Programs

_KEY = "train.metric_for_best_model"


def choose_best_metric(
    config: TrainConfig, held_out: Mapping[str, Dataset], programs: Programs, feed: Feed, shape: MicrobatchShape
) -> Best | None:
    """An empty record of that metric, under its full name."""
    if (given := config.metric_for_best_model) is None:
        return None
    known, is_open = _metric_names(programs, feed, shape)
    readings = [(split, name) for split in held_out if (name := _within(split, given))]
    # Nothing says what a reward will log. Asking for the direction keeps a misspelt name from passing as such.
    is_misspelt = any(difflib.get_close_matches(name, known, cutoff=0.9) for _, name in readings)
    is_trusted = is_open and config.greater_is_better is not None and not is_misspelt
    if not (found := [each for each in readings if each[1] in known] or (readings if is_trusted else [])):
        names = sorted(f"{split}/{name}" for split in held_out for name in known)
        own = " For one that your reward logs, also set train.greater_is_better." if is_open and not is_misspelt else ""
        hint = suggest(given if given.startswith("eval") else f"eval/{given}", names)
        raise UserError(f"{_KEY}: an evaluation gives no {given!r}. {hint}{own}")
    split, name = found[0]
    if name == "loss" and feed.samples and "reward" in known and config.greater_is_better is None:
        raise UserError(
            f"{_KEY}: a loss on fresh samples says nothing of their quality. Follow {split}/reward instead."
        )
    direction = greater_is_better(name) if config.greater_is_better is None else config.greater_is_better
    if direction is None:
        raise UserError(f"{_KEY}: jaxrl cannot tell whether more of {name} is better. Set train.greater_is_better.")
    return Best(f"{split}/{name}", direction, _digest(held_out[split], programs.objective.config))


def _digest(dataset: Dataset, objective: ObjectiveConfig) -> str:
    """Identifies a set and how it is scored. Defaults are left out, so that a new key changes no stored digest."""
    settings = objective.model_dump(mode="json", include=set(objective.metric_keys), exclude_defaults=True)
    return hashlib.sha256(json.dumps([dataset.digest, settings], sort_keys=True).encode()).hexdigest()


def _within(split: str, given: str) -> str | None:
    """The metric of that set which `given` names: as the log spells it, as TRL does, or without `eval`."""
    prefixes = f"{split}/", f"{split.replace('/', '_', 1)}_", f"{split}/".removeprefix("eval/")
    return next((given.removeprefix(prefix) for prefix in prefixes if given.startswith(prefix)), None)


def _metric_names(programs: Programs, feed: Feed, shape: MicrobatchShape) -> tuple[set[str], bool]:
    """What an evaluation gives, by tracing its loss, and whether the user's code may add to that."""
    objective, state = programs.objective, programs.abstract_state
    whole = dataclasses.replace(shape, local_rows=tuple(range(shape.rows)))
    examples = [objective.format.largest_example(shape.length)] * objective.setup.batch_size
    rows, shared = objective.collate(examples, whole).microbatches[0]
    microbatch = programs.abstract_microbatch(feed.abstract_rows(rows), shared)
    arguments = programs.abstract_accumulator.carry, state.params, programs.abstract_frozen, microbatch, np.uint32(0)
    own = feed.metric_names()
    _, losses = programs.evaluate.eval_shape(*arguments)
    names = {"loss", *losses.metrics, *(ROUTER_METRICS if losses.routing else ())} - own.omitted | own.names
    return names | objective.derived_metrics(dict.fromkeys(names, 0.0)).keys(), own.is_open
