"""The one training loop."""

import math
import os
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, nullcontext
from functools import cached_property, partial

import jax
import numpy as np
from etils import epath

from jaxrl.data.batching.order import prefetched
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_leader, is_leader, leader_logger, run_on_all_hosts
from jaxrl.devices.runtime import compiling_into
from jaxrl.devices.slices import chip_of
from jaxrl.errors import Stopped
from jaxrl.harmless import harmless
from jaxrl.hub.export import write_adapter, write_model
from jaxrl.hub.weights.digests import identify_weights
from jaxrl.inference.generation import generate
from jaxrl.inference.loaded import Engine, LoadedModel
from jaxrl.models.base import Params, merge
from jaxrl.objectives.batches import Batch
from jaxrl.objectives.feed import Pending, TrainerState
from jaxrl.runs.checkpoints import Checkpoint, Trees, restore_newest
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.history import Metrics
from jaxrl.runs.log import Log
from jaxrl.runs.saver import Saver
from jaxrl.storage import is_remote
from jaxrl.training import checks
from jaxrl.training.auxiliary import load_frozen
from jaxrl.training.callbacks.base import BuiltIn
from jaxrl.training.callbacks.loading import UserCallback
from jaxrl.training.callbacks.profiler import Profiler
from jaxrl.training.callbacks.progress import Progress
from jaxrl.training.callbacks.report import Report
from jaxrl.training.callbacks.runner import Callbacks
from jaxrl.training.evaluation import score_dataset
from jaxrl.training.job import Job
from jaxrl.training.metrics import Meter
from jaxrl.training.step import Accumulator, State

logger = leader_logger(__name__)

SerialiseRollout = Callable[[], bytes] | None

_SECONDS_FOR_THE_LOG, _SECONDS_FOR_THE_LOG_AFTER_A_SIGNAL = 120.0, 10.0


class Loop:
    def __init__(
        self, job: Job, folder: RunFolder, datasets: dict[str, Dataset], callbacks: Sequence[UserCallback] = ()
    ) -> None:
        """Makes every check that needs no weights."""
        self.job, self.folder, self.datasets, self.settings = job, folder, datasets, job.config.train
        self.order = job.order(datasets["train"])
        self.steps = job.steps(self.order)
        self.last_step = self.steps
        """Earlier than `steps` if a callback has stopped the run."""
        self.programs = job.programs(self.steps)
        self.shape = job.microbatch_shape(*datasets.values())
        self.feed = job.objective.make_feed(job.mesh, self.shape, list(datasets.values()))
        checks.check_schedule(job.config, self.steps, has_eval="eval" in datasets)
        identify_weights(job.pretrained, os.fspath(self._cache) if self._cache else self.settings.cache_dir)
        checks.require_hosts_to_agree(job, datasets, self.shape)
        self.log: Log | None = None
        self._user_callbacks = callbacks
        self._updates = job.config.objective.updates_per_batch
        self._latest: Checkpoint | None = None
        self._rollout: SerialiseRollout = None
        """Gives the rollout that the next step still trains on, if there is one."""
        self._resumed_rollout: bytes | None = None

    def complete(self) -> None:
        """Loads or restores the weights, takes the remaining steps, and exports the model."""
        with compiling_into(self._cache) if self._cache else nullcontext():
            stopping.anywhere(self._start)
            with closing(self.callbacks), stopping.finishing_with(self._finish):
                self._train()
            stopping.anywhere(lambda: write_results(self.job, self.folder, self.state.params))
            self.callbacks.call("on_end")
        from_leader(lambda: self.folder.update_manifest(finished=True))

    def stop(self) -> None:
        """Makes the current step the last, also for a resumed run."""
        if self.step < self.last_step:
            from_leader(lambda: self.folder.update_manifest(stopped_at=self.step))
            self.last_step = self.step
            logger.info(f"A callback has made step {self.step} the last.")

    def generator(self) -> Callable[..., list[str]]:
        """`generate` with the current weights, and the run's own options for prompts."""
        self._checkpoint()
        data = self.job.config.data
        options = {key: getattr(data, key) for key in data.changed("chat_template_kwargs", "src_lang", "tgt_lang")}
        return partial(generate, LoadedModel(self._engine, self._policy), **options)

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self.job.pretrained, self.job.model, self.job.mesh)

    @property
    def _policy(self) -> Params:
        return merge(self.state.params, self.frozen.policy)

    @property
    def _cache(self) -> epath.Path | None:
        """Only process 0 writes compiled programs, and a preempted VM loses its disk, so such runs keep their own."""
        is_shared = is_remote(self.folder.path) or jax.process_count() > 1
        return self.folder.cache if is_shared and not self.settings.cache_dir else None

    def _start(self) -> None:
        job, settings = self.job, self.settings
        checks.log_findings(job, self.datasets)
        # First, so that a model that is only needed for scoring is gone before the optimiser arrives.
        self.frozen, scored = load_frozen(job, self.programs, self.shape, list(self.datasets.values()), self._cache)
        self.datasets = dict(zip(self.datasets, scored, strict=True))
        tokens = self._restore_or_load()

        chip = chip_of(job.mesh.devices.flat[0].device_kind)
        peak_flops = chip.peak_flops * job.mesh.size if chip else None
        self.meter = Meter(job.objective, tokens, peak_flops, min(settings.max_nonfinite_steps, self.steps))
        self.log = run_on_all_hosts(lambda: Log(self.folder.path, self.step) if is_leader() else None)
        self.saver = Saver(self.folder.checkpoints, self.step, settings.keep_checkpoints, settings.save_every)
        output_dir = os.fspath(self.folder.path)
        self.callbacks = Callbacks(self, job.config, output_dir, self._built_in_callbacks(), self._user_callbacks)
        logger.info(
            f"{job.config.objective.name.upper()} on {self.order.examples} examples for {self.steps} steps. "
            f"A microbatch is {self.shape.rows} x {self.shape.length} tokens, on the mesh {dict(job.mesh.shape)}."
        )

    def _restore_or_load(self) -> int:
        """Sets the step and the state, from the newest checkpoint if there is one. Returns the tokens so far."""
        programs = self.programs
        abstract = _checkpointed(programs.abstract_state, programs.abstract_accumulator)
        if restored := restore_newest(self.folder.checkpoints, abstract, set_aside=True):
            logger.info(f"Resuming from step {restored.step}.")
            self.step, self._resumed_rollout = restored.step, restored.rollout
            self.state = State(restored.trees["params"], restored.trees["optimizer"])
            self.accumulator = programs.start_accumulator()._replace(carry=restored.trees.get("carry"))
            return restored.tokens
        params = self.job.load_starting_weights(programs.abstract_state.params)
        self.step = 0
        self.state = State(params, programs.start_optimizer(params))
        self.accumulator = programs.start_accumulator()
        return 0

    def _built_in_callbacks(self) -> list[BuiltIn]:
        callbacks: list[BuiltIn] = [Progress(self.steps)]
        if window := self.settings.profile_steps:
            callbacks.append(
                Profiler(self.folder.path / "tensorboard", window, lambda: jax.block_until_ready(self.state))
            )
        if self.log:
            callbacks.append(Report(self.job, self.shape, self.datasets, self.steps, self.log, not self.feed.samples))
        return callbacks

    def _train(self) -> None:
        self.callbacks.call("on_start")
        if self.step:
            self._catch_up()
        self._saved_at = time.monotonic()
        self.meter.restart_clock()
        with closing(self._batches()) as batches:
            while self.step < self.last_step:
                self.callbacks.call_built_in("before_step")
                self._take_step(*next(batches))
                self._after_step()

    def _catch_up(self) -> None:
        """Does what a signal or a failure cut short after the step from which the run resumes."""
        returned = from_leader(lambda: self.folder.manifest().get("hooks_returned", {}))
        owed = {hook for hook in self.callbacks.user_hooks if returned.get(hook) != self.step}
        if "on_save" in owed:
            self._call_and_note("on_save")
        is_evaluated = from_leader(lambda: self.log and "eval/loss" in self.log.last)
        if self._evaluation_is_due and ("on_evaluate" in owed or not is_evaluated):
            self._evaluate()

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
            examples = [self.datasets["train"].examples[index] for index in self.order[number]]
            rollout = self._resumed_rollout if number == first else None
            return self.feed.prepare(examples, number, training=True, rollout=rollout)

        with prefetched(prepare, range(first, math.ceil(self.steps / self._updates))) as prepared:
            while pending := stopping.anywhere(lambda: next(prepared, None)):
                if self.feed.samples:
                    self._checkpoint()
                batches, serialise = pending(self._policy, self._progress)
                for batch in batches[self.step % self._updates :]:
                    yield batch, serialise

    def _take_step(self, batch: Batch[object], rollout: SerialiseRollout) -> None:
        programs, number = self.programs, np.int32(self.step)
        stopping.compile_once(programs.update, self.state, self.accumulator, number)
        accumulator, losses = programs.add_batch(self.accumulator, self.state, self.frozen, batch, self.step)
        self.state, self.accumulator, update = programs.update(self.state, accumulator, number)
        self.step += 1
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
            raise self.meter.divergence
        from_leader(self.folder.require_lock)
        self.callbacks.call("on_log", metrics)
        if saving or self.step == self.last_step or self.saver.has_failed():
            self._save()
        if self._evaluation_is_due:
            self._evaluate()
        # A callback may have stopped the run in that evaluation.
        if self.step == self.last_step and self.saver.step < self.step:
            self._save()
        self.meter.restart_clock()

    def _log_steps(self) -> Metrics:
        """Waits for the steps since the last line of metrics, and writes theirs."""
        metrics = self.meter.read() | {"epoch": self._progress.epoch}
        if self.log:
            self.log.write(self.step, metrics, self._samples)
        return metrics

    def _save(self) -> None:
        self.saver.save(self._checkpoint(), wait="on_save" in self.callbacks.user_hooks)
        self._saved_at = time.monotonic()
        self._call_and_note("on_save")
        if self.log:
            self.log.upload()

    def _evaluate(self) -> None:
        self._checkpoint()
        dataset, params = self.datasets["eval"], self.state.params
        scores, lines = score_dataset(self.programs, self.feed, dataset, params, self.frozen, self._progress)
        metrics = {f"eval/{name}": value for name, value in scores.items()}
        if self.log:
            if self.feed.predicts:
                self.log.write_predictions(lines)
            self.log.write(self.step, metrics)
        self._call_and_note("on_evaluate", metrics)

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
            self._log_steps()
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

    @property
    def _progress(self) -> TrainerState:
        return TrainerState(self.step, self.steps, self.step / self._updates / self.order.steps_per_epoch)

    def _is_due(self, every: int | None) -> bool:
        return self.step >= self.last_step or (every is not None and self.step % every == 0)

    @property
    def _evaluation_is_due(self) -> bool:
        return "eval" in self.datasets and self.step > 0 and self._is_due(self.settings.eval_every)

    def _is_time_to_save(self) -> bool:
        minutes = self.settings.save_every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes


def write_results(job: Job, folder: RunFolder, params: Params) -> None:
    """Exports the trained weights to the run's `model/`, and under LoRA to its `adapter/`."""
    if job.model.lora:
        base = job.pretrained.address, job.pretrained.files.revision
        write_adapter(folder.adapter, job.pretrained, job.model, params, *base)
    write_model(folder.model, job.pretrained, job.model, params, start=job.pretrained)


def _checkpointed(state: State, accumulator: Accumulator) -> Trees:
    return state._asdict() | ({} if accumulator.carry is None else {"carry": accumulator.carry})
