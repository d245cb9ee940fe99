"""Compiled greedy, sampled and beam search, which choose the tokens that transformers' `generate` does."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from jaxrl.collate.seq2seq import Padded
from jaxrl.inference.drawing import draw_token, in_blocks, keep_likely
from jaxrl.inference.search.config import Search
from jaxrl.inference.search.decoding import Cache, Stepper
from jaxrl.inference.search.rules import apply_rules
from jaxrl.models.base import Params
from jaxrl.models.seq2seq.model import EncoderDecoder


class Found(NamedTuple):
    """The best text for each source."""

    tokens: Int[Array, "rows steps"]
    """Without the start token. Past its length, a row is 0."""
    lengths: Int[Array, " rows"]
    """The stop token included."""
    is_sound: Bool[Array, ""]
    """False if the model gave a NaN."""


class _Beams(NamedTuple):
    """The hypotheses that are still growing. Greedy and sampled search have one to a row."""

    tokens: Int[Array, "*rows beams length"]
    lineage: Int[Array, "*rows beams steps"]
    logps: Float[Array, "*rows beams"]


class _Finished(NamedTuple):
    scores: Float[Array, "*rows beams"]
    """The best so far, in falling order, with -inf in the places that are still free."""
    tokens: Int[Array, "*rows length"]
    lengths: Int[Array, "*rows"]


class _State(NamedTuple):
    time: Int[Array, ""]
    beams: _Beams
    finished: _Finished
    is_open: Bool[Array, " rows"]
    is_sound: Bool[Array, ""]
    cache: Cache


def run_search(
    model: EncoderDecoder,
    search: Search,
    params: Params,
    sources: Padded,
    keys: Key[Array, " rows"],
) -> Found:
    """One text for each source, which depends on that source and its key alone. A source of length 0 is filler."""
    rows, width, steps = len(sources.tokens), search.num_beams, search.max_new_tokens
    stepper = Stepper(model, params, jnp.where(sources.mask, sources.tokens, 0), sources.mask)
    advance = jax.vmap(partial(_advance_beams if width > 1 else _advance_one, search), in_axes=(None, 0, 0, 0, 0, 0))

    def step(state: _State) -> _State:
        time, beams, finished, is_open, is_sound, cache = state
        beams = beams._replace(lineage=beams.lineage.at[..., time].set(jnp.arange(width)))
        logits, cache = stepper(beams.tokens[..., time], time, beams.lineage, cache)
        # A NaN in a hidden state reaches every logit, so one of them tells.
        is_sound &= ~jnp.isnan(logits[..., 0]).any()
        return _State(time + 1, *advance(time, logits, beams, finished, is_open, keys), is_sound, cache)

    tokens = jnp.zeros((rows, width, steps + 1), jnp.int32).at[..., 0].set(search.start_id)
    none = jnp.full((rows, width), -jnp.inf)
    # The beams start out equal, so all but the first are dead.
    beams = _Beams(tokens, jnp.zeros((rows, width, steps), jnp.int32), none.at[:, 0].set(0.0))
    finished = _Finished(none, tokens[:, 0], jnp.zeros(rows, jnp.int32))
    state = _State(
        jnp.array(0), beams, finished, sources.lengths > 0, jnp.array(True), stepper.empty_cache(steps * width)
    )
    state = lax.while_loop(lambda state: (state.time < steps) & state.is_open.any() & state.is_sound, step, state)
    return Found(state.finished.tokens[:, 1:], state.finished.lengths, state.is_sound)


def _ends(search: Search, tokens: Int[Array, "*shape"], time: Int[Array, ""]) -> Bool[Array, "*shape"]:
    return jnp.isin(tokens, jnp.array(search.stop_ids, jnp.int32)) | (time + 1 == search.max_new_tokens)


def _advance_one(
    search: Search,
    time: Int[Array, ""],
    logits: Float[Array, "1 vocab"],
    beam: _Beams,
    finished: _Finished,
    is_open: Bool[Array, ""],
    key: Key[Array, ""],
) -> tuple[_Beams, _Finished, Bool[Array, ""]]:
    """One step of greedy or sampled search, for one source."""
    scores = apply_rules(search, logits[0], beam.tokens[0], time)
    if sampling := search.sampling:
        token = draw_token(jax.random.fold_in(key, time), keep_likely(scores / sampling.temperature, sampling))
    else:
        token = scores.argmax()
    tokens = beam.tokens.at[0, time + 1].set(jnp.where(is_open, token, 0))
    finished = finished._replace(tokens=tokens[0], lengths=finished.lengths + is_open)
    return beam._replace(tokens=tokens), finished, is_open & ~_ends(search, token, time)


def _advance_beams(
    search: Search,
    time: Int[Array, ""],
    logits: Float[Array, "beams vocab"],
    beams: _Beams,
    finished: _Finished,
    is_open: Bool[Array, ""],
    _key: Key[Array, ""],
) -> tuple[_Beams, _Finished, Bool[Array, ""]]:
    """One step of beam search, for one source."""
    width, length = search.num_beams, time + 1
    logps = jax.vmap(partial(apply_rules, search, time=time))(jax.nn.log_softmax(logits), beams.tokens)
    # Enough candidates to fill the beams even if each of them offers every stop token.
    logps, places = _largest((logps + beams.logps[:, None]).ravel(), (1 + len(search.stop_ids)) * width)
    parents, tokens = jnp.divmod(places, logits.shape[-1])
    candidates = _Beams(beams.tokens[parents].at[:, length].set(tokens), beams.lineage[parents], logps)
    ends = _ends(search, tokens, time)

    # Only a candidate that would have won a beam may finish.
    scores = jnp.where(ends & is_open, logps / length**search.length_penalty, -jnp.inf)[:width]
    best = scores.argmax()
    leads = scores[best] > finished.scores[0]
    finished = _Finished(
        -jnp.sort(-jnp.concatenate([finished.scores, scores]))[:width],
        jnp.where(leads, candidates.tokens[best], finished.tokens),
        jnp.where(leads, length, finished.lengths),
    )
    growing = jnp.argsort(ends, stable=True)[:width]
    beams = jax.tree.map(lambda x: x[growing], candidates._replace(logps=jnp.where(ends, -jnp.inf, logps)))
    return beams, finished, is_open & _may_improve(search, beams.logps[0], finished.scores[-1], length)


def _may_improve(
    search: Search, best_logp: Float[Array, ""], worst_score: Float[Array, ""], length: Int[Array, ""]
) -> Bool[Array, ""]:
    """Whether to go on, given the best growing beam and the worst finished one, which is -inf until all are."""
    if search.early_stopping is True:
        return jnp.isneginf(worst_score)
    hoped_length = search.max_new_tokens if search.early_stopping == "never" and search.length_penalty > 0 else length
    return best_logp / hoped_length**search.length_penalty > worst_score


def _largest(values: Float[Array, " size"], count: int) -> tuple[Float[Array, " count"], Int[Array, " count"]]:
    """`lax.top_k` without a long sort: the largest values lie in the blocks with the highest peaks."""
    blocks = in_blocks(values)
    # In their own order, so that of equal values the first wins.
    chosen = jnp.sort(lax.top_k(blocks.max(-1), min(count, len(blocks)))[1])
    largest, places = lax.top_k(blocks[chosen].ravel(), count)
    block, place = jnp.divmod(places, blocks.shape[1])
    return largest, chosen[block] * blocks.shape[1] + place
