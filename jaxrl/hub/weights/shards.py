"""From stored tensors to a sharded array, with each host reading only its own share of the bytes.

A file holds a matrix row by row, but most weights are split by columns, and a request for part of every row would
be too small. So each host reads whole rows, and the devices trade them for columns. Where a tensor has a matrix
for each expert, a row is a whole expert.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxrl.devices.sharding import axis_names
from jaxrl.hub.weights.stored import blocks_of
from jaxrl.hub.weights.tensor_format import Readable
from jaxrl.hub.weights.weight_file import read_ahead


class Shard(NamedTuple):
    """The part of a weight that one or more of this host's devices hold."""

    rows: range
    columns: tuple[slice, ...]
    """Its slice of each later axis."""
    values: np.ndarray
    """With an axis of layers in front, even for a weight that is not stacked."""


def read_sharded(layers: Sequence[Readable], weight: jax.ShapeDtypeStruct) -> jax.Array:
    """The array that `weight` describes, from its one tensor or from one for each layer. Every host calls this."""
    sharding, row_axis = weight.sharding, weight.ndim - len(layers[0].shape)
    if not layers[0].shape:
        scalars = np.reshape([layer.read_whole() for layer in layers], weight.shape).astype(weight.dtype)
        return jax.make_array_from_callback(weight.shape, sharding, scalars.__getitem__)
    # A lone host needs every byte anyway, and is spared a compilation.
    by_rows = None if sharding.is_fully_addressable else split_by_rows(sharding, weight.shape, row_axis)
    array = _read(layers, weight, by_rows or sharding, row_axis)
    if by_rows:
        array = rows_to_columns(by_rows, sharding)(array)
    # Otherwise the host would hold every weight that is still on its way to the devices.
    return array.block_until_ready()


def split_by_rows(sharding: NamedSharding, shape: Sequence[int], row_axis: int) -> NamedSharding | None:
    """`sharding` with the mesh axes that split one later axis moved to the rows, if it has any and they divide."""
    later = [axis for axis in range(row_axis + 1, len(shape)) if _mesh_axes(sharding, axis)]
    if len(later) != 1:
        return None
    names = _mesh_axes(sharding, row_axis) + _mesh_axes(sharding, later[0])
    if shape[row_axis] % math.prod(sharding.mesh.shape[name] for name in names):
        return None
    whole = [None] * (len(shape) - row_axis - 1)
    return NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:row_axis], names, *whole))


@functools.cache
def rows_to_columns(by_rows: NamedSharding, sharding: NamedSharding) -> Callable[[jax.Array], jax.Array]:
    """Reshards an array by one all-to-all. Left to itself, the compiler may gather all of it on every device."""
    row_axis, column_axis = (x for x in range(len(by_rows.spec)) if _mesh_axes(by_rows, x) != _mesh_axes(sharding, x))

    def trade(rows: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(rows, _mesh_axes(sharding, column_axis), column_axis, row_axis, tiled=True)

    traded = jax.shard_map(trade, mesh=sharding.mesh, in_specs=by_rows.spec, out_specs=sharding.spec)
    return jax.jit(traded, out_shardings=sharding)


def _mesh_axes(sharding: NamedSharding, axis: int) -> tuple[str, ...]:
    return axis_names(sharding.spec[axis])


def _read(
    layers: Sequence[Readable], weight: jax.ShapeDtypeStruct, sharding: NamedSharding, row_axis: int
) -> jax.Array:
    shape = sharding.shard_shape(weight.shape)
    shards = {}
    for index in set(map(_bounds, sharding.addressable_devices_indices_map(weight.shape).values())):
        rows, *columns = (slice(*bounds) for bounds in index[row_axis:])
        values = np.empty((len(layers), *shape[row_axis:]), weight.dtype)
        shards[index] = Shard(range(weight.shape[row_axis])[rows], tuple(columns), values)

    def fill(request: tuple[int, range]) -> None:
        layer, rows = request
        block = layers[layer].read_rows(rows)
        for shard in shards.values():
            start, stop = max(rows.start, shard.rows.start), min(rows.stop, shard.rows.stop)
            if start < stop:
                part = block[start - rows.start : stop - rows.start, *shard.columns]
                shard.values[layer, start - shard.rows.start : stop - shard.rows.start] = part

    wanted = [shard.rows for shard in shards.values()]
    requests = ((layer, rows) for layer, tensor in enumerate(layers) for rows in blocks_of(tensor, wanted))
    for _ in read_ahead(fill, requests):
        pass
    return jax.make_array_from_callback(weight.shape, sharding, lambda x: shards[_bounds(x)].values.reshape(shape))


def _bounds(index: Sequence[slice] | None) -> tuple[tuple[int | None, int | None], ...]:
    """A device's slices in a form that can be hashed."""
    return tuple((part.start, part.stop) for part in index or ())
