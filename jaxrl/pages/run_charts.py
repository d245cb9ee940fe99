"""The charts of one run's report."""

import itertools
from dataclasses import dataclass, field

from jaxrl.pages.curves import Chart, Series, chart
from jaxrl.pages.metrics import TIME_PARTS, figure, in_order
from jaxrl.runs.history import History

_HEADLINES = 3


@dataclass(frozen=True)
class RunCharts:
    results: list[Chart] = field(default_factory=list)
    about_the_run: list[Chart] = field(default_factory=list)
    headlines: list[tuple[str, str]] = field(default_factory=list)
    """The keys and newest values of the main results, on held-out data if there is any."""


def run_charts(history: History, first_step: int, last_step: int, best: tuple[str, int] | None = None) -> RunCharts:
    """One chart for each metric, with a curve for training and one for each evaluation set.

    `best` is the key by which the run chooses its best step, and that step.
    """
    metrics = in_order(history.metrics, history.eval_sets)
    splits = list(dict.fromkeys(["train", *(metric.split for metric in metrics)]))
    best_key, best_step = best or (None, None)
    last = {x.key: figure(value) for x in metrics if (value := history.last(x.key)) is not None}
    charts = RunCharts()
    for name, members in itertools.groupby(metrics, lambda metric: metric.name):
        group = list(members)
        series = [
            Series(
                metric.split if metric.split == "eval/train" else metric.split.removeprefix("eval/"),
                splits.index(metric.split),
                history.points(metric.key),
                last[metric.key],
                is_dotted=metric.split != "train",
                best_step=best_step if metric.key == best_key else None,
            )
            for metric in group
        ]
        if name in TIME_PARTS or not any(len(each.points) for each in series):
            continue
        drawn = chart(name, series, first_step, last_step)
        (charts.about_the_run if group[0].is_about_the_run else charts.results).append(drawn)
        if name == "step_time" and (parts := _parts_of_a_step(history)):
            charts.about_the_run.append(chart("parts of step_time", parts, first_step, last_step))
    # Otherwise the ring could be folded away with the lesser metrics.
    charts.results.sort(key=lambda drawn: not any(curve.best for curve in drawn.curves))
    results = [metric for metric in metrics if not metric.is_about_the_run]
    held_out = [metric for metric in results if metric.split != "train"]
    charts.headlines.extend((metric.key, last[metric.key]) for metric in (held_out or results)[:_HEADLINES])
    return charts


def _parts_of_a_step(history: History) -> list[Series]:
    """Each part's seconds and its share of them all, without the first line, whose compilation dwarfs the rest."""
    logged = {label: history.points(key) for key, label in TIME_PARTS.items()}
    parts = {label: points[1:] if len(points) > 1 else points for label, points in logged.items()}
    total = sum(points[:, 1].sum() for points in parts.values())
    if not total:
        return []
    return [
        Series(label, number, points, f"{points[:, 1].sum() / total:.0%}")
        for number, (label, points) in enumerate(parts.items(), 2)
        if len(points)
    ]
