"""The engine's compiled programs: prefill a prompt, store it, decode some tokens, and append others or an image."""

from collections.abc import Hashable
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree, UInt16, UInt32

from jaxrl.collate.rows import ImageInputs
from jaxrl.devices.placement import replicated, shardings_of
from jaxrl.devices.sharding import constrain, decoding_mesh
from jaxrl.inference.completions import Sampling
from jaxrl.inference.drawing import draw_at
from jaxrl.inference.engine.attention import attend_cached
from jaxrl.inference.engine.cache import BY_REPLICA, Slots
from jaxrl.inference.engine.layout import Cache, CacheLayout, PromptStates, States, states_of
from jaxrl.inference.engine.shape import MAX_STEPS, EngineShape
from jaxrl.inference.engine.weights import DecodingWeights, Leaves, WeightLayout
from jaxrl.models.base import Params
from jaxrl.models.decoder.context import Hidden, KeyValues, LayerContext, Sinks, StackOutputs, Window, routing_of
from jaxrl.models.decoder.layer import DecoderLayer
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.decoder.spec import Stack
from jaxrl.models.decoder.transformer import Inserted
from jaxrl.models.layers import Heads, all_logits
from jaxrl.ops.lineage import FOR_EVER


class PromptRows(NamedTuple):
    """Prompts as prefilling takes them, padded on the right. One of length 0 is filler."""

    tokens: Int[ArrayLike, "rows width"]
    lengths: Int[ArrayLike, " rows"]
    image_inputs: ImageInputs | None


class Prefilled(NamedTuple):
    last: Float[Array, "rows embed"]
    """The hidden state of each prompt's last token."""
    states: PromptStates
    routes: UInt16[Array, "rows layers"] | None
    """The fingerprints of that token's experts, if the model has any."""


class Drawn(NamedTuple):
    tokens: Int[Array, "rows draws"]
    logps: Float[Array, "rows draws"]
    routes: UInt16[Array, "rows draws layers"] | None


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
    cache: Cache
    states: States
    last: Int[Array, " slots"]
    is_live: Bool[Array, " slots"]
    drawn: Drawn
    counts: Int[Array, " slots"]


class EnginePrograms:
    """`prefill` and `embed` run on training's mesh and weights. The others run on `decoding_mesh`."""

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
        self.expert_layers = model.spec.expert_layers
        self.mesh = decoding_mesh(mesh, model.spec.kv_heads)
        self.weights = WeightLayout(model, self.mesh)
        self._layout = CacheLayout(model, shape, self.mesh)
        self.abstract_cache = self._layout.abstract

        cache, everywhere = shardings_of(self.abstract_cache), replicated(self.mesh)
        by_replica = NamedSharding(self.mesh, BY_REPLICA)
        self.prefilled_shardings = Prefilled._make(
            [by_replica, self._layout.prompt_shardings, by_replica if model.spec.experts else None]
        )
        self.prefill = model.jit(self._prefill, mesh, out_shardings=self.prefilled_shardings)
        by_layer = NamedSharding(self.mesh, PartitionSpec(None, *BY_REPLICA))
        self.inserted_shardings: PyTree[NamedSharding] = Inserted._make(
            [by_replica, by_replica, everywhere, by_layer, by_replica, by_replica]
        )
        self.embed = model.jit(self._embed, mesh, out_shardings=self.inserted_shardings)
        jit = partial(model.jit, mesh=self.mesh, keep_unused=True)
        self.allocate = jit(self._layout.allocate, out_shardings=cache)
        self.grow = jit(self._layout.grown, out_shardings=cache)
        self.store = jit(self._store, donate_argnums=1, out_shardings=(cache, everywhere))
        self.decode = jit(self._decode, donate_argnums=1, out_shardings=(cache, everywhere, everywhere))
        self.append = jit(self._append, donate_argnums=1, out_shardings=cache)

    def _prefill(self, params: Params, rows: PromptRows) -> Prefilled:
        tokens, lengths = jnp.asarray(rows.tokens), jnp.asarray(rows.lengths)[:, None]
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        until = jnp.where(positions < lengths, lengths, positions + 1)
        copies = jnp.where(positions < lengths, 1, 0)
        hidden, outputs = self.model.forward(params, tokens, positions, until, rows.image_inputs, copies)

        def at_last_token(x: Array) -> Array:
            last = jnp.take_along_axis(x, jnp.maximum(lengths - 1, 0)[..., None], axis=1)[:, 0]
            return constrain(last, "batch", None)

        routing = routing_of(outputs)
        routes = at_last_token(routing.fingerprints()) if routing else None
        return Prefilled(at_last_token(hidden), self._layout.prompt_states(outputs), routes)

    def _embed(self, params: Params, images: ImageInputs) -> Inserted:
        """Runs the tower on rows that hold one image's block each."""
        until = jnp.full_like(images.sources, images.sources.shape[1])
        return self.model.embed_images(params, images, until)

    def _store(
        self,
        leaves: Leaves,
        cache: Cache,
        prefilled: Prefilled,
        pages: Int[Array, "rows kinds prompt_pages"],
        keys: UInt32[Array, "rows group key"],
    ) -> tuple[Cache, Drawn]:
        """Writes prompts to their pages, and draws the first token of each of their completions."""
        logits = self._logits(self.weights.modules(leaves), prefilled.last)
        tokens, logps = jax.vmap(jax.vmap(self._draw, (0, None, None)), (0, None, 0))(keys, jnp.int32(0), logits)
        routes = None if prefilled.routes is None else prefilled.routes[:, None].repeat(keys.shape[1], axis=1)
        return self._layout.write_prompts(cache, prefilled.states, pages), Drawn(tokens, logps, routes)

    def _decode(
        self, leaves: Leaves, cache: Cache, slots: Slots, stretch: Stretch
    ) -> tuple[Cache, Drawn, Int[Array, " slots"]]:
        """Draws tokens for every slot, each until a stop token. Gives them, and how many each slot drew."""
        weights, steps = self.weights.modules(leaves), stretch.steps

        def goes_on(state: _Decoding) -> Bool[Array, ""]:
            return state.is_live.sum() >= jnp.maximum(stretch.least_live, 1)

        def step(state: _Decoding) -> _Decoding:
            here, counts = slots._replace(written=slots.written + state.counts), state.is_live.astype(jnp.int32)
            hidden, new = self._forward(weights, state.cache, state.states, here, state.last[:, None], counts)
            tokens, logps = jax.vmap(self._draw)(stretch.keys, here.written + 1, self._logits(weights, hidden[:, 0]))
            tokens, logps = constrain(tokens, None), constrain(logps, None)
            # No token is negative. XLA would copy the cache unless the write had to wait for every read.
            cache = self._layout.write_tokens(state.cache, new, here, counts * (tokens >= 0))
            routing = routing_of(new)
            routes = constrain(routing.fingerprints()[:, 0], None, None) if routing else None
            drawn = jax.tree.map(lambda old, x: old.at[:, state.step].set(x), state.drawn, Drawn(tokens, logps, routes))
            has_stopped = jnp.isin(tokens, jnp.array(self.stop_ids, jnp.int32))
            is_live = state.is_live & ~has_stopped & (state.step + 1 < steps)
            return _Decoding(state.step + 1, cache, states_of(new), tokens, is_live, drawn, state.counts + counts)

        size = len(steps), MAX_STEPS
        no_routes = jnp.zeros((*size, self.expert_layers), jnp.uint16) if self.expert_layers else None
        blank = Drawn(jnp.zeros(size, jnp.int32), jnp.zeros(size), no_routes)
        states = self._layout.read_states(cache, slots)
        start = _Decoding(jnp.int32(0), cache, states, stretch.tokens, steps > 0, blank, jnp.zeros_like(steps))
        end = lax.while_loop(goes_on, step, start)
        return self._layout.write_states(end.cache, end.states, slots, end.counts), end.drawn, end.counts

    def _append(
        self,
        leaves: Leaves,
        cache: Cache,
        slots: Slots,
        tokens: Int[Array, "slots length"],
        counts: Int[Array, " slots"],
        inserted: Inserted | None = None,
    ) -> Cache:
        """Reads the first `counts` of each slot's `tokens` into the cache. An image among them must be whole."""
        layout, weights = self._layout, self.weights.modules(leaves)
        _, new = self._forward(weights, cache, layout.read_states(cache, slots), slots, tokens, counts, inserted)
        return layout.write_states(layout.write_tokens(cache, new, slots, counts), states_of(new), slots, counts)

    def _forward(
        self,
        weights: DecodingWeights,
        cache: Cache,
        states: States,
        slots: Slots,
        tokens: Int[Array, "slots length"],
        counts: Int[Array, " slots"],
        inserted: Inserted | None = None,
    ) -> tuple[Hidden, StackOutputs]:
        shape, model = self.shape, self.model
        starts = slots.first_positions + slots.written
        steps = jnp.arange(tokens.shape[1])
        is_real = steps < counts[:, None]
        until, copies = jnp.where(is_real, FOR_EVER, steps + 1), jnp.where(is_real, 1, 0)

        def layer_at(stack: Stack, index: Int[Array, ""]) -> tuple[DecoderLayer, LayerContext]:
            def attend(q: Heads, new: KeyValues, window: Window, sinks: Sinks) -> Heads:
                own, pages = self._layout.pages_at(cache, stack, index)
                cap, since = model.spec.attention_cap, model.visible_since(inserted, window)
                return attend_cached(shape, cap, own, slots, counts, pages, q, new, window, sinks, since)

            state = jax.tree.map(itemgetter(index), states.get(stack.name))
            return weights.layer_at(stack, index), LayerContext(attend, until, copies, model.kernel, state)

        return weights.decoder.decode(tokens, starts[:, None] + steps, layer_at, dtype=model.dtype, inserted=inserted)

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
