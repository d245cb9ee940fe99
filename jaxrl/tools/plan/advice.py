"""What to change in a config that does not fit a slice's chips."""

import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxrl.devices.slices import gib, larger_slices
from jaxrl.objectives.feed import KVCache
from jaxrl.tools.plan.blueprint import Blueprint, generates


def advise(blueprint: Blueprint, peaks: Mapping[str, int]) -> Iterator[str]:
    """Changes that shrink the programs that are too large, given the peak of each."""
    limit, state = blueprint.tpu.chip.usable_hbm_bytes, sum(blueprint.resident().values())
    peak = max(*peaks.values(), state)
    # The compiler may refuse a program whose peak it puts just below the limit.
    too_large = {name for name, size in peaks.items() if size > limit or size == peak}
    if blueprint.job.mesh.shape["data"] > 1:
        yield "Split the weights over every chip: mesh.data=1 mesh.fsdp=-1."
    generating = set(filter(generates, too_large))
    if (cache := blueprint.feed.kv_cache) and generating:
        yield from _shrink_the_cache(blueprint, cache, max(peaks[name] for name in generating) - limit)
    if state < limit:
        if too_large - generating:
            yield from _shrink_the_step(blueprint)
        if blueprint.job.model.dtype == np.float32:
            yield "Compute in half the space: model.dtype=bfloat16."
    yield from _shrink_the_state(blueprint, peak)


def _shrink_the_cache(blueprint: Blueprint, cache: KVCache, excess: int) -> Iterator[str]:
    if cache.tokens_key is None:
        if blueprint.microbatch_size > 1:
            yield f"Shrink the KV cache of {gib(cache.bytes)}, which follows the microbatch: train.microbatch_size=1."
        yield cache.advice
        return
    # By a quarter more than is needed, since the compiler rounds.
    kept = min(1 - 1.25 * excess / cache.bytes, 0.75)
    if kept > 0:
        setting = f"{cache.tokens_key}={int(kept * cache.tokens)}"
        yield f"Shrink the KV cache from {gib(cache.bytes)} to {gib(int(kept * cache.bytes))}: {setting}."
    if cache.prompts > 1:
        yield f"Sample for fewer prompts at once, with a smaller KV cache: {cache.prompts_key}=1."
    yield cache.advice


def _shrink_the_step(blueprint: Blueprint) -> Iterator[str]:
    job = blueprint.job
    if leaner := [f"train.remat={remat}" for remat in _leaner_remats(blueprint)]:
        yield f"Keep less for the backward pass: {', or least with '.join(leaner)}."
    if blueprint.microbatch_size > 1 and not job.config.objective.needs_whole_batch:
        yield "Take fewer rows at once: train.microbatch_size=1."
    yield f"Narrow the rows, now {blueprint.shape.length} tokens, with {' or '.join(job.objective.format.length_keys)}."


def _shrink_the_state(blueprint: Blueprint, peak: int) -> Iterator[str]:
    config, tpu, resident = blueprint.job.config, blueprint.tpu, blueprint.resident()
    if not blueprint.job.model.lora:
        for name, auxiliary in blueprint.programs.auxiliary.items():
            if auxiliary.freed_by and not auxiliary.precompute:
                yield f"Free the {name}'s {gib(resident[name])}: {auxiliary.freed_by}."
        if not config.model.from_scratch:
            yield "Train an adapter, with no optimiser state or reference for the rest: model.lora.rank=16."
        if config.optimizer.name == "adamw":
            yield f"Free most of the optimiser's {gib(resident['optimizer'])}: optimizer.name=adafactor."
    # More chips split the state further, and leave the temporaries about as they are.
    state, limit = sum(resident.values()), tpu.chip.usable_hbm_bytes
    temporaries = min(peak - state, limit / 2)
    for larger in larger_slices(tpu):
        if state * tpu.chips / larger.chips + temporaries <= limit:
            yield f"Try a larger slice: --tpu {larger.name}."
            break


def leaner_settings(blueprint: Blueprint) -> Iterator[list[str]]:
    """Overrides that each add one saving to those before, starting with the savings that cost least speed."""
    job, shape = blueprint.job, blueprint.job.mesh.shape
    sizes = {}
    may_take_several = max(blueprint.microbatch_size, job.objective.format.default_microbatch_size) > 1
    if may_take_several and not job.config.objective.needs_whole_batch:
        sizes["train.microbatch_size"] = blueprint.microbatch_size
    if (cache := blueprint.feed.kv_cache) and cache.prompts_key:
        sizes[cache.prompts_key] = cache.prompts

    def split(tensor: int) -> dict[str, Any]:
        return {"mesh.data": 1, "mesh.fsdp": blueprint.tpu.chips // tensor, "mesh.tensor": tensor}

    savings: list[dict[str, Any]] = [
        {key: max(size >> halvings, 1) for key, size in sizes.items() if size > 1}
        for halvings in range(1, max(sizes.values(), default=1).bit_length())
    ]
    if cache and cache.tokens_key:
        savings += [{cache.tokens_key: cache.tokens >> halvings} for halvings in (1, 2)]
    if shape["data"] > 1:
        savings.append(split(shape["tensor"]))
    savings += [{"train.remat": remat} for remat in _leaner_remats(blueprint)]
    # Fewer chips then share the batch, so a size left at its default would grow.
    savings += [dict.fromkeys(sizes, 1) | split(tensor) for tensor in _larger_tensor_sizes(blueprint)]
    for settings in itertools.accumulate(savings, operator.or_):
        yield [f"{key}={value}" for key, value in settings.items()]


def _leaner_remats(blueprint: Blueprint) -> list[str]:
    """Those that keep less than the run's own. `elementwise` saves too little to be worth a compilation."""
    return {"full": [], "keep_attention": ["full"]}.get(blueprint.job.model.remat, ["keep_attention", "full"])


def _larger_tensor_sizes(blueprint: Blueprint) -> list[int]:
    """Those that divide both the slice and the key heads."""
    tensor, kv_heads = blueprint.job.mesh.shape["tensor"], blueprint.job.model.spec.kv_heads
    return [n for n in (2, 4, 8) if n > tensor and blueprint.tpu.chips % n == 0 and kv_heads % n == 0]
