"""The one training loop."""

import itertools
import math
import os
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, nullcontext
from typing import Any

import jax
import numpy as np

from jaxrl.data.batching.order import prefetched, spare_examples
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_leader, is_leader, leader_logger, run_on_all_hosts
from jaxrl.devices.runtime import compiling_into
from jaxrl.devices.slices import chip_of
from jaxrl.errors import Stopped
from jaxrl.harmless import harmless
from jaxrl.models.base import Params, merge
from jaxrl.objectives.batches import Batch
from jaxrl.objectives.feed import Pending
from jaxrl.runs.best import Best
from jaxrl.runs.checkpoints import Checkpoint, Trees, restore_newest
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.history import Metrics
from jaxrl.runs.log import COMPLETIONS, Log
from jaxrl.runs.saver import Keep, Saver
from jaxrl.training import checks
from jaxrl.training.auxiliary import load_frozen
from jaxrl.training.callbacks.base import BuiltIn
from jaxrl.training.callbacks.loading import UserCallback
from jaxrl.training.callbacks.profiler import Profiler
from jaxrl.training.callbacks.progress import Progress
from jaxrl.training.callbacks.report import Report
from jaxrl.training.callbacks.runner import Callbacks
from jaxrl.training.continuing.course import Course
from jaxrl.training.continuing.resuming import BY_CALLBACK, BY_PATIENCE
from jaxrl.training.evaluation.evaluator import Evaluator
from jaxrl.training.job import Job
from jaxrl.training.loggers import Loggers
from jaxrl.training.metrics import Meter
from jaxrl.training.results import export_best, export_last, warn_if_the_start_was_better
from jaxrl.training.step import Accumulator, State

logger = leader_logger(__name__)

SerialiseRollout = Callable[[], bytes] | None

_SECONDS_FOR_THE_LOG, _SECONDS_FOR_THE_LOG_AFTER_A_SIGNAL = 120.0, 10.0


class Loop:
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
        self._updates = course.objective.steps_per_rollout
        self._is_compiled = False
        self._latest: Checkpoint | None = None
        self._rollout: SerialiseRollout = None
        """Gives the rollout that the next step still trains on, if there is one."""
        self._resumed_rollout: bytes | None = None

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
        self._checkpoint()
        return self._evaluator.answerer.generator(self._policy)

    @property
    def best(self) -> Best | None:
        return self._evaluator.best

    @property
    def _held_out(self) -> dict[str, Dataset]:
        return {split: dataset for split, dataset in self.datasets.items() if split != "train"}

    @property
    def _policy(self) -> Params:
        return merge(self.state.params, self.frozen.policy)

    def _start(self) -> None:
        job, settings = self.job, self.settings
        checks.log_findings(job, self.datasets, self.shape)
        # First, so that a model that is only needed for scoring is gone before the optimiser arrives.
        cache = self.folder.shared_cache(settings.cache_dir)
        self.frozen, scored = load_frozen(job, self.programs, self.shape, list(self.datasets.values()), cache)
        self.datasets = dict(zip(self.datasets, scored, strict=True))
        self._evaluator.held_out = self._held_out
        tokens = self._restore_or_load()

        chip = chip_of(job.mesh.devices.flat[0].device_kind)
        peak_flops = chip.peak_flops * job.mesh.size if chip else None
        self.meter = Meter(job.objective, tokens, peak_flops, min(settings.max_nonfinite_steps, self.steps))
        saved = 0 if self.course.fork else self.step
        manifest = from_leader(self.folder.manifest)
        self._evaluator.best = self.best and self.best.resumed(manifest.get("best"), saved)
        self.log = run_on_all_hosts(lambda: Log(self.folder.path, saved) if is_leader() else None)
        keep = Keep(settings.keep_checkpoints, settings.save_every, self.best, manifest.get("kept_steps", ()))
        self.saver = Saver(self.folder.checkpoints, saved, keep)
        output_dir = os.fspath(self.folder.path)
        self.callbacks = Callbacks(self, job.config, output_dir, self._built_in_callbacks(), self._user_callbacks)
        widths = " or ".join(map(str, self.shape.widths))
        method = job.config.objective.long_name
        logger.info(
            f"{method[0].upper()}{method[1:]} on {self.course.order.examples} examples for {self.steps} steps. "
            f"A microbatch is {self.shape.rows} x {widths} tokens, on the mesh {dict(job.mesh.shape)}."
        )

    def _restore_or_load(self) -> int:
        """Sets the step and the state, from the newest checkpoint if there is one. Returns the tokens so far."""
        programs, fork = self.programs, self.course.fork
        abstract = _checkpointed(programs.abstract_state, programs.abstract_accumulator)
        restored = fork.restore(abstract) if fork else restore_newest(self.folder.checkpoints, abstract, set_aside=True)
        if restored is None:
            params = self.job.load_starting_weights(programs.abstract_state.params)
            self.step = 0
            self.state = State(params, programs.start_optimizer(params))
            self.accumulator = programs.start_accumulator()
            return 0
        if not fork:
            logger.info(f"Resuming from step {restored.step}.")
        self.step, rollout = restored.step, restored.rollout
        self._resumed_rollout, self._rollout = rollout, (lambda: rollout) if rollout else None
        self.state = State(restored.trees["params"], restored.trees["optimizer"])
        accumulator = programs.start_accumulator()
        self.accumulator = accumulator._replace(carry=restored.trees.get("carry", accumulator.carry))
        return restored.tokens

    def _built_in_callbacks(self) -> list[BuiltIn]:
        callbacks: list[BuiltIn] = [Progress(self.steps)]
        if window := self.settings.profile_steps:
            callbacks.append(
                Profiler(self.folder.path / "tensorboard", window, lambda: jax.block_until_ready(self.state))
            )
        if log := self.log:
            shows_rows = not self.feed.samples
            callbacks.append(Report(self.job, self.shape, self.datasets, self.steps, log, shows_rows, self.folder))
            if self.settings.report_to:
                callbacks.append(Loggers(self.job.config, self.folder))
        return callbacks

    def _train(self) -> None:
        if self.course.fork:
            # From here on a fork resumes from its own folder, whatever becomes of its source.
            self.saver.save(self._checkpoint())
        self.callbacks.call("on_start")
        self._catch_up()
        self._saved_at = time.monotonic()
        self.meter.restart_clock()
        with closing(self._batches()) as batches:
            while self.step < self.last_step:
                self.callbacks.call_built_in("before_step")
                self._take_step(*next(batches))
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

    def _batches(self) -> Generator[tuple[Batch[object], SerialiseRollout], None, None]:
        """The batch of each remaining step. A rollout uses the weights as they are when it is asked for."""
        first = self.step // self._updates

        def prepare(number: int) -> Pending:
            examples, indices = self.datasets["train"].examples, self.course.batches_of(number)
            batches = [[examples[index] for index in batch] for batch in indices]
            spares = spare_examples(len(examples), itertools.chain(*indices), self.settings.seed, number)
            stored = self._resumed_rollout if number == first else None
            return self.feed.prepare_steps(batches, number, (examples[index] for index in spares), stored)

        with prefetched(prepare, range(first, math.ceil(self.steps / self._updates))) as prepared:
            while pending := stopping.anywhere(lambda: next(prepared, None)):
                if self.feed.samples:
                    self._checkpoint()
                batches, serialise = pending(self._policy, self.course.progress(self.step))
                for batch in batches[self.step % self._updates :]:
                    yield batch, serialise

    def _take_step(self, batch: Batch[object], rollout: SerialiseRollout) -> None:
        programs, number = self.programs, np.int32(self.step)
        stopping.compile_once(programs.update, self.state, self.accumulator, number)
        if batch.microbatches and not self._is_compiled:
            programs.compile_ahead(self.accumulator, self.state, self.frozen, batch, self.shape)
            self._is_compiled = True
        accumulator, losses = programs.add_batch(self.accumulator, self.state, self.frozen, batch, self.step)
        self.state, self.accumulator, update = programs.update(self.state, accumulator, number)
        self.step += 1
        if self.step == self.last_step:
            # On a CPU, the last save takes the gradient's room.
            self.accumulator = self.accumulator._replace(grads={})
        self._rollout = rollout if self.step % self._updates else None
        self._samples = batch.samples
        self.meter.add(self.step, update, losses, batch)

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
        self._log_completions("train", self._samples)
        if self.log:
            self.log.write_step(COMPLETIONS, self.step, self._samples)
            self.log.write(self.step, metrics)
        return metrics

    def _log_completions(self, split: str, completions: Sequence[dict[str, Any]]) -> None:
        if completions:
            self.callbacks.call_built_in("with_completions", split, completions)

    def _save(self) -> None:
        self.saver.save(self._checkpoint(), wait="on_save" in self.callbacks.user_hooks)
        self._saved_at = time.monotonic()
        self._call_and_note("on_save")
        if self.log:
            self.log.upload()

    def _evaluate(self) -> None:
        self._checkpoint()
        metrics = self._evaluator.evaluate(self.step, self.state.params, self.frozen, self.log, self._log_completions)
        self._stop_if_out_of_patience()
        self._call_and_note("on_evaluate", metrics)

    def _stop_if_out_of_patience(self) -> None:
        if self._evaluator.is_out_of_patience:
            self.stop(BY_PATIENCE)

    def _export(self) -> None:
        # The best checkpoint's weights take their room, and on a CPU so do the files.
        self.accumulator, self.frozen = self.accumulator._replace(grads={}), self.frozen._replace(auxiliary={})
        export_last(self.job, self.folder, self.step, self.state.params)
        if self.best:
            export_best(self.job, self.folder, self.best)
            warn_if_the_start_was_better(self.folder, self.best, self.course.first_step)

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
            self.saver.save(self._checkpoint(), wait=True)
        self.saver.close()

    def _close_log(self, is_held: bool, in_a_hurry: bool) -> None:
        assert self.log
        if not is_held:
            self.log.abandon()
        self.log.close(_SECONDS_FOR_THE_LOG_AFTER_A_SIGNAL if in_a_hurry else _SECONDS_FOR_THE_LOG)

    def _checkpoint(self) -> Checkpoint:
        """The last finished step. Made ahead of a long program, it can be saved while that one runs."""
        if self._latest is None or self._latest.step != self.step:
            trees = _checkpointed(self.state, self.accumulator)
            self._latest = Checkpoint(self.step, trees, self.meter.tokens, self._rollout)
        return self._latest

    def _is_due(self, every: int) -> bool:
        return self.step >= self.last_step or self.step % every == 0

    @property
    def _evaluation_is_due(self) -> bool:
        return self._evaluator.is_due(self.step, self.last_step)

    def _is_time_to_save(self) -> bool:
        minutes = self.settings.save_every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes


def _checkpointed(state: State, accumulator: Accumulator) -> Trees:
    return state._asdict() | ({} if accumulator.carry is None else {"carry": accumulator.carry})
