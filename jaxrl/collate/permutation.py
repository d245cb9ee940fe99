"""Batches for permutation language modelling (Yang et al. 2019, arXiv:1906.08237), drawn on the device.

A factorisation order never moves a token. It only decides, through a mask, which tokens each one sees.
"""

from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, Shaped

from jaxrl.collate.spans import argsort_of_draws, span_mask
from jaxrl.ops.explicit import accepts_explicit_sharding
from jaxrl.ops.masking import IGNORE


class LocalPerm(NamedTuple):
    """The results of XLNet's `_local_perm`, under its names."""

    perm_mask: Float[Array, "length length"]
    """1 in row `i` and column `j` where token `i` cannot see token `j`."""
    new_targets: Int[Array, " length"]
    target_mask: Float[Array, " length"]
    inputs_k: Int[Array, " length"]
    inputs_q: Float[Array, " length"]


class PermutationBatch(TypedDict):
    """A batch under the names of `XLNetLMHeadModel`'s arguments. The targets fill the slots from left to right."""

    input_ids: Int[Array, "rows length"]
    perm_mask: Bool[Array, "rows length length"]
    """True in row `i` and column `j` where token `i` cannot see token `j`."""
    target_mapping: Float[Array, "rows slots length"]
    """Each slot's position, one-hot; zeros in an unused slot."""
    target_mask: Float[Array, "rows slots"]
    labels: Int[Array, "rows slots"]


class _Part(NamedTuple):
    """The reused or the new tokens of a row, each of which has an order of its own."""

    name: str
    start: int
    length: int
    targets: int

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.length)


class _AttentionMask(NamedTuple):
    """Token `i` sees token `j` iff `rank[j] < reach[i]`."""

    rank: Int[Array, " length"]
    reach: Int[Array, " length"]

    @property
    def perm_mask(self) -> Bool[Array, "length length"]:
        return self.rank >= self.reach[:, None]


def local_perm(
    key: Key[Array, ""] | None,
    inputs: Int[Array, " length"],
    targets: Int[Array, " length"],
    is_masked: Shaped[Array, " length"],
    perm_size: int,
    *,
    sep_id: int = 4,
    cls_id: int = 3,
    pad_id: int | None = None,
    order: Int[Array, " length"] | None = None,
) -> LocalPerm:
    """XLNet's `_local_perm` for one row: draws a factorisation order, and gives the mask that imposes it.

    Ordinary tokens are seen by all, and see only each other. Masked tokens, SEP and CLS also see those of their kind
    that come earlier in the order. SEP and CLS see themselves, and are never targets. Padding is neither seen nor
    predicted.

    Args:
        key: Draws one permutation of `perm_size` offsets, which every block follows.
        inputs: The row's tokens.
        targets: The token after each input.
        is_masked: True at the tokens to predict.
        perm_size: The size of the blocks that are permuted. It divides the row's length.
        sep_id: The SEP token.
        cls_id: The CLS token.
        pad_id: The pad token, if the row may have padding.
        order: Each position's rank over the whole length. It replaces the draw, and then `key` may be None.

    Returns:
        `perm_mask`, which is 1 in row `i` and column `j` where token `i` cannot see token `j`; `new_targets`, which is
        `targets` shifted back, so that each is its own token; `target_mask`; and the inputs of the content and query
        streams, `inputs_k` and `inputs_q`.

    >>> inputs, targets, is_masked = jnp.array([[7, 8, 9], [8, 9, 5], [0, 1, 1]])
    >>> local_perm(None, inputs, targets, is_masked, 3, order=jnp.array([0, 2, 1])).perm_mask.astype(int).tolist()
    [[0, 1, 1], [0, 1, 0], [0, 1, 1]]
    """
    inputs, targets, is_masked = jnp.asarray(inputs), jnp.asarray(targets), jnp.asarray(is_masked, bool)
    shapes = [jnp.shape(array) for array in (inputs, targets, is_masked, order) if array is not None]
    if inputs.ndim != 1 or len(set(shapes)) > 1:
        raise ValueError(
            f"inputs, targets, is_masked and order must be rows of one length, but have the shapes {shapes}. "
            "For a batch, use jax.vmap."
        )
    _check_perm_size(perm_size, len(inputs), "the row")
    if order is None:
        if key is None:
            raise ValueError("There is neither a key nor an order. Give one of them.")
        order = _draw_order(key, len(inputs), perm_size)
    is_functional, is_padding = _kinds(inputs, sep_id, cls_id, pad_id)
    is_target = is_masked & ~is_functional & ~is_padding
    perm_mask = _attention_mask(jnp.asarray(order), is_target, is_functional).perm_mask | is_padding
    target_mask = is_target.astype(jnp.float32)
    new_targets = jnp.concatenate([inputs[:1], targets[:-1]])
    return LocalPerm(perm_mask.astype(jnp.float32), new_targets, target_mask, inputs, target_mask)


@accepts_explicit_sharding
def permutation_batch(
    key: Key[Array, "*rows"],
    input_ids: Int[Array, "rows length"],
    *,
    num_predict: int,
    reuse_len: int = 0,
    perm_size: int | None = None,
    word_starts: Bool[Array, "rows length"] | None = None,
    mask_alpha: int = 6,
    mask_beta: int = 1,
    sep_id: int = 4,
    cls_id: int = 3,
    pad_id: int | None = None,
) -> PermutationBatch:
    """Draws each row's targets and factorisation order, under the rules of `local_perm`.

    Args:
        key: One key, or one for each row, whose result then depends on nothing but that key and that row.
        input_ids: The tokens.
        num_predict: The targets in a row, which the two parts share by their lengths. Slots stay unused, with the
            label -100, only where a part has too few tokens that are not SEP, CLS or padding.
        reuse_len: The first tokens of a row, which become memory. They cannot see the rest, which sees them all.
        perm_size: The size of the blocks that are permuted; by default each part is one block.
        word_starts: The tokens that begin a word; by default all.
        mask_alpha: With `mask_beta`, spaces the spans: one of `n` words lies among `n * mask_alpha // mask_beta` more.
        mask_beta: See `mask_alpha`.
        sep_id: The SEP token.
        cls_id: The CLS token.
        pad_id: The pad token, if rows may have padding.

    Returns:
        A dict of `input_ids`, `perm_mask`, `target_mapping`, `target_mask` and `labels`, as transformers'
        `XLNetLMHeadModel` names them. The targets fill the `num_predict` slots from left to right.

    >>> batch = permutation_batch(jax.random.key(0), jnp.array([[7, 8, 4, 3]]), num_predict=3)
    >>> batch["labels"].tolist()
    [[7, 8, -100]]
    """
    input_ids = jnp.asarray(input_ids)
    word_starts = jnp.ones_like(input_ids, bool) if word_starts is None else jnp.asarray(word_starts, bool)
    if input_ids.ndim != 2 or word_starts.shape != input_ids.shape:
        raise ValueError(
            f"input_ids and word_starts must both be [rows, length], not {input_ids.shape} and {word_starts.shape}."
        )
    if min(mask_alpha, mask_beta) < 1:
        raise ValueError(f"mask_alpha and mask_beta must be at least 1, but are {mask_alpha} and {mask_beta}.")
    rows, length = input_ids.shape
    parts = split_row(length, reuse_len, num_predict, perm_size)

    def draw_part(key: Key[Array, ""], ids: Array, word_starts: Array, part: _Part) -> tuple[Array, _AttentionMask]:
        for_spans, for_order = jax.random.split(key)
        is_functional, is_padding = _kinds(ids, sep_id, cls_id, pad_id)
        eligible = ~is_functional & ~is_padding
        is_target = span_mask(
            for_spans, word_starts, eligible, part.targets, mask_alpha=mask_alpha, mask_beta=mask_beta
        )
        rank, reach = _attention_mask(
            _draw_order(for_order, part.length, perm_size or part.length), is_target, is_functional
        )
        # Every rank of the new part lies beyond every reach of the reused one, and padding lies beyond all.
        base = 2 * part.start
        return is_target, _AttentionMask(jnp.where(is_padding, 2 * length, base + rank), base + reach)

    def draw_row(key: Key[Array, ""], ids: Array, word_starts: Array) -> PermutationBatch:
        drawn = [
            draw_part(jax.random.fold_in(key, part.start), ids[part.columns], word_starts[part.columns], part)
            for part in parts
        ]
        is_target, mask = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *drawn)
        (positions,) = jnp.nonzero(is_target, size=num_predict, fill_value=length)
        return PermutationBatch(
            input_ids=ids,
            perm_mask=mask.perm_mask,
            target_mapping=jax.nn.one_hot(positions, length, dtype=jnp.float32),
            target_mask=(positions < length).astype(jnp.float32),
            labels=ids.astype(int).at[positions].get(mode="fill", fill_value=IGNORE),
        )

    return jax.vmap(draw_row)(_key_for_each(key, rows), input_ids, word_starts)


def split_row(length: int, reuse_len: int, num_predict: int, perm_size: int | None) -> list[_Part]:
    """The parts of a row. Sizes that do not go together raise `ValueError`."""
    if not 0 <= reuse_len < length:
        raise ValueError(f"reuse_len is {reuse_len}, but a row has {length} tokens. Set it from 0 to {length - 1}.")
    if not 1 <= num_predict <= length:
        raise ValueError(f"num_predict is {num_predict}, but a row has {length} tokens. Set it from 1 to {length}.")
    new_targets = num_predict * (length - reuse_len) // length
    reused = _Part("the reused part", 0, reuse_len, num_predict - new_targets)
    new = _Part("the new part" if reuse_len else "the row", reuse_len, length - reuse_len, new_targets)
    parts = [reused, new] if reuse_len else [new]
    if perm_size is not None:
        for part in parts:
            _check_perm_size(perm_size, part.length, part.name)
    return parts


def _check_perm_size(perm_size: int, length: int, name: str) -> None:
    if perm_size < 1 or length % perm_size:
        problem = "is larger than" if perm_size > length else "does not divide"
        raise ValueError(
            f"perm_size is {perm_size}, which {problem} {name}, of {length} tokens. Choose a divisor of {length}."
        )


def _key_for_each(key: Array, rows: int) -> Key[Array, " rows"]:
    key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    if key.shape not in ((), (rows,)):
        raise ValueError(f"key must be one key, or one for each of the {rows} rows, but has the shape {key.shape}.")
    return key if key.shape else jax.random.split(key, rows)


def _draw_order(key: Key[Array, ""], length: int, perm_size: int) -> Int[Array, " length"]:
    offsets = argsort_of_draws(jax.random.bits(key, (perm_size,), jnp.uint32))
    return (jnp.arange(0, length, perm_size)[:, None] + offsets).ravel()


def _kinds(
    ids: Int[Array, " length"], sep_id: int, cls_id: int, pad_id: int | None
) -> tuple[Bool[Array, " length"], Bool[Array, " length"]]:
    """Where SEP and CLS are, and where padding is."""
    is_padding = jnp.zeros_like(ids, bool) if pad_id is None else ids == pad_id
    return (ids == sep_id) | (ids == cls_id), is_padding


def _attention_mask(
    order: Int[Array, " length"], is_target: Bool[Array, " length"], is_functional: Bool[Array, " length"]
) -> _AttentionMask:
    """The mask that imposes `order`. Ordinary tokens share rank 0, and every token but a target sees its own rank."""
    rank = jnp.where(is_target | is_functional, order + 1, 0)
    return _AttentionMask(rank, rank + ~is_target)
