"""Grouped products on a TPU, by JAX's Megablox kernels (after Gale et al. 2022, arXiv:2211.15841)."""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

_LANES = 128
_MOST_ROWS = 512
_TILE_BYTES = 2048
"""Of one side of a matrix's tile. With its copies and its float32 sum, a step then takes 12 of the 16 MiB of VMEM."""


def product(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "groups first second"],
    sizes: Int[Array, " groups"],
    transpose: bool,
    interpret: bool,
) -> Float[Array, "rows outputs"]:
    """What `grouped_product` gives."""
    from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

    tiles = tiling(x, weights.shape[1 if transpose else 2], len(sizes))
    out = gmm(_padded(x, tiles[0]), weights, sizes, x.dtype, tiles, transpose_rhs=transpose, interpret=interpret)
    # The kernel leaves the rows after the last group unwritten.
    return jnp.where(jnp.arange(len(x))[:, None] < sizes.sum(), out[: len(x)], 0)


def outer(
    left: Float[Array, "rows first"], right: Float[Array, "rows second"], sizes: Int[Array, " groups"], interpret: bool
) -> Float[Array, "groups first second"]:
    """`left.T @ right` over the rows of each group."""
    from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

    tiles = tiling(left, right.shape[1], len(sizes))
    return tgmm(_padded(left, tiles[0]).T, _padded(right, tiles[0]), sizes, left.dtype, tiles, interpret=interpret)


def tiling(x: Float[Array, "rows inputs"], outputs: int, groups: int) -> tuple[int, int, int]:
    """A tile's rows, inputs and outputs. Two groups that meet in a tile each compute it, so it is half a mean group."""
    half_a_group = len(x) // groups // (2 * _LANES) * _LANES

    def side(size: int) -> int:
        tiles = pl.cdiv(size * x.dtype.itemsize, _TILE_BYTES)
        return min(size, pl.cdiv(size, tiles * _LANES) * _LANES)

    return min(max(half_a_group, _LANES), _MOST_ROWS), side(x.shape[1]), side(outputs)


def _padded(x: Float[Array, "rows columns"], multiple: int) -> Float[Array, "padded columns"]:
    return jnp.pad(x, ((0, -len(x) % multiple), (0, 0)))
