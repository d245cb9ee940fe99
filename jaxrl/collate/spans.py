"""Which tokens of a row are predicted: spans of whole words, as in XLNet (Yang et al. 2019, arXiv:1906.08237)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Key, UInt32

MAX_WORDS = 5
"""The longest span."""


def span_mask(
    key: Key[Array, ""],
    word_starts: Bool[Array, " length"],
    eligible: Bool[Array, " length"],
    count: int,
    *,
    mask_alpha: int = 6,
    mask_beta: int = 1,
) -> Bool[Array, " length"]:
    """Chooses `count` of the eligible tokens, or all of them if there are fewer.

    Spans come first, in a random order, so that a small `count` favours neither end of the row. Single words make up
    the rest. A word is cut only when every word that is left has more pieces than there are places.
    """
    length = len(eligible)
    starts = eligible & (word_starts | ~jnp.pad(eligible, (1, 0))[:-1])
    word = jnp.maximum(jnp.cumsum(starts) - 1, 0)
    sizes = jnp.zeros(length, int).at[word].add(eligible)
    queue = argsort_of_draws(_priorities(key, length, mask_alpha, mask_beta))
    taken = jnp.zeros_like(sizes).at[queue].set(_take_greedily(sizes[queue], count))
    piece = jnp.cumsum(eligible) - 1 - (jnp.cumsum(sizes) - sizes)[word]
    return eligible & (piece < taken[word])


def argsort_of_draws(draws: UInt32[Array, " length"]) -> Int[Array, " length"]:
    """Sorts random numbers by their high bits. The low ones carry the index, as one array sorts far faster than two."""
    low = jnp.uint32(2 ** len(draws).bit_length() - 1)
    return (jax.lax.sort(draws & ~low | jnp.arange(len(draws), dtype=jnp.uint32), is_stable=False) & low).astype(int)


def _priorities(key: Key[Array, ""], words: int, mask_alpha: int, mask_beta: int) -> UInt32[Array, " words"]:
    """One random number for all the words of a span, and a larger one for each other word.

    The row is cut into windows. Each holds a span of `n` words, with weight `1 / n`, at a random place among
    `n * mask_alpha // mask_beta` others.
    """
    windows = words // (1 + mask_alpha // mask_beta) + 1
    draws = jax.random.bits(key, (3 * windows + words,), jnp.uint32) >> 1
    for_size, for_place, for_span, for_word = jnp.split(draws, [windows, 2 * windows, 3 * windows])
    weights = np.cumsum(1 / np.arange(1, MAX_WORDS + 1))
    size = 1 + (for_size[:, None] >= weights[:-1] / weights[-1] * 2**31).sum(1)
    context = size * mask_alpha // mask_beta
    first = jnp.cumsum(size + context) - size - context + for_place.astype(int) % jnp.maximum(context, 1)
    nth = jnp.arange(MAX_WORDS)
    members = jnp.where(nth < size[:, None], first[:, None] + nth, words)
    return (for_word + jnp.uint32(2**31)).at[members].set(for_span[:, None], mode="drop")


def _take_greedily(sizes: Int[Array, " words"], count: int) -> Int[Array, " words"]:
    """The pieces taken from each word, when words are taken in order and those that no longer fit are passed over."""

    def fitting(taken: Int[Array, " words"]) -> Int[Array, " words"]:
        return jnp.where((taken == 0) & (sizes <= count - taken.sum()), sizes, 0)

    def take_prefix(taken: Int[Array, " words"]) -> Int[Array, " words"]:
        offered = fitting(taken)
        return taken + jnp.where(taken.sum() + jnp.cumsum(offered) <= count, offered, 0)

    # The room left after a prefix is less than one word, so this takes a few rounds, not one for each word.
    taken = jax.lax.while_loop(lambda taken: fitting(taken).any(), take_prefix, jnp.zeros_like(sizes))
    left = sizes - taken
    return taken + jnp.clip(count - taken.sum() - (jnp.cumsum(left) - left), 0, left)
