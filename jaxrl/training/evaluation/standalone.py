"""`jaxrl.evaluate`: scoring a model or a checkpoint outside a run."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from jaxrl.data.store.reading import EvalRecords
from jaxrl.devices.hosts import from_leader, leader_logger, run_on_all_hosts
from jaxrl.devices.runtime import explained_if_out_of_memory, start_runtime
from jaxrl.errors import UserError
from jaxrl.objectives.base import REFERENCE
from jaxrl.objectives.feed import TrainerState
from jaxrl.objectives.setup import EnvironmentFactories, Tool
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.history import Metrics
from jaxrl.runs.log import write_lines
from jaxrl.storage import is_remote, locate, reading
from jaxrl.training.auxiliary import load_frozen
from jaxrl.training.checks import require_hosts_to_agree
from jaxrl.training.config_file import ConfigLike, load_config
from jaxrl.training.evaluation.scored_run import ScoredRun
from jaxrl.training.evaluation.scoring import score_dataset
from jaxrl.training.job import Job, RewardFunctions, job_for_its_data, open_splits

logger = leader_logger(__name__)


@reading()
@explained_if_out_of_memory()
def evaluate(
    config: ConfigLike,
    *,
    run: str | os.PathLike[str] | None = None,
    step: int | None = None,
    eval_data: EvalRecords | None = None,
    reward_funcs: RewardFunctions | None = None,
    predictions: str | os.PathLike[str] | None = None,
    tools: Sequence[Tool] | None = None,
    environment_factory: EnvironmentFactories | None = None,
) -> Metrics:
    """Scores held-out data with `model.name`, or with a run's checkpoint. It changes nothing in the run's folder.

    Args:
        config: A YAML file's path, a dict or a `Config`.
        run: The folder of a run that trained this config's model.
        step: The step of the checkpoint of `run` to score; by default the newest.
        eval_data: A sequence of dicts, such as a `datasets.Dataset`, in place of `data.eval`. A dict of them, such as a
            `DatasetDict`, gives named sets.
        reward_funcs: A function with TRL's signature or a reward model, or a list, in place of `objective.rewards`.
        predictions: A file for all that the evaluation generates or samples, as JSON lines.
        tools: Functions that the model may call in GRPO, in place of `objective.tools`.
        environment_factory: Makes an environment for each of GRPO's completions, in place of `objective.environment`.
            With a dict of them, a record's field `environment` chooses one.

    Returns:
        The metrics by their names, such as `loss`. Those of a named set are `NAME/loss` and so on.

    Raises:
        UserError: For a mistake in the arguments, the config or the data, before any weights load.
        RunError: If the checkpoint is damaged, or the devices' memory is too small.
    """
    settings = load_config(config)
    if step is not None and run is None:
        raise UserError(f"Step {step} is a checkpoint of a run, but no run is named. Give --run, or run= in Python.")
    start_runtime(settings.distributed, settings.train.cache_dir)
    if predictions:
        from_leader(lambda: _require_a_place_for(predictions))
    scored = None if run is None else ScoredRun(run, step)
    if scored and settings.data.eval_fraction and eval_data is None:
        settings = scored.with_its_split(settings)
    started = scored.started if scored else None
    tower = scored.had_tower if scored else None
    make_job = partial(Job, settings, jax.devices(), reward_funcs, started, tools, environment_factory, tower=tower)
    splits = open_splits(settings, "eval", eval_data=eval_data)
    encode = partial(Job.encode, splits=splits, is_stored=bool(scored))
    job, datasets = run_on_all_hosts(lambda: job_for_its_data(make_job, encode))
    if not datasets:
        raise UserError("data.eval is not set, so there is nothing to score. Set it, or data.eval_fraction.")
    programs = job.programs()
    shape = job.microbatch_shape(*datasets.values())
    feed = job.objective.make_feed(job.mesh, shape, list(datasets.values()))
    if predictions and not (feed.predicts or feed.samples):
        raise UserError("--predictions has no effect here, as this evaluation generates no text. Leave it out.")

    job.identify_weights(settings.train.cache_dir)
    require_hosts_to_agree(job, datasets, shape)
    if scored:
        params, state = scored.restore(job, has_frozen_weights=bool(programs.abstract_frozen.policy))
        scored.warn_of_other_settings(settings)
        if feed.evaluates_loss:
            scored.warn_of_another_reference(job)
    else:
        params, state = job.load_starting_weights(programs.abstract_state.params), TrainerState(0, 1, 0.0)
        if REFERENCE in programs.auxiliary and job.reference_digest is None and _is_a_runs_export(job):
            logger.warning(
                f"{settings.model.name} is its own reference here. To score it against the model that it started as, "
                "name that in objective.ref_model, or use --run with --step."
            )
    frozen, with_scores = load_frozen(job, programs, shape, list(datasets.values()))

    metrics: Metrics = {}
    lines: list[dict[str, Any]] = []
    for key, dataset in zip(datasets, with_scores, strict=True):
        own = score_dataset(programs, feed, dataset, params, frozen, state).of_set(key)
        metrics |= {name.removeprefix("eval/"): value for name, value in own.metrics.items()}
        lines += [*own.predictions, *own.completions]
    if predictions:
        from_leader(lambda: write_lines(locate(predictions), lines))
    return metrics


def _require_a_place_for(predictions: str | os.PathLike[str]) -> None:
    """They are written last, when a refusal would cost the whole evaluation."""
    path = locate(predictions)
    if path.is_dir():
        raise UserError(f"--predictions: {path} is a folder. Name a file.")
    if not is_remote(path):
        folder = next(parent for parent in path.parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UserError(f"--predictions: cannot write in {folder}. Name a file in another folder.")


def _is_a_runs_export(job: Job) -> bool:
    address = job.pretrained.given_address
    return (is_remote(address) or os.path.isdir(address)) and RunFolder(locate(address).parent).has_manifest()
