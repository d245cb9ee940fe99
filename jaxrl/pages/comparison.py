"""Several runs side by side, as tables and charts that the terminal and the page render."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from jaxrl.pages.curves import Chart, Series, chart
from jaxrl.pages.metrics import Metric, figure, in_order
from jaxrl.runs.best import greater_is_better
from jaxrl.runs.history import History

_MOST_RUNS_SIDE_BY_SIDE = 4


class Cell(NamedTuple):
    text: str
    note: str = ""


Table = dict[str, list[Cell | None]]
"""Each row's name, and its cell for each run. None is a run that has no such setting or metric."""


@dataclass(frozen=True)
class ComparedRun:
    name: str
    """As much of the end of `address` as tells it from the other runs."""
    address: str
    manifest: dict[str, Any]
    history: History

    @property
    def objective(self) -> str:
        return str(self.manifest["config"]["objective"]["name"])

    @property
    def first_step(self) -> int:
        return (self.manifest.get("forked_from") or {}).get("step", 0)

    @property
    def progress(self) -> str:
        """Such as `20 of 50`. An old run that counted in epochs has not recorded its length."""
        step = max(self.history.last_step, self.first_step)
        planned = self.manifest.get("steps") or self.manifest["config"].get("train", {}).get("steps")
        return f"{step:,} of {planned:,}" if planned else f"{step:,}"

    @property
    def state(self) -> str:
        """Whether an unfinished run is running could be told only by trying its lock."""
        if not self.manifest.get("finished"):
            return "unfinished" if self.history.metrics else "no metrics yet"
        return "finished" if self.manifest.get("stopped_at") is None else "stopped early"

    @property
    def origin(self) -> str:
        fork = self.manifest.get("forked_from")
        return f"forked from {fork['run']} at step {fork['step']:,}" if fork else ""


@dataclass(frozen=True)
class Comparison:
    runs: list[ComparedRun]
    settings: Table
    """Those that differ."""

    @property
    def is_a_sweep(self) -> bool:
        """Whether the runs are so many that a table gives each a row, and not a column."""
        return len(self.runs) > _MOST_RUNS_SIDE_BY_SIDE

    @cached_property
    def metrics(self) -> list[Metric]:
        """Those of any run: the evaluations, the results in training, and then the optimiser and the speed."""
        keys = [key for run in self.runs for key in run.history.metrics]
        sets = [name for run in self.runs for name in run.history.eval_sets]
        return sorted(in_order(keys, sets), key=lambda metric: (metric.is_about_the_run, metric.split == "train"))

    @cached_property
    def final(self) -> Table:
        """Each metric's newest value."""
        values = {metric.key: [run.history.last(metric.key) for run in self.runs] for metric in self.metrics}
        return {key: [None if x is None else Cell(figure(x)) for x in row] for key, row in values.items()}

    @cached_property
    def best(self) -> Table:
        """The best value and its step, of each metric that has a direction."""
        return {
            key: [Cell(figure(point[1]), f"at {point[0]:,}") if point else None for point in row]
            for key, row in self._best_points.items()
        }

    def chart(self, metric: Metric) -> Chart | None:
        """The metric's curve in each run. None if it was never finite."""
        is_held_out = metric.split != "train"
        series = []
        for number, run in enumerate(self.runs):
            best = self._best_points[metric.key][number] if is_held_out and metric.key in self._best_points else None
            points = run.history.points(metric.key)
            series.append(Series(run.name, number, points, "", is_held_out, best[0] if best else None))
        if not (drawn := [run for run, each in zip(self.runs, series, strict=True) if len(each.points)]):
            return None
        first_step = min(run.first_step for run in drawn)
        return chart(metric.key, series, first_step, max(run.history.last_step for run in drawn))

    @cached_property
    def _best_points(self) -> dict[str, list[tuple[int, float] | None]]:
        rows = {metric.key: [self._best_of(run, metric.key) for run in self.runs] for metric in self.metrics}
        return {key: row for key, row in rows.items() if any(row)}

    def _best_of(self, run: ComparedRun, key: str) -> tuple[int, float] | None:
        """The step and the value, and the earliest of equals. A direction that a run states counts, its own first."""
        stated = [each.manifest.get("best") or {} for each in (run, *self.runs)]
        if stated[0].get("metric") == key and stated[0]["step"]:
            return stated[0]["step"], stated[0]["value"]
        # Beside a reward, the loss is a surrogate that stays near 0.
        is_surrogate = key.endswith("loss") and len(run.history.points(key.removesuffix("loss") + "reward"))
        known = None if is_surrogate else greater_is_better(key)
        greater = next((x["greater_is_better"] for x in stated if x.get("metric") == key), known)
        if greater is None or not len(points := run.history.points(key)):
            return None
        step, value = points[points[:, 1].argmax() if greater else points[:, 1].argmin()]
        return int(step), float(value)
