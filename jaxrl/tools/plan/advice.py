"""What to change in a config that does not fit a slice's chips."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxrl.devices.sharding import EXPERT
from jaxrl.devices.slices import gib, larger_slices
from jaxrl.models.sizes import experts_of
from jaxrl.objectives.feed import KVCache
from jaxrl.tools.plan.blueprint import Blueprint, generates

_PARALLEL_SIZES = (2, 4, 8)
"""For `tensor` and `expert`, along which activations travel in every layer."""


def advise(blueprint: Blueprint, peaks: Mapping[str, int]) -> Iterator[str]:
    """Changes that shrink the programs that are too large, given the peak of each."""
    limit, state = blueprint.tpu.chip.usable_hbm_bytes, sum(blueprint.resident().values())
    peak = max(*peaks.values(), state)
    # The compiler may refuse a program whose peak it puts just below the limit.
    too_large = {name for name, size in peaks.items() if size > limit or size == peak}
    if blueprint.job.mesh.shape["data"] > 1:
        yield f"Split the weights over every chip: {' '.join(_overrides(_mesh_of_one_replica(blueprint)))}."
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
    # Windows and recurrent states do not shrink in proportion, so each size is worked out.
    for eighths in (6, 4, 2, 1):
        setting = f"{cache.tokens_key}={cache.tokens * eighths // 8}"
        smaller = blueprint.with_overrides([setting]).cache_bytes
        # By a quarter more than is needed, since the compiler rounds.
        if cache.bytes - smaller > max(1.25 * excess, 0):
            yield f"Shrink the KV cache from {gib(cache.bytes)} to {gib(smaller)}: {setting}."
            break
    if cache.prompts > 1:
        yield f"Sample for fewer prompts at once, with a smaller KV cache: {cache.prompts_key}=1."
    yield cache.advice


def _shrink_the_step(blueprint: Blueprint) -> Iterator[str]:
    job = blueprint.job
    if leaner := [f"train.remat={remat}" for remat in _leaner_remats(blueprint)]:
        yield f"Keep less for the backward pass: {', or least with '.join(leaner)}."
    if blueprint.microbatch_size > 1 and not job.config.objective.needs_whole_batch:
        yield "Take fewer rows at once: train.microbatch_size=1."
    if expert := _larger_expert_size(blueprint):
        mesh = " ".join(_overrides(_mesh_of_one_replica(blueprint, expert)))
        yield f"Gather fewer of a layer's experts on each chip: {mesh}."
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

    savings: list[dict[str, Any]] = [
        {key: max(size >> halvings, 1) for key, size in sizes.items() if size > 1}
        for halvings in range(1, max(sizes.values(), default=1).bit_length())
    ]
    if cache and cache.tokens_key:
        savings += [{cache.tokens_key: cache.tokens >> halvings} for halvings in (1, 2)]
    if shape["data"] > 1:
        savings.append(_mesh_of_one_replica(blueprint))
    savings += [{"train.remat": remat} for remat in _leaner_remats(blueprint)]
    if expert := _larger_expert_size(blueprint):
        savings.append(_mesh_of_one_replica(blueprint, expert))
    # Fewer chips then share the batch, so a size left at its default would grow.
    for tensor in _larger_tensor_sizes(blueprint):
        savings.append(dict.fromkeys(sizes, 1) | _mesh_of_one_replica(blueprint, expert, tensor))
    return map(_overrides, itertools.accumulate(savings, operator.or_))


def _leaner_remats(blueprint: Blueprint) -> list[str]:
    """Those that keep less than the run's own. `elementwise` saves too little to be worth a compilation."""
    return {"full": [], "keep_attention": ["full"]}.get(blueprint.job.model.remat, ["keep_attention", "full"])


def _larger_expert_size(blueprint: Blueprint) -> int | None:
    """The largest that divides both the slice and the experts, if it is above the run's own."""
    shape, experts = blueprint.job.mesh.shape, experts_of(blueprint.job.model)
    room = math.gcd(blueprint.tpu.chips, experts.count) if experts else 1
    sizes = [n for n in _PARALLEL_SIZES if n > shape.get(EXPERT, 1) and room % (n * shape["tensor"]) == 0]
    return max(sizes, default=None)


def _larger_tensor_sizes(blueprint: Blueprint) -> list[int]:
    """Those that divide the slice, the key heads and any experts."""
    job, experts = blueprint.job, experts_of(blueprint.job.model)
    room = math.gcd(blueprint.tpu.chips, job.model.spec.kv_heads, experts.count if experts else 0)
    return [n for n in _PARALLEL_SIZES if n > job.mesh.shape["tensor"] and room % n == 0]


def _mesh_of_one_replica(blueprint: Blueprint, expert: int | None = None, tensor: int | None = None) -> dict[str, int]:
    """The sizes that are not given stay the run's own, but `expert` shrinks to make room for `tensor`."""
    shape, experts = blueprint.job.mesh.shape, experts_of(blueprint.job.model)
    tensor = tensor or shape["tensor"]
    sizes = {"mesh.data": 1, "mesh.fsdp": blueprint.tpu.chips // tensor, "mesh.tensor": tensor}
    if experts:
        expert = math.gcd(expert or shape.get(EXPERT, 1), sizes["mesh.fsdp"], experts.count // tensor)
        sizes |= {"mesh.fsdp": sizes["mesh.fsdp"] // expert, "mesh.expert": expert}
    return sizes


def _overrides(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]
