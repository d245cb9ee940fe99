"""The engine's compiled programs: prefill a prompt, store it, decode some tokens, and append others."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from jaxrl.collate.rows import ImageInputs
from jaxrl.devices.placement import replicated, shardings_of
from jaxrl.devices.sharding import constrain, decoding_mesh, partition
from jaxrl.inference.completions import Sampling
from jaxrl.inference.drawing import draw_at
from jaxrl.inference.engine.attention import LayerPages, attend_cached
from jaxrl.inference.engine.cache import (
    BY_REPLICA,
    PagedCache,
    Slots,
    abstract_cache,
    grown,
    size_of,
    write_prompts,
    write_tokens,
)
from jaxrl.inference.engine.shape import MAX_STEPS, EngineShape
from jaxrl.inference.engine.weights import DecodingWeights, Leaves, WeightLayout
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.decoder.transformer import Hidden, KeyValues
from jaxrl.models.layers import all_logits


class PromptRows(NamedTuple):
    """Prompts as prefilling takes them, padded on the right. One of length 0 is filler."""

    tokens: Int[ArrayLike, "rows width"]
    lengths: Int[ArrayLike, " rows"]
    image_inputs: ImageInputs | None


class Prefilled(NamedTuple):
    last: Float[Array, "rows embed"]
    """The hidden state of each prompt's last token."""
    key_values: KeyValues
    """Of shape `[layers, rows, length, width]`, with the heads side by side, which any mesh can split."""


class Drawn(NamedTuple):
    tokens: Int[Array, "rows draws"]
    logps: Float[Array, "rows draws"]


class Stretch(NamedTuple):
    """What one call of `decode` is to do."""

    tokens: Int[Array, " slots"]
    """Each slot's last token, which is not cached yet."""
    keys: UInt32[Array, "slots key"]
    steps: Int[Array, " slots"]
    """The most tokens to draw, up to `MAX_STEPS`; 0 for an empty slot."""
    least_live: Int[Array, ""]
    """It returns early when fewer slots than this go on."""


class _Decoding(NamedTuple):
    step: Int[Array, ""]
    cache: PagedCache
    last: Int[Array, " slots"]
    is_live: Bool[Array, " slots"]
    drawn: Drawn
    counts: Int[Array, " slots"]


class EnginePrograms:
    """`prefill` runs on the model's own mesh and weights, as training does. The others run on `decoding_mesh`."""

    def __init__(
        self,
        model: LanguageModel,
        mesh: Mesh,
        shape: EngineShape,
        sampling: Sampling,
        stop_ids: tuple[int, ...],
        key_impl: Hashable = None,
    ) -> None:
        self.model, self.shape, self.sampling, self.stop_ids = model, shape, sampling, stop_ids
        self._key_impl = key_impl
        self.mesh = decoding_mesh(mesh, model.spec.kv_heads)
        self.weights = WeightLayout(model, self.mesh)
        self.abstract_cache = abstract_cache(model, shape, self.mesh)

        cache, everywhere = shardings_of(self.abstract_cache), replicated(self.mesh)
        size = 1, shape.prefill_rows, 1, model.spec.kv_heads * model.spec.head_dim
        by_heads = NamedSharding(self.mesh, partition(self.mesh, size, (None, "replica", None, "heads")))
        self.prefilled_shardings = Prefilled._make(
            [NamedSharding(self.mesh, BY_REPLICA), KeyValues._make([by_heads] * 2)]
        )
        self.prefill = model.jit(self._prefill, mesh, out_shardings=self.prefilled_shardings)
        jit = partial(model.jit, mesh=self.mesh, keep_unused=True)
        self.allocate = jit(self._allocate, out_shardings=cache)
        self.grow = jit(partial(grown, shape), out_shardings=cache)
        self.store = jit(self._store, donate_argnums=1, out_shardings=(cache, everywhere))
        self.decode = jit(self._decode, donate_argnums=1, out_shardings=(cache, everywhere, everywhere))
        self.append = jit(self._append, donate_argnums=1, out_shardings=cache)

    def _allocate(self) -> PagedCache:
        pages = self.shape.replicas * self.shape.cache_sizes[0].total
        return PagedCache(*(jnp.zeros((pages, *x.shape[1:]), x.dtype) for x in self.abstract_cache))

    def _prefill(self, params: Params, rows: PromptRows) -> Prefilled:
        tokens, lengths = jnp.asarray(rows.tokens), jnp.asarray(rows.lengths)[:, None]
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        until = jnp.where(positions < lengths, lengths, positions + 1)
        hidden, key_values = self.model.forward(params, tokens, positions, until, rows.image_inputs)
        last = jnp.take_along_axis(hidden, jnp.maximum(lengths - 1, 0)[..., None], axis=1)[:, 0]
        by_rows = KeyValues(*(constrain(x.reshape(*x.shape[:3], -1), None, "batch", None, "heads") for x in key_values))
        return Prefilled(constrain(last, "batch", None), by_rows)

    def _store(
        self,
        leaves: Leaves,
        cache: PagedCache,
        prefilled: Prefilled,
        pages: Int[Array, "rows kinds prompt_pages"],
        keys: UInt32[Array, "rows group key"],
    ) -> tuple[PagedCache, Drawn]:
        """Writes prompts to their pages, and draws the first token of each of their completions."""
        logits = self._logits(self.weights.modules(leaves), prefilled.last)
        drawn = jax.vmap(jax.vmap(self._draw, (0, None, None)), (0, None, 0))(keys, jnp.int32(0), logits)
        return write_prompts(self.shape, cache, prefilled.key_values, pages), Drawn(*drawn)

    def _decode(
        self, leaves: Leaves, cache: PagedCache, slots: Slots, stretch: Stretch
    ) -> tuple[PagedCache, Drawn, Int[Array, " slots"]]:
        """Draws tokens for every slot, each until a stop token. Gives them, and how many each slot drew."""
        weights, steps = self.weights.modules(leaves), stretch.steps

        def goes_on(state: _Decoding) -> Bool[Array, ""]:
            return state.is_live.sum() >= jnp.maximum(stretch.least_live, 1)

        def step(state: _Decoding) -> _Decoding:
            here, counts = slots._replace(written=slots.written + state.counts), state.is_live.astype(jnp.int32)
            hidden, new = self._forward(weights, state.cache, here, state.last[:, None], counts)
            tokens, logps = jax.vmap(self._draw)(stretch.keys, here.written + 1, self._logits(weights, hidden[:, 0]))
            tokens, logps = constrain(tokens, None), constrain(logps, None)
            # No token is negative. XLA would copy the cache unless the write had to wait for every read.
            cache = write_tokens(self.shape, state.cache, new, here, counts * (tokens >= 0))
            drawn = jax.tree.map(lambda old, x: old.at[:, state.step].set(x), state.drawn, Drawn(tokens, logps))
            has_stopped = jnp.isin(tokens, jnp.array(self.stop_ids, jnp.int32))
            is_live = state.is_live & ~has_stopped & (state.step + 1 < steps)
            return _Decoding(state.step + 1, cache, tokens, is_live, drawn, state.counts + counts)

        blank = Drawn(jnp.zeros((len(steps), MAX_STEPS), jnp.int32), jnp.zeros((len(steps), MAX_STEPS)))
        start = _Decoding(jnp.int32(0), cache, stretch.tokens, steps > 0, blank, jnp.zeros_like(steps))
        end = lax.while_loop(goes_on, step, start)
        return end.cache, end.drawn, end.counts

    def _append(
        self,
        leaves: Leaves,
        cache: PagedCache,
        slots: Slots,
        tokens: Int[Array, "slots length"],
        counts: Int[Array, " slots"],
    ) -> PagedCache:
        """Reads the first `counts` of each slot's `tokens` into the cache."""
        _, new = self._forward(self.weights.modules(leaves), cache, slots, tokens, counts)
        return write_tokens(self.shape, cache, new, slots, counts)

    def _forward(
        self,
        weights: DecodingWeights,
        cache: PagedCache,
        slots: Slots,
        tokens: Int[Array, "slots length"],
        counts: Int[Array, " slots"],
    ) -> tuple[Hidden, KeyValues]:
        shape = self.shape
        lengths = slots.prompt_lengths.reshape(shape.replicas, -1)
        prompts = slots.seats.reshape(shape.replicas, -1) // slots.readers.shape[1]
        starts = jnp.take_along_axis(lengths, prompts, axis=1).ravel() + slots.written
        positions = starts[:, None] + jnp.arange(tokens.shape[1])
        attend = partial(attend_cached, shape, self.model.spec.attention_cap, cache, slots, counts)
        pages = LayerPages(jnp.asarray(shape.layer_kinds), jnp.asarray(size_of(shape, cache).starts))
        return weights.decoder.decode(tokens, positions, attend, weights.layer_at, pages, dtype=self.model.dtype)

    def _logits(self, weights: DecodingWeights, hidden: Float[Array, "rows embed"]) -> Float[Array, "rows vocab"]:
        def head(hidden: Hidden) -> Float[Array, "rows 1 vocab"]:
            logits = constrain(all_logits(hidden, weights.head), "replica", None, "vocabulary")
            if len(hidden) % self.mesh.size:
                # Only rows that all devices split can be traded for the vocabulary in one move.
                logits = constrain(logits, "replica", None, None)
            return constrain(logits, "slots", None, None)

        return self.model.logits({}, hidden[:, None], self.sampling.temperature or 1.0, head)[:, 0]

    def _draw(
        self, key: UInt32[Array, " key"], time: Int[Array, ""], logits: Float[Array, " vocab"]
    ) -> tuple[Int[Array, ""], Float[Array, ""]]:
        typed = jax.random.wrap_key_data(key, impl=self._key_impl)
        return draw_at(self.sampling, self.model.never_sampled, time, typed, logits)
