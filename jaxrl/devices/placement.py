"""Putting a host's arrays on the mesh."""

from typing import Any

import jax
from jax.sharding import NamedSharding
from jaxtyping import Array


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def on_devices(tree: Any, sharding: NamedSharding) -> Any:
    """Each array of this host as its part of a global one. What lies on the mesh already stays."""

    def place(x: Any) -> Array:
        is_placed = isinstance(getattr(x, "sharding", None), NamedSharding)
        return x if is_placed else jax.make_array_from_process_local_data(sharding, x)

    return jax.tree.map(place, tree)


def abstract_like(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """The shapes of `tree`, as if its arrays lay on the devices."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
