"""Sums that each replica along `data` keeps to itself, so that they cross between replicas only once.

Such a sum has a first axis with one entry for each replica, so a device holds as many bytes as it would of the total.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxrl.devices.placement import shardings_of

REPLICA = "replica"
"""The axis that collectives name inside `in_each_replica`."""

_PIECE = 2**24
"""The numbers in one all-reduce: 64 MiB in float32, which outweighs a network's latency."""


def one_for_each_replica(abstract: PyTree) -> PyTree:
    """The shapes of the replicas' own sums, for totals of these shapes."""

    def stacked(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        mesh, spec = leaf.sharding.mesh, leaf.sharding.spec
        sharding = NamedSharding(mesh, PartitionSpec("data", *spec))
        return jax.ShapeDtypeStruct((mesh.shape["data"], *leaf.shape), leaf.dtype, sharding=sharding)

    return jax.tree.map(stacked, abstract)


def exchanged(sums: PyTree, abstract: PyTree) -> PyTree:
    """Gives every replica the total in place of its own sum. `abstract` describes the totals."""
    specs = specs_of(one_for_each_replica(abstract))
    add_up = partial(jax.tree.map, _sum_in_pieces)
    return jax.shard_map(add_up, in_specs=(specs,), out_specs=specs, check_vma=False)(sums)


def _sum_in_pieces(own: Array) -> Array:
    """The compiler would join the all-reduces of whole arrays into one, whose result is a second copy of them all."""
    if own.size <= _PIECE:
        return lax.psum(own, "data")
    rows = max(1, own.shape[1] * _PIECE // own.size)
    pieces, rest = divmod(own.shape[1], rows)

    def sum_piece(index: int | Array, own: Array, size: int = rows) -> Array:
        piece = lax.dynamic_slice_in_dim(own, index * rows, size, axis=1)
        return lax.dynamic_update_slice_in_dim(own, lax.psum(piece, "data"), index * rows, axis=1)

    own = lax.fori_loop(0, pieces, sum_piece, own)
    return sum_piece(pieces, own, rest) if rest else own


def totals(sums: PyTree, abstract: PyTree) -> PyTree:
    """Drops the replicas' axis of sums that have been `exchanged`. Nothing moves."""
    specs = specs_of(one_for_each_replica(abstract))
    return jax.shard_map(own_entry, in_specs=(specs,), out_specs=specs_of(abstract), check_vma=False)(sums)


def own_entry(sums: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[0], sums)


def specs_of(abstract: PyTree) -> PyTree:
    return jax.tree.map(lambda sharding: sharding.spec, shardings_of(abstract))


def in_each_replica(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """A `shard_map` over `REPLICA`. Inside it, the mesh's `data` is 1, and the compiler partitions the other axes."""

    def mapped(*arguments: Any) -> Any:
        mesh = jax.sharding.get_abstract_mesh()
        data, *others = mesh.axis_sizes
        sizes, axes = (data, 1, *others), (REPLICA, *mesh.axis_names)
        apart = AbstractMesh(sizes, axes, (AxisType.Auto,) * len(axes), abstract_device=mesh.abstract_device)
        each = jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names={REPLICA}, check_vma=False)
        with jax.sharding.use_abstract_mesh(apart):
            return each(*arguments)

    return mapped
