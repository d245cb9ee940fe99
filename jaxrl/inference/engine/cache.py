"""The paged KV cache on the devices: one array of pages for all layers of a stack, and writing to it.

A replica's devices split the key heads, and any that are left over split each page's tokens. So even one long
sequence lies evenly on all of them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxrl.devices.sharding import SPREAD, constrain
from jaxrl.models.decoder.context import KeyValues

NO_PAGE = -1
PAGES = PartitionSpec("data", "tensor", SPREAD)
BY_REPLICA = PartitionSpec("data")


class PagedCache(NamedTuple):
    """Within a page each head's tokens lie together, as attention multiplies them."""

    keys: Float[Array, "pages kv_heads page dim"]
    values: Float[Array, "pages kv_heads page dim"]


class Slots(NamedTuple):
    """Where the sequences of one pass lie in the cache. Each replica's slots and prompts follow the last one's."""

    written: Int[Array, " slots"]
    """The completion's tokens that the cache holds."""
    first_positions: Int[Array, " slots"]
    """The position of the completion's first token, shifted as its cached images shift those after them."""
    pages: Int[Array, "slots kinds own_pages"]
    seats: Int[Array, " slots"]
    """Where the slot stands in its replica's flattened `readers`."""
    readers: Int[Array, "prompts group"]
    """The slots of its replica that read each prompt; -1 for none."""
    prompt_lengths: Int[Array, " prompts"]
    prompt_pages: Int[Array, "prompts kinds prompt_pages"]


class StackPages(NamedTuple):
    """Where the layers of a stack find their pages in a replica's array, in which they lie layer after layer."""

    kinds: Int[np.ndarray, " layers"]
    counts: Int[np.ndarray, " layers"]

    @property
    def starts(self) -> Int[np.ndarray, " layers"]:
        return (self.counts.cumsum() - self.counts).astype(np.int32)

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def places(self, pages: Int[Array, "rows kinds *count"]) -> Int[Array, "layers rows *count"]:
        """The pages' places in the array, for each layer. `NO_PAGE` lies past its end, where a write is dropped."""
        pages = pages.swapaxes(0, 1)[self.kinds]
        return jnp.where(pages == NO_PAGE, self.total, pages + self.starts.reshape(-1, *[1] * (pages.ndim - 1)))


def write_prompts(
    own: StackPages, cache: PagedCache, prompts: KeyValues, pages: Int[Array, "rows kinds prompt_pages"]
) -> PagedCache:
    """Writes the `[layers, rows, length, width]` keys and values of whole prompts, a page at a time."""
    page = cache.keys.shape[2]

    def in_pages(x: Float[Array, "layers rows length width"]) -> Float[Array, "layers rows pages page width"]:
        x = jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % page), (0, 0)))
        return constrain(x.reshape(*x.shape[:2], -1, page, x.shape[-1]), None, "replica", None, None, "heads")

    def write(cache: PagedCache, new: KeyValues, pages: Int[Array, "rows kinds prompt_pages"]) -> PagedCache:
        pages = own.places(pages[..., : new.keys.shape[2]])
        by_head = [x.reshape(*x.shape[:-1], -1, cache.keys.shape[-1]).swapaxes(3, 4) for x in new]
        return PagedCache(*(old.at[pages].set(x, mode="drop") for old, x in zip(cache, by_head, strict=True)))

    inputs = PAGES, PartitionSpec(None, "data", None, SPREAD, "tensor"), BY_REPLICA
    on_each_device = jax.shard_map(write, in_specs=inputs, out_specs=PAGES, check_vma=False)
    return on_each_device(cache, KeyValues(*map(in_pages, prompts)), pages)


def write_tokens(
    own: StackPages, cache: PagedCache, new: KeyValues, slots: Slots, counts: Int[Array, " slots"]
) -> PagedCache:
    """Adds the first `counts` of each slot's `[layers, slots, length, heads, dim]` keys and values."""
    page_tokens = cache.keys.shape[2]

    def write(cache: PagedCache, new: KeyValues, slots: Slots, counts: Int[Array, " slots"]) -> PagedCache:
        steps, own_tokens = jnp.arange(new.keys.shape[2]), cache.keys.shape[2]
        page, offset = jnp.divmod(slots.written[:, None] + steps, page_tokens)
        device, offset = jnp.divmod(offset, own_tokens)
        is_own = (steps < counts[:, None]) & (device == jax.lax.axis_index(SPREAD))
        pages = jnp.take_along_axis(slots.pages, page[:, None], axis=2, mode="clip")
        pages = own.places(jnp.where(is_own[:, None], pages, NO_PAGE))
        # With an index for the head too, what is written are whole rows, in the cache's own layout.
        places = pages[..., None], jnp.arange(cache.keys.shape[1]), offset[..., None]
        return PagedCache(*(old.at[places].set(x, mode="drop") for old, x in zip(cache, new, strict=True)))

    inputs = PAGES, PartitionSpec(None, "data", None, "tensor"), BY_REPLICA, BY_REPLICA
    return jax.shard_map(write, in_specs=inputs, out_specs=PAGES, check_vma=False)(cache, new, slots, counts)
