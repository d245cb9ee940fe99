"""Scoring held-out data, during a run or on its own."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrl.data.batching.order import in_batches
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.store.reading import Records
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_leader, leader_logger, run_on_all_hosts
from jaxrl.devices.runtime import start_runtime
from jaxrl.errors import UserError
from jaxrl.hub.weights.digests import identify_weights
from jaxrl.losses.weighted import Statistic
from jaxrl.models.base import Model, Params, merge
from jaxrl.objectives.base import Losses
from jaxrl.objectives.feed import Feed, Predictions
from jaxrl.objectives.on_policy import TrainerState
from jaxrl.runs.export import description_of, model_of, restore_weights
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.log import write_lines
from jaxrl.storage import locate
from jaxrl.training.config import Config
from jaxrl.training.config_file import load_config
from jaxrl.training.feeds import make_feed
from jaxrl.training.job import Job
from jaxrl.training.metrics import Metrics, merged, pool
from jaxrl.training.reference import load_fixed
from jaxrl.training.step import FrozenParams, Programs

logger = leader_logger(__name__)


def score_dataset(
    programs: Programs, feed: Feed, dataset: Dataset, params: Params, fixed: FrozenParams, state: TrainerState
) -> Predictions:
    """The loss and the objective's metrics, with the whole dataset weighted as one batch, and what was generated."""
    objective, policy, carry = programs.objective, merge(params, fixed.frozen), stopping.launch(programs.start_carry)
    weights: Counter[str] = Counter()
    totals: defaultdict[str, float] = defaultdict(float)
    statistics: dict[str, Statistic] = {}
    rollouts = []
    queued: list[Losses] = []

    def add_up(results: Losses) -> None:
        losses = stopping.fetch(results)
        statistics.update(merged([statistics, losses.metrics]))
        for name, term in losses.terms.items():
            totals[name] += float(term.total)

    for number, examples in enumerate(in_batches(dataset.examples, objective.batch_size)):
        batch = feed.prepare(examples, number, training=False)(policy, state).batches[0]
        for microbatch in batch.microbatches:
            arguments = carry, params, fixed, programs.place(microbatch), np.uint32(number)
            carry, losses = stopping.launch(programs.evaluate, *arguments)
            # One microbatch runs while the next is prepared.
            if queued:
                add_up(queued.pop())
            queued.append(losses)
        weights.update(batch.weights)
        if batch.rollout:
            rollouts.append(replace(batch.rollout, samples=[]))
    if queued:
        add_up(queued.pop())
    loss = sum(total / weights[name] for name, total in totals.items())
    metrics = {"loss": float(loss)} | objective.summarise(rollouts) | pool([statistics])
    predictions = feed.predict(dataset, policy)
    return Predictions(metrics | objective.derive(metrics) | predictions.metrics, predictions.lines)


def evaluate(
    config: Config, run_dir: str | None = None, eval_data: Records | None = None, predictions: str | None = None
) -> Metrics:
    """Scores `data.eval` with `model.name`, or with a run's newest weights. The reference is `model.name`.

    `predictions` names a file for what the model generates.
    """
    start_runtime(config.distributed, config.train.cache_dir)
    if run_dir is not None and config.data.eval_fraction and eval_data is None:
        config = run_on_all_hosts(lambda: _with_the_split_of(RunFolder(run_dir), config))
    job = run_on_all_hosts(lambda: Job(config, jax.devices()))
    if (dataset := job.read("eval", eval_data=eval_data).get("eval")) is None:
        raise UserError("data.eval is not set, so there is nothing to score. Set it, or data.eval_fraction.")
    programs = job.programs(steps=1)
    grid = job.grid(programs, dataset)
    feed = make_feed(job, programs, grid, dataset)
    if predictions and not feed.predicts:
        raise UserError("--predictions has no effect here, as this evaluation generates no text. Leave it out.")
    identify_weights(job.pretrained, config.train.cache_dir)
    if run_dir is None:
        params = job.load_starting_weights(programs.abstract_state.params)
    else:
        with description_of(run := RunFolder(run_dir)) as trained:
            if trained.spec != job.model.spec:
                raise UserError(f"{run_dir} did not start from a model like {config.model.name}. Use {run.config}.")
        same_start = from_leader(lambda: job.pretrained.digest == run.manifest()["digests"]["model"])
        if not same_start and programs.abstract_fixed.frozen:
            raise UserError(f"{run_dir} did not start from {config.model.name}, whose frozen weights it needs.")
        if _trained_part(job.model) != _trained_part(model_of(run)):
            raise UserError(f"{run_dir} trained other weights than this config's model section. Use {run.config}.")
        if not same_start and job.objective.reference:
            logger.warning(
                f"{run_dir} did not start from {config.model.name}, which is the reference for these scores."
            )
        params = restore_weights(run, job.model, job.mesh).trees["params"]
    fixed, (dataset,) = load_fixed(job, programs, grid, [dataset])
    metrics, lines = score_dataset(programs, feed, dataset, params, fixed, TrainerState(0, 1, 0.0))
    if predictions:
        from_leader(lambda: write_lines(locate(predictions), lines))
    return metrics


def _with_the_split_of(run: RunFolder, config: Config) -> Config:
    """`config`, holding out the rows that `run` did. Any other split would score rows that it trained on."""
    own = load_config(run.manifest()["config"])
    if not own.data.eval_fraction:
        raise UserError(
            f"{run.path} held no rows out, so data.eval_fraction would score rows that it trained on. Set data.eval."
        )
    if (own.data.eval_fraction, own.train.seed) != (config.data.eval_fraction, config.train.seed):
        logger.warning(
            f"Scoring the rows that the run held out: data.eval_fraction={own.data.eval_fraction} with "
            f"train.seed={own.train.seed}."
        )
    data = config.data.model_copy(update={"eval_fraction": own.data.eval_fraction})
    return config.model_copy(update={"data": data, "train": config.train.model_copy(update={"seed": own.train.seed})})


def _trained_part(model: Model[Any]) -> tuple[Params, float | None]:
    return model.split(model.shapes)[0], model.lora.scale if model.lora else None
