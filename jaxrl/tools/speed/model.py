"""The training programs and the sampler, timed on one set of random weights."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl.collate.rows import Packed, decoder_rows
from jaxrl.data.batching.packing import MicrobatchShape, fill_rows
from jaxrl.data.example import Example
from jaxrl.devices.placement import local_rows, on_devices, shardings_of
from jaxrl.errors import RunError
from jaxrl.inference.completions import Sampling
from jaxrl.inference.engine.engine import SamplingEngine, traced_programs
from jaxrl.inference.engine.programs import EnginePrograms, PromptRows
from jaxrl.inference.engine.scheduler import Hooks, Request, Scheduler
from jaxrl.inference.engine.shape import engine_shape
from jaxrl.inference.rows import prompt_rows
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.batches import Batch
from jaxrl.ops.masking import IGNORE
from jaxrl.tools.speed.timing import median_seconds, peak_memory
from jaxrl.tools.speed.workload import EXAMPLES_IN_A_ROW, Workload
from jaxrl.training.job import Job
from jaxrl.training.step import FrozenParams, State


class Throughput(NamedTuple):
    seconds: float
    tokens: int
    flops: int
    peak_bytes: int


class Rounding(NamedTuple):
    """The distance between a token's log-probability in bfloat16 and in float32."""

    mean: float
    largest: float


class RandomModel:
    """Every host makes one, and calls its methods in the same order."""

    def __init__(self, workload: Workload, folder: Path, devices: Sequence[jax.Device]) -> None:
        self.workload = workload
        self.jobs = {name: Job(workload.config(name, folder, devices), devices) for name in ("sft", "dpo")}
        self.programs = {name: job.programs(steps=1) for name, job in self.jobs.items()}
        job = self.jobs["sft"]
        assert isinstance(job.model, LanguageModel)
        self.model = job.model
        self.mesh = job.mesh
        self.shape = MicrobatchShape(
            job.microbatch_rows, workload.row_length, local_rows(job.mesh, job.microbatch_rows)
        )
        length, prompts = workload.new_tokens, self.shape.rows * workload.prompts
        shape = engine_shape(
            self.model, self.mesh, prompts=prompts, prompt_width=length, group=workload.completions, new_tokens=length
        )
        # With no stop token, every completion runs to its limit.
        self._engine = EnginePrograms(self.model, self.mesh, shape, Sampling(length), stop_ids=())
        self._compiled: dict[str, Future[jax.stages.Compiled]] = {}

    def traced(self) -> Iterator[tuple[str, jax.stages.Traced]]:
        """Each large program, by name. This allocates nothing."""
        for name, programs in self.programs.items():
            batch = self._batch(name)
            rows, shared = batch.microbatches[0]
            microbatch = programs.abstract_microbatch(self._abstract_rows(rows), shared)
            weights = {term: np.float32(weight) for term, weight in batch.weights.items()}
            state, accumulator = programs.abstract_state, programs.abstract_accumulator
            arguments = accumulator, state, programs.abstract_frozen, microbatch, weights, np.zeros(2, np.uint32)
            yield f"{name} accumulate", programs.accumulate.trace(*arguments)
            yield f"{name} update", programs.update.trace(state, accumulator, np.int32(0))
        jit = partial(self.model.jit, mesh=self.mesh, out_shardings=programs.everywhere)
        for name, traced, _ in traced_programs(self._engine, state.params, self._abstract_rows(self._prompts())):
            yield name, traced
        yield "compare", jit(self._compare_dtypes).trace(state.params, self._abstract_rows(self._short_rows()))

    def compile(self) -> None:
        """All programs at once, since each may take minutes. One that fails raises its error when it is needed."""
        with ThreadPoolExecutor() as pool:
            for name, traced in self.traced():
                self._compiled[name] = pool.submit(traced.lower().compile)

    @cached_property
    def params(self) -> Params:
        return self.jobs["sft"].load_starting_weights(self.programs["sft"].abstract_state.params)

    def measure_rounding(self) -> Rounding:
        rows = on_devices(self._short_rows(), self.programs["sft"].by_rows)
        mean, largest = jax.device_get(self._compiled["compare"].result()(self.params, rows))
        _require_finite([mean, largest], "log-probabilities")
        return Rounding(float(mean), float(largest))

    def time_decoding(self) -> Throughput:
        programs, params, length = self._engine, self.params, self.workload.new_tokens
        for name in ("prefill", "store", "decode"):
            setattr(programs, name, self._compiled[name].result())
        rows = on_devices(self._prompts(), self.programs["sft"].by_rows)
        count, group = programs.shape.prefill_rows, programs.shape.group
        keys = np.random.default_rng(0).integers(2**32, size=(count, group, 2), dtype=np.uint32)
        requests = [Request(number, length, range(group), keys[number]) for number in range(count)]
        drawn = []

        def decode() -> None:
            drawn.append(Scheduler(SamplingEngine(programs, params), requests, lambda _: rows, Hooks()).run())

        seconds = median_seconds(decode)
        _require_finite(drawn[-1].logps, "sampled log-probabilities")
        tokens = int(drawn[-1].lengths.sum())
        attended = count * length * length // 2 + tokens * (length + length // 2)
        flops = self.model.forward_flops(count * length + tokens, tokens, attended)
        return Throughput(seconds, tokens, flops, peak_memory())

    def time_step(self, name: str) -> Throughput:
        """Whole steps of `sft` or `dpo`, from the batch's arrays on the host to the updated weights."""
        programs, batch = self.programs[name], self._batch(name)
        programs.accumulate = self._compiled[f"{name} accumulate"].result()
        programs.update = self._compiled[f"{name} update"].result()
        frozen = FrozenParams({}, {name: self._cast_copy(x) for name, x in programs.abstract_frozen.auxiliary.items()})
        state = State(self.params, programs.start_optimizer(self.params))
        accumulator = programs.start_accumulator()
        updates = []
        # The update consumes the weights, so after a failure the next part has to draw new ones.
        del self.params

        def step() -> State:
            nonlocal state, accumulator
            accumulator, _ = programs.add_batch(accumulator, state, frozen, batch)
            state, accumulator, update = programs.update(state, accumulator, np.int32(0))
            updates.append(update)
            return state

        seconds = median_seconds(step)
        self.params = state.params
        _require_finite(jax.device_get(updates), f"{name.upper()} losses or gradients")
        flops = programs.objective.training_flops(batch.stats)
        return Throughput(seconds, batch.stats.tokens, flops, peak_memory())

    def _batch(self, name: str) -> Batch[object]:
        """Full rows. A prompt is a quarter of an SFT example and half of a pair."""
        quarter = self.workload.row_length // EXAMPLES_IN_A_ROW // 4
        lengths = {"sft": (quarter, 3 * quarter), "dpo": (2 * quarter, quarter, quarter)}[name]
        objective = self.jobs[name].objective
        return objective.collate(self._random_examples(objective.setup.batch_size, *lengths), self.shape)

    def _short_rows(self) -> Packed:
        """This host's share of one row for each device, short enough that float32 adds little to the peak."""
        length = self.workload.row_length // 4
        examples = self._random_examples(self.shape.rows, 1, length - 1)
        return fill_rows(examples, [[row] for row in self.shape.local_rows], length)

    def _prompts(self) -> PromptRows:
        """This host's prompts."""
        count, length = self.shape.rows * self.workload.prompts, self.workload.new_tokens
        return prompt_rows(self._random_examples(count, length), local_rows(self.mesh, count), length, None, tiles=0)

    def _abstract_rows(self, own_rows: Any) -> Any:
        """The shapes of all hosts' rows together."""

        def describe(x: np.ndarray) -> jax.ShapeDtypeStruct:
            rows = len(x) * self.shape.rows // len(self.shape.local_rows)
            return jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype, sharding=self.programs["sft"].by_rows)

        return jax.tree.map(describe, own_rows)

    def _random_examples(self, count: int, prompt: int, *answers: int) -> list[Example]:
        rng = np.random.default_rng(0)

        def ids(length: int) -> Int[np.ndarray, " length"]:
            return rng.integers(self.workload.vocabulary, size=length, dtype=np.int32)

        return [Example(ids(prompt), tuple(map(ids, answers)), np.ones(sum(answers), bool)) for _ in range(count)]

    def _cast_copy(self, abstract: Params) -> Params:
        """The weights in the compute type, as a reference holds them."""

        def cast_copy(params: Params) -> Params:
            return jax.tree.map(lambda weight: jnp.array(weight, self.model.dtype, copy=True), params)

        return jax.jit(cast_copy, out_shardings=shardings_of(abstract))(self.params)

    def _compare_dtypes(self, params: Params, packed: Packed) -> tuple[Float[Array, ""], Float[Array, ""]]:
        rows = decoder_rows(packed)
        with jax.default_matmul_precision("highest"):
            exact = replace(self.model, dtype=jnp.dtype("float32")).score(params, rows).logps
        with jax.default_matmul_precision(None):
            rounded = replace(self.model, dtype=jnp.dtype("bfloat16")).score(params, rows).logps
        distances, scored = jnp.abs(rounded - exact), rows.targets != IGNORE
        return distances.mean(where=scored), distances.max(where=scored, initial=0.0)


def _require_finite(values: Any, name: str) -> None:
    if not np.isfinite(values).all():
        raise RunError(f"the {name} are not finite")
