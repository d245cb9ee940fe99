"""Which of a run's evaluations was the best."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

_LOWER = r"(^|/)((nll_)?loss|perplexity)$"
_GREATER = r"(^|/)(reward|rewards/(.+/mean|margins)|accuracies|mean_token_accuracy|pass@\d+|bleu|rouge\w+)$"


def greater_is_better(metric: str) -> bool | None:
    """A metric's direction, or None for one that has none, such as a length."""
    if re.search(_LOWER, metric):
        return False
    return True if re.search(_GREATER, metric) else None


@dataclass
class Best:
    """One metric's value at each evaluation."""

    metric: str
    greater_is_better: bool
    data: str
    """The digest of the set that is scored. Values on other data cannot be compared with these."""
    values: dict[int, float | None] = field(default_factory=dict)
    """By step. None was not finite."""

    def add(self, step: int, value: float) -> None:
        self.values[step] = value if math.isfinite(value) else None

    def among(self, steps: Iterable[int]) -> int | None:
        """The best of those steps, and the earliest of equals. None if none has a value."""
        sign = -1 if self.greater_is_better else 1
        ranked = sorted((sign * value, step) for step in steps if (value := self.values.get(step)) is not None)
        return ranked[0][1] if ranked else None

    @property
    def step(self) -> int | None:
        return self.among(self.values)

    def is_out_of(self, patience: int | None) -> bool:
        """Whether that many evaluations have followed the best."""
        best = self.step or 0
        return patience is not None and sum(step > best for step in self.values) >= patience

    def to_json(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "greater_is_better": self.greater_is_better,
            "step": self.step,
            "value": self.values.get(self.step or 0),
            "data": self.data,
            "values": {str(step): value for step, value in self.values.items()},
        }

    def measures_as(self, stored: dict[str, Any]) -> bool:
        return all(stored[key] == getattr(self, key) for key in ("metric", "greater_is_better", "data"))

    def resumed(self, stored: dict[str, Any] | None, last_step: int) -> Self:
        """A record with the values of `to_json`'s result up to that step, if they measure the same thing."""
        values = stored["values"] if stored and self.measures_as(stored) else {}
        return replace(self, values={int(step): value for step, value in values.items() if int(step) <= last_step})
