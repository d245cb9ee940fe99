"""`jaxrl.train`: check everything, take the run folder, and run the loop."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

import jax

from jaxrl.errors import RunError, UserError
from jaxrl.storage import reading
from jaxrl.training.config_file import ConfigLike, load_config
from jaxrl.training.hosts import from_leader, leader_logger, together
from jaxrl.training.job import Job, RewardFunctions
from jaxrl.training.log import last_line
from jaxrl.training.loop import Run
from jaxrl.training.metrics import Metrics
from jaxrl.training.reading import Rows
from jaxrl.training.run_folder import RunFolder
from jaxrl.training.runtime import start_runtime

logger = leader_logger(__name__)


@dataclass(frozen=True)
class TrainResult:
    output_dir: str
    model_dir: str
    """The tuned model, in the Hugging Face format."""
    metrics: Metrics
    """The last line of `metrics.jsonl`."""


@reading()
def train(
    config: ConfigLike,
    *,
    train_data: Rows | None = None,
    eval_data: Rows | None = None,
    reward_funcs: RewardFunctions | None = None,
) -> TrainResult:
    """Trains a model, or resumes the run in `output_dir`. A run that has finished is left as it is.

    `config` is a YAML file's path, a dict or a `Config`. `train_data` and `eval_data` are sequences of dicts,
    such as a `datasets.Dataset`, and take the place of `data.train` and `data.eval`. `reward_funcs` has
    TRL's signature, and takes the place of `objective.rewards`.

    A mistake in the config or the data raises `UserError` before any weights load. After SIGTERM or Ctrl-C
    the run saves, and then raises `SystemExit` or `KeyboardInterrupt`.
    """
    config = load_config(config)
    start_runtime(config)
    folder = together(lambda: RunFolder(config.output_dir or f"runs/{config.objective.name}"))
    job = together(lambda: Job(config, jax.devices(), reward_funcs))
    # A chat template may write the date, which must not change when the run resumes.
    started = datetime.fromisoformat(from_leader(folder.start_time))
    datasets = job.read("train", "eval", train_data=train_data, eval_data=eval_data, now=started)
    if "train" not in datasets:
        raise UserError("data.train is required. Set it to a data file.")
    run = Run(job, folder, datasets)

    with folder.held():
        reports = {split: dataset.report for split, dataset in datasets.items()}
        if from_leader(lambda: folder.begin(job, datasets["train"].digest, reports, started)):
            with _explained_if_out_of_memory():
                run.complete()
            logger.info(f"Done. The tuned model is in {folder.model}.")
        else:
            logger.info(f"This run has already finished, and its model is in {folder.model}.")
        metrics = from_leader(lambda: last_line(folder.path))
    return TrainResult(os.fspath(folder.path), os.fspath(folder.model), metrics)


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
