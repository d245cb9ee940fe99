"""Putting a host's arrays on the mesh."""

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxrl.devices.sharding import mesh_axes


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def row_sharding(mesh: Mesh) -> NamedSharding:
    """Splits an array's first axis over the devices that share a batch."""
    return NamedSharding(mesh, PartitionSpec(mesh_axes(mesh, "batch")))


def local_rows(mesh: Mesh, rows: int) -> tuple[int, ...]:
    """Which of that many rows this host's devices hold."""
    shards = row_sharding(mesh).addressable_devices_indices_map((rows,)).values()
    return tuple(sorted({row for index in shards if index for row in range(rows)[index[0]]}))


def shardings_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def on_devices(tree: PyTree, sharding: NamedSharding) -> PyTree:
    """Each array of this host as its part of a global one. What lies on the mesh already stays."""

    def place(x: PyTree) -> Array:
        is_placed = isinstance(getattr(x, "sharding", None), NamedSharding)
        return x if is_placed else jax.make_array_from_process_local_data(sharding, x)

    return jax.tree.map(place, tree)


def abstract_like(tree: PyTree, sharding: jax.sharding.Sharding) -> PyTree:
    """The shapes of `tree`, as if its arrays lay on the devices."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
