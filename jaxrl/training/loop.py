"""The one training loop: when a run logs, saves, evaluates and calls back, and how it ends."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from typing import Any

import jax

from jaxrl.data.store.dataset import Dataset
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_leader, is_leader, leader_logger, run_on_all_hosts
from jaxrl.devices.runtime import compiling_into
from jaxrl.errors import Stopped
from jaxrl.harmless import harmless
from jaxrl.runs.best import Best
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.history import Metrics
from jaxrl.runs.log import COMPLETIONS, Log
from jaxrl.runs.saver import Keep, Saver
from jaxrl.training import checks
from jaxrl.training.auxiliary import load_frozen
from jaxrl.training.callbacks.base import BuiltIn
from jaxrl.training.callbacks.loading import UserCallback
from jaxrl.training.callbacks.profiler import Profiler
from jaxrl.training.callbacks.progress import ProgressBar
from jaxrl.training.callbacks.report import ReportWriter
from jaxrl.training.callbacks.runner import Callbacks
from jaxrl.training.continuing.course import Course
from jaxrl.training.continuing.resuming import BY_CALLBACK, BY_PATIENCE
from jaxrl.training.evaluation.evaluator import Evaluator
from jaxrl.training.job import Job
from jaxrl.training.loggers import Loggers
from jaxrl.training.results import export_results
from jaxrl.training.stepper import Stepper

logger = leader_logger(__name__)

_SECONDS_FOR_THE_LOG, _SECONDS_FOR_THE_LOG_AFTER_A_SIGNAL = 120.0, 10.0


class Loop:
    """Every host makes the same calls, and only the leader has a `log`."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        datasets: dict[str, Dataset],
        course: Course,
        callbacks: Sequence[UserCallback] = (),
    ) -> None:
        """Makes every check that needs no weights."""
        self.job, self.folder, self.datasets, self.settings = job, folder, datasets, job.config.train
        self.course, self.steps = course, course.steps
        self.last_step = self.steps
        """Earlier than `steps` if the run has been stopped, by a callback or for lack of improvement."""
        checks.check_schedule(job.config, course.first_step, self.steps)
        checks.check_evaluation(job.config, has_data=bool(self._held_out))
        self.programs = job.programs(self.steps)
        self.shape = job.microbatch_shape(*datasets.values())
        self.feed = job.objective.make_feed(job.mesh, self.shape, list(datasets.values()))
        checks.require_hosts_to_agree(job, datasets, self.shape)
        self._evaluator = Evaluator(job, folder, course, self.programs, self.feed, self.shape, self._held_out)
        self.log: Log | None = None
        self._user_callbacks = callbacks

    def complete(self) -> None:
        """Loads or restores the weights, takes the remaining steps, and exports the model."""
        cache = self.folder.shared_cache(self.settings.cache_dir)
        with compiling_into(cache) if cache else nullcontext():
            stopping.anywhere(self._start)
            with closing(self.callbacks):
                with stopping.finishing_with(self._finish):
                    self._train()
                self.callbacks.call_built_in("before_export")
                stopping.anywhere(self._export)
                self.callbacks.call("on_end")
        from_leader(lambda: self.folder.update_manifest(finished=True))

    def stop(self, by: str = BY_CALLBACK) -> None:
        """Makes the current step the last, also for a resumed run."""
        if self.step < self.last_step:
            from_leader(lambda: self.folder.update_manifest(stopped_at=self.step, stopped_by=by))
            self.last_step = self.step
            cause = "A callback" if by == BY_CALLBACK else "train.early_stopping_patience"
            logger.info(f"{cause} has made step {self.step} the last.")

    def generator(self) -> Callable[..., list[str]]:
        """`generate` with the current weights, and the run's own options for prompts."""
        self.stepper.checkpoint()
        return self._evaluator.answerer.generator(self.stepper.policy)

    @property
    def step(self) -> int:
        return self.stepper.step

    @property
    def best(self) -> Best | None:
        return self._evaluator.best

    @property
    def _held_out(self) -> dict[str, Dataset]:
        return {split: dataset for split, dataset in self.datasets.items() if split != "train"}

    def _start(self) -> None:
        job, settings = self.job, self.settings
        checks.log_findings(job, self.datasets, self.shape)
        # First, so that a model that is only needed for scoring is gone before the optimiser arrives.
        cache = self.folder.shared_cache(settings.cache_dir)
        frozen, scored = load_frozen(job, self.programs, self.shape, list(self.datasets.values()), cache)
        self.datasets = dict(zip(self.datasets, scored, strict=True))
        self._evaluator.held_out = self._held_out
        self.stepper = Stepper(job, self.course, self.programs, self.shape, frozen, self.folder.checkpoints)
        self.meter = self.stepper.meter

        saved = 0 if self.course.fork else self.step
        manifest = from_leader(self.folder.manifest)
        self._evaluator.best = self.best and self.best.resumed(manifest.get("best"), saved)
        self.log = run_on_all_hosts(lambda: Log(self.folder.path, saved) if is_leader() else None)
        keep = Keep(settings.keep_checkpoints, settings.save_every, self.best, manifest.get("kept_steps", ()))
        self.saver = Saver(self.folder.checkpoints, saved, keep)
        output_dir = os.fspath(self.folder.path)
        self.callbacks = Callbacks(self, job.config, output_dir, self._built_in_callbacks(), self._user_callbacks)
        checks.log_summary(job, self.course.order.examples, self.steps, self.shape)

    def _built_in_callbacks(self) -> list[BuiltIn]:
        callbacks: list[BuiltIn] = [ProgressBar(self.steps)]
        if window := self.settings.profile_steps:
            callbacks.append(
                Profiler(self.folder.path / "tensorboard", window, lambda: jax.block_until_ready(self.stepper.state))
            )
        if log := self.log:
            shows_rows = not self.feed.samples
            callbacks.append(
                ReportWriter(self.job, self.shape, self.datasets, self.steps, log, shows_rows, self.folder)
            )
            if self.settings.report_to:
                callbacks.append(Loggers(self.job.config, self.folder))
        return callbacks

    def _train(self) -> None:
        if self.course.fork:
            # From here on a fork resumes from its own folder, whatever becomes of its source.
            self.saver.save(self.stepper.checkpoint())
        self.callbacks.call("on_start")
        self._catch_up()
        self._saved_at = time.monotonic()
        self.meter.restart_clock()
        with closing(self.stepper.batches(self.feed, self.datasets["train"])) as batches:
            while self.step < self.last_step:
                self.callbacks.call_built_in("before_step")
                self.stepper.take_step(*next(batches))
                if self.step == self.last_step:
                    # On a CPU, the last save takes the gradient's room.
                    self.stepper.release_gradient()
                self._after_step()

    def _catch_up(self) -> None:
        """Does what is due before the next step: at the start, or because a signal or a failure cut it short."""
        returned = from_leader(lambda: self.folder.manifest().get("hooks_returned", {}))
        owed = {hook for hook in self.callbacks.user_hooks if returned.get(hook) != self.step}
        if "on_save" in owed and self.step > self.course.first_step:
            self._call_and_note("on_save")
        is_done = self._evaluator.is_done(self.step, self.log)
        if self._evaluation_is_due and ("on_evaluate" in owed or not is_done):
            self._evaluate()
        self._stop_if_out_of_patience()

    def _call_and_note(self, hook: str, *metrics: Metrics) -> None:
        """Calls a hook, and notes that it has returned. Without that note, a resumed run calls it again."""

        def note() -> None:
            with harmless(f"Noting that {hook} has returned"):
                returned = self.folder.manifest().get("hooks_returned", {})
                self.folder.update_manifest(hooks_returned=returned | {hook: self.step})

        self.callbacks.call(hook, *metrics)
        if hook in self.callbacks.user_hooks:
            from_leader(note)

    def _after_step(self) -> None:
        """Logs, saves and evaluates as is due, in that order, since an evaluation can take long."""
        saving = from_leader(self._is_time_to_save) or self._is_due(self.settings.save_every)
        # A saved step is logged too, so that the log of a resumed run has no gap.
        if not (saving or self._evaluation_is_due or self._is_due(self.settings.log_every)):
            return
        metrics = self._log_steps()
        if self.meter.divergence:
            self.callbacks.call_built_in("on_log", metrics)
            raise self.meter.divergence
        from_leader(self.folder.require_lock)
        self.callbacks.call("on_log", metrics)
        if saving or self.step == self.last_step or self.saver.has_failed():
            self._save()
        if self._evaluation_is_due:
            self._evaluate()
        # That evaluation may have been the best, or have stopped the run.
        if self.step in (self.last_step, self.best and self.best.step) and self.saver.step < self.step:
            self._save()
        self.meter.restart_clock()

    def _log_steps(self) -> Metrics:
        """Waits for the steps since the last line of metrics, and writes theirs."""
        metrics = self.meter.read() | {"epoch": self.course.progress(self.step).epoch}
        self._log_completions("train", self.stepper.samples)
        if self.log:
            self.log.write_step(COMPLETIONS, self.step, self.stepper.samples)
            self.log.write(self.step, metrics)
        return metrics

    def _log_completions(self, split: str, completions: Sequence[dict[str, Any]]) -> None:
        if completions:
            self.callbacks.call_built_in("with_completions", split, completions)

    def _save(self) -> None:
        self.saver.save(self.stepper.checkpoint(), wait="on_save" in self.callbacks.user_hooks)
        self._saved_at = time.monotonic()
        self._call_and_note("on_save")
        if self.log:
            self.log.upload()

    def _evaluate(self) -> None:
        self.stepper.checkpoint()
        params, frozen = self.stepper.state.params, self.stepper.frozen
        metrics = self._evaluator.evaluate(self.step, params, frozen, self.log, self._log_completions)
        self._stop_if_out_of_patience()
        self._call_and_note("on_evaluate", metrics)

    def _stop_if_out_of_patience(self) -> None:
        if self._evaluator.is_out_of_patience:
            self.stop(BY_PATIENCE)

    def _export(self) -> None:
        # The best checkpoint's weights take their room, and on a CPU so do the files.
        self.stepper.release_gradient()
        self.stepper.release_auxiliary_models()
        export_results(self.job, self.folder, self.course.first_step, self.step, self.stepper.state.params, self.best)

    def _finish(self, error: BaseException | None) -> None:
        """The one rule: however the steps end, the last finished one is saved."""
        is_held = from_leader(lambda: self.folder.is_held)
        try:
            if is_held and not self.saver.has_given_up:
                self._save_last_step()
        except Exception as failure:
            if error is None or isinstance(error, Stopped):
                raise
            logger.warning(f"Step {self.step} could not be saved. {failure}")
        finally:
            self.callbacks.call_built_in("after_steps")
            from_leader(lambda: self._close_log(is_held, in_a_hurry=isinstance(error, Stopped)))
        if isinstance(error, Stopped):
            saved = f"with step {self.saver.whole_step} saved" if self.saver.whole_step else "before the first step"
            logger.info(f"Stopped, {saved}. The same command resumes the run.")
        elif error and self.saver.whole_step == self.step > 0:
            error.add_note(f"Step {self.step} is saved, and the same command resumes from it.")

    def _save_last_step(self) -> None:
        if self.meter.has_steps:
            self.callbacks.call_built_in("on_log", self._log_steps())
        self.saver.has_failed(wait=True)
        # A run that diverged from its start has nothing to keep, and may then start afresh with other settings.
        newest = self.meter.last_applied if self.meter.divergence else self.step
        if newest > self.saver.step:
            self.saver.save(self.stepper.checkpoint(), wait=True)
        self.saver.close()

    def _close_log(self, is_held: bool, in_a_hurry: bool) -> None:
        assert self.log
        if not is_held:
            self.log.abandon()
        self.log.close(_SECONDS_FOR_THE_LOG_AFTER_A_SIGNAL if in_a_hurry else _SECONDS_FOR_THE_LOG)

    def _is_due(self, every: int) -> bool:
        return self.step >= self.last_step or self.step % every == 0

    @property
    def _evaluation_is_due(self) -> bool:
        return self._evaluator.is_due(self.step, self.last_step)

    def _is_time_to_save(self) -> bool:
        minutes = self.settings.save_every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
