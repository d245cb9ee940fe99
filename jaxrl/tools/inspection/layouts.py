"""The padding of a run's first batches, in its own layout and in the others that give the same result."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.store.dataset import Dataset
from jaxrl.objectives import make_objective
from jaxrl.objectives.display.shown import LayoutCost
from jaxrl.training.config import flatten
from jaxrl.training.geometry import sampled_batches
from jaxrl.training.job import Job

MEASURED_STEPS = 16


def compare_layouts(
    job: Job, shape: MicrobatchShape, datasets: Mapping[str, Dataset], largest: Mapping[str, int], steps: int
) -> list[LayoutCost]:
    """Measures each layout. `largest` has each split's example of the most tokens, which decides a row's width."""
    train, current = datasets["train"], flatten(job.config.model_dump(mode="json"))
    batches = sampled_batches(job.order(train))
    sampled = [index for batch in batches for index in batch]

    def as_in(other: Job, split: str) -> Dataset:
        row_format = other.objective.format
        if type(row_format) is type(job.objective.format):
            return datasets[split]
        is_sampled = split == "train" and not row_format.fixed_row_length
        return _resized(other, datasets[split], [largest[split], *(sampled if is_sampled else ())])

    costs = []
    first = (train.examples[index] for batch in batches[:MEASURED_STEPS] for index in batch)
    for name, settings in job.objective.format.layouts(first):
        changes = {key: value for key, value in settings.items() if value != current[key]}
        other, own = job, shape
        if changes:
            other = _changed(job, changes)
            own = other.microbatch_shape(*(as_in(other, split) for split in datasets))
        stats = [other.objective.format.measure(train, batch, own) for batch in batches[:steps]]
        used, slots = sum(each.used_slots for each in stats), sum(each.slots for each in stats)
        overrides = [f"{key}={_written(value)}" for key, value in changes.items()]
        costs.append(LayoutCost(name, overrides, own.length, slots / len(stats), 1 - used / slots))
    return costs


def _changed(job: Job, changes: Mapping[str, object]) -> Job:
    """The same model and tokenizer, which are slow to read, under other settings."""

    def under(section: str) -> dict[str, object]:
        return {key.removeprefix(f"{section}."): x for key, x in changes.items() if key.startswith(f"{section}.")}

    objective = job.config.objective.model_copy(update=under("objective"))
    data = job.config.data.model_copy(update=under("data"))
    other = copy.copy(job)
    other.config = job.config.model_copy(update={"objective": objective, "data": data})
    other.objective = make_objective(objective, replace(job.objective.setup, data=data))
    return other


def _resized(job: Job, dataset: Dataset, indices: Sequence[int]) -> Dataset:
    """`dataset` with the sizes that decide the microbatch's shape, as they are in that job's layout."""
    sizes, known = np.zeros_like(dataset.sizes), [*indices, int(dataset.sizes.argmax())]
    sizes[known] = [job.objective.format.slots(dataset.examples[index]) for index in known]
    return replace(dataset, sizes=sizes)


def _written(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
