"""The whole cache of a decoder: for each stack of layers, pages of keys and values or of recurrent states."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PyTree

from jaxrl.devices.placement import shardings_of
from jaxrl.devices.sharding import constrain, partition
from jaxrl.inference.engine.attention import LayerPages
from jaxrl.inference.engine.cache import PAGES, PagedCache, Slots, StackPages, write_prompts, write_tokens
from jaxrl.inference.engine.shape import CacheSize, EngineShape
from jaxrl.inference.engine.states import read_states, state_specs, write_states
from jaxrl.models.decoder.context import KeyValues, RecurrentState, StackOutputs
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.decoder.spec import AttentionSpec, DeltaNetSpec, Stack

Cache = dict[str, PagedCache | RecurrentState]
"""By the stack's name."""
States = dict[str, RecurrentState]
"""Of each recurrent stack, for each of its layers and each slot."""
PromptStates = dict[str, KeyValues | RecurrentState]
"""What prefilling leaves. Keys and values are `[layers, rows, length, width]`, which any mesh can split."""


class CacheLayout:
    """Reads and writes the cache of a model on a decoding `mesh`."""

    def __init__(self, model: LanguageModel, shape: EngineShape, mesh: Mesh) -> None:
        self._model, self._shape, self._mesh = model, shape, mesh
        self._stacks = {stack.name: stack for stack in model.spec.stacks if stack.block.source is None}
        self.abstract = self._abstract(shape.cache_sizes[-1])
        """The cache at its full size, with nothing allocated."""

    def allocate(self) -> Cache:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self._abstract(self._shape.cache_sizes[0]))

    def grown(self, cache: Cache) -> Cache:
        """The cache at its next size, in which every page has the number that it had."""
        size = self._size_of(cache)
        larger = next(each for each in self._shape.cache_sizes if each.total > size.total)

        def grow(name: str, pages: Array) -> Array:
            old, new = self._pages(name, size), self._pages(name, larger)
            places = np.arange(old.total) + np.repeat(new.starts - old.starts, old.counts)
            return jnp.zeros((new.total, *pages.shape[1:]), pages.dtype).at[places].set(pages)

        def grow_all(cache: Cache) -> Cache:
            return jax.tree.map_with_path(lambda path, pages: grow(path[0].key, pages), cache)

        specs = jax.tree.map(lambda sharding: sharding.spec, shardings_of(self.abstract))
        return jax.shard_map(grow_all, in_specs=(specs,), out_specs=specs, check_vma=False)(cache)

    def pages_at(self, cache: Cache, stack: Stack, index: Int[Array, ""]) -> tuple[PagedCache, LayerPages]:
        """The keys and values that an attention layer reads, which may be another layer's."""
        if stack.block.source is not None:
            stack, at = self._model.spec.place_of(stack.block.source)
            index = jnp.int32(at)
        own, pages = cache[stack.name], self._pages(stack.name, self._size_of(cache))
        assert isinstance(own, PagedCache)
        return own, LayerPages(jnp.asarray(pages.kinds)[index], jnp.asarray(pages.starts)[index])

    def prompt_states(self, outputs: StackOutputs) -> PromptStates:
        """What to keep of a pass over prompts, on the model's own mesh."""

        def side_by_side(x: Array) -> Array:
            return constrain(x.reshape(*x.shape[:3], -1), None, "batch", None, "heads")

        def as_computed(state: RecurrentState) -> RecurrentState:
            # Otherwise the decoding mesh's split reaches into the scan, where every layer gathers the whole stack.
            memory = constrain(state.memory, None, "batch", "heads", None, None)
            return RecurrentState(memory, constrain(state.tail, None, "batch", None, "heads"))

        return {
            name: jax.tree.map(side_by_side, x) if isinstance(x, KeyValues) else as_computed(x)
            for name, each in outputs.items()
            if (x := each.cached)
        }

    @property
    def prompt_shardings(self) -> PyTree[NamedSharding]:
        """Of `prompt_states`, once they are on the decoding mesh."""

        def specs_of(pages: PyTree[jax.ShapeDtypeStruct]) -> PyTree[PartitionSpec]:
            if isinstance(pages, RecurrentState):
                return state_specs(self._mesh, pages, None, "data")
            _, kv_heads, _, dim = pages.keys.shape
            (heads,) = partition(self._mesh, (kv_heads * dim,), ("heads",))
            return KeyValues._make([PartitionSpec(None, "data", None, heads)] * 2)

        specs = {name: specs_of(pages) for name, pages in self.abstract.items()}
        return jax.tree.map(lambda spec: NamedSharding(self._mesh, spec), specs)

    def write_prompts(self, cache: Cache, prompts: PromptStates, pages: Int[Array, "rows kinds prompt_pages"]) -> Cache:
        written, size = dict(cache), self._size_of(cache)
        for name, own in cache.items():
            match own, prompts[name]:
                case PagedCache(), KeyValues() as new:
                    written[name] = write_prompts(self._pages(name, size), own, new, pages)
                case RecurrentState(), RecurrentState() as new:
                    written[name] = write_states(self._pages(name, size), own, new, pages, jnp.ones(len(pages), bool))
        return written

    def write_tokens(self, cache: Cache, outputs: StackOutputs, slots: Slots, counts: Int[Array, " slots"]) -> Cache:
        """Adds the keys and values of the first `counts` tokens of each slot."""
        written, size = dict(cache), self._size_of(cache)
        for name, own in cache.items():
            if isinstance(own, PagedCache) and isinstance(new := outputs[name].cached, KeyValues):
                written[name] = write_tokens(self._pages(name, size), own, new, slots, counts)
        return written

    def read_states(self, cache: Cache, slots: Slots) -> States:
        size = self._size_of(cache)
        return {name: read_states(self._pages(name, size), own, slots) for name, own in _recurrent(cache).items()}

    def write_states(self, cache: Cache, states: States, slots: Slots, counts: Int[Array, " slots"]) -> Cache:
        """Keeps the states of the slots that have read any tokens."""
        written, size = dict(cache), self._size_of(cache)
        for name, own in _recurrent(cache).items():
            written[name] = write_states(self._pages(name, size), own, states[name], slots.pages, counts > 0)
        return written

    def _pages(self, name: str, size: CacheSize) -> StackPages:
        layers = list(self._stacks[name].numbers)
        return StackPages(self._shape.layer_kinds[layers], size.of_layers[layers])

    def _size_of(self, cache: Cache) -> CacheSize:
        pages = sum(len(arrays[0]) for arrays in cache.values())
        return next(size for size in self._shape.cache_sizes if self._shape.replicas * size.total == pages)

    def _abstract(self, size: CacheSize) -> dict[str, PyTree[jax.ShapeDtypeStruct]]:
        return {
            name: self._abstract_pages(stack.block.mixer, self._shape.replicas * self._pages(name, size).total)
            for name, stack in self._stacks.items()
        }

    def _abstract_pages(self, mixer: AttentionSpec | DeltaNetSpec, pages: int) -> PyTree[jax.ShapeDtypeStruct]:
        def placed(x: jax.ShapeDtypeStruct, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
            return x.update(sharding=NamedSharding(self._mesh, spec))

        dtype = self._model.dtype
        if isinstance(mixer, AttentionSpec):
            keys = jax.ShapeDtypeStruct((pages, mixer.kv_heads, self._shape.page, mixer.head_dim), dtype)
            return PagedCache._make([placed(keys, PAGES)] * 2)
        memory = jax.ShapeDtypeStruct((pages, mixer.value_heads, mixer.key_dim, mixer.value_dim), jnp.float32)
        tail = jax.ShapeDtypeStruct((pages, mixer.convolution_width - 1, mixer.channels), dtype)
        states = RecurrentState._make([memory, tail])
        return jax.tree.map(placed, states, state_specs(self._mesh, states, "data"))


def states_of(outputs: StackOutputs) -> States:
    """The recurrent layers' states after a pass."""
    return _recurrent({name: each.cached for name, each in outputs.items()})


def _recurrent(by_stack: Mapping[str, object]) -> States:
    return {name: each for name, each in by_stack.items() if isinstance(each, RecurrentState)}
