"""A fork: a new run that starts from another run's checkpoint, which is only ever read."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import ValidationError

from jaxrl.data.store.dataset import Dataset
from jaxrl.devices.hosts import from_leader, leader_logger
from jaxrl.errors import UserError
from jaxrl.runs.checkpoints import Restored, Trees, require_checkpoint, restore
from jaxrl.runs.folder import RunFolder
from jaxrl.storage import locate
from jaxrl.training.config import Config
from jaxrl.training.config_file import load_config
from jaxrl.training.continuing.manifest import Manifest, changed_digests, changed_facts, changed_settings, records_read
from jaxrl.training.job import Job

logger = leader_logger(__name__)

_KEY = "train.resume_from_checkpoint"
_FIXED = ("objective.name", "optimizer.name", "model.lora", "model.vision", "model.freeze_vision", "model.from_scratch")
"""These decide what a checkpoint holds, or what it means."""
_READ_BY_THE_UPDATE_ALONE = ("optimizer.", "objective.beta", "objective.entropy_coef")
_DIGESTS = {
    "reference": "the reference is another model",
    "tokenizer": "the tokenizer or its chat template differs",
    "data": "the training tokens differ",
}


class Origin(NamedTuple):
    """Where a fork came from, as its manifest records it."""

    run: str
    step: int
    batch_offset: int
    """The place in the data, in batches, less the batches that the steps have taken."""


class ForkSource(NamedTuple):
    """The checkpoint that a fork starts from."""

    run: RunFolder
    step: int
    manifest: Manifest


@dataclass(frozen=True)
class Fork:
    """A fork that has no checkpoint of its own yet."""

    source: ForkSource
    origin: Origin
    remarks: list[str]
    has_same_batches: bool
    """Whether the batches to come are the source's, so that its rollout and its carry still belong to them."""

    def restore(self, abstract: Trees) -> Restored:
        wanted = {name: tree for name, tree in abstract.items() if name != "carry" or self.has_same_batches}
        restored = restore(self.source.run.checkpoints, self.source.step, wanted)
        return restored if self.has_same_batches else restored._replace(rollout=None)

    def describe(self, config: Config, steps: int) -> None:
        step, rate = self.source.step, config.schedule(steps)
        rates = [f"{float(rate(each - 1)):.3g} at step {each}" for each in sorted({step + 1, steps})]
        lines = [*self.remarks, f"the learning rate is {' and '.join(rates)}, the last"]
        logger.info("\n  ".join([f"Starting from step {step} of {self.origin.run}:", *lines]))


def origin_of(manifest: Manifest | None) -> Origin | None:
    return Origin(**manifest["forked_from"]) if manifest and manifest.get("forked_from") else None


def find_source(name: str | None, folder: RunFolder, resumed: Manifest | None) -> ForkSource | None:
    """The checkpoint that a run starts from. A run that is `resumed` needs none. Every host calls this."""
    if name is None:
        return None
    if found := from_leader(lambda: _find(name, folder, resumed)):
        return ForkSource(RunFolder(found["run"]), found["step"], found["manifest"])
    return None


def with_the_reference_of(manifest: Manifest | None, config: Config) -> Config:
    """`config` with that run's `ref_model`, unless it names its own or reads no reference."""
    settings = config.objective.model_dump()
    if manifest and manifest.get("ref_model") and not settings.get("ref_model"):
        address, spelt = manifest["ref_model"], manifest["config"]["objective"].get("ref_model")
        name = spelt if spelt and os.path.abspath(spelt) == address else address
        with suppress(ValidationError):
            objective = type(config.objective).model_validate(settings | {"ref_model": name})
            return config.model_copy(update={"objective": objective})
    return config


def plan_fork(source: ForkSource, job: Job, train: Dataset, new: Manifest) -> Fork:
    """Checks that `job` can go on from `source`, and finds its place in the data. Every host calls this."""
    old, before, after = source.manifest, load_config(source.manifest["config"]), job.config
    settings, digests, facts = changed_settings(old, new), changed_digests(old, new), changed_facts(old, new)
    _refuse_another_model(source, new, settings, digests)
    remarks = [*settings.values(), *(text for key, text in _DIGESTS.items() if key in digests), *facts]
    has_same_batches = not (
        facts or "data" in digests or any(not key.startswith(_READ_BY_THE_UPDATE_ALONE) for key in settings)
    )

    place = 0
    if from_leader(lambda: _has_the_same_records(source, new, train, digests)):
        place = _place_in_the_data(source, before, len(train.examples), after.train.batch_size)
        if "data" in digests or settings.keys() & {"train.seed", "data.shuffle"}:
            remarks.append("the data goes on at the same share of its epoch, where some examples may now come again")
        if before.data.eval_fraction != after.data.eval_fraction or "train.seed" in settings:
            _warn_of_another_split(after)
    else:
        remarks.append("the training data is new, so it starts from its beginning, and train.epochs counts from here")
    offset = place - after.objective.batch_after(source.step)
    origin = Origin(os.fspath(source.run.path), source.step, offset)
    return Fork(source, origin, remarks or ["what is learnt from, and how, is the same"], has_same_batches)


def _find(name: str, folder: RunFolder, resumed: Manifest | None) -> dict[str, Any] | None:
    path = locate(name)
    names_a_step = path.parent.name == "checkpoints" and path.name.isdecimal()
    run, step = RunFolder(path.parent.parent if names_a_step else path), int(path.name) if names_a_step else None
    if run.is_same_as(folder):
        raise UserError(
            f"{_KEY} lies in output_dir. To resume that run or make it longer, leave the key out. "
            "To go back to one of its checkpoints, choose another output_dir."
        )
    if resumed:
        origin = origin_of(resumed)
        is_as_given = name == resumed["config"]["train"].get("resume_from_checkpoint")
        if not (origin and (is_as_given or (os.fspath(run.path) == origin.run and step in (None, origin.step)))):
            raise UserError(
                f"{folder.path} holds a run that did not start from {name}. Choose another output_dir, or to resume "
                f"that run, leave {_KEY} out."
            )
        return None
    if not run.has_manifest():
        raise UserError(
            f"{_KEY}: {name} is neither a jaxrl run's output_dir nor its checkpoints/STEP. Name one of those. "
            "To start from a model's weights alone, set model.name."
        )
    try:
        step = require_checkpoint(run.checkpoints, step)
    except UserError as error:
        raise UserError(f"{_KEY}: {error}") from None
    return {"run": os.fspath(run.path), "step": step, "manifest": run.manifest()}


def _refuse_another_model(source: ForkSource, new: Manifest, settings: dict[str, str], digests: set[str]) -> None:
    old, run = source.manifest, source.run
    # With from_scratch, the seed draws the reference.
    is_random = old["config"]["model"]["from_scratch"] and "train.seed" in settings
    problems = [text for key, text in settings.items() if key.startswith(_FIXED) or (is_random and key == "train.seed")]
    if "model" in digests:
        problems.append(f"the model is not {old['base_model']} as it was when that run started")
    if "reference" in digests and old.get("ref_model") and old["ref_model"] == new["ref_model"]:
        problems.append(f"its reference, {old['ref_model']}, has changed since; objective.ref_model may name a copy")
    if problems:
        lines = [f"{_KEY}: the checkpoint of {run.path} does not suit these settings:", *problems]
        raise UserError(
            "\n  ".join(lines) + f"\nUndo that; its own are in {run.config}. To start from its weights alone, as for "
            f"another objective, leave {_KEY} out, with model.name={run.model}."
        )


def _has_the_same_records(source: ForkSource, new: Manifest, train: Dataset, digests: set[str]) -> bool:
    old = source.manifest
    if "data" not in digests or "sources" in old["digests"]:
        return not {"data", "sources"} <= digests
    has_the_same_paths = old["config"]["data"]["train"] == new["config"]["data"]["train"]
    return has_the_same_paths and records_read(source.run, old) == train.records_read


def _place_in_the_data(source: ForkSource, config: Config, examples: int, batch_size: int) -> int:
    """The source's next batch, or if the batches are now others, the one that holds its first example."""
    old_examples, old_size = source.manifest.get("examples", examples), config.train.batch_size
    origin = origin_of(source.manifest)
    batches = config.objective.batch_after(source.step) + (origin.batch_offset if origin else 0)
    epoch, batch = divmod(batches, math.ceil(old_examples / old_size))
    position = batch * old_size * examples // old_examples
    return epoch * math.ceil(examples / batch_size) + position // batch_size


def _warn_of_another_split(config: Config) -> None:
    if config.data.eval_fraction:
        logger.warning(
            "Other rows are held out than in the source, which has trained on some of them. For a fair evaluation, "
            "keep its data.eval_fraction and train.seed."
        )
