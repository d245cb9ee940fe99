"""A rollout with any rewards, and TRL's metrics for it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

TIME_METRICS = ("sampling_time", "reward_time", "update_time")


class RolloutSeconds(NamedTuple):
    """Wall time. It is 0 for a step that trains on an earlier step's rollout."""

    sampling: float = 0.0
    rewards: float = 0.0


class ToolCounts(NamedTuple):
    calls: int = 0
    failures: int = 0
    cuts: int = 0
    """The results that were cut, or left out for want of room."""


@dataclass(frozen=True)
class Rollout:
    """A reward that does not apply is NaN."""

    rewards: dict[str, Float[np.ndarray, "prompts group"]]
    total: Float[np.ndarray, "prompts group"]
    advantages: Float[np.ndarray, "prompts group"]
    lengths: Int[np.ndarray, "prompts group"]
    """In sampled tokens, which a tool's are not."""
    finished: Bool[np.ndarray, "prompts group"]
    logged: list[tuple[str, float]]
    """What the reward functions passed to `log_metric`, and the counts of dynamic sampling."""
    pass_threshold: float
    """The first reward from which a completion counts for pass@k."""
    tool_counts: Sequence[ToolCounts] = ()
    """Each completion's, if there are tools."""

    @classmethod
    def unjudged(cls, lengths: Int[np.ndarray, "prompts group"], finished: Bool[np.ndarray, "prompts group"]) -> Self:
        """Completions that get no rewards."""
        return cls({}, np.full(lengths.shape, np.nan), np.zeros(lengths.shape), lengths, finished, [], math.nan)

    @property
    def warnings(self) -> list[str]:
        found = {
            "Each group's rewards are all equal, so there is nothing to learn from. See completions.jsonl; "
            "try an easier task, a higher temperature or more generations.": not self.advantages.any(),
            "Every completion was cut at objective.max_completion_length. Raise it.": not self.finished.any(),
            "Every reward returned None for some completions, which get no advantage.": np.isnan(self.total).any(),
        }
        return [warning for warning, holds in found.items() if holds]


def rollout_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """TRL's metrics of rewards and lengths, over all these rollouts."""
    if not rollouts:
        return {}
    metrics = _reward_metrics(rollouts) if rollouts[0].rewards else {}
    lengths, finished = _joined(rollouts, "lengths"), _joined(rollouts, "finished")
    metrics["completions/clipped_ratio"] = _mean(~finished)
    for kind, values in {"": lengths, "terminated_": lengths[finished] if finished.any() else np.zeros(1)}.items():
        metrics |= {f"completions/{f.__name__}_{kind}length": float(f(values)) for f in (np.mean, np.min, np.max)}
    if counts := [each for rollout in rollouts for each in rollout.tool_counts]:
        calls, failures, cuts = np.sum(counts, axis=0).tolist()
        metrics["tools/call_frequency"] = calls / len(counts)
        metrics["tools/failure_frequency"] = failures / max(calls, 1)
        metrics["tools/cut_frequency"] = cuts / max(calls, 1)
    logged = defaultdict(list)
    for name, value in (entry for rollout in rollouts for entry in rollout.logged):
        logged[name].append(value)
    return {name: _mean(np.array(values)) for name, values in logged.items()} | metrics


def _reward_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """A single completion has no deviation."""
    total, advantages = _joined(rollouts, "total"), _joined(rollouts, "advantages")
    rewards = {name: np.concatenate([rollout.rewards[name] for rollout in rollouts]) for name in rollouts[0].rewards}
    group = total.shape[1]
    metrics = {"reward": _mean(total)}
    if total.size > 1:
        metrics["reward_std"] = _std(total)
    if group > 1:
        metrics["frac_reward_zero_std"] = float(np.mean(~advantages.any(1)))
    for name, values in rewards.items():
        metrics[f"rewards/{name}/mean"] = _mean(values)
        if total.size > 1:
            metrics[f"rewards/{name}/std"] = _std(values)

    first = next(iter(rewards.values()))
    passes = (first >= rollouts[0].pass_threshold).sum(1)[~np.isnan(first).all(1)]
    for k in sorted({*(2**n for n in range(group.bit_length())), group}):
        metrics[f"pass@{k}"] = _mean(np.array([pass_at(k, count, group) for count in passes]))
    return metrics


def _joined(rollouts: Sequence[Rollout], field: str) -> np.ndarray:
    return np.concatenate([getattr(rollout, field) for rollout in rollouts])


def rollout_metric_names(rewards: Iterable[str], group: int, *, has_tools: bool = False) -> frozenset[str]:
    """The names in `rollout_metrics` for several groups of that size, less what the reward functions log."""
    ones = np.ones((2, group), int)
    values = ones.astype(float)
    tool_counts = [ToolCounts()] if has_tools else []
    blank = Rollout(dict.fromkeys(rewards, values), values, values, ones, ones.astype(bool), [], 1.0, tool_counts)
    return frozenset(rollout_metrics([blank]))


def time_metrics(step_time: float, steps: Sequence[RolloutSeconds], *, has_rewards: bool) -> dict[str, float]:
    """Splits the mean time of these steps. What was neither sampling nor rewards is the update's."""
    if not steps:
        return {}
    sampling, rewards = np.mean(steps, axis=0).tolist()
    parts = zip(TIME_METRICS, (sampling, rewards, step_time - sampling - rewards), strict=True)
    return {name: seconds for name, seconds in parts if has_rewards or name != "reward_time"}


def pass_at(k: int, passed: int, sampled: int) -> float:
    """The chance that `k` of the samples hold one that passed (Chen et al. 2021)."""
    return 1 - math.comb(sampled - passed, k) / math.comb(sampled, k)


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else math.nan


def _std(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.std(ddof=1)) if known.size > 1 else math.nan
