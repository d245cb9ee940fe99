"""The padding of a run's first batches, in its own layout and in the others that give the same result."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrl.data.batching.packing import MicrobatchShape, round_up
from jaxrl.data.seq2seq.padding import longest
from jaxrl.data.store.dataset import Dataset
from jaxrl.objectives.display.decoder import collated
from jaxrl.objectives.display.shown import Layout
from jaxrl.objectives.dpo.objective import DPO
from jaxrl.objectives.formats.encoder_decoder import EncoderDecoderObjective
from jaxrl.objectives.plm.objective import PLM
from jaxrl.training.config import flatten
from jaxrl.training.job import Job
from jaxrl.training.step import Programs

MEASURED_BATCHES = 16
"""No fewer than `Job.grid` looks at."""
_BUCKET_PERCENTILES = 50, 80, 95, 100
_BUCKET_MULTIPLE = 8

_Settings = dict[str, Any]


def compare_layouts(
    job: Job,
    programs: Programs,
    grid: MicrobatchShape,
    datasets: Mapping[str, Dataset],
    largest: Mapping[str, int],
    steps: int,
) -> list[Layout]:
    """`largest` has each split's example of the most tokens, on which the width of a row depends."""
    train = datasets["train"]
    order, now = job.order(train), flatten(job.config.model_dump(mode="json"))
    batches = [order[step] for step in range(MEASURED_BATCHES)]
    sampled, layouts = [index for batch in batches for index in batch], []
    for name, settings in _choices(job, train, sampled):
        changes = {key: value for key, value in settings.items() if value != now[key]}
        other, own = _changed(job, changes), grid
        if changes:
            known = {split: [largest[split], *(sampled if split == "train" else ())] for split in datasets}
            own = other.grid(programs, *(_resized(other, datasets[split], known[split]) for split in datasets))
        work = [collated(other.objective, own, train, batch)[0].work for batch in batches[:steps]]
        used, slots = sum(x.used_slots for x in work), sum(x.slots for x in work)
        overrides = [f"{key}={_written(value)}" for key, value in changes.items()]
        layouts.append(Layout(name, overrides, own.length, slots / len(work), 1 - used / slots))
    return layouts


def _choices(job: Job, dataset: Dataset, sampled: Sequence[int]) -> Iterator[tuple[str, _Settings]]:
    objective = job.objective
    if isinstance(objective, PLM):
        yield "streams", {}
    elif isinstance(objective, EncoderDecoderObjective):
        yield "padded to the limits", {"data.length_buckets": []}
        if objective.data.length_buckets:
            yield "the config's buckets", {}
        buckets, own = _buckets(objective, dataset, sampled), [list(x) for x in objective.data.widths[:-1]]
        if buckets and buckets != own:
            yield "buckets that suit the data", {"data.length_buckets": buckets}
    elif isinstance(objective, DPO):
        yield "shared prompt, packed", {"objective.layout": "shared_prompt", "data.packing": True}
        yield "shared prompt, a pair to a row", {"objective.layout": "shared_prompt", "data.packing": False}
        yield "concatenated", {"objective.layout": "concatenated", "data.row_length": None}
    else:
        yield "packed", {"data.packing": True}
        yield "an example to a row", {"data.packing": False}


def _buckets(objective: EncoderDecoderObjective[Any], dataset: Dataset, sampled: Sequence[int]) -> list[list[int]]:
    limits, lengths = objective.data.widths[-1], [longest([dataset.examples[index]]) for index in sampled]
    buckets = {
        tuple(min(round_up(int(x), _BUCKET_MULTIPLE), limit) for x, limit in zip(widths, limits, strict=True))
        for widths in np.percentile(lengths, _BUCKET_PERCENTILES, axis=0, method="inverted_cdf")
    }
    return [list(bucket) for bucket in sorted(buckets - {limits})]


def _changed(job: Job, changes: _Settings) -> Job:
    """The same model and tokenizer, which are slow to read, under other settings."""

    def under(section: str) -> _Settings:
        return {key.removeprefix(f"{section}."): x for key, x in changes.items() if key.startswith(f"{section}.")}

    other, objective = copy.copy(job), job.objective
    config = objective.config.model_copy(update=under("objective"))
    data = objective.data.model_copy(update=under("data"))
    other.objective = replace(objective, config=config, data=data)
    other.config = job.config.model_copy(update={"data": job.config.data.model_copy(update=under("data"))})
    return other


def _resized(job: Job, dataset: Dataset, indices: Sequence[int]) -> Dataset:
    """`dataset` with the sizes that `job.grid` looks at, as they are in that job's layout."""
    sizes, known = np.zeros_like(dataset.sizes), [*indices, int(dataset.sizes.argmax())]
    sizes[known] = [job.objective.slots(dataset.examples[index]) for index in known]
    return replace(dataset, sizes=sizes)


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
