"""Between a caller's mesh and the model's.

The model runs on automatic axes, where the compiler partitions it. `jax.make_mesh` makes explicit axes by default,
which are part of an array's type, and JAX lets no operation mix the two.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, reshard, use_abstract_mesh
from jaxtyping import Array

from jaxrl.devices.sharding import ALL_AXES, EXPERT, axis_names
from jaxrl.errors import UserError
from jaxrl.models.base import Params


def as_auto_mesh(mesh: Mesh) -> Mesh:
    """The same devices in the same order, on all of our axes, which are automatic."""
    if mesh.axis_names != tuple(name for name in ALL_AXES if name in mesh.axis_names):
        raise UserError(f"mesh has the axes {mesh.axis_names}. Name them from {ALL_AXES}, in that order.")
    names = tuple(name for name in ALL_AXES if name != EXPERT or mesh.shape.get(EXPERT, 1) > 1)
    return Mesh(mesh.devices.reshape([mesh.shape.get(name, 1) for name in names]), names, (AxisType.Auto,) * len(names))


def outside_explicit_mesh() -> AbstractContextManager[object]:
    """A context without the caller's `jax.set_mesh`, if that has explicit axes."""
    return jax.set_mesh(None) if jax.sharding.get_abstract_mesh().explicit_axes else nullcontext()


def to_set_mesh(params: Params, mesh: Mesh) -> Params:
    """`params` as arrays on `mesh` with the same shards, if it is explicit and set. No others can be updated there."""
    if not mesh.explicit_axes or jax.sharding.get_abstract_mesh() != mesh.abstract_mesh:
        return params

    def present(axes: str | tuple[str, ...] | None) -> tuple[str, ...] | None:
        return tuple(name for name in axis_names(axes) if name in mesh.axis_names) or None

    def move(weight: Array) -> Array:
        assert isinstance(weight.sharding, NamedSharding)
        return jax.device_put(weight, NamedSharding(mesh, PartitionSpec(*map(present, weight.sharding.spec))))

    return jax.tree.map(move, params)


def from_explicit_mesh(params: Params, abstract: Params) -> Params:
    """`params`, with any that lie on an explicit mesh sharded as in `abstract`."""

    def move(weight: Array, wanted: jax.ShapeDtypeStruct) -> Array:
        return jax.device_put(weight, wanted.sharding) if _mesh_of(weight).explicit_axes else weight

    return jax.tree.map(move, params, abstract)


def call_on_mesh(program: Callable[..., Array], mesh: Mesh, params: Params, ids: Array, *others: Array | None) -> Array:
    """Calls `program`, which runs on `mesh`. Under explicit axes, the result's rows are sharded like those of `ids`."""
    arguments = params, ids, *others
    meshes = [jax.sharding.get_abstract_mesh(), *map(_mesh_of, jax.tree.leaves(arguments))]
    if any(x.manual_axes for x in meshes):
        raise UserError("The model splits its own work over devices, so it cannot run in shard_map. Call it under jit.")
    callers = next((x for x in meshes if x.explicit_axes), None)
    if callers is None:
        return program(*arguments)
    if callers.size != mesh.size:
        raise UserError(
            f"The model lies on {mesh.size} devices, but is called on a mesh of {callers.size}. "
            "Give that mesh to load_model, or use model.mesh."
        )

    def to_auto(x: Array) -> Array:
        # On automatic axes this changes the type alone, and moves no data.
        return reshard(x, NamedSharding(mesh.abstract_mesh, PartitionSpec())) if _mesh_of(x).explicit_axes else x

    with use_abstract_mesh(mesh.abstract_mesh):
        result = program(*jax.tree.map(to_auto, arguments))
    with use_abstract_mesh(callers):
        return reshard(result, NamedSharding(callers, PartitionSpec(*jax.typeof(ids).sharding.spec[:1])))


def _mesh_of(array: Array) -> AbstractMesh:
    return jax.typeof(array).sharding.mesh
