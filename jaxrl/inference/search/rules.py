"""What a generation config rules out, penalises and forces, in the order in which transformers applies it."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl.inference.search.config import Search


def apply_rules(
    search: Search, scores: Float[Array, " vocab"], history: Int[Array, " steps"], time: Int[Array, ""]
) -> Float[Array, " vocab"]:
    """The scores of the token that follows `history[: time + 1]`, which opens with the start token."""
    vocabulary = jnp.arange(len(scores))

    def among(ids: tuple[int, ...]) -> Bool[Array, " vocab"]:
        return jnp.isin(vocabulary, jnp.array(ids, jnp.int32))

    def overwrite(chosen: Bool[Array, " steps"], values: float | Float[Array, " steps"]) -> Float[Array, " vocab"]:
        return scores.at[jnp.where(chosen, history, len(scores))].set(values, mode="drop")

    seen = jnp.arange(len(history)) <= time
    if (penalty := search.repetition_penalty) != 1:
        scores = overwrite(seen, scores[history] * jnp.where(scores[history] < 0, penalty, 1 / penalty))
    if search.no_repeat_ngram_size:
        scores = overwrite(seen & _follows_the_latest(history, time, search.no_repeat_ngram_size - 1), -jnp.inf)
    if search.min_new_tokens:
        scores = jnp.where(among(search.stop_ids) & (time < search.min_new_tokens), -jnp.inf, scores)
    first = () if search.forced_bos_token_id is None else (search.forced_bos_token_id,)
    for when, forced in [(0, first), (search.max_new_tokens - 1, search.forced_eos_ids)]:
        if forced:
            scores = jnp.where(time == when, jnp.where(among(forced), 0.0, -jnp.inf), scores)
    return scores


def _follows_the_latest(history: Int[Array, " steps"], time: Int[Array, ""], count: int) -> Bool[Array, " steps"]:
    """The places that come right after a copy of the latest `count` tokens."""
    follows = jnp.arange(len(history)) >= count
    for back in range(count):
        follows &= jnp.roll(history, back + 1) == history[time - back]
    return follows
