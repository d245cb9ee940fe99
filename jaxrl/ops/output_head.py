"""Log-probabilities straight from hidden states, without ever holding all the logits.

Logits exist one tile at a time, a chunk of positions by a block of the vocabulary, and the backward pass
computes each tile again. Each row's targets are first moved to its front, so that the loop over chunks
stops at the last target: a prompt costs no projection.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jaxtyping import Array, Bool, DTypeLike, Float, Int

from jaxrl.ops.explicit import accepts_explicit_sharding
from jaxrl.ops.head_split import HeadSplit
from jaxrl.ops.masking import IGNORE, out_of_vocabulary
from jaxrl.ops.soft_cap import soft_cap_slope, soft_capped
from jaxrl.ops.varying import varying_alike

_MAX_BLOCK = 8192
_MIN_CHUNK, _MAX_CHUNK = 128, 1024

Count = TypeVar("Count", int, Array)
_Arrays = tuple[Array, Array, Array]
"""The hidden states, the unembedding and the targets."""


class TokenScores(NamedTuple):
    """Statistics of the logits at each position, 0 where there is no target. The first two have a gradient."""

    logps: Float[Array, "*batch"]
    entropy: Float[Array, "*batch"]
    mean_logit: Float[Array, "*batch"]
    is_top: Float[Array, "*batch"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CappedUnembedding:
    """The output head of a model that caps its logits. A bare matrix would give other probabilities, unnoticed."""

    weight: Float[Array, "vocab embed"]
    final_logit_softcapping: float = field(metadata={"static": True})


@accepts_explicit_sharding
def token_logps(
    hidden: Float[Array, "*batch embed"],
    unembedding: Float[Array, "vocab embed"] | CappedUnembedding,
    targets: Int[Array, "*batch"],
    *,
    final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
) -> Float[Array, "*batch"]:
    """Computes `log_softmax(hidden @ unembedding.T)` at `targets`. It does not shift.

    Neither this nor its gradient builds the `[*batch, vocab]` logits, and a frozen `unembedding` costs no gradient.

    Args:
        hidden: The final hidden states, in whose dtype the products take their operands. float32 is multiplied in full
            precision, on a TPU too, unless `jax.default_matmul_precision` says otherwise; bfloat16 is faster there.
        unembedding: The output head's matrix, or what `LoadedModel.unembedding` returns, which has the model's cap.
        targets: The token to score at each position, or -100 for none.
        final_logit_softcapping: With a cap of `c`, as in Gemma 2, the logits are `c * tanh(logits / c)`.
        temperature: Divides the logits, after the cap.

    Returns:
        Each target's log-probability in float32: 0 for -100, and NaN for any other id outside the vocabulary.

    >>> round(float(token_logps(jnp.ones((1, 3)), jnp.ones((4, 3)), jnp.array([2]))[0]), 4)
    -1.3863
    """
    cap = final_logit_softcapping
    if isinstance(unembedding, CappedUnembedding):
        if cap not in (None, unembedding.final_logit_softcapping):
            raise ValueError(
                f"final_logit_softcapping is {cap}, but the model's is {unembedding.final_logit_softcapping}. "
                "Leave it out."
            )
        cap = unembedding.final_logit_softcapping
        unembedding = unembedding.weight
    if isinstance(temperature, Real) and not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be finite and greater than 0, but is {temperature}.")
    hidden, cap = at_temperature(hidden, cap, temperature)
    return token_scores(hidden, unembedding, targets, soft_cap=cap).logps


def at_temperature(
    hidden: Float[Array, "*batch embed"], cap: float | None, temperature: float
) -> tuple[Float[Array, "*batch embed"], float | None]:
    """Divides the hidden states and the cap by `temperature`, which is the same as dividing the capped logits."""
    return jnp.asarray(hidden) / temperature, None if cap is None else cap / temperature


def token_scores(
    hidden: Float[Array, "*batch embed"],
    unembedding: Float[Array, "vocab embed"],
    targets: Int[Array, "*batch"],
    *,
    soft_cap: float | None = None,
) -> TokenScores:
    """`token_logps`, with the statistics that the same pass over the logits gives."""
    if hidden.shape[:-1] != targets.shape or unembedding.shape[1:] != hidden.shape[-1:]:
        raise ValueError(
            "Expected hidden [..., D], unembedding [V, D] and targets [...], "
            f"but got {hidden.shape}, {unembedding.shape} and {targets.shape}."
        )
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise ValueError(f"A soft cap must be finite and greater than 0, but is {soft_cap}. Pass None for no cap.")
    shape = targets.shape
    length = shape[-1] if shape else 1
    hidden, targets = jnp.reshape(hidden, (-1, length, hidden.shape[-1])), jnp.reshape(targets, (-1, length))
    scored = targets != IGNORE
    # Rows are sorted one by one, so nothing moves between the devices that hold them.
    order = jnp.argsort(~scored, axis=1, stable=True)
    hidden = jnp.take_along_axis(jnp.where(scored[..., None], hidden, 0), order[..., None], axis=1)
    spare = -length % _chunk_size(length)
    arrays = varying_alike(
        jnp.pad(hidden, ((0, 0), (0, spare), (0, 0))),
        jnp.asarray(unembedding),
        jnp.pad(jnp.take_along_axis(targets, order, axis=1), ((0, 0), (0, spare)), constant_values=IGNORE),
    )
    scores = _score_tiles(*arrays, soft_cap, HeadSplit.on_current_mesh(len(targets), unembedding.shape))
    back = jnp.argsort(order, axis=1)
    unknown = out_of_vocabulary(targets, unembedding.shape[0])

    def restore(values: Float[Array, "rows padded"]) -> Float[Array, "*batch"]:
        values = jnp.where(scored, jnp.take_along_axis(values, back, axis=1), 0.0)
        return jnp.where(unknown, jnp.nan, values).reshape(shape)

    return jax.tree.map(restore, scores)


def _chunk_size(length: int) -> int:
    """The positions in a tile: few enough to skip most of a prompt, and enough to keep the matrix unit busy."""
    power_of_two = 2 ** (length.bit_length() - 1)
    return min(length, _MAX_CHUNK, max(_MIN_CHUNK, power_of_two // 4))


def _block_size(vocabulary: int, parts: int) -> int:
    """The tokens in a block, of which each of `parts` devices takes an equal share."""
    uneven = vocabulary % parts
    blocks = max(_ceil_div(vocabulary, _MAX_BLOCK * parts), 2 if uneven else 1)
    return min(vocabulary - uneven, _ceil_div(vocabulary, blocks * parts * 128) * parts * 128)


def _ceil_div(dividend: Count, divisor: int) -> Count:
    return (dividend + divisor - 1) // divisor


class _Tiles:
    """One device's grid of tiles, which both passes walk: blocks outside, chunks inside."""

    def __init__(
        self,
        hidden: Float[Array, "rows length embed"],
        unembedding: Float[Array, "vocab shard"],
        targets: Int[Array, "rows length"],
        cap: float | None,
        split: HeadSplit,
    ) -> None:
        self.hidden, self.unembedding, self.targets, self.cap = hidden, unembedding, targets, cap
        self.split, self.vocabulary = split, unembedding.shape[0]
        self.block_size = _block_size(self.vocabulary, split.vocabulary_parts)
        self.blocks = _ceil_div(self.vocabulary, self.block_size)
        self.chunk_size = _chunk_size(targets.shape[1])
        self.chunks = _ceil_div((targets != IGNORE).sum(1).max(), self.chunk_size)

    def block(self, index: Int[Array, ""]) -> tuple[Float[Array, "block embed"], Int[Array, " block"], Int[Array, ""]]:
        """A block's weights, their token ids and its start. The last overlaps its neighbour, with ids of -1 there."""
        start = jnp.minimum(index * self.block_size, self.vocabulary - self.block_size)
        ids = self.split.own_ids(start + jnp.arange(self.block_size))
        weights = lax.dynamic_slice_in_dim(self.unembedding, start, self.block_size).astype(self.hidden.dtype)
        return self.split.gather(weights), jnp.where(ids >= index * self.block_size, ids, -1), start

    def read(self, array: Array, chunk: Int[Array, ""]) -> Array:
        return lax.dynamic_slice_in_dim(array, chunk * self.chunk_size, self.chunk_size, axis=1)

    def write(self, array: Array, values: Array, chunk: Int[Array, ""]) -> Array:
        return lax.dynamic_update_slice_in_dim(array, values, chunk * self.chunk_size, axis=1)

    def logits(
        self, weights: Float[Array, "block embed"], ids: Int[Array, " block"], chunk: Int[Array, ""]
    ) -> tuple[Float[Array, "rows chunk block"], Bool[Array, "rows chunk block"]]:
        """A tile's logits, and where its targets are."""
        logits = _dot("td,vd->tv", self.read(self.hidden, chunk), weights).reshape(-1, self.chunk_size, len(ids))
        return soft_capped(logits, self.cap), self.read(self.targets, chunk)[..., None] == ids


class _OnlineSoftmax(NamedTuple):
    """A softmax over the blocks seen so far. `mass` and `moment` are relative to `peak`."""

    peak: Array
    mass: Array
    moment: Array
    total: Array
    picked: Array

    def update(self, logits: Array, is_target: Array, is_new: Array) -> "_OnlineSoftmax":
        peak = jnp.maximum(self.peak, logits.max(-1))
        decay = jnp.exp(self.peak - peak)
        mass = jnp.where(is_new, jnp.exp(logits - peak[..., None]), 0.0)
        return _OnlineSoftmax(
            peak,
            self.mass * decay + mass.sum(-1),
            self.moment * decay + (mass * logits).sum(-1),
            self.total + jnp.where(is_new, logits, 0.0).sum(-1),
            self.picked + jnp.where(is_target, logits, 0.0).sum(-1),
        )

    def merged(self, split: HeadSplit) -> "_OnlineSoftmax":
        """Over all the devices that share the vocabulary."""
        if not split.vocabulary:
            return self
        peak = split.max_over_vocabulary(self.peak)
        decay = jnp.where(self.peak == peak, 1.0, jnp.exp(self.peak - peak))
        sums = self.mass * decay, self.moment * decay, self.total, self.picked
        return _OnlineSoftmax(peak, *map(split.sum_over_vocabulary, sums))


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _score_tiles(hidden: Array, unembedding: Array, targets: Array, cap: float | None, split: HeadSplit) -> TokenScores:
    return _softmax((hidden, unembedding, targets), cap, split)[0]


def _softmax(arrays: _Arrays, cap: float | None, split: HeadSplit) -> tuple[TokenScores, Float[Array, "rows length"]]:
    """The scores, and the logsumexp of each position's logits."""

    def own_rows(arrays: _Arrays) -> tuple[TokenScores, Array]:
        return _walk_forward(_Tiles(*arrays, cap, split))

    return split.on_each_device(own_rows, ((split.by_rows, split.by_width, split.by_rows),), split.by_rows)(arrays)


def _walk_forward(tiles: _Tiles) -> tuple[TokenScores, Float[Array, "rows length"]]:
    def visit_block(index: Array, running: _OnlineSoftmax) -> _OnlineSoftmax:
        weights, ids, _ = tiles.block(index)

        def visit_chunk(chunk: Array, running: _OnlineSoftmax) -> _OnlineSoftmax:
            part = _OnlineSoftmax(*(tiles.read(array, chunk) for array in running))
            part = part.update(*tiles.logits(weights, ids, chunk), ids >= 0)
            return _OnlineSoftmax(
                *(tiles.write(array, values, chunk) for array, values in zip(running, part, strict=True))
            )

        return lax.fori_loop(0, tiles.chunks, visit_chunk, running)

    zeros = jnp.zeros_like(tiles.targets, jnp.float32)
    seen = lax.fori_loop(0, tiles.blocks, visit_block, _OnlineSoftmax(zeros - jnp.inf, zeros, zeros, zeros, zeros))
    seen = seen.merged(tiles.split)
    # Chunks past the last target were never visited.
    mass = jnp.maximum(seen.mass, 1.0)
    peak = jnp.where(seen.mass == 0, 0.0, seen.peak)
    normaliser = peak + jnp.log(mass)
    scores = TokenScores(
        logps=seen.picked - peak - jnp.log(mass),
        entropy=normaliser - seen.moment / mass,
        mean_logit=seen.total / tiles.vocabulary,
        is_top=(seen.picked >= peak).astype(jnp.float32),
    )
    return scores, normaliser


def _forward(
    hidden: CustomVJPPrimal, unembedding: CustomVJPPrimal, targets: CustomVJPPrimal, cap: float | None, split: HeadSplit
) -> tuple[TokenScores, tuple]:
    arrays = hidden.value, unembedding.value, targets.value
    scores, normaliser = _softmax(arrays, cap, split)
    # Residuals hold no Python values, so their structure says whether the unembedding needs a gradient.
    return scores, (arrays, normaliser, scores.entropy, () if unembedding.perturbed else None)


class _ByPosition(NamedTuple):
    """What the backward pass reads at each position."""

    normaliser: Float[Array, "rows length"]
    entropy: Float[Array, "rows length"]
    d_logps: Float[Array, "rows length"]
    d_entropy: Float[Array, "rows length"] | None


def _backward(
    cap: float | None, split: HeadSplit, residuals: tuple, cotangents: TokenScores
) -> tuple[Array | None, Array | None, None]:
    d_logps, d_entropy = (None if isinstance(x, SymbolicZero) else x for x in (cotangents.logps, cotangents.entropy))
    if d_logps is None and d_entropy is None:
        return None, None, None
    arrays, normaliser, entropy, trained = residuals
    given = _ByPosition(normaliser, entropy, jnp.zeros_like(normaliser) if d_logps is None else d_logps, d_entropy)

    def own_rows(arrays: _Arrays, given: _ByPosition) -> tuple[Array, Array | None]:
        return _walk_backward(_Tiles(*arrays, cap, split), given, trained=trained is not None)

    rows, width = split.by_rows, split.by_width
    d_hidden, d_unembedding = split.on_each_device(own_rows, ((rows, width, rows), rows), (rows, width))(arrays, given)
    return d_hidden, d_unembedding, None


def _walk_backward(
    tiles: _Tiles, given: _ByPosition, *, trained: bool
) -> tuple[Float[Array, "rows length embed"], Float[Array, "vocab shard"] | None]:
    hidden, unembedding, cap, split = tiles.hidden, tiles.unembedding, tiles.cap, tiles.split
    normaliser, entropy, d_logps, d_entropy = given

    def start_gradient(weights: Array, dtype: DTypeLike) -> Array | None:
        return jnp.zeros_like(weights, dtype) if trained else None

    def visit_block(count: Array, grads: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
        d_hidden, d_unembedding = grads
        # Backwards, so that the last block's zeros in the overlap are overwritten by its neighbour.
        weights, ids, start = tiles.block(tiles.blocks - 1 - count)

        def visit_chunk(chunk: Array, grads: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
            d_hidden, d_weights = grads
            logits, is_target = tiles.logits(weights, ids, chunk)
            logps = logits - tiles.read(normaliser, chunk)[..., None]
            probabilities = jnp.where(ids >= 0, jnp.exp(logps), 0.0)
            d_logits = (is_target - probabilities) * tiles.read(d_logps, chunk)[..., None]
            if d_entropy is not None:
                slope = -probabilities * (logps + tiles.read(entropy, chunk)[..., None])
                d_logits += slope * tiles.read(d_entropy, chunk)[..., None]
            d_logits = (d_logits if cap is None else d_logits * soft_cap_slope(logits, cap)).astype(hidden.dtype)
            if d_weights is not None:
                d_weights += _dot("tv,td->vd", d_logits, tiles.read(hidden, chunk))
            d_chunk = _dot("tv,vd->td", d_logits, weights).reshape(*logits.shape[:2], -1)
            return tiles.write(d_hidden, tiles.read(d_hidden, chunk) + d_chunk, chunk), d_weights

        grads = d_hidden, start_gradient(weights, jnp.float32)
        d_hidden, d_weights = lax.fori_loop(0, tiles.chunks, visit_chunk, grads)
        if d_unembedding is not None:
            d_unembedding = lax.dynamic_update_slice_in_dim(
                d_unembedding, split.scatter(d_weights).astype(unembedding.dtype), start, 0
            )
        return d_hidden, d_unembedding

    grads = jnp.zeros_like(hidden, jnp.float32), start_gradient(unembedding, unembedding.dtype)
    d_hidden, d_unembedding = lax.fori_loop(0, tiles.blocks, visit_block, grads)
    d_hidden = split.sum_over_vocabulary(d_hidden).astype(hidden.dtype)
    return d_hidden, split.sum_over_copies(d_unembedding) if trained else None


_score_tiles.defvjp(_forward, _backward, symbolic_zeros=True)


def _dot(subscripts: str, *operands: Array) -> Array:
    """A product of matrices, with the rows of the batch laid end to end. With more axes, a CPU is slower."""
    precision = jax.default_matmul_precision.value
    if precision is None and operands[0].dtype == jnp.float32:
        # An accelerator would round the operands, a TPU to bfloat16.
        precision = "highest"
    matrices = [operand.reshape(-1, operand.shape[-1]) for operand in operands]
    return jnp.einsum(subscripts, *matrices, precision=precision, preferred_element_type=jnp.float32)
