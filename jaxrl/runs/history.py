"""A run's metrics over its steps."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping

Metrics = dict[str, float]

_COUNTERS = ("step", "epoch", "num_tokens")


class History:
    """Each metric's steps and values, kept compactly, so that a long run's log need not be read for every report."""

    def __init__(self, lines: Iterable[Mapping[str, float]] = ()) -> None:
        self.series: dict[str, dict[str, array[float]]] = defaultdict(lambda: defaultdict(lambda: array("d")))
        """For each metric, and in it for `train` and `eval`: a step, its value, the next step, and so on."""
        for line in lines:
            self.add(line)

    def add(self, line: Mapping[str, float]) -> None:
        """Takes a line of `metrics.jsonl`, without its counters and the values that are not finite."""
        for key, value in line.items():
            if key not in _COUNTERS and isinstance(value, int | float) and math.isfinite(value):
                name = key.removeprefix("eval/")
                self.series[name]["train" if name == key else "eval"].extend((line["step"], value))
