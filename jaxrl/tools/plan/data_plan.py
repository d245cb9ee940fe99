"""What a run's own data makes of a slice: how full its rows are, and the least time that it can take."""

import statistics
from dataclasses import dataclass

from jaxrl.devices.hosts import leader_logger
from jaxrl.errors import RunError, UserError
from jaxrl.tools.plan.blueprint import Blueprint
from jaxrl.training.filling import emptiness_warnings
from jaxrl.training.geometry import sampled_batches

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


def plan_data(blueprint: Blueprint) -> tuple[DataPlan | None, list[str]]:
    """The figures and their warnings, if the training data is there."""
    job, sources = blueprint.job, blueprint.job.config.data.train
    if not sources or any(source.path.startswith(_NOT_AT_HAND) for source in sources):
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
    return found, emptiness_warnings(job, train, shape)
