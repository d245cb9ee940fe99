"""Taking a run's steps: its weights, its place in the data, and what a checkpoint keeps of them."""

import itertools
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np
from etils import epath

from jaxrl.data.batching.order import prefetched, spare_examples
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices import stopping
from jaxrl.devices.hosts import leader_logger
from jaxrl.devices.slices import chip_of
from jaxrl.models.base import Params, merge
from jaxrl.objectives.batches import Batch
from jaxrl.objectives.feed import Feed, Pending
from jaxrl.runs.checkpoints import Checkpoint, Trees, restore_newest
from jaxrl.training.continuing.course import Course
from jaxrl.training.job import Job
from jaxrl.training.metrics import Meter
from jaxrl.training.step import Accumulator, FrozenParams, Programs, State

logger = leader_logger(__name__)

SerialiseRollout = Callable[[], bytes] | None


class Stepper:
    """Every host makes the same calls."""

    def __init__(
        self,
        job: Job,
        course: Course,
        programs: Programs,
        shape: MicrobatchShape,
        frozen: FrozenParams,
        checkpoints: epath.Path,
    ) -> None:
        """Restores a fork's source or the newest of `checkpoints`. With neither, it loads the starting weights."""
        self._course, self._programs, self._shape, self._seed = course, programs, shape, job.config.train.seed
        self.frozen = frozen
        abstract, fork = _checkpointed(programs.abstract_state, programs.abstract_accumulator), course.fork
        restored = fork.restore(abstract) if fork else restore_newest(checkpoints, abstract, set_aside=True)
        if restored is None:
            self.step, tokens, rollout = 0, 0, None
            params = job.load_starting_weights(programs.abstract_state.params)
            self.state = State(params, programs.start_optimizer(params))
        else:
            self.step, tokens, rollout = restored.step, restored.tokens, restored.rollout
            self.state = State(restored.trees["params"], restored.trees["optimizer"])
            if not fork:
                logger.info(f"Resuming from step {self.step}.")
        self._accumulator: Accumulator = programs.start_accumulator()
        if restored and "carry" in restored.trees:
            self._accumulator = self._accumulator._replace(carry=restored.trees["carry"])
        self._resumed_rollout = rollout
        self._rollout: SerialiseRollout = (lambda: rollout) if rollout else None
        """Gives the rollout that the next step still trains on, if there is one."""

        chip = chip_of(job.mesh.devices.flat[0].device_kind)
        peak_flops = chip.peak_flops * job.mesh.size if chip else None
        self.meter = Meter(job.objective, tokens, peak_flops, min(job.config.train.max_nonfinite_steps, course.steps))
        self.samples: Sequence[dict[str, Any]] = ()
        """What the last step sampled, as lines of `completions.jsonl`."""
        self._latest: Checkpoint | None = None
        self._is_compiled = False

    @property
    def policy(self) -> Params:
        return merge(self.state.params, self.frozen.policy)

    def batches(self, feed: Feed, train: Dataset) -> Generator[tuple[Batch[object], SerialiseRollout], None, None]:
        """The batch of each remaining step. A rollout uses the weights as they are when it is asked for."""
        course, examples = self._course, train.examples
        steps_per_rollout = course.objective.steps_per_rollout
        first = self.step // steps_per_rollout

        def prepare(number: int) -> Pending:
            indices = course.batches_of(number)
            batches = [[examples[index] for index in batch] for batch in indices]
            spares = spare_examples(len(examples), itertools.chain(*indices), self._seed, number)
            stored = self._resumed_rollout if number == first else None
            return feed.prepare_steps(batches, number, (examples[index] for index in spares), stored)

        with prefetched(prepare, range(first, math.ceil(course.steps / steps_per_rollout))) as prepared:
            while pending := stopping.anywhere(lambda: next(prepared, None)):
                if feed.samples:
                    self.checkpoint()
                batches, serialise = pending(self.policy, course.progress(self.step))
                for batch in batches[self.step % steps_per_rollout :]:
                    yield batch, serialise

    def take_step(self, batch: Batch[object], rollout: SerialiseRollout) -> None:
        """Queues a step on an item of `batches`."""
        programs, number = self._programs, np.int32(self.step)
        stopping.compile_once(programs.update, self.state, self._accumulator, number)
        if batch.microbatches and not self._is_compiled:
            programs.compile_ahead(self._accumulator, self.state, self.frozen, batch, self._shape)
            self._is_compiled = True
        accumulator, losses = programs.add_batch(self._accumulator, self.state, self.frozen, batch, self.step)
        self.state, self._accumulator, result = programs.update(self.state, accumulator, number)
        self.step += 1
        self._rollout = rollout if self.step % self._course.objective.steps_per_rollout else None
        self.samples = batch.samples
        self.meter.add(self.step, result, losses, batch)

    def checkpoint(self) -> Checkpoint:
        """The last finished step. Made ahead of a long program, it can be saved while that one runs."""
        if self._latest is None or self._latest.step != self.step:
            trees = _checkpointed(self.state, self._accumulator)
            self._latest = Checkpoint(self.step, trees, self.meter.tokens, self._rollout)
        return self._latest

    def release_gradient(self) -> None:
        """Frees its memory. No step can follow."""
        self._accumulator = self._accumulator._replace(grads={})

    def release_auxiliary_models(self) -> None:
        """Frees their memory. No step and no evaluation can follow."""
        self.frozen = self.frozen._replace(auxiliary={})


def _checkpointed(state: State, accumulator: Accumulator) -> Trees:
    return state._asdict() | ({} if accumulator.carry is None else {"carry": accumulator.carry})
