"""Which of a run's evaluations was the best."""

import math
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

_LOWER = r"(^|/)((nll_)?loss|perplexity)$"
_GREATER = r"(^|/)(reward|rewards/(.+/mean|margins)|margin|accuracies|(mean_token_)?accuracy|pass@\d+|bleu|rouge\w+)$"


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
    digest: str
    """Identifies the set that is scored, and how. Values under another cannot be compared with these."""
    values: dict[int, float | None] = field(default_factory=dict)
    """By step. None was not finite."""
    irregular: list[int] = field(default_factory=list)
    """The steps that were evaluated only because the run ended there."""
    exported: int | None = None
    """The step that was last written to `best/`."""

    def add(self, step: int, value: float, is_regular: bool = True) -> None:
        self.values[step] = value if math.isfinite(value) else None
        if not is_regular:
            self.irregular.append(step)

    def among(self, steps: Iterable[int]) -> int | None:
        """The best of those steps, and the earliest of equals. None if none has a value."""
        sign = -1 if self.greater_is_better else 1
        ranked = sorted((sign * value, step) for step in steps if (value := self.values.get(step)) is not None)
        return ranked[0][1] if ranked else None

    @property
    def step(self) -> int | None:
        return self.among(self.values)

    def is_out_of(self, patience: int | None) -> bool:
        """Whether that many regular evaluations have followed their best, as in a run that was never made longer."""
        regular = self.values.keys() - self.irregular
        best = self.among(regular) or 0
        return patience is not None and sum(step > best for step in regular) >= patience

    def to_json(self) -> dict[str, Any]:
        values = {str(step): value for step, value in self.values.items()}
        return asdict(self) | {"step": self.step, "value": self.values.get(self.step or 0), "values": values}

    def measures_as(self, stored: dict[str, Any]) -> bool:
        return all(stored[key] == getattr(self, key) for key in ("metric", "greater_is_better", "digest"))

    def resumed(self, stored: dict[str, Any] | None, last_step: int) -> Self:
        """A record with what `to_json`'s result has up to that step, if it measures the same thing."""
        if not (stored and self.measures_as(stored)):
            return replace(self, values={}, irregular=[], exported=None)
        values = {int(step): value for step, value in stored["values"].items() if int(step) <= last_step}
        irregular = [step for step in stored["irregular"] if step in values]
        exported = stored["exported"] if stored["exported"] in values else None
        return replace(self, values=values, irregular=irregular, exported=exported)
