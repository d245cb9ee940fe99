"""Attention over the paged cache, which visits only the pages that hold a visible key.

A query's softmax has three parts: its prompt, which a group reads together, its completion so far, and the tokens of
this pass. Pages are visited in their sequence's order, so where they lie, and beside whose, changes no bit.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxrl.devices.platform import runs_on_cpu
from jaxrl.devices.sharding import SPREAD
from jaxrl.inference.engine.cache import BY_REPLICA, PAGES, PagedCache, Slots
from jaxrl.inference.engine.shape import EngineShape
from jaxrl.models.decoder.context import KeyValues, Sinks, Window
from jaxrl.models.layers import Heads
from jaxrl.ops.masking import MASKED
from jaxrl.ops.soft_cap import soft_capped

Queries = Float[Array, "rows kv_heads queries dim"]
"""A row's tokens times the query heads of one key head."""
Keys = Float[Array, "rows kv_heads keys dim"]


class LayerPages(NamedTuple):
    """Where a layer finds its pages."""

    kind: Int[Array, ""]
    first: Int[Array, ""]


class _Softmax(NamedTuple):
    """A softmax over some of the keys, before it is divided by its total."""

    peak: Float[Array, "rows kv_heads queries 1"]
    total: Float[Array, "rows kv_heads queries 1"]
    mixed: Float[Array, "rows kv_heads queries dim"]


class _Runs(NamedTuple):
    """Runs of cached tokens, each with the queries that read it."""

    q: Queries
    places: Int[Array, "rows queries"]
    """Each query's own index, counted from the run's first token; -1 for none."""
    lengths: Int[Array, " rows"]
    pages: Int[Array, "rows pages"]


def attend_cached(
    shape: EngineShape,
    cap: float | None,
    cache: PagedCache,
    slots: Slots,
    counts: Int[Array, " slots"],
    layer: LayerPages,
    q: Heads,
    new: KeyValues,
    window: Window,
    sinks: Sinks,
    since: Int[Array, "slots length"] | None,
) -> Heads:
    """Attention for the first `counts` tokens of each slot, whose own keys and values are `new` and not yet cached.

    `since` has the first of this pass's queries that sees each of them, if any looks ahead.
    """
    heads = PartitionSpec("data", None, "tensor")
    inputs = PAGES, BY_REPLICA, BY_REPLICA, PartitionSpec(), heads, heads, PartitionSpec(), PartitionSpec("tensor")
    attend = jax.shard_map(
        partial(_attend, shape, cap), in_specs=(*inputs, BY_REPLICA), out_specs=heads, check_vma=False
    )
    return attend(cache, slots, counts, layer, q, new, window, sinks, since)


def _attend(
    shape: EngineShape,
    cap: float | None,
    cache: PagedCache,
    slots: Slots,
    counts: Int[Array, " slots"],
    layer: LayerPages,
    q: Heads,
    new: KeyValues,
    window: Window,
    sinks: Sinks,
    since: Int[Array, "slots length"] | None,
) -> Heads:
    """One device's share of `attend_cached`."""
    rows, length, heads, dim = q.shape
    kv_heads, (prompts, group) = new.keys.shape[2], slots.readers.shape
    queries = q.reshape(rows, length, kv_heads, -1, dim).swapaxes(1, 2).reshape(rows, kv_heads, -1, dim)
    steps = jnp.arange(length).repeat(heads // kv_heads)
    places = jnp.where(steps < counts[:, None], slots.written[:, None] + steps, -1)
    read = partial(_read_runs, shape.page, cap, cache, window)

    def by_prompt(x: Float[Array, "rows kv_heads queries dim"]) -> Float[Array, "prompts kv_heads readers dim"]:
        return x[slots.readers].swapaxes(1, 2).reshape(prompts, kv_heads, -1, dim)

    def by_slot(x: Float[Array, "prompts kv_heads readers last"]) -> Float[Array, "rows kv_heads queries last"]:
        return x.reshape(prompts, kv_heads, group, len(steps), -1)[slots.seats // group, :, slots.seats % group]

    after_prompt = jnp.where(slots.readers[..., None] >= 0, places[slots.readers], -1).reshape(prompts, -1)
    positions = jnp.where(after_prompt >= 0, after_prompt + slots.prompt_lengths[:, None], -1)
    prompt_pages = slots.prompt_pages[:, layer.kind] + layer.first
    in_prompts = _Runs(by_prompt(queries), positions, slots.prompt_lengths, prompt_pages)
    in_completions = _Runs(queries, places, slots.written, slots.pages[:, layer.kind] + layer.first)
    cached = _joined(
        jax.tree.map(by_slot, read(in_prompts, max(shape.tiling.slots // group, 1))),
        read(in_completions, shape.tiling.slots),
    )

    def read_fresh(q: Queries, new: KeyValues, since: Int[Array, "rows length"] | None) -> _Softmax:
        visible = _sees(steps[None], jnp.arange(length)[None], window)
        if since is not None:
            visible |= (since[:, None] <= steps[:, None]) & (steps[:, None] < jnp.arange(length))
        return _softmax(q, new.keys.swapaxes(1, 2), new.values.swapaxes(1, 2), visible, cap)

    if length > shape.tiling.append_tokens:
        # An image may have thousands of tokens, so only one row's scores are held at a time.
        by_row = lax.map(lambda row: read_fresh(*row), jax.tree.map(lambda x: x[:, None], (queries, new, since)))
        fresh = jax.tree.map(lambda x: x[:, 0], by_row)
    else:
        fresh = read_fresh(queries, new, since)
    whole = _joined(_of_all_devices(cached), fresh)
    if sinks is not None:
        scores = jnp.tile(sinks.astype(jnp.float32).reshape(kv_heads, -1, 1), (1, length, 1))
        peak = jnp.broadcast_to(scores, whole.peak.shape)
        whole = _joined(whole, _Softmax(peak, jnp.ones_like(peak), jnp.zeros_like(whole.mixed)))
    mixed = (whole.mixed / whole.total).astype(q.dtype)
    return mixed.reshape(rows, kv_heads, length, -1, dim).swapaxes(1, 2).reshape(q.shape)


def _read_runs(page: int, cap: float | None, cache: PagedCache, window: Window, runs: _Runs, at_once: int) -> _Softmax:
    """Takes up to `at_once` neighbouring runs together, for as many pages as the longest of them needs."""
    rows, own_tokens = len(runs.q), cache.keys.shape[2]
    in_page = lax.axis_index(SPREAD) * own_tokens + jnp.arange(own_tokens)

    def read_block(runs: _Runs) -> _Softmax:
        is_query = runs.places >= 0
        first = jnp.zeros_like(runs.lengths)
        if window is not None:
            earliest = runs.places.min(1, where=is_query, initial=jnp.iinfo(jnp.int32).max)
            first = jnp.maximum(earliest - window + 1, 0) // page
        counts = jnp.where(is_query.any(1), (runs.lengths + page - 1) // page - first, 0)

        def add_page(step: Int[Array, ""], so_far: _Softmax) -> _Softmax:
            numbers = (first + step)[:, None]
            pages = jnp.take_along_axis(runs.pages, numbers, axis=1, mode="clip")[:, 0]
            keys, values = (x.at[pages].get(mode="clip", wrap_negative_indices=False) for x in cache)
            indices = numbers * page + in_page
            visible = _sees(runs.places, indices, window) & (indices < runs.lengths[:, None])[:, None]
            return _joined(so_far, _softmax(runs.q, keys, values, visible, cap))

        zeros = jnp.zeros((*runs.q.shape[:3], 1))
        return lax.fori_loop(0, counts.max(), add_page, _Softmax(zeros + MASKED, zeros, jnp.zeros(runs.q.shape)))

    size = max(size for size in range(1, at_once + 1) if rows % size == 0)
    blocks = lax.map(read_block, jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), runs))
    return jax.tree.map(lambda x: x.reshape(rows, *x.shape[2:]), blocks)


def _sees(
    queries: Int[Array, "rows queries"], keys: Int[Array, "rows keys"], window: Window
) -> Bool[Array, "rows queries keys"]:
    age = queries[:, :, None] - keys[:, None]
    return age >= 0 if window is None else (age >= 0) & (age < window)


def _softmax(
    q: Queries, keys: Keys, values: Keys, visible: Bool[Array, "#rows queries keys"], cap: float | None
) -> _Softmax:
    scores = jnp.where(visible[:, None], soft_capped(_scores(q, keys), cap), MASKED)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.where(visible[:, None], jnp.exp(scores - peak), 0.0)
    mixed = jnp.einsum("rhqk,rhkd->rhqd", weights.astype(q.dtype), values, preferred_element_type=jnp.float32)
    return _Softmax(peak, weights.sum(-1, keepdims=True), mixed)


def _scores(q: Queries, keys: Keys) -> Float[Array, "rows kv_heads queries keys"]:
    product = partial(jnp.einsum, preferred_element_type=jnp.float32)
    if not runs_on_cpu():
        return product("rhqd,rhkd->rhqk", q, keys)
    # A CPU repacks the right operand, which for a page of keys takes far longer than the product.
    return lax.optimization_barrier(product("rhkd,rhqd->rhkq", keys, q)).swapaxes(2, 3)


def _joined(a: _Softmax, b: _Softmax) -> _Softmax:
    peak = jnp.maximum(a.peak, b.peak)
    of_a, of_b = jnp.exp(a.peak - peak), jnp.exp(b.peak - peak)
    return _Softmax(peak, a.total * of_a + b.total * of_b, a.mixed * of_a + b.mixed * of_b)


def _of_all_devices(own: _Softmax) -> _Softmax:
    """Joins the parts of the devices that split each page."""
    if lax.axis_size(SPREAD) == 1:
        return own
    peak = lax.pmax(own.peak, SPREAD)
    scale = jnp.exp(own.peak - peak)
    return _Softmax(peak, *lax.psum((own.total * scale, own.mixed * scale), SPREAD))
