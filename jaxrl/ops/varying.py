"""Support for callers inside `shard_map`, where an array's type says over which mesh axes it varies."""

import jax
from jaxtyping import Array


def varying_alike(*arrays: Array) -> tuple[Array, ...]:
    """The arrays, each cast to vary over every axis that any of them varies over. Outside `shard_map`, unchanged.

    A loop's carry must keep its type, and a custom gradient must have its input's. The gradient of the cast is
    the sum over devices that a replicated input needs.
    """
    axes = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    every_axis = frozenset().union(*axes)
    # Sorted, so that all hosts trace the same program.
    return tuple(
        jax.lax.pcast(array, tuple(sorted(every_axis - own, key=str)), to="varying")
        for array, own in zip(arrays, axes, strict=True)
    )
