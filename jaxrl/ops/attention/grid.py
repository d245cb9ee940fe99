"""Runs a kernel over the live tiles only, so that a masked tile costs no product, no copy and no grid step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool

from jaxrl.ops.attention.tiles import Tiles, Visibility, list_tiles

# The grid is (output head, tile, query head among those that add to the output head).
TILE_AXIS, _GROUP_AXIS = 1, 2

# An array outside a kernel, and a reference to one head's block of it inside.
Buffer: TypeAlias = Any


class Queries(NamedTuple):
    """Operands that are cut into blocks of queries. Only the backward kernels have the last three."""

    q: Buffer
    horizon: Buffer
    d_out: Buffer = None
    logsumexp: Buffer = None
    mean_d_probs: Buffer = None


class Keys(NamedTuple):
    """Operands that are cut into blocks of keys."""

    k: Buffer
    v: Buffer
    until: Buffer
    positions: Buffer
    since: Buffer


def run_over_tiles(
    kernel: Callable[..., None],
    queries: Queries,
    keys: Keys,
    visibility: Visibility,
    *,
    outputs: Sequence[Array | jax.ShapeDtypeStruct],
    accumulators: Sequence[tuple[int, int]],
    by_key: bool = False,
    name: str,
    interpret: bool,
) -> tuple[Array, ...]:
    """Calls `kernel(tiles, queries, keys, *outputs, *accumulators)` on each live tile of each query head.

    Operands and outputs are [heads, tokens, dim], [heads, 1, tokens] or, if all heads share them, [1, tokens].
    Outputs are cut like the queries, or with `by_key` like the keys. All visits to one of their blocks are
    consecutive, as they must be: a TPU writes a block out when the grid leaves it, and never reads it back.
    """
    block = visibility.until.shape[-1]
    heads = queries.q.shape[0]
    group = heads // keys.k.shape[0]
    heads_per_output = group if by_key else 1
    tiles, count = list_tiles(visibility, by_key=by_key)

    def locate_queries(output_head: Array, step: Array, member: Array, tiles: Tiles) -> tuple[Array, Array]:
        return output_head * heads_per_output + member, tiles.query_block[step]

    def locate_keys(output_head: Array, step: Array, member: Array, tiles: Tiles) -> tuple[Array, Array]:
        # `//` would add sign handling, which jax 0.10 cannot lower unless a TPU or a mesh of them is at hand.
        head = output_head if by_key else jax.lax.div(output_head, jnp.int32(group))
        return head, tiles.key_block[step]

    cut_queries = partial(_block_spec, block, locate_queries)
    cut_keys = partial(_block_spec, block, locate_keys)
    return pl.pallas_call(
        kernel,
        out_shape=tuple(jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(heads // heads_per_output, count, heads_per_output),
            in_specs=(jax.tree.map(cut_queries, queries), jax.tree.map(cut_keys, keys)),
            out_specs=tuple(map(cut_keys if by_key else cut_queries, outputs)),
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in accumulators],
        ),
        # The two cores of a v4 or v5p chip split the output heads, so they never share a sum.
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary", "arbitrary")),
        name=name,
        interpret=interpret,
    )(tiles, queries, keys)


def is_first_visit(output_blocks: Buffer) -> Bool[Array, ""]:
    """Whether this grid step opens an output block, given the output block of every tile."""
    step = pl.program_id(TILE_AXIS)
    first_tile = (step == 0) | (output_blocks[step] != output_blocks[jnp.maximum(step - 1, 0)])
    return first_tile & (pl.program_id(_GROUP_AXIS) == 0)


def is_last_visit(output_blocks: Buffer) -> Bool[Array, ""]:
    """Whether this grid step completes an output block, given the output block of every tile."""
    step, last = pl.program_id(TILE_AXIS), pl.num_programs(TILE_AXIS) - 1
    last_tile = (step == last) | (output_blocks[step] != output_blocks[jnp.minimum(step + 1, last)])
    return last_tile & (pl.program_id(_GROUP_AXIS) == pl.num_programs(_GROUP_AXIS) - 1)


def _block_spec(
    block: int, locate: Callable[..., tuple[Array, Array]], array: Array | jax.ShapeDtypeStruct
) -> pl.BlockSpec:
    """Cuts `array` along its tokens. `locate` maps a grid point to a head and a block."""
    match array.shape:
        case (1, _):
            return pl.BlockSpec((1, block), lambda *point: (0, locate(*point)[1]))
        case (_, 1, _):
            return pl.BlockSpec((None, 1, block), lambda *point: (locate(*point)[0], 0, locate(*point)[1]))
        case _:
            return pl.BlockSpec((None, block, array.shape[-1]), lambda *point: (*locate(*point), 0))
