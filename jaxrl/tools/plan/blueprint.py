"""A run as the compiler sees it: programs and the shapes of their arguments."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.devices.placement import abstract_like
from jaxrl.devices.sharding import bytes_on_a_device, shard_count
from jaxrl.devices.slices import Slice
from jaxrl.devices.tpu_compiler import slice_devices
from jaxrl.models.base import merge
from jaxrl.objectives.base import Microbatch
from jaxrl.objectives.grpo.feed import RolloutFeed
from jaxrl.training.config import Config
from jaxrl.training.feeds import make_feed
from jaxrl.training.job import Job

GENERATING = ("sample", "generate")
"""The programs that hold a KV cache."""


class Blueprint:
    """A run's programs and their arguments, with no weights and no data."""

    def __init__(self, config: Config, tpu: Slice) -> None:
        self.tpu, self.job = tpu, Job(config, slice_devices(tpu))
        job = self.job
        self.programs = job.programs(config.train.steps or 1000)
        rows, length = job.microbatch_rows, job.widest_row
        examples = [job.objective.largest_example(length)] * config.train.batch_size
        self.grid = MicrobatchShape(rows, length, tuple(range(rows)), job.objective.tiles_per_row(None, length))
        self.batch = job.objective.collate(examples, self.grid)
        self.feed = make_feed(job, self.programs, self.grid)
        self.sampler = self.feed if isinstance(self.feed, RolloutFeed) else None

    @property
    def microbatch_size(self) -> int:
        """The rows that a chip takes at once, whether the config or the objective chose them."""
        return self.grid.rows // shard_count(self.job.mesh, "batch")

    @property
    def prompts_at_once(self) -> int:
        """The prompts that a chip samples together; 0 with no sampler."""
        return self.sampler.rows // shard_count(self.job.mesh, "batch") if self.sampler else 0

    def resident(self) -> dict[str, int]:
        """What stays on a chip from step to step."""
        state, accumulator = self.programs.abstract_state, self.programs.abstract_accumulator
        frozen, reference = self.programs.abstract_fixed
        parts = {
            "weights": (state.params, frozen),
            "optimizer": state.optimizer,
            "gradients": (accumulator.loss, accumulator.grads),
            "reference": reference,
        }
        held = {"memory": bytes_on_a_device(accumulator.carry), "images": self.feed.held_bytes}
        return {name: bytes_on_a_device(tree) for name, tree in parts.items()} | {k: x for k, x in held.items() if x}

    def lowered(self) -> Iterator[tuple[str, jax.stages.Lowered, int]]:
        """Each program, with the bytes that lie on the chip while it runs but are not among its arguments."""
        programs, resident = self.programs, self.resident()
        state, accumulator, fixed = programs.abstract_state, programs.abstract_accumulator, programs.abstract_fixed
        rows, shared = self.batch.microbatches[0]
        microbatch = Microbatch(
            abstract_like(self.feed.abstract_rows(rows), programs.by_rows), abstract_like(shared, programs.everywhere)
        )
        weights = {name: np.float32(weight) for name, weight in self.batch.weights.items()}

        number, held = np.zeros(2, np.uint32), self.feed.held_bytes
        yield "accumulate", programs.accumulate.lower(accumulator, state, fixed, microbatch, weights, number), held
        yield "update", programs.update.lower(state, accumulator, np.int32(0)), bytes_on_a_device(fixed) + held
        beside = resident["optimizer"] + resident["gradients"] + held
        for name, lowered in self.feed.lowered(merge(state.params, fixed.frozen)):
            yield name, lowered, beside + resident["reference"] + resident.get("memory", 0)
        if self.job.config.data.eval or self.job.config.data.eval_fraction:
            lowered = programs.evaluate.lower(accumulator.carry, state.params, fixed, microbatch, number[0])
            yield "evaluate", lowered, beside
        if self.job.objective.reference == "precomputed":
            reference = merge(programs.abstract_reference, fixed.frozen)
            yield "reference", programs.answer_logps.lower(reference, microbatch), 0
