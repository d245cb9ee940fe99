"""What a finished run leaves: its exports, written at its end, or again if they are gone."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxrl.devices.hosts import from_leader, leader_logger
from jaxrl.errors import UserError
from jaxrl.hub.export import write_adapter, write_model
from jaxrl.hub.folder import is_whole
from jaxrl.models.base import Params
from jaxrl.runs.best import Best
from jaxrl.runs.card import card_of
from jaxrl.runs.checkpoints import saved_steps
from jaxrl.runs.export import restore_weights
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.log import lines_of
from jaxrl.training.job import Job

logger = leader_logger(__name__)

Line = Mapping[str, Any]
"""Of `metrics.jsonl`."""


def export_results(
    job: Job, folder: RunFolder, first_step: int, last_step: int, params: Params, best: Best | None
) -> None:
    """Writes `model/` and any `adapter/` from the last step's weights, and `best/` from its checkpoint."""
    best_step = _best_that_is_left(folder, best) if best else None
    first, last, at_best = from_leader(lambda: lines_of(folder.path, first_step, last_step, best_step or last_step))
    _export_last(job, folder, params, last)
    if best and best_step:
        _export_best(job, folder, best, at_best)
    if best and (start := first.get(best.metric)) is not None:
        with_start = replace(best, values=best.values | {first_step: start})
        if with_start.step == first_step:
            logger.warning(
                f"No step did better than the model that the run started with, at {best.metric} {start:.4g}."
            )


def replace_lost_exports(job: Job, folder: RunFolder, last_step: int, best: Best | None) -> None:
    """Writes a finished run's exports again from its checkpoints, if any part of them is gone."""

    def line_of(step: int) -> Line:
        return from_leader(lambda: lines_of(folder.path, step))[0]

    exports = [folder.model, folder.adapter] if job.model.lora else [folder.model]
    if not from_leader(lambda: all(map(is_whole, exports))):
        if (step := from_leader(lambda: max(saved_steps(folder.checkpoints), default=0))) < last_step:
            raise UserError(
                f"{folder.path} holds a finished run, but its model and its last checkpoint are gone. "
                "Restore either from a copy, or choose another output_dir to train again."
            )
        logger.warning(f"The exported model is missing or not whole. Writing it again from step {step}.")
        _export_last(job, folder, restore_weights(folder, job.model, job.mesh, step).trees["params"], line_of(step))
    if best and not best.values:
        logger.warning(f"The run has finished without following {best.metric}, so no best model is written for it.")
    elif best and not from_leader(lambda: is_whole(folder.best)) and (best_step := _best_that_is_left(folder, best)):
        _export_best(job, folder, best, line_of(best_step))


def _export_last(job: Job, folder: RunFolder, params: Params, line: Line) -> None:
    start, card = job.pretrained, card_of(from_leader(folder.manifest), line)
    if job.model.lora:
        write_adapter(folder.adapter, start, job.model, params, start.address, start.files.revision, card=card)
    write_model(folder.model, start, job.model, params, start=start, card=card)


def _best_that_is_left(folder: RunFolder, best: Best) -> int | None:
    """The best of the steps that have a checkpoint or are in `best/`."""
    step = from_leader(lambda: best.among([*saved_steps(folder.checkpoints), _step_in_best(folder, best)]))
    if step is None:
        logger.warning(f"No checkpoint has a finite {best.metric}, so {folder.best} is not written.")
    elif step != best.step:
        logger.warning(
            f"The checkpoint of step {best.step}, which was the best, is gone. The best that is left is taken."
        )
    return step


def _step_in_best(folder: RunFolder, best: Best) -> int:
    """0 if `best/` holds none of this run's ranked steps."""
    return best.exported if best.exported and is_whole(folder.best) else 0


def _export_best(job: Job, folder: RunFolder, best: Best, line: Line) -> None:
    """Writes `best/` for the step of `line`. Doing so at each improvement would make the steps wait."""
    step = line["step"]
    if step != from_leader(lambda: _step_in_best(folder, best)):
        params = restore_weights(folder, job.model, job.mesh, step).trees["params"]
        card = card_of(from_leader(folder.manifest), line)
        write_model(folder.best, job.pretrained, job.model, params, start=job.pretrained, card=card)
        from_leader(lambda: folder.update_manifest(best=replace(best, exported=step).to_json()))
    logger.info(f"The model of step {step}, with an {best.metric} of {best.values[step]:.4g}, is in {folder.best}.")
