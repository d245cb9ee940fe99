"""Scoring held-out data, during a run or on its own."""

from collections import Counter, defaultdict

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
from jaxrl.models.base import Model, Params, Spec, merge
from jaxrl.objectives.base import REFERENCE
from jaxrl.objectives.batches import Losses
from jaxrl.objectives.feed import Feed, Predictions, TrainerState
from jaxrl.objectives.rollout import rollout_metrics
from jaxrl.runs.export import description_of, model_of, restore_weights
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.history import Metrics
from jaxrl.runs.log import write_lines
from jaxrl.storage import locate
from jaxrl.training.auxiliary import load_frozen
from jaxrl.training.config import Config
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job
from jaxrl.training.metrics import merged, pool
from jaxrl.training.step import FrozenParams, Programs

logger = leader_logger(__name__)


def score_dataset(
    programs: Programs, feed: Feed, dataset: Dataset, params: Params, frozen: FrozenParams, state: TrainerState
) -> Predictions:
    """Computes the loss and the metrics, with the whole dataset weighted as one batch, and the predictions."""
    objective, policy = programs.objective, merge(params, frozen.policy)
    carry = stopping.launch(programs.start_carry)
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

    for number, examples in enumerate(in_batches(dataset.examples, objective.setup.batch_size)):
        batch = feed.prepare(examples, number, training=False)(policy, state).batches[0]
        for microbatch in batch.microbatches:
            arguments = carry, params, frozen, programs.place(microbatch), np.uint32(number)
            carry, losses = stopping.launch(programs.evaluate, *arguments)
            # One microbatch runs while the next is prepared.
            if queued:
                add_up(queued.pop())
            queued.append(losses)
        weights.update(batch.weights)
        if batch.rollout:
            rollouts.append(batch.rollout)
    if queued:
        add_up(queued.pop())
    loss = sum(total / weights[name] for name, total in totals.items())
    metrics = {"loss": float(loss)} | rollout_metrics(rollouts) | pool([statistics])
    predictions = feed.predict(dataset, policy)
    return Predictions(metrics | objective.derived_metrics(metrics) | predictions.metrics, predictions.lines)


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
    shape = job.microbatch_shape(dataset)
    feed = job.objective.make_feed(job.mesh, shape, [dataset])
    if predictions and not feed.predicts:
        raise UserError("--predictions has no effect here, as this evaluation generates no text. Leave it out.")
    identify_weights(job.pretrained, config.train.cache_dir)
    if run_dir is None:
        params = job.load_starting_weights(programs.abstract_state.params)
    else:
        params = _trained_weights(job, programs, RunFolder(run_dir))
    frozen, (dataset,) = load_frozen(job, programs, shape, [dataset])
    metrics, lines = score_dataset(programs, feed, dataset, params, frozen, TrainerState(0, 1, 0.0))
    if predictions:
        from_leader(lambda: write_lines(locate(predictions), lines))
    return metrics


def _trained_weights(job: Job, programs: Programs, run: RunFolder) -> Params:
    """Restores the newest weights of `run`, if it trained the model that `job` describes."""
    name = job.config.model.name
    with description_of(run) as trained:
        if trained.spec != job.model.spec:
            raise UserError(f"{run.path} did not start from a model like {name}. Use {run.config}.")
    same_start = from_leader(lambda: job.pretrained.digest == run.manifest()["digests"]["model"])
    if not same_start and programs.abstract_frozen.policy:
        raise UserError(f"{run.path} did not start from {name}, whose frozen weights it needs.")
    if _trained_part(job.model) != _trained_part(model_of(run)):
        raise UserError(f"{run.path} trained other weights than this config's model section. Use {run.config}.")
    if not same_start and REFERENCE in programs.auxiliary:
        logger.warning(f"{run.path} did not start from {name}, which is the reference for these scores.")
    return restore_weights(run, job.model, job.mesh).trees["params"]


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


def _trained_part(model: Model[Spec]) -> tuple[Params, float | None]:
    return model.split(model.shapes)[0], model.lora.scale if model.lora else None
