"""A run's evaluations: when one is due, what it logs, and how it ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_leader
from jaxrl.errors import UserError, suggest
from jaxrl.models.base import Params, merge
from jaxrl.objectives.feed import Feed
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.history import Metrics
from jaxrl.runs.log import Log
from jaxrl.training.continuing.course import Course
from jaxrl.training.evaluation.answering import Answerer
from jaxrl.training.evaluation.best_metric import choose_best_metric
from jaxrl.training.evaluation.scoring import score_dataset
from jaxrl.training.job import Job
from jaxrl.training.step import FrozenParams, Programs


class Evaluator:
    """Every host makes the same calls."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        course: Course,
        programs: Programs,
        feed: Feed,
        shape: MicrobatchShape,
        held_out: Mapping[str, Dataset],
    ) -> None:
        """Refuses a metric that no evaluation gives, and sample prompts that the model could not answer."""
        self._folder, self._course, self._programs, self._feed = folder, course, programs, feed
        self._settings, self._shown = job.config.train, job.config.objective.logged_completions
        self.held_out = held_out
        self.best = choose_best_metric(self._settings, held_out, programs, feed, shape)
        self.answerer = Answerer(job)

    def is_due(self, step: int, last_step: int) -> bool:
        if step == self._course.first_step:
            return self._settings.eval_on_start
        every = self._settings.eval_every
        is_time = step >= last_step or (every is not None and step % every == 0)
        return is_time and bool(self.held_out or self._settings.sample_prompts)

    def is_done(self, step: int, log: Log | None) -> bool:
        """Whether that step's evaluation has been both logged and ranked."""
        is_logged = from_leader(lambda: log and log.has_an_evaluation(step))
        is_ranked = not self._competes(step) or (self.best and step in self.best.values)
        return bool(is_logged and is_ranked)

    @property
    def is_out_of_patience(self) -> bool:
        return bool(self.best and self.best.is_out_of(self._settings.early_stopping_patience))

    def evaluate(
        self,
        step: int,
        params: Params,
        frozen: FrozenParams,
        log: Log | None,
        on_completions: Callable[[str, Sequence[dict[str, Any]]], None],
    ) -> Metrics:
        """Scores each held-out set, answers the sample prompts, and logs and ranks the result."""
        metrics: Metrics = {}
        predictions, completions, answers = [], [], []
        progress = self._course.progress(step)
        for split, dataset in self.held_out.items():
            scored = score_dataset(self._programs, self._feed, dataset, params, frozen, progress).of_set(split)
            shown = scored.completions[: self._shown]
            metrics |= scored.metrics
            predictions += scored.predictions
            completions += shown
            on_completions(split, shown)
        if self._settings.sample_prompts:
            stopping.check()
            answers = stopping.anywhere(lambda: self.answerer.answer_samples(merge(params, frozen.policy)))
        if log:
            log.write_evaluation(step, metrics, predictions, completions, answers)
        self._rank(step, metrics)
        return metrics

    def _rank(self, step: int, metrics: Metrics) -> None:
        if not (self._competes(step) and (best := self.best)):
            return
        if best.metric not in metrics:
            hint = suggest(best.metric, metrics)
            raise UserError(f"train.metric_for_best_model: the evaluation gave no {best.metric}. {hint}")
        best.add(step, metrics[best.metric], is_regular=step % (self._settings.eval_every or 1) == 0)
        from_leader(lambda: self._folder.update_manifest(best=best.to_json()))

    def _competes(self, step: int) -> bool:
        """Whether that step can be the best. The run's starting point is no result of it."""
        return self.best is not None and step > self._course.first_step
