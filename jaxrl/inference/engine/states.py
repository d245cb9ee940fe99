"""The recurrent layers' states on the devices. A prompt has one in a page of its own, and so has each completion."""

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jaxtyping import Array, Bool, Int, PyTree

from jaxrl.devices.sharding import partition
from jaxrl.inference.engine.cache import BY_REPLICA, NO_PAGE, Slots, StackPages
from jaxrl.models.decoder.context import RecurrentState


def state_specs(mesh: Mesh | AbstractMesh, states: PyTree, *leading: str | None) -> PyTree[PartitionSpec]:
    """How a decoding mesh splits `states`, with these mesh axes on their leading ones."""
    (heads,) = partition(mesh, states.memory.shape[-3:-2], ("heads",))
    (channels,) = partition(mesh, states.tail.shape[-1:], ("heads",))
    return RecurrentState._make([PartitionSpec(*leading, heads), PartitionSpec(*leading, None, channels)])


def read_states(own: StackPages, cache: RecurrentState, slots: Slots) -> RecurrentState:
    """Each layer's state for each slot. A completion that has cached nothing starts from its prompt's."""

    def read(cache: RecurrentState, slots: Slots) -> RecurrentState:
        of_prompts = slots.prompt_pages[slots.seats // slots.readers.shape[1], :, 0]
        places = own.places(jnp.where(slots.written[:, None] > 0, slots.pages[..., 0], of_prompts))
        return jax.tree.map(lambda x: x.at[places].get(mode="clip"), cache)

    pages, by_slot = _specs(cache)
    return jax.shard_map(read, in_specs=(pages, BY_REPLICA), out_specs=by_slot, check_vma=False)(cache, slots)


def write_states(
    own: StackPages,
    cache: RecurrentState,
    states: RecurrentState,
    pages: Int[Array, "rows kinds pages"],
    is_written: Bool[Array, " rows"],
) -> RecurrentState:
    """Writes the `[layers, rows, ...]` states of prompts or completions that have those `pages`."""

    def write(cache: RecurrentState, states: RecurrentState, pages: Int[Array, "rows kinds"]) -> RecurrentState:
        return jax.tree.map(lambda old, new: old.at[own.places(pages)].set(new, mode="drop"), cache, states)

    in_cache, by_row = _specs(cache)
    on_each_device = jax.shard_map(write, in_specs=(in_cache, by_row, BY_REPLICA), out_specs=in_cache, check_vma=False)
    return on_each_device(cache, states, jnp.where(is_written[:, None], pages[..., 0], NO_PAGE))


def _specs(cache: RecurrentState) -> tuple[PyTree[PartitionSpec], PyTree[PartitionSpec]]:
    """Those of the cache, and of `[layers, rows, ...]` states."""
    mesh = jax.sharding.get_abstract_mesh()
    return state_specs(mesh, cache, "data"), state_specs(mesh, cache, None, "data")
