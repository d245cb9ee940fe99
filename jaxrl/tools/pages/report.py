"""`report.html`: a run's curves, samples, data and config."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from etils import epath

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.store.dataset import Dataset
from jaxrl.harmless import harmless
from jaxrl.objectives.display.decoder import RowReader
from jaxrl.objectives.display.shown import Row, kinds_in
from jaxrl.objectives.on_policy import OnPolicy
from jaxrl.runs.log import COMPLETIONS, PREDICTIONS, Log
from jaxrl.storage import publish_text
from jaxrl.tools.inspection.findings import summarise_split
from jaxrl.tools.inspection.lengths import Measured
from jaxrl.tools.pages import samples
from jaxrl.tools.pages.rendering import render
from jaxrl.training.config import flatten
from jaxrl.training.job import Job
from jaxrl.training.step import Programs

REPORT = "report.html"
_ROWS = 2
_MOST_MEASURED = 10_000


class RunReport:
    def __init__(
        self,
        folder: epath.Path,
        job: Job,
        programs: Programs,
        grid: MicrobatchShape,
        datasets: Mapping[str, Dataset],
        steps: int,
    ) -> None:
        self._folder, self._job, self._datasets, self._steps = folder, job, datasets, steps
        self._reader = RowReader(programs, grid, datasets["train"])

    def write(self, step: int, log: Log) -> None:
        """Brings the page up to the log, and puts it beside the log's files. It never raises."""
        with harmless(f"Writing {REPORT}"):
            publish_text(epath.Path(log.local, REPORT), self._page(step, log))

    def _page(self, step: int, log: Log) -> str:
        completions = samples.completions(epath.Path(log.local, COMPLETIONS))
        predictions = samples.predictions(epath.Path(log.local, PREDICTIONS))
        rows = [] if predictions or isinstance(self._job.objective, OnPolicy) else self._rows
        return render(
            "report.html",
            config=self._job.config,
            folder=self._folder.name,
            step=step,
            steps=self._steps,
            last=log.last,
            charts=log.history.charts(max(step, 1)),
            completions=completions,
            predictions=predictions,
            rows=rows,
            kinds=kinds_in(rows),
            **self._constants,
        )

    @cached_property
    def _rows(self) -> list[Row]:
        return self._reader.read(self._job.order(self._datasets["train"])[0], _ROWS)

    @cached_property
    def _constants(self) -> dict[str, Any]:
        config, objective, train = self._job.config, self._job.objective, self._datasets["train"]
        chosen = flatten(config.model_dump(mode="json", exclude_defaults=True))
        sections: dict[str, list[tuple[str, str, bool]]] = {}
        for key, value in flatten(config.model_dump(mode="json", exclude={"distributed", "output_dir"})).items():
            section, _, name = key.partition(".")
            text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
            sections.setdefault(section, []).append((name, text, key in chosen))
        # Running text has become rows by now, which are all of one length.
        measures = objective.record_kind != "text"
        return {
            "sections": sections,
            "splits": [summarise_split(split, dataset.report) for split, dataset in self._datasets.items()],
            "histograms": Measured(objective, config.data, train, _MOST_MEASURED).histograms() if measures else [],
        }
