"""The lines of `metrics.jsonl` as charts, in coordinates from 0 to 100."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxrl.runs.history import History

_MOST_POINTS = 200
_MOST_DOTS = 40
_FIRST = (
    *("loss", "reward", "rewards/accuracies", "rewards/margins", "rewards/chosen", "rewards/rejected", "bleu"),
    *("rougeL", "perplexity", "mean_token_accuracy", "completions/mean_length", "reward_std", "kl", "entropy"),
)
_ABOUT_THE_RUN = (
    *("learning_rate", "grad_norm", "step_time", "tokens_per_second"),
    *("model_flops_per_second", "mfu", "padding_fraction", "skipped_steps"),
)

Points = Float[np.ndarray, "points 2"]


@dataclass(frozen=True)
class Curve:
    split: str
    last: str
    line: str
    """The points of a polyline. Over many steps, each is the mean of its neighbours."""
    band: str
    """The points of a polygon from their least to their greatest."""
    dots: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    name: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]

    @property
    def is_about_the_run(self) -> bool:
        return self.name in _ABOUT_THE_RUN


def charts(history: History, steps: int) -> list[Chart]:
    """One for each metric, with its evaluation beside it."""
    names = [name for name in _FIRST if name in history.series]
    names += [name for name in history.series if name not in _FIRST]
    return [
        _chart(name, {split: np.array(x).reshape(-1, 2) for split, x in history.series[name].items()}, steps)
        for name in names
    ]


def figure(value: float) -> str:
    """Four digits, or all of a whole number's."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value + 0.0:.4g}".replace("e-0", "e-")


def _chart(name: str, series: Mapping[str, Points], steps: int) -> Chart:
    values = np.concatenate([points[:, 1] for points in series.values()])
    ticks = _ticks(values.min(), values.max())
    low, high = ticks[0], ticks[-1]

    def placed(points: Any) -> Points:
        return np.round((np.array(points) - [0, high]) / [steps, low - high] * 100, 2) + 0.0

    def written(points: Any) -> str:
        return " ".join(f"{x:g},{y:g}" for x, y in placed(points))

    curves = []
    for split, points in series.items():
        size = math.ceil(len(points) / _MOST_POINTS)
        groups = np.split(points, range(size, len(points), size))
        means = [group.mean(0) for group in groups]
        lows, highs = ([(x[:, 0].mean(), edge(x[:, 1])) for x in groups] for edge in (np.min, np.max))
        band = written(lows + highs[::-1]) if size > 1 else ""
        has_dots = len(points) == 1 or (split == "eval" and len(points) <= _MOST_DOTS)
        dots = [(x, y) for x, y in placed(points).tolist()] if has_dots else []
        curves.append(Curve(split, figure(points[-1, 1]), written(means), band, dots))
    x_ticks = [(round(100 * x / steps, 2), figure(x)) for x in _ticks(0, steps) if x <= steps and x.is_integer()]
    return Chart(name, curves, x_ticks, [(round(100 * (high - y) / (high - low), 2), figure(y)) for y in ticks])


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers, from `low` or below to `high` or above, far enough apart for `figure` to tell."""
    if low == high:
        low, high = sorted([0, 2 * low or 1])
    elif high - low < (least := max(abs(low), abs(high)) / 200):
        low, high = low - least, high + least
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    stride = next(power * x for x in (1, 2, 5, 10) if 4 * power * x >= high - low)
    return [n * stride for n in range(math.floor(low / stride + 1e-9), math.ceil(high / stride - 1e-9) + 1)]
