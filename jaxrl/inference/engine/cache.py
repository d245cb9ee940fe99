"""The paged KV cache on the devices: one array of pages for all layers, and writing to it.

A replica's devices split the key heads, and any that are left over split each page's tokens. So even one long
sequence lies evenly on all of them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, PyTree

from jaxrl.devices.sharding import SPREAD, constrain
from jaxrl.inference.engine.shape import CacheSize, EngineShape
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.decoder.transformer import KeyValues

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
    pages: Int[Array, "slots kinds own_pages"]
    seats: Int[Array, " slots"]
    """Where the slot stands in its replica's flattened `readers`."""
    readers: Int[Array, "prompts group"]
    """The slots of its replica that read each prompt; -1 for none."""
    prompt_lengths: Int[Array, " prompts"]
    prompt_pages: Int[Array, "prompts kinds prompt_pages"]


def abstract_cache(model: LanguageModel, shape: EngineShape, mesh: Mesh) -> PyTree[jax.ShapeDtypeStruct]:
    """The cache at its full size on a decoding `mesh`, with nothing allocated."""
    size = shape.replicas * shape.cache_sizes[-1].total, model.spec.kv_heads, shape.page, model.spec.head_dim
    pages = jax.ShapeDtypeStruct(size, model.dtype, sharding=NamedSharding(mesh, PAGES))
    return PagedCache._make([pages, pages])


def size_of(shape: EngineShape, cache: PagedCache) -> CacheSize:
    """The size that the cache of all replicas has reached."""
    return next(size for size in shape.cache_sizes if shape.replicas * size.total == len(cache.keys))


def grown(shape: EngineShape, cache: PagedCache) -> PagedCache:
    """The cache at its next size, in which every page has the number that it had."""
    old = size_of(shape, cache)
    new = next(size for size in shape.cache_sizes if size.total > old.total)
    places = np.arange(old.total) + np.repeat(new.starts - old.starts, old.of_layers)

    def grow(cache: PagedCache) -> PagedCache:
        return PagedCache(*(jnp.zeros((new.total, *x.shape[1:]), x.dtype).at[places].set(x) for x in cache))

    return jax.shard_map(grow, in_specs=(PAGES,), out_specs=PAGES, check_vma=False)(cache)


def write_prompts(
    shape: EngineShape, cache: PagedCache, prompts: KeyValues, pages: Int[Array, "rows kinds prompt_pages"]
) -> PagedCache:
    """Writes the `[layers, rows, length, width]` keys and values of whole prompts, a page at a time."""
    size = size_of(shape, cache)

    def in_pages(x: Float[Array, "layers rows length width"]) -> Float[Array, "layers rows pages page width"]:
        x = jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % shape.page), (0, 0)))
        return constrain(x.reshape(*x.shape[:2], -1, shape.page, x.shape[-1]), None, "replica", None, None, "heads")

    def write(cache: PagedCache, new: KeyValues, pages: Int[Array, "rows kinds prompt_pages"]) -> PagedCache:
        pages = _of_each_layer(shape, size, pages[..., : new.keys.shape[2]])
        by_head = [x.reshape(*x.shape[:-1], -1, cache.keys.shape[-1]).swapaxes(3, 4) for x in new]
        return PagedCache(*(old.at[pages].set(x, mode="drop") for old, x in zip(cache, by_head, strict=True)))

    inputs = PAGES, PartitionSpec(None, "data", None, SPREAD, "tensor"), BY_REPLICA
    on_each_device = jax.shard_map(write, in_specs=inputs, out_specs=PAGES, check_vma=False)
    return on_each_device(cache, KeyValues(*map(in_pages, prompts)), pages)


def write_tokens(
    shape: EngineShape, cache: PagedCache, new: KeyValues, slots: Slots, counts: Int[Array, " slots"]
) -> PagedCache:
    """Adds the first `counts` of each slot's `[layers, slots, length, heads, dim]` keys and values."""
    size = size_of(shape, cache)

    def write(cache: PagedCache, new: KeyValues, slots: Slots, counts: Int[Array, " slots"]) -> PagedCache:
        steps, own_tokens = jnp.arange(new.keys.shape[2]), cache.keys.shape[2]
        page, offset = jnp.divmod(slots.written[:, None] + steps, shape.page)
        device, offset = jnp.divmod(offset, own_tokens)
        is_own = (steps < counts[:, None]) & (device == jax.lax.axis_index(SPREAD))
        pages = jnp.take_along_axis(slots.pages, page[:, None], axis=2, mode="clip")
        pages = _of_each_layer(shape, size, jnp.where(is_own[:, None], pages, NO_PAGE))
        # With an index for the head too, what is written are whole rows, in the cache's own layout.
        places = pages[..., None], jnp.arange(cache.keys.shape[1]), offset[..., None]
        return PagedCache(*(old.at[places].set(x, mode="drop") for old, x in zip(cache, new, strict=True)))

    inputs = PAGES, PartitionSpec(None, "data", None, "tensor"), BY_REPLICA, BY_REPLICA
    return jax.shard_map(write, in_specs=inputs, out_specs=PAGES, check_vma=False)(cache, new, slots, counts)


def _of_each_layer(
    shape: EngineShape, size: CacheSize, pages: Int[Array, "rows kinds count"]
) -> Int[Array, "layers rows count"]:
    """The pages' places in the cache. `NO_PAGE` lies past its end, where a write is dropped."""
    pages = pages.swapaxes(0, 1)[shape.layer_kinds]
    return jnp.where(pages == NO_PAGE, size.total, pages + size.starts[:, None, None])
