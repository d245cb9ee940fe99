"""Drawing a token from logits, at a temperature and after top-k, top-p and min-p."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Key

from jaxrl.inference.completions import Sampling

Logits = Float[Array, "*batch vocab"]


def draw_at(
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
