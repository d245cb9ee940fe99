"""The one table from the axes of arrays to the axes of the mesh."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, DTypeLike

MESH_AXES = ("data", "fsdp", "tensor")
EXPERT = "expert"
"""An axis before `tensor`, which only a mesh that splits experts along it has. For all else it is more of `fsdp`."""
ALL_AXES = ("data", "fsdp", EXPERT, "tensor")
SPREAD = "spread"
"""A decoding mesh's last axis: the part of tensor parallelism that the key heads do not divide."""

RULES: dict[str | None, tuple[str, ...]] = {
    "batch": ("data", "fsdp", EXPERT),
    "replica": ("data",),
    # Weights are split along the model's width, and gathered a layer at a time.
    "embed": ("fsdp", EXPERT),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    # A device holds whole experts, but for their width.
    "experts": (EXPERT, "tensor"),
    "expert_embed": ("fsdp",),
    # Tables are split along the width alone, because the loss walks through their vocabulary in blocks.
    "table": ("fsdp", EXPERT, "tensor"),
    # In a beam search, each matrix is split along its other axis, and the few tokens travel in its place.
    "decode": ("fsdp", "tensor"),
    # In sampling, the output head is split along the vocabulary, and its logits then by slot.
    "vocabulary": ("tensor",),
    "slots": ("data", "tensor"),
    None: (),
}


def decoding_mesh(mesh: Mesh, kv_heads: int) -> Mesh:
    """The same devices in the same order, with each replica's all tensor parallel, so that no token gathers weights."""
    replicas, chips = mesh.shape["data"], mesh.size // mesh.shape["data"]
    by_heads = math.gcd(chips, kv_heads)
    return Mesh(mesh.devices.reshape(replicas, 1, by_heads, -1), (*MESH_AXES, SPREAD), (AxisType.Auto,) * 4)


def mesh_axes(mesh: Mesh | AbstractMesh, axis: str | None) -> tuple[str, ...]:
    """Those of `mesh` that split `axis`."""
    return tuple(name for name in RULES[axis] if name in mesh.axis_names)


def axis_names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else entry or ()


def shard_count(mesh: Mesh | AbstractMesh, axis: str) -> int:
    """Into how many parts `mesh` splits `axis`."""
    return math.prod(mesh.shape[name] for name in mesh_axes(mesh, axis))


def partition(mesh: Mesh | AbstractMesh, shape: Sequence[int], axes: Sequence[str | None]) -> PartitionSpec:
    """Splits each axis over as many of its mesh axes as divide it, so that any model runs on any mesh.

    A layer's matrix whose width `fsdp` does not divide is split along its other side, if `fsdp` divides that.
    """

    def dividing(size: int, names: tuple[str, ...]) -> tuple[str, ...] | None:
        if names[-1:] == ("tensor",) and SPREAD in mesh.axis_names:
            names = (*names, SPREAD)
        while size % math.prod(mesh.shape[name] for name in names):
            names = names[:-1]
        return names or None

    spec = [dividing(size, mesh_axes(mesh, axis)) for size, axis in zip(shape, axes, strict=True)]
    if "embed" in axes and spec[axes.index("embed")] is None:
        for index, axis in enumerate(axes):
            # `tensor` comes first, so that gathering along `fsdp` leaves each device its own heads.
            both = (*(spec[index] or ()), *mesh_axes(mesh, "embed"))
            if axis in ("heads", "mlp") and dividing(shape[index], both) == both:
                spec[index] = both
                break
    return PartitionSpec(*spec)


def abstract_array(
    mesh: Mesh, shape: Sequence[int], dtype: DTypeLike, axes: Sequence[str | None]
) -> jax.ShapeDtypeStruct:
    """An array on `mesh`, with nothing allocated."""
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, partition(mesh, shape, axes)))


def bytes_on_a_device(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def constrain(x: Array, *axes: str | None) -> Array:
    """Tells the compiler how `x` is split over the current mesh, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    return x if mesh.empty else jax.lax.with_sharding_constraint(x, partition(mesh, x.shape, axes))


def moved(x: Array, before: Sequence[str | None], after: Sequence[str | None]) -> Array:
    """Changes how `x` is split at just this place. One constraint alone would spread to whatever made `x`."""
    return constrain(constrain(x, *before), *after)


def columns_to_rows(x: Array) -> Array:
    """From `[rows, length, columns]` split by its columns to whole rows. In one move, every device would gather all."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.empty and x.shape[-1] % shard_count(mesh, "embed"):
        # The columns are not split, so each device should compute its own rows, and not everyone's.
        return constrain(x, "batch", None, None)
    return constrain(moved(x, ("replica", None, "table"), ("batch", None, "heads")), "batch", None, None)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def gather_weight(weight: Array, axes: tuple[str | None, ...]) -> Array:
    """`weight` whole along `embed`. Its gradient goes straight to the shards, as a reduce-scatter.

    Under a plain constraint the gradient would be whole too, and an all-reduce moves twice the bytes.
    """
    return moved(weight, axes, [None if axis == "embed" else axis for axis in axes])


gather_weight.defvjp(
    lambda weight, axes: (gather_weight(weight, axes), None), lambda axes, _, grad: (constrain(grad, *axes),)
)
