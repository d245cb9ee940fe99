"""`jaxrl inspect`: the start of a run, up to where it would load weights or touch its folder."""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

import jax

from jaxrl.data.store.dataset import Dataset
from jaxrl.data.store.reading import read_datasets
from jaxrl.errors import UserError
from jaxrl.objectives.display.decoder import RowReader
from jaxrl.objectives.display.shown import Inspection, Row
from jaxrl.tools.inspection.findings import examples_at, first_of_each, summarise_split
from jaxrl.tools.inspection.layouts import MEASURED_BATCHES, compare_layouts
from jaxrl.tools.inspection.lengths import Measured
from jaxrl.training.config import Config
from jaxrl.training.job import Job

_ROWS = 2
_MOST_MEASURED = 50_000


def inspect(config: Config, rows: int | None = None, lines: Sequence[int] = ()) -> Inspection:
    """With `lines`, those records of `data.train` are shown in place of the first step's rows."""
    if lines and rows is not None:
        raise UserError(
            "--line shows records in place of the first step's rows, so --rows has no effect. Leave it out."
        )
    count = _ROWS if rows is None else rows
    job = Job(config, _cpu_devices(config))
    is_running_text = job.objective.record_kind == "text"
    if lines and is_running_text:
        raise UserError(f"--line has no effect on {config.objective.name}, whose rows run across lines. Leave it out.")
    records, refusal = _read(job)
    datasets = {split: job.objective.arrange(dataset) for split, dataset in records.items()}
    train = datasets["train"]
    order = job.order(train)
    steps = job.steps(order)
    programs = job.programs(steps)
    grid = job.grid(programs, *datasets.values())

    reader = RowReader(programs, grid, train)
    flagged = first_of_each(train) if count and not (lines or is_running_text) else {}
    measured = {split: Measured(job.objective, config.data, x, _MOST_MEASURED) for split, x in records.items()}
    largest = {split: lengths.largest for split, lengths in measured.items()}
    batches = min(MEASURED_BATCHES, -(-steps // job.objective.updates_per_batch))
    return Inspection(
        objective=config.objective.name,
        model=config.model.name,
        steps=steps,
        batch_size=config.train.batch_size,
        microbatch_rows=grid.rows,
        refusal=refusal,
        splits=[summarise_split(split, dataset.report) for split, dataset in datasets.items()],
        rows=[row for line in lines for row in _rows_at(reader, line)] if lines else reader.read(order[0], count),
        flagged_rows=[row for at, why in flagged.items() for row in reader.read([at], 1, "; ".join(why))],
        histograms=measured["train"].histograms(),
        layouts=compare_layouts(job, programs, grid, datasets, largest, batches),
        measured_steps=batches,
    )


def _cpu_devices(config: Config) -> list[jax.Device]:
    """As many as the mesh names. A TPU is left alone: a run may hold it, and on a pod it would wait for other hosts."""
    named = math.prod(max(size, 1) for size in config.mesh.model_dump().values())
    # Once JAX has started, its devices are what they are.
    with suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", named)
        jax.config.update("jax_platforms", "cpu")
    return jax.local_devices(backend="cpu")


def _read(job: Job) -> tuple[dict[str, Dataset], str | None]:
    """Each split's records, and the message with which a malformed one would stop training."""

    def read(config: Config) -> dict[str, Dataset]:
        datasets = read_datasets(config, job.objective, ("train", "eval"), {}, datetime.now())
        if "train" not in datasets:
            raise UserError("data.train is required. Set it to a data file.")
        return datasets

    # First as the config has it, so that training finds these tokens in the cache.
    try:
        return read(job.config), None
    except UserError as error:
        if not job.config.data.skip_bad_rows:
            lenient = job.config.data.model_copy(update={"skip_bad_rows": True})
            with suppress(UserError):
                return read(job.config.model_copy(update={"data": lenient})), str(error)
        raise


def _rows_at(reader: RowReader, line: int) -> list[Row]:
    report = reader.dataset.report
    found = [row for row in report.rows() if row.number == line]
    if indices := list(examples_at(reader.dataset, line)):
        places = [(f"{x.file} {x.unit} {line}", x.reason) for x in found]
        reasons = {at: [reason for place, reason in places if place == reader.dataset.place(at)] for at in indices}
        return [row for at in indices for row in reader.read([at], 1, "; ".join(reasons[at]) or "In a row of its own")]
    if found:
        raise UserError(f"--line {line}: that record is {found[0].reason}, so it has no row. {found[0].detail}".strip())
    raise UserError(f"--line {line}: no training record of {report.source} starts there. Choose another line.")
