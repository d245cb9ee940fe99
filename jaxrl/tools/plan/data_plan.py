"""What a run's own data makes of a slice: how full its rows are, and the least time that it can take."""

import statistics
from contextlib import suppress
from dataclasses import dataclass

import jax

from jaxrl.data.store.dataset import Dataset
from jaxrl.data.store.preparation import NeedsTower
from jaxrl.devices.hosts import leader_logger
from jaxrl.devices.mesh import MeshConfig
from jaxrl.errors import RunError, UserError
from jaxrl.tools.plan.blueprint import Blueprint
from jaxrl.training.config import Config
from jaxrl.training.filling import emptiness_warnings
from jaxrl.training.geometry import sampled_batches
from jaxrl.training.job import Job, open_pretrained, open_splits, with_tower

logger = leader_logger(__name__)

_NOT_AT_HAND = ("hf:", "tfds:", "gs://YOUR-BUCKET/")
"""A named dataset would first be downloaded, and the recipes' bucket is a placeholder."""


@dataclass(frozen=True)
class DataPlan:
    """Measured on the run's first batches. What is sampled is taken to be as long as it may be."""

    row_widths: list[int]
    useful_slot_share: float
    steps: int
    least_seconds: float | None
    """The model's FLOPs at the chips' peak rate. None where the lengths are unknown until they are sampled."""


def with_the_tower_for_its_data(config: Config) -> Config:
    """`config` with the optional tower that training would load. The data is read as far as its first image."""
    if not open_pretrained(config).awaits_images:
        return config
    at_hand = [split for split in ("train", "eval") if _is_at_hand(config, split)]
    is_known = _is_all_at_hand(config)
    try:
        if at_hand:
            _read(config, *at_hand)
    except NeedsTower as found:
        logger.info(f"{found.place} has an image, so the plan has the vision tower.")
        return with_tower(config, True)
    except (UserError, RunError):
        is_known = False
    if not is_known:
        logger.info("Planning without the vision tower. If the data has images, set model.vision=true.")
    return with_tower(config, False)


def data_for_sizing(config: Config) -> list[Dataset]:
    """The run's data, if it is at hand and the config's limits leave its images out, so that they bound no row."""
    if config.data.image_length_mode == "total":
        return []
    if _is_all_at_hand(config):
        with suppress(UserError, RunError):
            return _read(config, "train", "eval")
    logger.info("Planning for one image in each example, as large as the image processor allows.")
    return []


def _read(config: Config, *splits: str) -> list[Dataset]:
    """Encodes those splits, which needs no slice."""
    objective = Job(config.model_copy(update={"mesh": MeshConfig()}), jax.devices()[:1]).objective
    return list(map(objective.format.arrange, open_splits(config, *splits).read(objective.preparation()).values()))


def _is_all_at_hand(config: Config) -> bool:
    return _is_at_hand(config, "train") and (not config.data.eval or _is_at_hand(config, "eval"))


def _is_at_hand(config: Config, split: str) -> bool:
    sources = [source for each in config.data.sources_of(split).values() for source in each]
    return bool(sources) and not any(source.path.startswith(_NOT_AT_HAND) for source in sources)


def plan_data(blueprint: Blueprint) -> tuple[DataPlan | None, list[str]]:
    """The figures and their warnings, if the training data is there."""
    job = blueprint.job
    if not _is_at_hand(job.config, "train"):
        return None, []
    try:
        train = job.read("train")["train"]
    except (UserError, RunError) as error:
        logger.info(f"Planning without the data. {error}")
        return None, []
    shape, order = job.whole_shape(train), job.order(train)
    steps = job.steps(order)
    stats = [job.objective.format.measure(train, batch, shape) for batch in sampled_batches(order)[:steps]]
    flops = steps * statistics.fmean(map(job.objective.training_flops, stats))
    found = DataPlan(
        row_widths=list(shape.widths),
        useful_slot_share=sum(each.used_slots for each in stats) / sum(each.slots for each in stats),
        steps=steps,
        least_seconds=None if blueprint.feed.samples else flops / (blueprint.tpu.chips * blueprint.tpu.chip.peak_flops),
    )
    return found, job.objective.data_warnings(train) + emptiness_warnings(job, train, shape)
