"""How the devices of a mesh share the output head's work.

Each device walks its own rows. The table lies split along its width, so a block of it is gathered before the loop over
positions, and its gradient is reduced after that loop. The compiler, left to itself, communicates for every tile.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxrl.devices.sharding import EXPERT, MESH_AXES, axis_names, mesh_axes, partition, shard_count

Axes = tuple[str, ...]


@dataclass(frozen=True)
class HeadSplit:
    """The mesh axes that split each thing. With none, every method leaves its argument as it is."""

    rows: Axes = ()
    width: Axes = ()
    """Those of `rows` along which the table is gathered."""
    vocabulary: Axes = ()
    """Their devices hold the same rows, so each trades its part of a block's width for a part of its tokens."""
    vocabulary_parts: int = 1

    @classmethod
    def on_current_mesh(cls, rows: int, table_shape: tuple[int, ...]) -> Self:
        """Nothing is split on another mesh than jaxrl's, or if the mesh does not divide the rows."""
        mesh = jax.sharding.get_abstract_mesh()
        is_ours = tuple(axis for axis in mesh.auto_axes if axis != EXPERT) == MESH_AXES
        if not is_ours or rows % shard_count(mesh, "batch") or table_shape[0] < mesh.shape["tensor"]:
            return cls()
        table = axis_names(partition(mesh, table_shape, (None, "table"))[1])
        batch = tuple(axis for axis in mesh_axes(mesh, "batch") if mesh.shape[axis] > 1)
        width = tuple(axis for axis in table if axis in batch)
        vocabulary = tuple(axis for axis in table if axis not in batch and mesh.shape[axis] > 1)
        return cls(batch, width, vocabulary, mesh.shape["tensor"] if vocabulary else 1)

    def beside(self, other: Self) -> Self:
        """This split, for a head that is walked with `other`'s. A device must have the same tokens of both."""
        return self if self.vocabulary == other.vocabulary else replace(self, vocabulary=(), vocabulary_parts=1)

    @property
    def by_rows(self) -> PartitionSpec:
        return PartitionSpec(self.rows or None)

    @property
    def by_width(self) -> PartitionSpec:
        return PartitionSpec(None, (*self.width, *self.vocabulary) or None)

    def on_each_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        if not self.rows and not self.vocabulary:
            return function
        axes = set(jax.sharding.get_abstract_mesh().auto_axes)
        return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False)

    def own_ids(self, ids: Int[Array, " block"]) -> Int[Array, " part"]:
        """This device's tokens among a block's."""
        return ids.reshape(self.vocabulary_parts, -1)[lax.axis_index(self.vocabulary)] if self.vocabulary else ids

    def gather(self, block: Float[Array, "block shard"]) -> Float[Array, "part embed"]:
        """The whole weights of this device's tokens."""
        if self.vocabulary:
            block = lax.all_to_all(block, self.vocabulary, 0, 1, tiled=True)
        return lax.all_gather(block, self.width, axis=1, tiled=True) if self.width else block

    def scatter(self, gradient: Float[Array, "part embed"]) -> Float[Array, "block shard"]:
        """The transpose of `gather`."""
        if self.width:
            gradient = lax.psum_scatter(gradient, self.width, scatter_dimension=1, tiled=True)
        return lax.all_to_all(gradient, self.vocabulary, 1, 0, tiled=True) if self.vocabulary else gradient

    def sum_over_copies(self, gradient: Float[Array, "vocab shard"]) -> Float[Array, "vocab shard"]:
        """Adds up the devices that hold the same shard of the table, and other rows."""
        copies = tuple(axis for axis in self.rows if axis not in self.width)
        return lax.psum(gradient, copies) if copies else gradient

    def sum_over_vocabulary(self, values: Array) -> Array:
        return lax.psum(values, self.vocabulary) if self.vocabulary else values

    def max_over_vocabulary(self, values: Array) -> Array:
        return lax.pmax(values, self.vocabulary) if self.vocabulary else values
