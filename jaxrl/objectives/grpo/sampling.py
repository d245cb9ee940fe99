"""Sampling a group of completions for each of a batch's prompts, with one compiled program."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Int, Key

from jaxrl.collate.rows import ImageInputs
from jaxrl.data.batching.order import in_batches
from jaxrl.data.batching.packing import round_up
from jaxrl.data.example import Example
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices import stopping
from jaxrl.devices.placement import local_rows, on_devices, replicated, row_sharding
from jaxrl.devices.sharding import shard_count
from jaxrl.inference.completions import Completions, Sampling, Turns
from jaxrl.inference.sampler import cache_bytes, sample
from jaxrl.models.base import Params
from jaxrl.objectives.feed import KVCache
from jaxrl.objectives.grpo.config import Draw, GRPOConfig
from jaxrl.objectives.grpo.format import GroupFormat


class SamplerInputs(NamedTuple):
    ids: Int[ArrayLike, "prompts length"]
    lengths: Int[ArrayLike, " prompts"]
    image_inputs: ImageInputs | None


class GroupSampler:
    """It takes a batch in parts of `rows` prompts, each `width` tokens wide and with room for `tiles` image tiles."""

    def __init__(
        self, config: GRPOConfig, draw: Draw, row_format: GroupFormat, mesh: Mesh, datasets: Sequence[Dataset]
    ) -> None:
        """With no datasets, as in planning, it is sized by the config's limits."""
        self._config, self._setup, self._mesh = config, row_format.setup, mesh
        self._draw = draw
        model, shards = row_format.model, shard_count(mesh, "batch")
        if datasets:
            longest = max(int(dataset.prompt_lengths.max()) for dataset in datasets)
            self.tiles = max(int(dataset.tiles.max()) for dataset in datasets)
            self._stop_ids = self._setup.pretrained.stop_ids
        else:
            longest = self._setup.max_prompt_length or 1
            self.tiles = row_format.tiles_per_row(None, longest)
            # The stop ids are constants of the program, and their values change no size.
            self._stop_ids = (0,)
        share = round_up(self._setup.batch_size, shards) // shards
        at_once = min(share, config.sampling_microbatch_size or share)
        self.rows = shards * at_once
        self.width = round_up(longest, model.length_multiple)
        self.program = model.jit(self._sample, mesh, out_shardings=replicated(mesh))

        group, tokens = draw.generations, config.max_completion_length
        key = "num_generations" if group == config.num_generations else "num_generations_eval"
        advice = (
            f"The KV cache grows with objective.{key} ({group}) times "
            f"objective.max_completion_length ({tokens}). Lower either."
        )
        size = cache_bytes(model, mesh, self.rows, group, self.width, tokens)
        self.kv_cache = KVCache(size, advice, "objective.sampling_microbatch_size", at_once)

    def parts(self, prompts: Sequence[Example]) -> list[SamplerInputs]:
        """This host's rows of each part of `prompts`. Safe on a prefetching thread."""
        own = local_rows(self._mesh, self.rows)
        return [self._inputs(part, own) for part in in_batches(prompts, self.rows)]

    def draw(
        self,
        params: Params,
        prompts: Sequence[Example],
        number: int,
        *,
        training: bool,
        first: int = 0,
        parts: Sequence[SamplerInputs] | None = None,
        turns: Turns | None = None,
        on_group: Callable[[int, Completions], None] | None = None,
    ) -> Completions:
        """A group of completions for each of `prompts`, which are the `number`-th batch's from its `first` on.

        `parts` are those of `prompts`, if they are at hand. `on_group` gets each group as it ends, and must not block.
        """
        drawn = []
        for index, part in enumerate(self.parts(prompts) if parts is None else parts):
            start = first + index * self.rows
            seeds = np.array([(self._setup.seed, training, number, start + n) for n in range(self.rows)], np.uint32)
            inputs = on_devices(part, row_sharding(self._mesh))
            drawn.append(stopping.fetch(stopping.launch(self.program, params, inputs, seeds)))
        completions = jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(prompts)], *drawn)
        for index in range(len(prompts) if on_group else 0):
            on_group(index, Completions(*(array[index] for array in completions)))
        return completions

    def lowered(self, name: str, params: Params, part: SamplerInputs) -> Iterator[tuple[str, jax.stages.Lowered]]:
        yield name, self.program.lower(params, part, np.zeros((self.rows, 4), np.uint32))

    def blank_part(self) -> SamplerInputs:
        """All hosts' rows of a part with no prompts."""
        return self._inputs([], range(self.rows))

    def _inputs(self, prompts: Sequence[Example], rows: Sequence[int]) -> SamplerInputs:
        members = [prompts[row : row + 1] for row in rows]
        ids, lengths = np.zeros((len(rows), self.width), np.int32), np.zeros(len(rows), np.int32)
        for row, member in enumerate(members):
            for example in member:
                lengths[row] = len(example.prompt)
                ids[row, : lengths[row]] = example.prompt
        images = self._setup.images
        image_inputs = images.image_inputs(members, ids, self.tiles) if images and self.tiles else None
        return SamplerInputs(ids, lengths, image_inputs)

    def _sample(self, params: Params, inputs: SamplerInputs, seeds: Int[Array, "prompts 4"]) -> Completions:
        config, draw = self._config, self._draw

        def keys_of(seeds: Int[Array, "4"]) -> Key[Array, " group"]:
            key = jax.random.key(seeds[0])
            for seed in seeds[1:]:
                key = jax.random.fold_in(key, seed)
            return jax.random.split(key, draw.generations)

        sampling = Sampling(config.max_completion_length, draw.temperature, config.top_k, config.top_p, config.min_p)
        ids, lengths, image_inputs = jax.tree.map(jax.numpy.asarray, inputs)
        keys = jax.vmap(keys_of)(seeds)
        return sample(self._setup.model, sampling, self._stop_ids, params, ids, lengths, keys, image_inputs)
