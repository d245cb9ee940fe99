"""Compiled sampling with a KV cache. A prompt is prefilled once, and its cache serves all of its completions."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, Key

from jaxrl.collate.rows import ImageInputs
from jaxrl.devices.sharding import abstract_array, bytes_on_a_device, constrain
from jaxrl.inference.completions import Completions, Sampling
from jaxrl.inference.decode_sharding import output_head_for_decode, shard_for_decode, split_layers
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.decoder.transformer import KeyValues, Window
from jaxrl.models.layers import Heads
from jaxrl.ops.masking import MASKED
from jaxrl.ops.soft_cap import soft_capped

Logits = Float[Array, "*batch vocab"]

_CACHE_AXES = (None, "batch", None, "heads", None, None)


class _State(NamedTuple):
    time: Int[Array, ""]
    completions: Completions
    caches: list[KeyValues]
    latest: list[KeyValues]
    """Written to the caches as the next step begins. A write after the reads would make XLA copy them."""


def sample(
    model: LanguageModel,
    sampling: Sampling,
    stop_ids: tuple[int, ...],
    params: Params,
    prompts: Int[Array, "prompts length"],
    prompt_lengths: Int[Array, " prompts"],
    keys: Key[Array, "prompts group"],
    image_inputs: ImageInputs | None = None,
) -> Completions:
    """Draws one completion for each key. Prompts are padded on the right; one of length 0 is filler.

    A completion depends on its prompt and its key alone, not on its neighbours.
    """
    # Once, so that no token has to read the float32 weights.
    params = jax.tree.map(lambda weight: weight.astype(model.dtype), params)
    slots = jnp.arange(prompts.shape[1])
    in_prompt = slots < prompt_lengths[:, None]
    until = jnp.where(in_prompt, prompt_lengths[:, None], slots + 1)
    hidden, prompt_cache = model.forward(params, prompts, jnp.broadcast_to(slots, prompts.shape), until, image_inputs)
    decoder = model.decoder(params)

    layers = split_layers(shard_for_decode(decoder.layers))
    head = output_head_for_decode(decoder.unembedding)
    prompt_caches = split_layers(KeyValues(*(x.swapaxes(2, 3) for x in prompt_cache)))

    def extend(done: Completions, hidden: Float[Array, "prompts group embed"], time: Int[Array, ""]) -> Completions:
        logits = model.logits(params, hidden, sampling.temperature or 1.0, head)
        logits = jnp.broadcast_to(logits, (*keys.shape, logits.shape[-1]))
        tokens, logps = jax.vmap(jax.vmap(partial(_draw, sampling, model.never_sampled, time)))(keys, logits)
        live = ~done.finished
        return Completions(
            done.tokens.at[..., time].set(jnp.where(live, tokens, 0)),
            done.logps.at[..., time].set(jnp.where(live, logps, 0.0)),
            done.lengths + live,
            done.finished | jnp.isin(tokens, jnp.array(stop_ids, jnp.int32)),
            done.sampled.at[..., time].set(live),
        )

    def step(state: _State) -> _State:
        time, done, caches, latest = state
        caches = jax.tree.map(
            partial(lax.dynamic_update_index_in_dim, index=jnp.maximum(time - 1, 0), axis=4), caches, latest
        )
        attend = partial(_attend_cached, prompt_lengths, time, model.spec.attention_cap)
        positions = jnp.broadcast_to(prompt_lengths[:, None] + time, keys.shape)
        # A group's completions stand side by side, where a row's tokens stand in training.
        stacks = list(zip(layers, zip(prompt_caches, caches, strict=True), strict=True))
        hidden, latest = decoder.decode(done.tokens[..., time], positions, attend, stacks, dtype=model.dtype)
        return _State(time + 1, extend(done, hidden, time + 1), caches, latest)

    def unfinished(state: _State) -> Bool[Array, ""]:
        return (state.time + 1 < sampling.max_new_tokens) & ~state.completions.finished.all()

    shape = (*keys.shape, sampling.max_new_tokens)
    start = jnp.array(0)
    filler = jnp.broadcast_to(prompt_lengths[:, None] == 0, keys.shape)
    empty = Completions(
        jnp.zeros(shape, jnp.int32), jnp.zeros(shape), jnp.zeros(keys.shape, jnp.int32), filler, jnp.zeros(shape, bool)
    )
    last = jnp.take_along_axis(hidden, jnp.maximum(prompt_lengths - 1, 0)[:, None, None], axis=1)
    blank = constrain(jnp.zeros(_cache_shape(model, *shape), model.dtype), *_CACHE_AXES)
    caches = split_layers(KeyValues(blank, blank))
    state = _State(start, extend(empty, last, start), caches, jax.tree.map(lambda x: x[..., 0, :], caches))
    return lax.while_loop(unfinished, step, state).completions


def _cache_shape(model: LanguageModel, prompts: int, group: int, length: int) -> tuple[int, ...]:
    return model.spec.layers, prompts, group, model.spec.kv_heads, length, model.spec.head_dim


def cache_bytes(model: LanguageModel, mesh: Mesh, prompts: int, group: int, prompt_length: int, new_tokens: int) -> int:
    """The keys and values that one device holds while sampling."""
    shape = _cache_shape(model, prompts, 1, prompt_length + group * new_tokens)
    return 2 * bytes_on_a_device(abstract_array(mesh, shape, model.dtype, _CACHE_AXES))


def _attend_cached(
    prompt_lengths: Int[Array, " prompts"],
    time: Int[Array, ""],
    cap: float | None,
    q: Heads,
    new: KeyValues,
    window: Window,
    caches: tuple[KeyValues, KeyValues],
) -> Heads:
    """One softmax over three sets of keys: the shared prompt, the completion so far, and the token itself."""
    prompt, past = caches
    prompts, group, heads, dim = q.shape
    q = q.reshape(prompts, group, new.keys.shape[2], -1, dim)
    dot = partial(jnp.einsum, preferred_element_type=jnp.float32)

    def masked(
        scores: Float[Array, "prompts group kv_heads queries keys"], written: Array, since: Array | int
    ) -> Array:
        """Hides all but the `written` keys in the window. `since` tokens lie between those and the query."""
        age = written - jnp.arange(scores.shape[-1])
        visible = age > 0 if window is None else (age > 0) & (age + since < window)
        return jnp.where(visible, soft_capped(scores, cap), MASKED)

    scores = [
        masked(dot("pghqd,phkd->pghqk", q, prompt.keys), prompt_lengths[:, None, None, None, None], time),
        masked(dot("pghqd,pghkd->pghqk", q, past.keys), time, 0),
        soft_capped(dot("pghqd,pghd->pghq", q, new.keys)[..., None], cap),
    ]
    weights = jax.nn.softmax(jnp.concatenate(scores, axis=-1)).astype(q.dtype)
    on_prompt, on_past, on_self = jnp.split(weights, [scores[0].shape[-1], weights.shape[-1] - 1], axis=-1)
    # Not widened: XLA's CPU backend has no such product from bfloat16 to float32.
    mixed = jnp.einsum("pghqk,phkd->pghqd", on_prompt, prompt.values) + dot("pghqk,pghkd->pghqd", on_past, past.values)
    return (mixed + on_self * new.values[..., None, :]).astype(q.dtype).reshape(prompts, group, heads, dim)


def _draw(
    sampling: Sampling, banned: tuple[int, ...], time: Int[Array, ""], key: Key[Array, ""], logits: Logits
) -> tuple[Array, Array]:
    """The token at step `time`, and its log-probability before any token was ruled out."""
    logps = jax.nn.log_softmax(logits)
    allowed = logps.at[jnp.array(banned)].set(-jnp.inf) if banned else logps
    if sampling.temperature == 0:
        token = allowed.argmax()
    else:
        token = draw_token(jax.random.fold_in(key, time), keep_likely(allowed, sampling))
    return token, logps[token]


def in_blocks(scores: Float[Array, " size"]) -> Float[Array, "blocks 128"]:
    """Cuts `scores` into blocks as wide as a TPU's vectors, padded with -inf."""
    return jnp.pad(scores, (0, -len(scores) % 128), constant_values=-jnp.inf).reshape(-1, 128)


def draw_token(key: Key[Array, ""], logits: Float[Array, " vocab"]) -> Int[Array, ""]:
    """Draws a block of the vocabulary, then a token in it. One draw would take a random number for every token."""
    blocks = in_blocks(logits)
    for_block, for_token = jax.random.split(key)
    block = jax.random.categorical(for_block, jax.nn.logsumexp(blocks, axis=-1))
    return block * blocks.shape[1] + jax.random.categorical(for_token, blocks[block])


def keep_likely(logits: Logits, sampling: Sampling) -> Logits:
    """Rules out tokens by top-k, then top-p, then min-p, as transformers does."""
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = jnp.where(logits >= lax.top_k(logits, sampling.top_k)[0][..., -1:], logits, -jnp.inf)
    if sampling.top_p < 1:
        probabilities = jax.nn.softmax(logits)
        logits = jnp.where(probabilities >= _nucleus_floor(probabilities, sampling.top_p), logits, -jnp.inf)
    if sampling.min_p > 0:
        logits = jnp.where(logits >= logits.max(-1, keepdims=True) + jnp.log(sampling.min_p), logits, -jnp.inf)
    return logits


def _nucleus_floor(probabilities: Float[Array, "*batch vocab"], mass: float) -> Float[Array, "*batch 1"]:
    """The largest probability at which the tokens that reach it still hold `mass`.

    Positive floats are ordered as their bits are, so 30 passes find it exactly. A sort takes far longer.
    """

    def try_bit(index: Array, floor: Array) -> Array:
        trial = floor | (1 << (29 - index))
        held = jnp.where(probabilities >= trial.view(jnp.float32), probabilities, 0.0).sum(-1, keepdims=True)
        return jnp.where((held >= mass) & (held > 0), trial, floor)

    return lax.fori_loop(0, 30, try_bit, jnp.zeros_like(probabilities[..., :1], jnp.int32)).view(jnp.float32)
