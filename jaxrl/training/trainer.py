"""`jaxrl.train`: check everything, take the run folder, and run the loop."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from functools import partial

import jax

from jaxrl.data.store.reading import EvalRecords, Records
from jaxrl.devices.hosts import from_leader, leader_logger, run_on_all_hosts
from jaxrl.devices.runtime import explained_if_out_of_memory, start_runtime
from jaxrl.devices.stopping import Stop
from jaxrl.errors import UserError
from jaxrl.objectives.setup import EnvironmentFactories, Tool
from jaxrl.runs.folder import RunFolder, had_tower
from jaxrl.runs.history import Metrics
from jaxrl.runs.log import last_line
from jaxrl.settings import listed
from jaxrl.storage import reading
from jaxrl.training.callbacks.loading import CallbackLike, load_callbacks
from jaxrl.training.config import Config
from jaxrl.training.config_file import ConfigLike, load_config
from jaxrl.training.continuing.course import plan_course
from jaxrl.training.continuing.forking import find_source, origin_of, with_the_reference_of
from jaxrl.training.continuing.manifest import manifest_to_resume
from jaxrl.training.continuing.resuming import begin, last_step
from jaxrl.training.job import Job, RewardFunctions, job_for_its_data, open_splits
from jaxrl.training.loggers import check_loggers
from jaxrl.training.loop import Loop
from jaxrl.training.results import replace_lost_exports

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
    eval_data: EvalRecords | None = None,
    reward_funcs: RewardFunctions | None = None,
    callbacks: Sequence[CallbackLike] | None = None,
    tools: Sequence[Tool] | None = None,
    environment_factory: EnvironmentFactories | None = None,
) -> TrainResult:
    """Trains a model, or resumes the run in `output_dir`. A finished run goes on only if it is made longer.

    However the run ends, its last finished step is saved first.

    Args:
        config: A YAML file's path, a dict or a `Config`.
        train_data: A sequence of dicts, such as a `datasets.Dataset`, in place of `data.train`.
        eval_data: The same in place of `data.eval`, or a dict of such sets by their names.
        reward_funcs: A function with TRL's signature or a reward model, or a list, in place of `objective.rewards`.
        callbacks: Instances or subclasses of `Callback`. They are called after those of `train.callbacks`.
        tools: Functions that the model may call in GRPO, in place of `objective.tools`.
        environment_factory: Makes an environment for each of GRPO's completions, in place of `objective.environment`.
            With a dict of them, a record's field `environment` chooses one.

    Returns:
        The run's `output_dir`, the tuned model's `model_dir`, and as `metrics` the last line of `metrics.jsonl`.

    Raises:
        UserError: For a mistake in the config or the data, before any weights load.
        RunError: If the run cannot go on, as when the disk is full.
        SystemExit: After a signal. Ctrl-C raises `KeyboardInterrupt`.
    """
    settings = load_config(config)
    make_job = partial(Job, reward_funcs=reward_funcs, tools=tools, environment_factory=environment_factory)
    with Stop() as stop, ExitStack() as stack, explained_if_out_of_memory():
        stop.anywhere(lambda: start_runtime(settings.distributed, settings.train.cache_dir))
        stop.anywhere(stop.include_other_hosts)
        loop = stop.anywhere(lambda: _prepare(settings, train_data, eval_data, make_job, listed(callbacks) or ()))
        folder, job, best = loop.folder, loop.job, loop.best
        stop.anywhere(lambda: stack.enter_context(folder.held()))
        manifest = stop.anywhere(lambda: from_leader(lambda: begin(folder, job, loop.datasets, loop.course, best)))
        loop.last_step = last_step(manifest)
        if manifest["finished"]:
            best = best and best.resumed(manifest.get("best"), loop.last_step)
            stop.anywhere(lambda: replace_lost_exports(job, folder, loop.last_step, best))
            logger.info(f"This run has already finished, and its model is in {folder.model}.")
        else:
            loop.complete()
            logger.info(f"Done. The tuned model is in {folder.model}.")
        metrics = from_leader(lambda: loop.log.last if loop.log else last_line(folder.path))
    return TrainResult(os.fspath(folder.path), os.fspath(folder.model), metrics)


def _prepare(
    config: Config,
    train_data: Records | None,
    eval_data: EvalRecords | None,
    make_job: Callable[..., Job],
    callbacks: Sequence[CallbackLike],
) -> Loop:
    """Reads and checks all but the weights, and writes nothing in the run folder."""
    folder = run_on_all_hosts(lambda: RunFolder(config.output_dir or f"runs/{config.objective.name}"))
    from_leader(lambda: check_loggers(config))
    user_callbacks = run_on_all_hosts(lambda: load_callbacks(config.train, callbacks))
    resumed = from_leader(lambda: manifest_to_resume(folder))
    source = find_source(config.train.resume_from_checkpoint, folder, resumed)
    earlier = source.manifest if source else resumed
    if source or origin_of(resumed):
        config = with_the_reference_of(earlier, config)
    # A chat template may write the date, which must not change when the run resumes or is forked.
    started = datetime.fromisoformat(source.manifest["started"] if source else from_leader(folder.start_time))
    make_job = partial(make_job, config, jax.devices(), now=started, tower=had_tower(earlier) if earlier else None)
    splits = open_splits(config, "train", "eval", train_data=train_data, eval_data=eval_data)
    encode = partial(Job.encode, splits=splits, is_stored=bool(resumed))
    job, datasets = run_on_all_hosts(lambda: job_for_its_data(make_job, encode))
    if "train" not in datasets:
        raise UserError("data.train is required. Set it to a data file.")
    cache = folder.shared_cache(config.train.cache_dir)
    job.identify_weights(os.fspath(cache) if cache else config.train.cache_dir)
    return Loop(job, folder, datasets, plan_course(job, datasets["train"], source, resumed), user_callbacks)
