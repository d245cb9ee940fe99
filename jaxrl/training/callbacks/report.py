"""`report.html`: a run's curves, samples, data and config."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from etils import epath

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.store.dataset import Dataset
from jaxrl.harmless import harmless
from jaxrl.objectives.display.findings import summarise_split
from jaxrl.objectives.display.lengths import Lengths
from jaxrl.objectives.display.shown import Histogram, Row, kinds_in
from jaxrl.pages import samples
from jaxrl.pages.rendering import render
from jaxrl.pages.run_charts import run_charts
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.log import ANSWERS, COMPLETIONS, EVAL_COMPLETIONS, PREDICTIONS, REPORT, Log
from jaxrl.storage import locate, publish_text
from jaxrl.training.callbacks.base import BuiltIn, Run
from jaxrl.training.config import flatten
from jaxrl.training.job import Job

_ROWS = 2
_MOST_MEASURED = 10_000


@dataclass
class ReportWriter(BuiltIn):
    """Brings the page up to the log at each checkpoint, and puts it beside the log's files."""

    job: Job
    shape: MicrobatchShape
    datasets: Mapping[str, Dataset]
    steps: int
    log: Log
    shows_rows: bool
    """False where the rows are sampled, and so unknown before a step."""
    folder: RunFolder

    def on_save(self, run: Run) -> None:
        with harmless(f"Writing {REPORT}"):
            publish_text(epath.Path(self.log.local, REPORT), self._page(run))

    after_steps = on_save

    def _page(self, run: Run) -> str:
        fork, best = (self.folder.written_manifest.get(key) for key in ("forked_from", "best"))
        if best and best["value"] is None:
            best = None
        first_step = fork["step"] if fork else 0
        predictions = samples.predictions(self.log.local / PREDICTIONS)
        rows = self._rows if self.shows_rows and not predictions else []
        return render(
            "report.html",
            config=run.config,
            folder=locate(run.output_dir).name,
            step=run.step,
            steps=self.steps,
            stopped_at=self.folder.written_manifest.get("stopped_at"),
            fork=fork,
            best=best,
            last=self.log.last,
            charts=run_charts(self.log.history, first_step, run.step, (best["metric"], best["step"]) if best else None),
            answers=samples.answers(self.log.local / ANSWERS, best["step"] if best else None),
            held_out=samples.held_out_completions(self.log.local / EVAL_COMPLETIONS),
            completions=samples.completions(self.log.local / COMPLETIONS),
            predictions=predictions,
            rows=rows,
            kinds=kinds_in(rows),
            sections=self._sections(),
            splits=[summarise_split(split, dataset.report) for split, dataset in self.datasets.items()],
            histograms=self._histograms,
        )

    @cached_property
    def _rows(self) -> list[Row]:
        train = self.datasets["train"]
        return self.job.objective.format.show(train, self.job.order(train)[0], self.shape, _ROWS)

    @cached_property
    def _histograms(self) -> list[Histogram]:
        row_format = self.job.objective.format
        # Running text has become rows by now, which are all of one length.
        if row_format.spans_records:
            return []
        return row_format.histograms(Lengths(row_format.setup, self.datasets["train"], _MOST_MEASURED))

    def _sections(self) -> dict[str, list[tuple[str, str, bool]]]:
        """Each setting's name and value, and whether the user chose it."""
        config = self.job.config
        chosen = flatten(config.model_dump(mode="json", exclude_defaults=True))
        sections: dict[str, list[tuple[str, str, bool]]] = {}
        for key, value in flatten(config.model_dump(mode="json", exclude={"distributed", "output_dir"})).items():
            section, _, name = key.partition(".")
            text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
            sections.setdefault(section, []).append((name, text, key in chosen))
        return sections
