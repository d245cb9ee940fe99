"""A run as the compiler sees it: programs and the shapes of their arguments."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices.sharding import bytes_on_a_device, shard_count
from jaxrl.devices.slices import Slice
from jaxrl.devices.tpu_compiler import slice_devices
from jaxrl.models.base import merge
from jaxrl.objectives.base import REFERENCE
from jaxrl.training.config import Config
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job


def generates(program: str) -> bool:
    """Whether a KV cache is held while the program of that name runs."""
    return program.startswith(("sample", "generate"))


class Blueprint:
    """A run's programs and their arguments, with no weights."""

    def __init__(self, config: Config, tpu: Slice, datasets: Sequence[Dataset] = ()) -> None:
        """The programs are as large as `datasets` need, or with none as large as the config's limits allow."""
        self.tpu, self._datasets = tpu, datasets
        self.job = job = Job(config, slice_devices(tpu))
        self.programs = job.programs(config.train.steps or 1000)
        row_format = job.objective.format
        if datasets:
            self.shape = replace(job.whole_shape(*datasets), narrower=())
        else:
            rows, length = job.microbatch_rows, job.widest_row
            self.shape = MicrobatchShape(rows, length, tuple(range(rows)), row_format.tiles_per_row(None, length))
        examples = [row_format.largest_example(self.shape.length)] * config.train.batch_size
        self.batch = job.objective.collate(examples, self.shape)
        self.feed = job.objective.make_feed(job.mesh, self.shape, datasets)

    def with_overrides(self, overrides: Sequence[str]) -> "Blueprint":
        return Blueprint(load_config(self.job.config, overrides), self.tpu, self._datasets)

    @property
    def microbatch_size(self) -> int:
        """The rows that a chip takes at once, whether the config or the objective chose them."""
        return self.shape.rows // shard_count(self.job.mesh, "batch")

    @property
    def cache_bytes(self) -> int:
        """The keys and values that a chip holds while it generates."""
        return self.feed.kv_cache.bytes if self.feed.kv_cache else 0

    def resident(self) -> dict[str, int]:
        """The bytes that stay on a chip from step to step."""
        state, accumulator = self.programs.abstract_state, self.programs.abstract_accumulator
        frozen = self.programs.abstract_frozen
        parts = {
            "weights": (state.params, frozen.policy),
            "optimizer": state.optimizer,
            "gradients": (accumulator.loss, accumulator.grads),
            # A plan has this key even with no reference.
            REFERENCE: None,
            **frozen.auxiliary,
        }
        rarer = {
            "memory": bytes_on_a_device(accumulator.carry),
            "images": self.feed.held_bytes,
            "reward_model": self.feed.model_bytes,
        }
        sizes = {name: bytes_on_a_device(tree) for name, tree in parts.items()}
        return sizes | {name: size for name, size in rarer.items() if size}

    def lowered(self) -> Iterator[tuple[str, jax.stages.Lowered, int]]:
        """Each program, with the bytes that lie on the chip while it runs but are not among its arguments."""
        programs, resident = self.programs, self.resident()
        state, accumulator, frozen = programs.abstract_state, programs.abstract_accumulator, programs.abstract_frozen
        rows, shared = self.batch.microbatches[0]
        microbatch = programs.abstract_microbatch(self.feed.abstract_rows(rows), shared)
        weights = {name: np.float32(weight) for name, weight in self.batch.weights.items()}

        number, held = np.zeros(2, np.uint32), self.feed.held_bytes + self.feed.model_bytes
        for name, program in programs.passes.programs.items():
            arguments = programs.passes.arguments(name, accumulator, state, frozen, microbatch)
            yield name, program.lower(*arguments), resident["optimizer"] + resident["gradients"] + held
        yield "accumulate", programs.accumulate.lower(accumulator, state, frozen, microbatch, weights, number), held
        if programs.sums_by_replica:
            yield "exchange", programs.exchange.lower(accumulator), sum(resident.values()) - resident["gradients"]
        yield "update", programs.update.lower(state, accumulator, np.int32(0)), bytes_on_a_device(frozen) + held
        for name, lowered, beside in self.feed.lowered(merge(state.params, frozen.policy)):
            yield name, lowered, sum(resident.values()) - resident["weights"] + beside
        if self.feed.evaluates_loss and (self.job.config.data.eval or self.job.config.data.eval_fraction):
            lowered = programs.evaluate.lower(accumulator.carry, state.params, frozen, microbatch, number[0])
            yield "evaluate", lowered, resident["optimizer"] + resident["gradients"] + held
        # Scores are precomputed before the rest is loaded, from the arrays that collating gives.
        unscored = microbatch._replace(shared={name: microbatch.shared[name] for name in shared})
        for name, program in programs.precompute.items():
            yield name, program.lower(programs.abstract_scorer(name), unscored), 0
