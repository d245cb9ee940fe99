"""The one training loop."""

import math
import os
import time
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from typing import Any

import jax
import numpy as np
from etils import epath

from jaxrl.data.batching.order import prefetched
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_leader, is_leader, leader_logger, require_agreement, run_on_all_hosts
from jaxrl.devices.progress import progress_bar
from jaxrl.devices.runtime import compiling_into
from jaxrl.devices.slices import chip_of
from jaxrl.errors import Stopped, UserError
from jaxrl.hub.export import write_adapter, write_model
from jaxrl.hub.new_tokens import untrained_token_warnings
from jaxrl.hub.weights.digests import identify_weights
from jaxrl.models.base import Params, merge
from jaxrl.models.undivided import sharding_warnings
from jaxrl.objectives.base import Batch
from jaxrl.objectives.feed import Pending
from jaxrl.objectives.on_policy import TrainerState
from jaxrl.runs.checkpoints import Checkpoint, Trees, restore_newest
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.log import Log
from jaxrl.runs.saver import Saver
from jaxrl.storage import is_remote
from jaxrl.tools.pages.report import RunReport
from jaxrl.training.config import flatten, resume_settings
from jaxrl.training.evaluation import score_dataset
from jaxrl.training.feeds import make_feed
from jaxrl.training.job import Job
from jaxrl.training.metrics import Meter
from jaxrl.training.profiler import Profiler
from jaxrl.training.reference import load_fixed
from jaxrl.training.step import Accumulator, State

logger = leader_logger(__name__)

Record = Callable[[], bytes] | None

_SECONDS_FOR_THE_LOG, _SECONDS_FOR_THE_LOG_AFTER_A_SIGNAL = 120.0, 10.0


class Run:
    def __init__(self, job: Job, folder: RunFolder, datasets: dict[str, Dataset]) -> None:
        """Makes every check that needs no weights."""
        self.job, self.folder, self.datasets, self.settings = job, folder, datasets, job.config.train
        self.order, self.updates = job.order(datasets["train"]), job.objective.updates_per_batch
        self.steps = job.steps(self.order)
        self.programs = job.programs(self.steps)
        self.grid = job.grid(self.programs, *datasets.values())
        self.feed = make_feed(job, self.programs, self.grid, *datasets.values())
        if self.settings.eval_every and "eval" not in datasets:
            raise UserError("train.eval_every is set, but there is nothing to evaluate. Set data.eval.")
        if (window := self.settings.profile_steps) and window[0] > self.steps:
            raise UserError(f"train.profile_steps starts after the last step. Start it at {self.steps} or before.")
        if job.config.optimizer.warmup_steps >= self.steps:
            logger.warning(f"optimizer.warmup_steps covers all {self.steps} steps, so the rate never reaches its peak.")
        identify_weights(job.pretrained, os.fspath(self._cache) if self._cache else self.settings.cache_dir)
        require_agreement(self._facts)
        self.log: Log | None = None
        self._latest: Checkpoint | None = None
        self._record: Record = None
        self._resumed_rollout: bytes | None = None

    def _facts(self) -> dict[str, Any]:
        config, pretrained = self.job.config, self.job.pretrained
        shared = flatten(config.model_dump(mode="json", include={"objective", "train", "mesh"}))
        del shared["train.cache_dir"]
        digests = {f"the {split} data": dataset.digest for split, dataset in self.datasets.items()}
        model = {"the model": [pretrained.digest, *pretrained.stop_ids], "the row length": self.grid.length}
        return resume_settings(config) | shared | digests | model

    def complete(self) -> None:
        """Loads or restores the weights, takes the remaining steps, and exports the model."""
        with compiling_into(self._cache) if self._cache else nullcontext():
            stopping.anywhere(self._start)
            self._train()
            stopping.anywhere(lambda: write_results(self.job, self.folder, self.state.params))
        from_leader(self.folder.set_finished)

    @property
    def _cache(self) -> epath.Path | None:
        """Only process 0 writes compiled programs, and a preempted VM loses its disk, so such runs keep their own."""
        is_shared = is_remote(self.folder.path) or jax.process_count() > 1
        return self.folder.cache if is_shared and not self.settings.cache_dir else None

    def _start(self) -> None:
        job, programs = self.job, self.programs
        for dataset in self.datasets.values():
            for line in dataset.report.summary():
                logger.info(line)
        adapter = job.pretrained.adapter
        warnings = [*job.model.warnings, *sharding_warnings(job.model, job.mesh)]
        warnings += adapter.warnings(job.model.naming) if adapter else ()
        warnings += from_leader(lambda: list(untrained_token_warnings(job.pretrained, job.model)))
        for warning in warnings:
            logger.warning(warning)
        # First, so that a reference that is only needed for scoring is gone before the optimiser arrives.
        self.fixed, scored = load_fixed(job, programs, self.grid, list(self.datasets.values()), self._cache)
        self.datasets = dict(zip(self.datasets, scored, strict=True))

        abstract = _checkpointed(programs.abstract_state, programs.abstract_accumulator)
        if restored := restore_newest(self.folder.checkpoints, abstract, set_aside=True):
            logger.info(f"Resuming from step {restored.step}.")
            self.step, trees, tokens, self._resumed_rollout = restored
            self.state = State(trees["params"], trees["optimizer"])
            self.accumulator = programs.start_accumulator()._replace(carry=trees.get("carry"))
        else:
            params = job.load_starting_weights(programs.abstract_state.params)
            self.state, self.step, tokens = State(params, programs.start_optimizer(params)), 0, 0
            self.accumulator = programs.start_accumulator()
        chip = chip_of(job.mesh.devices.flat[0].device_kind)
        peak_flops = chip.peak_flops * job.mesh.size if chip else None
        self.meter = Meter(job.objective, tokens, peak_flops, min(self.settings.max_nonfinite_steps, self.steps))
        self.report = RunReport(self.folder.path, job, programs, self.grid, self.datasets, self.steps)
        self.log = run_on_all_hosts(lambda: Log(self.folder.path, self.step) if is_leader() else None)
        self.saver = Saver(self.folder.checkpoints, self.step, self.settings.keep_checkpoints, self.settings.save_every)
        logger.info(
            f"{job.config.objective.name.upper()} on {self.order.examples} examples for {self.steps} steps. "
            f"A microbatch is {self.grid.rows} x {self.grid.length} tokens, on the mesh {dict(job.mesh.shape)}."
        )

    def _train(self) -> None:
        profiler = Profiler(self.folder.path / "tensorboard", self.settings.profile_steps)
        with (
            progress_bar("Training", self.steps, self.step) as self.show,
            closing(profiler),
            closing(self._batches()) as batches,
            stopping.finishing_with(self._finish),
        ):
            # The run may have stopped, or failed, in the evaluation of the step that it resumes from.
            if self._evaluation_is_due and from_leader(lambda: self.log and "eval/loss" not in self.log.last):
                self._evaluate()
            self._saved_at = time.monotonic()
            self.meter.restart_clock()
            while self.step < self.steps:
                profiler.reach(self.step + 1, self.state)
                self._take_step(*next(batches))
                self._after_step()

    def _batches(self) -> Generator[tuple[Batch, Record], None, None]:
        """The batch of each remaining step. A rollout uses the weights as they are when it is asked for."""
        first = self.step // self.updates

        def prepare(number: int) -> Pending:
            examples = [self.datasets["train"].examples[index] for index in self.order[number]]
            record = self._resumed_rollout if number == first else None
            return self.feed.prepare(examples, number, training=True, record=record)

        with prefetched(prepare, range(first, math.ceil(self.steps / self.updates))) as prepared:
            while pending := stopping.anywhere(lambda: next(prepared, None)):
                if self.feed.samples:
                    self._checkpoint()
                batches, record = pending(merge(self.state.params, self.fixed.frozen), self._progress)
                for batch in batches[self.step % self.updates :]:
                    yield batch, record

    def _take_step(self, batch: Batch, record: Record) -> None:
        programs, number = self.programs, np.int32(self.step)
        stopping.compile_once(programs.update, self.state, self.accumulator, number)
        accumulator, losses = programs.add_batch(self.accumulator, self.state, self.fixed, batch, self.step)
        self.state, self.accumulator, update = programs.update(self.state, accumulator, number)
        self.step += 1
        self._record = record if self.step % self.updates else None
        self._samples = batch.rollout.samples if batch.rollout else []
        self.meter.add(self.step, update, losses, batch)

    def _after_step(self) -> None:
        """Logs, saves and evaluates as is due, in that order, since an evaluation can take long."""
        saving = from_leader(self._is_time_to_save) or self._is_due(self.settings.save_every)
        # A saved step is logged too, so that the log of a resumed run has no gap.
        if not (saving or self._evaluation_is_due or self._is_due(self.settings.log_every)):
            return
        self._log_steps()
        if self.meter.divergence:
            raise self.meter.divergence
        from_leader(self.folder.require_lock)
        if saving or self.saver.has_failed():
            self.saver.save(self._checkpoint())
            self._saved_at = time.monotonic()
            if self.log:
                self.report.write(self.step, self.log)
                self.log.upload()
        if self._evaluation_is_due:
            self._evaluate()
        self.meter.restart_clock()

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
            from_leader(lambda: self._close_log(is_held, in_a_hurry=isinstance(error, Stopped)))
        if isinstance(error, Stopped):
            saved = f"with step {self.saver.whole_step} saved" if self.saver.whole_step else "before the first step"
            logger.info(f"Stopped, {saved}. The same command resumes the run.")
        elif error and self.saver.whole_step == self.step > 0:
            error.add_note(f"Step {self.step} is saved, and the same command resumes from it.")

    def _save_last_step(self) -> None:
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
        self.report.write(self.step, self.log)
        self.log.close(_SECONDS_FOR_THE_LOG_AFTER_A_SIGNAL if in_a_hurry else _SECONDS_FOR_THE_LOG)

    def _checkpoint(self) -> Checkpoint:
        """The last finished step. Made ahead of a long program, it can be saved while that one runs."""
        if self._latest is None or self._latest.step != self.step:
            trees = _checkpointed(self.state, self.accumulator)
            self._latest = Checkpoint(self.step, trees, self.meter.tokens, self._record)
        return self._latest

    @property
    def _progress(self) -> TrainerState:
        return TrainerState(self.step, self.steps, self.step / self.updates / self.order.steps_per_epoch)

    def _is_due(self, every: int | None) -> bool:
        return self.step >= self.steps or (every is not None and self.step % every == 0)

    @property
    def _evaluation_is_due(self) -> bool:
        return "eval" in self.datasets and self.step > 0 and self._is_due(self.settings.eval_every)

    def _is_time_to_save(self) -> bool:
        minutes = self.settings.save_every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def _log_steps(self) -> None:
        """Waits for the steps since the last line of metrics, if there are any, and writes theirs."""
        if not self.meter.has_steps:
            return
        metrics = self.meter.read() | {"epoch": self._progress.epoch}
        if self.log:
            self.log.write(self.step, metrics, self._samples)
        self.show(self.step, " ".join(f"{name} {metrics[name]:.4f}" for name in ("loss", "reward") if name in metrics))

    def _evaluate(self) -> None:
        self._checkpoint()
        dataset, params = self.datasets["eval"], self.state.params
        metrics, lines = score_dataset(self.programs, self.feed, dataset, params, self.fixed, self._progress)
        if self.log:
            if self.feed.predicts:
                self.log.write_predictions(lines)
            self.log.write(self.step, {f"eval/{name}": value for name, value in metrics.items()})


def write_results(job: Job, folder: RunFolder, params: Params) -> None:
    """Exports the trained weights to the run's `model/`, and under LoRA to its `adapter/`."""
    if job.model.lora:
        base = job.pretrained.address, job.pretrained.files.revision
        write_adapter(folder.adapter, job.pretrained, job.model, params, *base)
    write_model(folder.model, job.pretrained, job.model, params, start=job.pretrained)


def _checkpointed(state: State, accumulator: Accumulator) -> Trees:
    return state._asdict() | ({} if accumulator.carry is None else {"carry": accumulator.carry})
