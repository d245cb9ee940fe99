"""`jaxrl inspect`: the start of a run, up to where it would load weights or touch its folder."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.store.preparation import NeedsTower
from jaxrl.data.store.reading import Splits
from jaxrl.errors import UserError
from jaxrl.objectives.display.findings import summarise_split
from jaxrl.objectives.display.lengths import Lengths
from jaxrl.objectives.display.shown import Inspection, Row
from jaxrl.objectives.sampling.format import SampledFormat
from jaxrl.tools.inspection.findings import examples_at, first_of_each
from jaxrl.tools.inspection.layouts import MEASURED_STEPS, compare_layouts
from jaxrl.training.config import Config
from jaxrl.training.job import Job, job_for_its_data, open_splits

_ROWS = 2
_MOST_MEASURED = 50_000


def inspect(config: Config, rows: int | None = None, lines: Sequence[int] = ()) -> Inspection:
    """Reads a config's data, and shows the first step's rows, or with `lines` those records of `data.train`."""
    if lines and rows is not None:
        raise UserError(
            "--line shows records in place of the first step's rows, so --rows has no effect. Leave it out."
        )
    count = _ROWS if rows is None else rows
    splits = open_splits(config, "train", "eval")
    job, (records, refusal) = job_for_its_data(partial(Job, config, _cpu_devices(config)), partial(_read, splits))
    row_format = job.objective.format
    if lines and row_format.spans_records:
        raise UserError(f"--line has no effect on {config.objective.name}, whose rows run across lines. Leave it out.")
    datasets = {split: row_format.arrange(dataset) for split, dataset in records.items()}
    train = datasets["train"]
    order = job.order(train)
    steps = job.steps(order)
    shape = job.microbatch_shape(*datasets.values())

    if lines:
        shown = [row for line in lines for row in _rows_at(job, shape, train, line)]
    else:
        shown = row_format.show(train, order[0], shape, count)
    flagged = first_of_each(train) if count and not (lines or row_format.spans_records) else {}
    lengths = {split: Lengths(row_format.setup, dataset, _MOST_MEASURED) for split, dataset in records.items()}
    largest = {split: each.largest for split, each in lengths.items()}
    batches = min(MEASURED_STEPS, math.ceil(steps / config.objective.updates_per_batch))
    warnings = {"train": job.objective.data_warnings(train)}
    return Inspection(
        objective=config.objective.name,
        model=config.model.name,
        steps=steps,
        batch_size=config.train.batch_size,
        microbatch_rows=shape.rows,
        refusal=refusal,
        splits=[summarise_split(split, dataset.report, warnings.get(split, ())) for split, dataset in datasets.items()],
        rows=shown,
        flagged_rows=[row for at, why in flagged.items() for row in _alone(job, shape, train, at, "; ".join(why))],
        histograms=row_format.histograms(lengths["train"]),
        layouts=compare_layouts(job, shape, datasets, largest, batches),
        measured_steps=batches,
        samples=isinstance(row_format, SampledFormat),
        tool_turns=row_format.tool_turns(),
    )


def _cpu_devices(config: Config) -> list[jax.Device]:
    """As many as the mesh names. A TPU is left alone: a run may hold it, and on a pod it would wait for other hosts."""
    named = math.prod(max(size, 1) for size in config.mesh.model_dump().values())
    # Once JAX has started, its devices are what they are.
    with suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", named)
        jax.config.update("jax_platforms", "cpu")
    return jax.local_devices(backend="cpu")


def _read(splits: Splits, job: Job) -> tuple[dict[str, Dataset], str | None]:
    """Each split's records, and the message with which a malformed one would stop training."""

    def read(skip_bad_rows: bool) -> dict[str, Dataset]:
        datasets = splits.read(replace(job.objective.preparation(), skip_bad_rows=skip_bad_rows))
        if "train" not in datasets:
            raise UserError("data.train is required. Set it to a data file.")
        return datasets

    # First as the config has it, so that training finds these tokens in the cache.
    try:
        return read(job.config.data.skip_bad_rows), None
    except UserError as error:
        if job.config.data.skip_bad_rows or isinstance(error, NeedsTower):
            raise
        try:
            return read(skip_bad_rows=True), str(error)
        except UserError as later:
            raise (later if isinstance(later, NeedsTower) else error) from None


def _alone(job: Job, shape: MicrobatchShape, dataset: Dataset, index: int, title: str) -> list[Row]:
    """The rows of one example, and of those that stay beside it, as the other half of a pair does."""
    groups = job.objective.format.shuffled_together(dataset)
    indices = [index] if groups is None else np.flatnonzero(groups == groups[index]).tolist()
    return job.objective.format.show(dataset, indices, shape, len(indices), title)


def _rows_at(job: Job, shape: MicrobatchShape, dataset: Dataset, line: int) -> list[Row]:
    report = dataset.report
    found = [row for row in report.rows() if row.number == line]
    rows = []
    for index in examples_at(dataset, line):
        reasons = [each.reason for each in found if f"{each.file} {each.unit} {line}" == dataset.place(index)]
        rows += _alone(job, shape, dataset, index, "; ".join(reasons) or "In a row of its own")
    if rows:
        return rows
    if found:
        raise UserError(f"--line {line}: that record is {found[0].reason}, so it has no row. {found[0].detail}".strip())
    raise UserError(f"--line {line}: no training record of {report.source} starts there. Choose another line.")
