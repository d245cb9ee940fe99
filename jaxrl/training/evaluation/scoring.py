"""One pass over one held-out set."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple, Self

import numpy as np

from jaxrl.data.batching.order import in_batches
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices import stopping
from jaxrl.losses.weighted import Statistic
from jaxrl.models.base import Params, merge
from jaxrl.objectives.batches import Losses
from jaxrl.objectives.feed import Feed, TrainerState
from jaxrl.objectives.rollout import rollout_metrics
from jaxrl.objectives.router import AUX_LOSS, RouterSums, added_up
from jaxrl.runs.history import Metrics
from jaxrl.training.metrics import merged, pool
from jaxrl.training.step import FrozenParams, Programs


class Evaluation(NamedTuple):
    metrics: Metrics
    predictions: list[dict[str, str]]
    """What the feed generated for each example, in the data's order."""
    completions: list[dict[str, Any]]
    """All that the feed sampled, in the data's order, as lines of `completions.jsonl` without their step."""

    def of_set(self, key: str) -> Self:
        """This as the result of the set `eval` or `eval/NAME`, with the log's names and a named set's `eval_set`."""
        label = {} if key == "eval" else {"eval_set": key.removeprefix("eval/")}
        return self._replace(
            metrics={f"{key}/{name}": value for name, value in self.metrics.items()},
            predictions=[line | label for line in self.predictions],
            completions=[line | label for line in self.completions],
        )


def score_dataset(
    programs: Programs, feed: Feed, dataset: Dataset, params: Params, frozen: FrozenParams, state: TrainerState
) -> Evaluation:
    """Computes the loss and the metrics, with the whole dataset weighted as one batch, and the predictions."""
    objective, policy = programs.objective, merge(params, frozen.policy)
    carry = stopping.launch(programs.start_carry)
    weights: Counter[str] = Counter()
    totals: defaultdict[str, float] = defaultdict(float)
    statistics: dict[str, Statistic] = {}
    routing: RouterSums | None = None
    rollouts = []
    completions: list[dict[str, Any]] = []
    queued: list[Losses] = []

    def add_up(results: Losses) -> None:
        nonlocal routing
        losses = stopping.fetch(results)
        routing = added_up([routing, losses.routing])
        statistics.update(merged([statistics, losses.metrics]))
        for name, term in losses.terms.items():
            totals[name] += float(term.total)

    for number, examples in enumerate(in_batches(dataset.examples, objective.setup.batch_size)):
        batch = feed.prepare(examples, number, training=False)(policy, state).batches[0]
        for microbatch in programs.passes.with_sums(batch, params, frozen).microbatches:
            arguments = carry, params, frozen, programs.place(microbatch), np.uint32(number)
            carry, losses = stopping.launch(programs.evaluate, *arguments)
            # One microbatch runs while the next is prepared.
            if queued:
                add_up(queued.pop())
            queued.append(losses)
        weights.update(batch.weights)
        if batch.rollout:
            rollouts.append(batch.rollout)
        completions += batch.samples
    if queued:
        add_up(queued.pop())
    loss = sum(total / weights[name] for name, total in totals.items())
    metrics = {"loss": float(loss)} | rollout_metrics(rollouts) | pool([statistics])
    if objective.balancing and routing:
        metrics |= objective.balancing.metrics(routing)
        metrics["loss"] += objective.balancing.coefficient * metrics.get(AUX_LOSS, 0.0)
    omitted = feed.metric_names().omitted
    metrics = {name: value for name, value in metrics.items() if name not in omitted}
    predictions = feed.predict(dataset, policy)
    return Evaluation(
        metrics | objective.derived_metrics(metrics) | predictions.metrics, predictions.lines, completions
    )
