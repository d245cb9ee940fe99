"""Support for callers whose mesh has explicit axes, which is what `jax.make_mesh` makes by default."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

P = ParamSpec("P")
R = TypeVar("R")


def accepts_explicit_sharding(function: Callable[P, R]) -> Callable[P, R]:
    """Lets the compiler partition `function`, whose sorts and gathers explicit axes would refuse.

    Each result is sharded along its first axis as the batch was.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        shardings = (jax.typeof(array).sharding for array in arrays.values())
        batch = next((sharding for sharding in shardings if any(sharding.spec)), None)
        if batch is None:
            return function(*args, **kwargs)

        def call(arrays: dict[int, jax.Array]) -> Any:
            args, kwargs = jax.tree.unflatten(structure, [arrays.get(n, leaf) for n, leaf in enumerate(leaves)])
            return function(*args, **kwargs)

        def sharding_of(result: jax.ShapeDtypeStruct) -> NamedSharding:
            return NamedSharding(batch.mesh, PartitionSpec(*batch.spec[: min(result.ndim, 1)]))

        with jax.sharding.use_abstract_mesh(
            batch.mesh.update_axis_types(dict.fromkeys(batch.mesh.axis_names, jax.sharding.AxisType.Auto))
        ):
            results = jax.eval_shape(
                call, {index: jax.ShapeDtypeStruct(a.shape, a.dtype) for index, a in arrays.items()}
            )
        return jax.sharding.auto_axes(call, out_sharding=jax.tree.map(sharding_of, results))(arrays)

    return wrapper
