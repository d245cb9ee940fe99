"""Grouped products as XLA loops over tiles of rows, for CPU and GPU. There `lax.ragged_dot` does dense work.

A CPU repacks a matrix for each product, so tiles are tall. A group's last tile has the least of a few heights that
holds it, so that little of it is padding.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrl.ops.attention.tiles import precision_for

_HEIGHTS = 4
_LEAST_STEP, _MOST_STEP = 8, 64
"""Bounds on the difference between two heights."""

Visit = Callable[[Array, Int[Array, ""], Int[Array, ""], Bool[Array, "height 1"]], Array]
"""`visit(result so far, group, first row, which of the tile's rows it is to compute)`."""


def product(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "groups first second"],
    sizes: Int[Array, " groups"],
    transpose: bool,
) -> Float[Array, "rows outputs"]:
    """What `grouped_product` gives."""

    def visit(out: Array, group: Array, start: Array, is_own: Array) -> Array:
        tile, old = (lax.dynamic_slice_in_dim(each, start, len(is_own)) for each in (x, out))
        if transpose and len(tile) <= _LEAST_STEP:
            # A CPU repacks the right operand, which for so few rows takes longer than the product.
            new = lax.optimization_barrier(_einsum("oi,ti->ot", weights[group], tile)).T
        else:
            new = _einsum("ti,oi->to" if transpose else "ti,io->to", tile, weights[group])
        return lax.dynamic_update_slice_in_dim(out, jnp.where(is_own, new.astype(x.dtype), old), start, 0)

    return _over_tiles(visit, jnp.zeros((len(x), weights.shape[1 if transpose else 2]), x.dtype), sizes, len(x))


def outer(
    left: Float[Array, "rows first"], right: Float[Array, "rows second"], sizes: Int[Array, " groups"]
) -> Float[Array, "groups first second"]:
    """`left.T @ right` over the rows of each group."""

    def visit(out: Array, group: Array, start: Array, is_own: Array) -> Array:
        tiles = (jnp.where(is_own, lax.dynamic_slice_in_dim(each, start, len(is_own)), 0) for each in (left, right))
        return lax.dynamic_update_index_in_dim(out, out[group] + _einsum("tf,ts->fs", *tiles), group, 0)

    zeros = jnp.zeros((len(sizes), left.shape[1], right.shape[1]), jnp.float32)
    return _over_tiles(visit, zeros, sizes, len(left)).astype(left.dtype)


def tile_counts(sizes: Int[Array, " groups"], rows: int) -> dict[int, Int[Array, " groups"]]:
    """For each height, how many tiles of it each group has. Only a group's last tile is not of the greatest."""
    step = min(rows // len(sizes) // (2 * _LEAST_STEP) * _LEAST_STEP, _MOST_STEP)
    heights = range(step, (_HEIGHTS + 1) * step, step) if step else [_LEAST_STEP]
    whole, rest = jnp.divmod(sizes, heights[-1])
    last_height = (rest + heights[0] - 1) // heights[0] * heights[0]
    return {height: (last_height == height) + whole * (height == heights[-1]) for height in heights}


def _over_tiles(visit: Visit, result: Array, sizes: Int[Array, " groups"], rows: int) -> Array:
    ends, counts = sizes.cumsum(), tile_counts(sizes, rows)
    tallest = max(counts)
    for height, count in counts.items():
        # A group's shorter tile comes after all of its tall ones.
        firsts = ends - (sizes if height == tallest else sizes % tallest)
        result = _over_tiles_of(visit, result, min(height, rows), count, firsts, ends, rows)
    return result


def _over_tiles_of(
    visit: Visit,
    result: Array,
    height: int,
    counts: Int[Array, " groups"],
    firsts: Int[Array, " groups"],
    ends: Int[Array, " groups"],
    rows: int,
) -> Array:
    """Visits `counts` tiles of each group, from its row `firsts` on."""
    totals = counts.cumsum()

    def visit_tile(number: Int[Array, ""], result: Array) -> Array:
        group = (totals <= number).sum()
        first = firsts[group] + (number - totals[group] + counts[group]) * height
        start = jnp.minimum(first, rows - height)
        places = start + jnp.arange(height)[:, None]
        return visit(result, group, start, (first <= places) & (places < ends[group]))

    return lax.fori_loop(0, totals[-1], visit_tile, result)


def _einsum(subscripts: str, left: Array, right: Array) -> Array:
    return jnp.einsum(subscripts, left, right, precision=precision_for(left.dtype), preferred_element_type=jnp.float32)
