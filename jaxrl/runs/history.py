"""A run's metrics over its steps."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
from jaxtyping import Float

Metrics = dict[str, float]
Points = Float[np.ndarray, "points 2"]
"""Steps, each with its value."""

_COUNTERS = ("step", "epoch", "num_tokens")


class History:
    """Each metric's steps and values, kept compactly, so that a long run's log need not be read for every report."""

    def __init__(self, lines: Iterable[Mapping[str, float]] = ()) -> None:
        self.last_step = 0
        # For each key: a step, its value, the next step, and so on.
        self._series: dict[str, array[float]] = defaultdict(lambda: array("d"))
        for line in lines:
            self.add(line)

    def add(self, line: Mapping[str, float]) -> None:
        """Takes the numbers in a line of `metrics.jsonl`. Its nulls were not finite."""
        self.last_step = step = int(line["step"])
        for key, value in line.items():
            if isinstance(value, (float, int)):
                self._series[key].fromlist([step, value])
            elif value is None:
                self._series[key].fromlist([step, math.nan])

    @property
    def metrics(self) -> list[str]:
        """The logged keys, without the counters."""
        return [key for key in self._series if key not in _COUNTERS]

    @property
    def eval_sets(self) -> list[str]:
        """The named evaluation sets in the log, which may be others than those of the run's latest config.

        Each has a loss or a reward. A reward function's own metric that looks like one is also logged in training.
        """
        held_out_only = [key for key in self._series if key.removeprefix("eval/") not in self._series]
        matches = (re.fullmatch("eval/([^/]+)/(loss|reward)", key) for key in held_out_only)
        return list(dict.fromkeys(match[1] for match in matches if match))

    def points(self, key: str) -> Points:
        """The finite values of a key."""
        points = np.array(self._series.get(key, ())).reshape(-1, 2)
        return points[np.isfinite(points[:, 1])]

    def last(self, key: str) -> float | None:
        """A key's newest value, finite or not. None if it was never logged."""
        return self._series[key][-1] if key in self._series else None
