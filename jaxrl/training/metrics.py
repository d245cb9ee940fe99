"""Turning the steps since the last logged one into a line of metrics."""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxrl.devices.hosts import leader_logger
from jaxrl.errors import RunError
from jaxrl.losses.weighted import Largest, Smallest, Statistic, WeightedSum
from jaxrl.objectives.base import AnyObjective
from jaxrl.objectives.batches import Batch, BatchStats, Losses
from jaxrl.objectives.rollout import Rollout, RolloutSeconds, rollout_metrics, time_metrics
from jaxrl.objectives.router import added_up
from jaxrl.runs.history import Metrics
from jaxrl.training.step import StepResult

logger = leader_logger(__name__)


def merged(parts: Iterable[Mapping[str, Statistic]]) -> dict[str, Statistic]:
    """Each statistic over all the parts, which are on the host."""
    grouped: dict[str, list[Statistic]] = defaultdict(list)
    for part in parts:
        for name, statistic in part.items():
            grouped[name].append(statistic)
    whole = {}
    for name, statistics in grouped.items():
        kind = type(statistics[0])
        reduce = np.sum if kind is WeightedSum else np.min if kind is Smallest else np.max
        whole[name] = kind(*reduce(np.array(statistics, float), axis=0))
    return whole


def pool(parts: Iterable[Mapping[str, Statistic]]) -> Metrics:
    """The value of each statistic over all the parts. A mean or a maximum of nothing is left out."""
    pooled = {}
    for name, statistic in merged(parts).items():
        if isinstance(statistic, WeightedSum):
            if statistic.weight:
                pooled[name] = float(statistic.total / statistic.weight)
        elif not (isinstance(statistic, Largest) and statistic.value == -math.inf):
            pooled[name] = float(statistic.value)
    return pooled


class _Step(NamedTuple):
    number: int
    update: StepResult
    losses: list[Losses]
    stats: BatchStats
    rollout: Rollout | None
    seconds: RolloutSeconds | None


class Meter:
    """Holds the results of steps on the device until they are logged, so that the host can run ahead."""

    def __init__(self, objective: AnyObjective, tokens: int, peak_flops: float | None, max_nonfinite: int) -> None:
        """`tokens` were trained on before."""
        self.tokens = tokens
        self._objective, self._peak_flops, self._max_nonfinite = objective, peak_flops, max_nonfinite
        self._nonfinite = 0
        self.last_applied = 0
        """Of the steps that were read, the newest that changed the weights."""
        self.divergence: RunError | None = None
        """Set once too many steps in a row were not finite."""
        self._steps: list[_Step] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leaves what has happened since the last step, such as an evaluation, out of the next `step_time`."""
        self._started = time.perf_counter()

    @property
    def has_steps(self) -> bool:
        return bool(self._steps)

    def add(self, number: int, update: StepResult, losses: list[Losses], batch: Batch[object]) -> None:
        self._steps.append(_Step(number, update, losses, batch.stats, batch.rollout, batch.seconds))
        self.tokens += batch.stats.tokens

    def read(self) -> Metrics:
        """Waits for the devices, and averages the steps since the last call."""
        results = jax.device_get([(step.update, step.losses) for step in self._steps])
        steps = [step._replace(update=x, losses=y) for step, (x, y) in zip(self._steps, results, strict=True)]
        self._steps = []
        seconds = time.perf_counter() - self._started
        applied = [step for step in steps if self._was_applied(step)]
        stats = functools.reduce(BatchStats.plus, (step.stats for step in steps))
        rollouts = [step.rollout for step in steps if step.rollout]
        times = [step.seconds for step in steps if step.seconds is not None]
        metrics = {
            "loss": _mean([step.update.loss for step in applied]),
            "grad_norm": _mean([step.update.grad_norm for step in applied]),
            "learning_rate": float(steps[-1].update.learning_rate),
            **rollout_metrics(rollouts),
            **pool(part.metrics for step in applied for part in step.losses),
            **self._router_metrics(applied),
            "num_tokens": self.tokens,
            "step_time": seconds / len(steps),
            **time_metrics(seconds / len(steps), times, has_rewards=any(each.rewards for each in rollouts)),
            "tokens_per_second": stats.tokens / seconds,
            "model_flops_per_second": self._objective.training_flops(stats) / seconds,
            "padding_fraction": 1 - stats.used_slots / stats.slots if stats.slots else 0.0,
        }
        metrics |= self._objective.derived_metrics(metrics)
        if self._peak_flops:
            metrics["mfu"] = metrics["model_flops_per_second"] / self._peak_flops
        if len(applied) < len(steps):
            metrics["skipped_steps"] = len(steps) - len(applied)
        return metrics

    def _router_metrics(self, steps: Sequence[_Step]) -> Metrics:
        """Those of each step's own batch, averaged."""
        if not (balancing := self._objective.balancing):
            return {}
        batches = [added_up(part.routing for part in step.losses) for step in steps]
        lines = [line for sums in batches if sums and (line := balancing.metrics(sums))]
        return {name: float(np.mean([line[name] for line in lines])) for name in lines[0]} if lines else {}

    def _was_applied(self, step: _Step) -> bool:
        if math.isfinite(step.update.loss) and math.isfinite(step.update.grad_norm):
            self._nonfinite, self.last_applied = 0, step.number
            return True
        self._nonfinite += 1
        logger.warning(f"Step {step.number} has a non-finite loss or gradient, and left the weights as they were.")
        if self._nonfinite == self._max_nonfinite:
            self.divergence = RunError(
                f"{self._nonfinite} steps in a row, up to step {step.number}, had a non-finite loss or gradient. None "
                "of them reached the weights. Check the model's weights, lower optimizer.learning_rate, or set "
                "model.dtype=float32."
            )
        return False


def _mean(values: Sequence[jax.Array]) -> float:
    return float(np.mean(values, dtype=float)) if values else math.nan
