"""Series of values as charts, in coordinates from 0 to 100."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxrl.pages.metrics import figure
from jaxrl.runs.history import Points

_MOST_POINTS = 200
_MOST_DOTS = 40
_MOST_BANDS = 4
_COLOURS, _DASHES = 8, 3


class Series(NamedTuple):
    label: str
    number: int
    """Chooses the colour and the dashes, so that a split or a run looks the same in every chart."""
    points: Points
    summary: str
    """What stands beside the label, such as the newest value."""
    is_dotted: bool = False
    """Whether each value gets a dot, as long as they are few."""
    best_step: int | None = None


@dataclass(frozen=True)
class Curve:
    series: Series
    line: str
    """The points of a polyline. Over many steps, each is the mean of its neighbours."""
    band: str
    """The points of a polygon from their least to their greatest."""
    dots: list[tuple[float, float]]
    best: tuple[float, float] | None


@dataclass(frozen=True)
class Chart:
    name: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def stroke(number: int) -> str:
    """The CSS classes of a series. More colours could not be told apart, so further series are dashed."""
    return f"series-{number} colour-{number % _COLOURS} dashes-{number // _COLOURS % _DASHES}"


def chart(name: str, all_series: Sequence[Series], first_step: int, last_step: int) -> Chart:
    """Draws the series that have points, of which there must be one, on axes that hold at least those steps."""
    drawn = [series for series in all_series if len(series.points)]
    shapes = [_shape(series, has_band=len(drawn) <= _MOST_BANDS) for series in drawn]
    visible = np.concatenate([points for shape in shapes for points in shape])
    left = min(first_step, float(visible[:, 0].min()))
    right = max(last_step, float(visible[:, 0].max()), left + 1)
    y_ticks = _ticks(visible[:, 1].min(), visible[:, 1].max())
    bottom, top = y_ticks[0], y_ticks[-1]

    def placed(points: Points) -> list[tuple[float, float]]:
        scaled = np.round((points - [left, top]) / [right - left, bottom - top] * 100, 2) + 0.0
        return [(x, y) for x, y in scaled.tolist()]

    def written(points: Points) -> str:
        return " ".join(f"{x:g},{y:g}" for x, y in placed(points))

    curves = [
        Curve(series, written(line), written(band), placed(dots), next(iter(placed(best)), None))
        for series, (line, band, dots, best) in zip(drawn, shapes, strict=True)
    ]
    steps = [step for step in _round_numbers(left, right) if left <= step <= right and step.is_integer()]
    return Chart(
        name,
        curves,
        [(round(100 * (step - left) / (right - left), 2), f"{step:,.0f}") for step in steps],
        [(round(100 * (top - y) / (top - bottom), 2), figure(y)) for y in y_ticks],
    )


def _shape(series: Series, *, has_band: bool) -> tuple[Points, Points, Points, Points]:
    """The line, the band, the dots and the best point, each of which may be empty."""
    points, nothing = series.points, series.points[:0]
    means, outline = _thinned(points)
    has_dots = len(points) == 1 or (series.is_dotted and len(points) <= _MOST_DOTS)
    band = outline if has_band and len(means) < len(points) else nothing
    best = nothing if series.best_step is None else points[points[:, 0] == series.best_step]
    return means, band, points if has_dots else nothing, best


def _thinned(points: Points) -> tuple[Points, Points]:
    """The means of groups of neighbours, and an outline that goes along their least values and back along the top."""
    starts = np.arange(0, len(points), math.ceil(len(points) / _MOST_POINTS))
    means = np.add.reduceat(points, starts) / np.diff(starts, append=len(points))[:, None]
    lows = np.column_stack([means[:, 0], np.minimum.reduceat(points[:, 1], starts)])
    highs = np.column_stack([means[:, 0], np.maximum.reduceat(points[:, 1], starts)])
    return means, np.concatenate([lows, highs[::-1]])


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers around the values, far enough apart for `figure` to tell."""
    if low == high:
        low, high = sorted([0, 2 * low or 1])
    elif high - low < (least := max(abs(low), abs(high)) / 200):
        low, high = low - least, high + least
    return _round_numbers(low, high)


def _round_numbers(low: float, high: float) -> list[float]:
    """A few, at even distances, from `low` or below to `high` or above."""
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    stride = next(power * x for x in (1, 2, 5, 10) if 4 * power * x >= high - low)
    return [n * stride for n in range(math.floor(low / stride + 1e-9), math.ceil(high / stride - 1e-9) + 1)]
