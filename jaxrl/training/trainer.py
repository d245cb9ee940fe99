"""`jaxrl.train`: check everything, take the run folder, and run the loop."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime

import jax

from jaxrl.data.store.reading import Records
from jaxrl.devices.hosts import from_leader, leader_logger, run_on_all_hosts
from jaxrl.devices.runtime import start_runtime
from jaxrl.devices.stopping import Stop
from jaxrl.errors import RunError, UserError
from jaxrl.hub.folder import is_whole
from jaxrl.runs.checkpoints import saved_steps
from jaxrl.runs.export import restore_weights
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.history import Metrics
from jaxrl.runs.log import last_line
from jaxrl.settings import listed
from jaxrl.storage import reading
from jaxrl.training.callbacks.loading import CallbackLike, load_callbacks
from jaxrl.training.config_file import ConfigLike, load_config
from jaxrl.training.job import Job, RewardFunctions
from jaxrl.training.loop import Loop, write_results
from jaxrl.training.resuming import begin

logger = leader_logger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns."""

    output_dir: str
    model_dir: str
    """The tuned model, in the Hugging Face format."""
    metrics: Metrics
    """The last line of `metrics.jsonl`."""


@reading()
def train(
    config: ConfigLike,
    *,
    train_data: Records | None = None,
    eval_data: Records | None = None,
    reward_funcs: RewardFunctions | None = None,
    callbacks: Sequence[CallbackLike] | None = None,
) -> TrainResult:
    """Trains a model, or resumes the run in `output_dir`. A run that has finished is left as it is.

    However the run ends, its last finished step is saved first.

    Args:
        config: A YAML file's path, a dict or a `Config`.
        train_data: A sequence of dicts, such as a `datasets.Dataset`, in place of `data.train`.
        eval_data: The same in place of `data.eval`.
        reward_funcs: A function with TRL's signature, or a list of them, in place of `objective.rewards`.
        callbacks: Instances or subclasses of `Callback`. They are called after those of `train.callbacks`.

    Returns:
        The run's `output_dir`, the tuned model's `model_dir`, and as `metrics` the last line of `metrics.jsonl`.

    Raises:
        UserError: For a mistake in the config or the data, before any weights load.
        RunError: If the run cannot go on, as when the disk is full.
        SystemExit: After a signal. Ctrl-C raises `KeyboardInterrupt`.
    """

    def prepare() -> Loop:
        folder = run_on_all_hosts(lambda: RunFolder(settings.output_dir or f"runs/{settings.objective.name}"))
        user_callbacks = run_on_all_hosts(lambda: load_callbacks(settings.train, listed(callbacks) or ()))
        # A chat template may write the date, which must not change when the run resumes.
        started = datetime.fromisoformat(from_leader(folder.start_time))
        job = run_on_all_hosts(lambda: Job(settings, jax.devices(), reward_funcs, started))
        datasets = job.read("train", "eval", train_data=train_data, eval_data=eval_data)
        if "train" not in datasets:
            raise UserError("data.train is required. Set it to a data file.")
        return Loop(job, folder, datasets, user_callbacks)

    settings = load_config(config)
    with Stop() as stop, ExitStack() as stack, _explained_if_out_of_memory():
        stop.anywhere(lambda: start_runtime(settings.distributed, settings.train.cache_dir))
        stop.anywhere(stop.include_other_hosts)
        loop = stop.anywhere(prepare)
        folder = loop.folder
        stop.anywhere(lambda: stack.enter_context(folder.held()))
        manifest = stop.anywhere(lambda: from_leader(lambda: begin(folder, loop.job, loop.datasets)))
        if manifest.get("stopped_at") is not None:
            loop.last_step = manifest["stopped_at"]
        if manifest["finished"]:
            stop.anywhere(lambda: _restore_results(loop))
            logger.info(f"This run has already finished, and its model is in {folder.model}.")
        else:
            loop.complete()
            logger.info(f"Done. The tuned model is in {folder.model}.")
        metrics = from_leader(lambda: loop.log.last if loop.log else last_line(folder.path))
    return TrainResult(os.fspath(folder.path), os.fspath(folder.model), metrics)


def _restore_results(loop: Loop) -> None:
    """Writes a finished run's exports again from its last checkpoint, if any part of them is gone."""
    job, folder = loop.job, loop.folder
    exports = [folder.model, folder.adapter] if job.model.lora else [folder.model]
    if from_leader(lambda: all(map(is_whole, exports))):
        return
    if (step := from_leader(lambda: max(saved_steps(folder.checkpoints), default=0))) < loop.last_step:
        raise UserError(
            f"{folder.path} holds a finished run, but its model and its last checkpoint are gone. "
            "Restore either from a copy, or choose another output_dir to train again."
        )
    logger.warning(f"The exported model is missing or not whole. Writing it again from step {step}.")
    write_results(job, folder, restore_weights(folder, job.model, job.mesh, step).trees["params"])


@contextmanager
def _explained_if_out_of_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise RunError(
            f"{str(error).splitlines()[0]}\nLower train.microbatch_size or data.max_length, or set train.remat=full. "
            "For a TPU, `jaxrl plan CONFIG --tpu NAME --fit` finds settings that fit."
        ) from error
