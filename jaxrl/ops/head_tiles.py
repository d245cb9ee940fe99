"""The walk over an output head's logits, which never holds them all.

Logits exist one tile at a time, a chunk of positions by a block of the vocabulary, and the backward pass
computes each tile again. Each row's scored positions are first moved to its front, so that the loop over chunks
stops at the last of them: a prompt costs no projection. Several heads can be walked side by side.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, DTypeLike, Float, Int, Shaped

from jaxrl.ops.head_split import HeadSplit
from jaxrl.ops.soft_cap import soft_cap_slope, soft_capped

_MAX_BLOCK = 8192
_MIN_CHUNK, _MAX_CHUNK = 128, 1024

Count = TypeVar("Count", int, Array)
P = TypeVar("P")
"""A tree of arrays that have a value for each position."""
T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Head:
    """All that one model's logits follow from. The same tree also holds its shardings and its gradient."""

    hidden: Array
    """`[rows, length, embed]`."""
    unembedding: Array
    """`[vocab, embed]`."""
    cap: float | None = field(metadata={"static": True})
    split: HeadSplit = field(metadata={"static": True})

    @property
    def specs(self) -> Any:
        """How the two arrays lie on the mesh."""
        return jax.tree.unflatten(jax.tree.structure(self), [self.split.by_rows, self.split.by_width])

    @property
    def trained_marker(self) -> tuple[()] | None:
        """Of a custom gradient's primals: None if the unembedding needs no gradient. Residuals cannot hold a bool."""
        return () if self.unembedding.perturbed else None  # type: ignore[attr-defined]


class Compaction:
    """Moves the scored positions of each row to its front, and pads the rows to whole chunks."""

    def __init__(self, scored: Bool[Array, "*batch"]) -> None:
        self._shape = scored.shape
        self._scored = jnp.reshape(scored, (-1, scored.shape[-1] if scored.shape else 1))
        # Rows are sorted one by one, so nothing moves between the devices that hold them.
        self._order = jnp.argsort(~self._scored, axis=1, stable=True)

    def apply(self, values: Shaped[Array, "..."], blank: int = 0) -> Shaped[Array, "rows padded ..."]:
        """Takes a value or a vector for each position. Those that are not scored become `blank`."""
        rows, length = self._scored.shape
        values = jnp.asarray(values).reshape((rows, length, *values.shape[len(self._shape) :]))
        scored, order = (jnp.expand_dims(x, range(2, values.ndim)) for x in (self._scored, self._order))
        blank_value = jnp.array(blank, values.dtype)
        values = jnp.take_along_axis(jnp.where(scored, values, blank_value), order, axis=1)
        padding = [(0, 0), (0, -length % _chunk_size(length))] + [(0, 0)] * (values.ndim - 2)
        return jnp.pad(values, padding, constant_values=blank_value)

    def undo(self, values: Float[Array, "rows padded"]) -> Float[Array, "*batch"]:
        """Each value at its own position, and 0 at those that are not scored."""
        values = jnp.take_along_axis(values, jnp.argsort(self._order, axis=1), axis=1)
        return jnp.where(self._scored, values, 0.0).reshape(self._shape)


class Tile(NamedTuple):
    logits: tuple[Float[Array, "rows chunk block"], ...]
    """Of each head, after its cap."""
    ids: Int[Array, " block"]
    """The tokens. The last block overlaps its neighbour, and has -1 there."""

    @property
    def is_new(self) -> Bool[Array, " block"]:
        return self.ids >= 0


class _Block(NamedTuple):
    weights: tuple[Array, ...]
    ids: Int[Array, " block"]
    start: Int[Array, ""]


class Tiles:
    """One device's grid of tiles, which both passes walk: blocks outside, chunks inside.

    It covers the tokens for which every head has a row.
    """

    def __init__(self, heads: tuple[Head, ...], scored: Bool[Array, "rows length"]) -> None:
        self._heads, self._scored, self.split = heads, scored, heads[0].split
        self.vocabulary = min(len(head.unembedding) for head in heads)
        self._block_size = _block_size(self.vocabulary, self.split.vocabulary_parts)
        self._blocks = _ceil_div(self.vocabulary, self._block_size)
        self._chunk_size = _chunk_size(scored.shape[1])
        self._chunks = _ceil_div(scored.sum(1).max(), self._chunk_size)

    def zeros(self) -> Float[Array, "rows length"]:
        return jnp.zeros_like(self._scored, jnp.float32)

    def fold(self, update: Callable[[T, Tile, P], T], start: T, given: P) -> T:
        """Updates `start` with every tile. `update` gets the tile's own positions of that and of `given`."""

        def visit_block(index: Array, running: T) -> T:
            block = self._block(index)

            def visit_chunk(chunk: Array, running: T) -> T:
                part = update(self._read(running, chunk), self._tile(block, chunk), self._read(given, chunk))
                return self._write(running, part, chunk)

            return lax.fori_loop(0, self._chunks, visit_chunk, running)

        return lax.fori_loop(0, self._blocks, visit_block, start)

    def pull_back(self, d_logits_of: Callable[[Tile, P], Array], given: P, *, trained: bool) -> tuple[Array, Any]:
        """The gradients of the first head's hidden states, and of its unembedding if that is `trained`."""
        head, split = self._heads[0], self.split
        hidden, unembedding, cap = head.hidden, head.unembedding, head.cap

        def start_gradient(weights: Array, dtype: DTypeLike) -> Array | None:
            return jnp.zeros_like(weights, dtype) if trained else None

        def visit_block(count: Array, grads: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
            d_hidden, d_unembedding = grads
            # Backwards, so that the last block's zeros in the overlap are overwritten by its neighbour.
            block = self._block(self._blocks - 1 - count)

            def visit_chunk(chunk: Array, grads: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
                d_hidden, d_weights = grads
                tile = self._tile(block, chunk)
                d_logits = jnp.where(tile.is_new, d_logits_of(tile, self._read(given, chunk)), 0.0)
                if cap is not None:
                    d_logits *= soft_cap_slope(tile.logits[0], cap)
                d_logits = d_logits.astype(hidden.dtype)
                if d_weights is not None:
                    d_weights += _dot("tv,td->vd", d_logits, self._read(hidden, chunk))
                d_chunk = _dot("tv,vd->td", d_logits, block.weights[0]).reshape(*d_logits.shape[:2], -1)
                return self._write(d_hidden, self._read(d_hidden, chunk) + d_chunk, chunk), d_weights

            grads = d_hidden, start_gradient(block.weights[0], jnp.float32)
            d_hidden, d_weights = lax.fori_loop(0, self._chunks, visit_chunk, grads)
            if d_unembedding is not None:
                d_unembedding = lax.dynamic_update_slice_in_dim(
                    d_unembedding, split.scatter(d_weights).astype(unembedding.dtype), block.start, 0
                )
            return d_hidden, d_unembedding

        grads = jnp.zeros_like(hidden, jnp.float32), start_gradient(unembedding, unembedding.dtype)
        d_hidden, d_unembedding = lax.fori_loop(0, self._blocks, visit_block, grads)
        d_hidden = split.sum_over_vocabulary(d_hidden).astype(hidden.dtype)
        return d_hidden, split.sum_over_copies(d_unembedding) if trained else None

    def _block(self, index: Int[Array, ""]) -> _Block:
        start = jnp.minimum(index * self._block_size, self.vocabulary - self._block_size)
        ids = self.split.own_ids(start + jnp.arange(self._block_size))

        def weights_of(head: Head) -> Array:
            shard = lax.dynamic_slice_in_dim(head.unembedding, start, self._block_size)
            return head.split.gather(shard.astype(head.hidden.dtype))

        return _Block(tuple(map(weights_of, self._heads)), jnp.where(ids >= index * self._block_size, ids, -1), start)

    def _tile(self, block: _Block, chunk: Int[Array, ""]) -> Tile:
        def logits_of(head: Head, weights: Array) -> Array:
            logits = _dot("td,vd->tv", self._read(head.hidden, chunk), weights)
            return soft_capped(logits.reshape(-1, self._chunk_size, len(weights)), head.cap)

        return Tile(tuple(map(logits_of, self._heads, block.weights)), block.ids)

    def _read(self, arrays: P, chunk: Int[Array, ""]) -> P:
        size = self._chunk_size
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, chunk * size, size, axis=1), arrays)

    def _write(self, arrays: P, values: P, chunk: Int[Array, ""]) -> P:
        start = chunk * self._chunk_size
        return jax.tree.map(lambda x, new: lax.dynamic_update_slice_in_dim(x, new, start, axis=1), arrays, values)


def walk_forward(
    walk: Callable[[Tiles, P], T], heads: tuple[Head, ...], scored: Bool[Array, "rows length"], given: P
) -> T:
    """Runs `walk` on each device's tiles. Its results have a value for each position."""
    return _on_each_device(walk, heads, scored, given, heads[0].split.by_rows)


def walk_backward(
    d_logits_of: Callable[[Tile, P], Array],
    heads: tuple[Head, ...],
    scored: Bool[Array, "rows length"],
    given: P,
    *,
    trained: bool,
) -> Head:
    """The first head's gradient, from that of its capped logits in each tile. A frozen unembedding costs no product."""
    split = heads[0].split

    def walk(tiles: Tiles, given: P) -> tuple[Array, Any]:
        return tiles.pull_back(d_logits_of, given, trained=trained)

    d_hidden, d_unembedding = _on_each_device(walk, heads, scored, given, (split.by_rows, split.by_width))
    return replace(heads[0], hidden=d_hidden, unembedding=d_unembedding)


def _on_each_device(walk: Callable[[Tiles, P], T], heads: tuple[Head, ...], scored: Array, given: P, specs: Any) -> T:
    def own_rows(heads: tuple[Head, ...], scored: Array, given: P) -> T:
        return walk(Tiles(heads, scored), given)

    split = heads[0].split
    in_specs = tuple(head.specs for head in heads), split.by_rows, split.by_rows
    return split.on_each_device(own_rows, in_specs, specs)(heads, scored, given)


class Softmax(NamedTuple):
    """Each position's softmax over the whole vocabulary."""

    peak: Float[Array, "rows length"]
    log_mass: Float[Array, "rows length"]
    """Relative to `peak`. Kept apart from it, so that a difference of two large logits is exact."""
    means: tuple[Float[Array, "rows length"], ...]
    """The expectation of each value that `OnlineSoftmax.update` was given."""

    @property
    def normaliser(self) -> Float[Array, "rows length"]:
        return self.peak + self.log_mass


class OnlineSoftmax(NamedTuple):
    """A softmax over the blocks seen so far. `mass` and `moments` are relative to `peak`."""

    peak: Array
    mass: Array
    moments: tuple[Array, ...]

    @classmethod
    def start(cls, tiles: Tiles, moments: int) -> Self:
        zeros = tiles.zeros()
        return cls(zeros - jnp.inf, zeros, (zeros,) * moments)

    def update(self, logits: Array, is_new: Array, *values: Array) -> "OnlineSoftmax":
        """Adds a tile, with one of `values` for each moment."""
        peak = jnp.maximum(self.peak, logits.max(-1))
        decay = jnp.exp(self.peak - peak)
        mass = jnp.where(is_new, jnp.exp(logits - peak[..., None]), 0.0)
        moments = (old * decay + (mass * x).sum(-1) for old, x in zip(self.moments, values, strict=True))
        return OnlineSoftmax(peak, self.mass * decay + mass.sum(-1), tuple(moments))

    def finish(self, split: HeadSplit) -> Softmax:
        """Joins the devices that share the vocabulary."""
        peak, mass, moments = self
        if split.vocabulary:
            peak = split.max_over_vocabulary(self.peak)
            decay = jnp.where(self.peak == peak, 1.0, jnp.exp(self.peak - peak))
            mass, moments = jax.tree.map(lambda x: split.sum_over_vocabulary(x * decay), (mass, moments))
        # Chunks past the last scored position were never visited.
        peak, mass = jnp.where(mass == 0, 0.0, peak), jnp.maximum(mass, 1.0)
        return Softmax(peak, jnp.log(mass), tuple(moment / mass for moment in moments))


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


def _dot(subscripts: str, *operands: Array) -> Array:
    """A product of matrices, with the rows of the batch laid end to end. With more axes, a CPU is slower."""
    precision = jax.default_matmul_precision.value
    if precision is None and operands[0].dtype == jnp.float32:
        # An accelerator would round the operands, a TPU to bfloat16.
        precision = "highest"
    matrices = [operand.reshape(-1, operand.shape[-1]) for operand in operands]
    return jnp.einsum(subscripts, *matrices, precision=precision, preferred_element_type=jnp.float32)
