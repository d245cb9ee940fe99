"""What a finished run leaves: its exports, written at its end, or again if they are gone."""

from dataclasses import replace

from jaxrl.devices.hosts import from_leader, leader_logger
from jaxrl.errors import UserError
from jaxrl.hub.folder import is_whole
from jaxrl.models.base import Params
from jaxrl.runs.best import Best
from jaxrl.runs.checkpoints import saved_steps
from jaxrl.runs.export import restore_weights, write_best, write_results
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.log import line_of
from jaxrl.training.job import Job

logger = leader_logger(__name__)


def export_last(job: Job, folder: RunFolder, step: int, params: Params) -> None:
    write_results(folder, job.pretrained, job.model, params, from_leader(lambda: line_of(folder.path, step)))


def export_best(job: Job, folder: RunFolder, best: Best) -> None:
    """Writes `best/` from the best checkpoint. No step waits for it, as it would if each improvement were written."""
    held = best.exported if from_leader(lambda: is_whole(folder.best)) else None
    step = from_leader(lambda: best.among([*saved_steps(folder.checkpoints), held or 0]))
    if step is None:
        logger.warning(f"No checkpoint has a finite {best.metric}, so {folder.best} is not written.")
        return
    if step != held:
        params = restore_weights(folder, job.model, job.mesh, step).trees["params"]
        write_best(folder, job.pretrained, job.model, params, from_leader(lambda: line_of(folder.path, step)))
        from_leader(lambda: folder.update_manifest(best=replace(best, exported=step).to_json()))
    if step != best.step:
        logger.warning(
            f"The checkpoint of step {best.step}, which was the best, is gone. The best that is left is taken."
        )
    logger.info(f"The model of step {step}, with an {best.metric} of {best.values[step]:.4g}, is in {folder.best}.")


def warn_if_the_start_was_better(folder: RunFolder, best: Best, first_step: int) -> None:
    start = from_leader(lambda: line_of(folder.path, first_step).get(best.metric))
    with_start = replace(best, values=best.values | {first_step: start})
    if start is not None and with_start.step == first_step:
        logger.warning(f"No step did better than the model that the run started with, at {best.metric} {start:.4g}.")


def restore_exports(job: Job, folder: RunFolder, last_step: int, best: Best | None) -> None:
    """Writes a finished run's exports again from its checkpoints, if any part of them is gone."""
    exports = [folder.model, folder.adapter] if job.model.lora else [folder.model]
    if not from_leader(lambda: all(map(is_whole, exports))):
        if (step := from_leader(lambda: max(saved_steps(folder.checkpoints), default=0))) < last_step:
            raise UserError(
                f"{folder.path} holds a finished run, but its model and its last checkpoint are gone. "
                "Restore either from a copy, or choose another output_dir to train again."
            )
        logger.warning(f"The exported model is missing or not whole. Writing it again from step {step}.")
        export_last(job, folder, step, restore_weights(folder, job.model, job.mesh, step).trees["params"])
    if best and not best.values:
        logger.warning(f"The run has finished without following {best.metric}, so no best model is written for it.")
    elif best and not from_leader(lambda: is_whole(folder.best)):
        export_best(job, folder, best)
