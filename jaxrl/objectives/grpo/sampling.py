"""Sampling a group of completions for each of a batch's prompts, with one compiled program."""

from collections.abc import Sequence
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
from jaxrl.devices.placement import local_rows, replicated
from jaxrl.devices.sharding import shard_count
from jaxrl.inference.sampler import Completions, Sampling, cache_bytes, sample
from jaxrl.models.base import Params
from jaxrl.objectives.feed import KVCache
from jaxrl.objectives.grpo.config import Draw, GRPOConfig
from jaxrl.objectives.grpo.format import GroupFormat


class SamplerInputs(NamedTuple):
    ids: Int[ArrayLike, "prompts length"]
    lengths: Int[ArrayLike, " prompts"]
    seeds: Int[ArrayLike, "prompts 4"]
    """The run's seed, whether this is training, the batch's number and the prompt's. So no mesh changes a key."""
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

    def parts(self, prompts: Sequence[Example], number: int, *, training: bool) -> list[SamplerInputs]:
        """This host's rows of each part of the `number`-th batch."""
        own = local_rows(self._mesh, self.rows)
        return [
            self._inputs(part, own, (self._setup.seed, training, number), index * self.rows)
            for index, part in enumerate(in_batches(prompts, self.rows))
        ]

    def blank_part(self) -> SamplerInputs:
        """All hosts' rows of a part with no prompts."""
        return self._inputs([], range(self.rows), (0, 0, 0), 0)

    def _inputs(
        self, prompts: Sequence[Example], rows: Sequence[int], batch_seed: tuple[int, int, int], first: int
    ) -> SamplerInputs:
        members = [prompts[row : row + 1] for row in rows]
        ids, lengths = np.zeros((len(rows), self.width), np.int32), np.zeros(len(rows), np.int32)
        for row, member in enumerate(members):
            for example in member:
                lengths[row] = len(example.prompt)
                ids[row, : lengths[row]] = example.prompt
        seeds = np.array([(*batch_seed, first + row) for row in rows], np.uint32)
        images = self._setup.images
        image_inputs = images.image_inputs(members, ids, self.tiles) if images and self.tiles else None
        return SamplerInputs(ids, lengths, seeds, image_inputs)

    def _sample(self, params: Params, inputs: SamplerInputs) -> Completions:
        config, draw = self._config, self._draw

        def keys_of(seeds: Int[Array, "4"]) -> Key[Array, " group"]:
            key = jax.random.key(seeds[0])
            for seed in seeds[1:]:
                key = jax.random.fold_in(key, seed)
            return jax.random.split(key, draw.generations)

        sampling = Sampling(config.max_completion_length, draw.temperature, config.top_k, config.top_p, config.min_p)
        ids, lengths, seeds, image_inputs = jax.tree.map(jax.numpy.asarray, inputs)
        keys = jax.vmap(keys_of)(seeds)
        return sample(self._setup.model, sampling, self._stop_ids, params, ids, lengths, keys, image_inputs)
