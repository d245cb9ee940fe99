"""Sources and targets as an encoder-decoder takes them."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxrl.ops.explicit import accepts_explicit_sharding
from jaxrl.ops.masking import IGNORE


class Padded(NamedTuple):
    """Rows of tokens as the host lays them out. What lies past a row's length is never read."""

    tokens: Int[Array, "*rows width"]
    lengths: Int[Array, "*rows"]

    @property
    def mask(self) -> Bool[Array, "*rows width"]:
        return jnp.arange(self.tokens.shape[-1]) < self.lengths[..., None]


class Seq2SeqRows(NamedTuple):
    """One example to a row. A row may have several targets, along an axis of their own."""

    sources: Padded
    targets: Padded | None
    ids: Int[Array, " rows"]


@accepts_explicit_sharding
def shift_tokens_right(
    labels: Int[Array, "*batch time"],
    pad_token_id: int,
    decoder_start_token_id: int | None = None,
    *,
    wrap: bool = False,
) -> Int[Array, "*batch time"]:
    """Makes the inputs of an encoder-decoder's decoder from its labels.

    Args:
        labels: The target tokens, with -100 at padding.
        pad_token_id: The token that takes the place of -100.
        decoder_start_token_id: The first input, for T5 and BART. T5's is its pad token.
        wrap: mBART's rule: a row starts with its own last token that is neither -100 nor the pad token.

    Returns:
        The start token, followed by all of `labels` but the last.

    >>> labels = jnp.array([[7, 2, 250, -100]])
    >>> shift_tokens_right(labels, 1, 2).tolist(), shift_tokens_right(labels, 1, wrap=True).tolist()
    ([[2, 7, 2, 250]], [[250, 7, 2, 250]])
    """
    if pad_token_id is None:
        raise ValueError("pad_token_id is None, but a pad token must take the place of -100. Give the tokenizer one.")
    if wrap == (decoder_start_token_id is not None):
        raise ValueError("Give exactly one of decoder_start_token_id (T5, BART) and wrap=True (mBART).")
    labels = jnp.asarray(labels)
    if labels.ndim == 0 or labels.shape[-1] == 0:
        raise ValueError(f"labels needs at least one token on its last axis, but has shape {labels.shape}.")
    return _shift(labels, (labels != IGNORE) & (labels != pad_token_id), pad_token_id, decoder_start_token_id)


def seq2seq_inputs(rows: Seq2SeqRows, pad_token_id: int, decoder_start_token_id: int | None) -> dict[str, Array]:
    """The arguments of an encoder-decoder, under transformers' names. With no start token, the targets wrap.

    >>> padded = Padded(jnp.array([[7, 2, 9]]), jnp.array([2]))
    >>> batch = seq2seq_inputs(Seq2SeqRows(padded, padded, jnp.array([5])), 2, 0)
    >>> [batch[key].tolist() for key in ("attention_mask", "decoder_input_ids", "labels", "ids")]
    [[[1, 1, 0]], [[0, 7, 2]], [[7, 2, -100]], [5]]
    """
    sources, targets, ids = rows
    batch = {
        "input_ids": jnp.where(sources.mask, sources.tokens, pad_token_id),
        "attention_mask": sources.mask.astype(jnp.int32),
    }
    if targets is not None:
        labels = jnp.where(targets.mask, targets.tokens, IGNORE)
        batch |= {
            "decoder_input_ids": _shift(labels, targets.mask, pad_token_id, decoder_start_token_id),
            "labels": labels,
        }
    return batch | {"ids": ids}


def _shift(
    labels: Int[Array, "*batch time"], real: Bool[Array, "*batch time"], pad: int, start: int | None
) -> Int[Array, "*batch time"]:
    tokens = jnp.where(labels == IGNORE, pad, labels)
    if start is None:
        last = jnp.where(real, jnp.arange(labels.shape[-1]), 0).max(-1, keepdims=True)
        first = jnp.take_along_axis(tokens, last, axis=-1)
    else:
        first = jnp.full_like(tokens[..., :1], start)
    return jnp.concatenate([first, tokens[..., :-1]], axis=-1)
