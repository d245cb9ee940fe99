"""Whether a config fits a TPU slice, from the TPU compiler's account of the very programs that training runs."""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxrl.data.packing import Grid
from jaxrl.errors import UserError
from jaxrl.models.base import merge
from jaxrl.models.sharding import bytes_on_a_device, shard_count
from jaxrl.objectives.base import Microbatch
from jaxrl.training.config import Config
from jaxrl.training.config_file import load_config
from jaxrl.training.feed import placed
from jaxrl.training.feeds import make_feed
from jaxrl.training.hosts import leader_logger
from jaxrl.training.job import Job
from jaxrl.training.rollouts import RolloutFeed
from jaxrl.training.slices import Slice, larger_slices, parse_slice
from jaxrl.training.tpu_compiler import collectives, compile_program, slice_devices

logger = leader_logger(__name__)


@dataclass(frozen=True)
class Plan:
    """Bytes are for one chip."""

    tpu: str
    chips: int
    mesh: dict[str, int]
    microbatch_rows: int
    row_length: int
    remat: str
    parameters: int
    fits: bool
    peak_hbm_bytes: int
    hbm_limit_bytes: int
    hbm_bytes: dict[str, int]
    """The parts of the peak."""
    program_peak_bytes: dict[str, int]
    kv_cache_bytes: int
    """Part of the sampler's temporaries."""
    model_flops_per_step: int
    """For a batch of the longest examples."""
    collectives: dict[str, list[str]]
    advice: list[str]
    overrides: list[str]
    """What a search changed in the config. The rest of the plan describes the changed config."""


class Blueprint:
    """A run's programs and their arguments, with no weights and no data."""

    def __init__(self, config: Config, tpu: Slice) -> None:
        self.tpu, self.job = tpu, Job(config, slice_devices(tpu))
        job = self.job
        self.programs = job.programs(config.train.steps or 1000)
        rows, length = job.microbatch_rows, job.widest_row
        examples = [job.objective.largest_example(length)] * config.train.batch_size
        self.grid = Grid(rows, length, tuple(range(rows)), job.objective.tiles_per_row(None, length))
        self.batch = job.objective.collate(examples, self.grid)
        self.feed = make_feed(job, self.programs, self.grid)
        self.sampler = self.feed if isinstance(self.feed, RolloutFeed) else None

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
            placed(self.feed.abstract_rows(rows), programs.by_rows), placed(shared, programs.everywhere)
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

    def plan(self) -> Plan:
        job, resident, limit = self.job, self.resident(), self.tpu.chip.usable_hbm_bytes
        peaks, texts = {}, []
        for name, lowered, beside in self.lowered():
            logger.info(f"Compiling {name} for {self.tpu.name}.")
            compiled = compile_program(lowered)
            peaks[name] = compiled.peak_bytes + beside
            texts.append(compiled.text)
        peak = max(*peaks.values(), sum(resident.values()))
        tiles = self.batch.work.used_slots * self.grid.tiles // self.grid.length
        fits = peak <= limit and None not in texts
        return Plan(
            tpu=self.tpu.name,
            chips=self.tpu.chips,
            mesh=dict(job.mesh.shape),
            microbatch_rows=self.grid.rows,
            row_length=self.grid.length,
            remat=job.model.remat,
            parameters=job.model.parameter_count,
            fits=fits,
            peak_hbm_bytes=peak,
            hbm_limit_bytes=limit,
            hbm_bytes=resident | {"temporaries": peak - sum(resident.values())},
            program_peak_bytes=peaks,
            kv_cache_bytes=self.feed.cache_bytes,
            model_flops_per_step=job.objective.forward_passes
            * (self.batch.work.forward_flops + job.objective.tile_flops(tiles)),
            collectives=collectives("\n".join(filter(None, texts))),
            advice=[] if fits else list(self._advice(peak)),
            overrides=[],
        )

    def _advice(self, peak: int) -> Iterator[str]:
        job, config, resident, limit = self.job, self.job.config, self.resident(), self.tpu.chip.usable_hbm_bytes
        state = sum(resident.values())
        if job.mesh.shape["data"] > 1:
            yield "Split the weights over every chip: mesh.data=1 mesh.fsdp=-1."
        if state < limit:
            if job.model.remat != "full":
                yield "Keep less for the backward pass: train.remat=full."
            if (config.train.microbatch_size or 1) > 1 and not job.objective.needs_whole_batch:
                yield "Take fewer rows at once: train.microbatch_size=1."
            if self.sampler and self.sampler.rows > shard_count(job.mesh, "batch"):
                yield f"Shrink the KV cache of {gib(self.sampler.cache_bytes)}: objective.sampling_microbatch_size=1."
            if job.model.dtype == np.float32:
                yield "Compute in half the space: model.dtype=bfloat16."
            yield f"Narrow the rows, now {self.grid.length} tokens, with data.max_length or data.row_length."
        if (
            resident["reference"]
            and not job.model.lora
            and "precompute_ref_log_probs" in type(config.objective).model_fields
        ):
            yield f"Free the reference's {gib(resident['reference'])}: objective.precompute_ref_log_probs=true."
        if not job.model.lora and not config.model.from_scratch:
            yield "Train an adapter, with no optimiser state or reference for the rest: model.lora.rank=16."
        if config.optimizer.name == "adamw" and not job.model.lora:
            yield f"Free most of the optimiser's {gib(resident['optimizer'])}: optimizer.name=adafactor."
        # More chips split the state further, and leave the temporaries about as they are.
        for larger in larger_slices(self.tpu):
            if state * self.tpu.chips / larger.chips + min(peak - state, limit / 2) <= limit:
                yield f"Try a larger slice: --tpu {larger.name}."
                break


def plan(config: Config, tpu_name: str, *, fit: bool = False) -> Plan:
    """With `fit`, a config that does not fit is changed, in ways that never change the result, until it does."""
    tpu = parse_slice(tpu_name)
    blueprint = Blueprint(config, tpu)
    first = blueprint.plan()
    if first.fits or not fit:
        return first
    for overrides in _leaner_settings(blueprint):
        try:
            candidate = Blueprint(load_config(config, overrides), tpu)
        except UserError:
            continue
        if sum(candidate.resident().values()) < first.hbm_limit_bytes:
            logger.info(f"Trying {' '.join(overrides)}")
            if (found := candidate.plan()).fits:
                return replace(found, overrides=overrides)
    return replace(first, advice=["No microbatch size, rematerialisation or mesh is enough.", *first.advice])


def _leaner_settings(blueprint: Blueprint) -> Iterator[list[str]]:
    """Overrides that each add one saving to those before, starting with the savings that cost least speed."""
    job, chips, shape = blueprint.job, blueprint.tpu.chips, blueprint.job.mesh.shape
    sizes = {"train.microbatch_size": 1 if job.objective.needs_whole_batch else job.config.train.microbatch_size or 1}
    if blueprint.sampler:
        sizes["objective.sampling_microbatch_size"] = blueprint.sampler.rows // shard_count(job.mesh, "batch")

    def split(tensor: int) -> dict[str, Any]:
        return {"mesh.data": 1, "mesh.fsdp": chips // tensor, "mesh.tensor": tensor}

    savings: list[dict[str, Any]] = [
        {key: max(size >> halvings, 1) for key, size in sizes.items() if size > 1}
        for halvings in range(1, max(sizes.values()).bit_length())
    ]
    savings += [split(shape["tensor"])] if shape["data"] > 1 else []
    savings += [{"train.remat": "full"}] if job.model.remat != "full" else []
    savings += [split(n) for n in (2, 4, 8) if n > shape["tensor"] and chips % n == job.model.spec.kv_heads % n == 0]
    for settings in itertools.accumulate(savings, operator.or_):
        yield [f"{key}={value}" for key, value in settings.items()]


def gib(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"
