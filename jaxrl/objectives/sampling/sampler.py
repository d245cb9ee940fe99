"""Sampling a group of completions for each of a batch's prompts, on the engine."""

from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, UInt32

from jaxrl.collate.rows import ImageInputs
from jaxrl.data.batching.order import in_batches
from jaxrl.data.batching.packing import round_up
from jaxrl.data.example import Example
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices.hosts import leader_logger
from jaxrl.devices.placement import abstract_like, local_rows, on_devices, row_sharding
from jaxrl.devices.sharding import bytes_on_a_device, shard_count
from jaxrl.inference.completions import Completions, Sampling, Turns
from jaxrl.inference.engine.engine import SamplingEngine, traced_programs
from jaxrl.inference.engine.programs import EnginePrograms, PromptRows
from jaxrl.inference.engine.scheduler import Hooks, Scheduler
from jaxrl.inference.engine.shape import engine_shape
from jaxrl.inference.rows import prompt_rows, request_for
from jaxrl.inference.stop_strings import StopStrings
from jaxrl.models.base import Params
from jaxrl.objectives.feed import KVCache
from jaxrl.objectives.sampling.config import Draw, SamplingKeys
from jaxrl.objectives.sampling.format import SampledFormat, by_prompt

logger = leader_logger(__name__)

_NARROWEST = 128
"""Prefilling fewer tokens than this saves less than another program costs."""


class GroupSampler:
    """It prefills a batch in parts of `rows` prompts, up to `width` tokens wide and with room for `tiles` tiles."""

    def __init__(
        self, config: SamplingKeys, draw: Draw, row_format: SampledFormat, mesh: Mesh, datasets: Sequence[Dataset]
    ) -> None:
        """With no datasets, as in planning, it is sized by the config's limits."""
        self._setup, self._mesh, self._has_environment = row_format.setup, mesh, row_format.has_environment
        model, limit = row_format.model, self._setup.max_prompt_length or 1
        self._hooks, self._has_warned = Hooks(), False
        if datasets:
            longest = max(int(dataset.prompt_lengths.max()) for dataset in datasets)
            self.tiles = max(int(dataset.tiles.max()) for dataset in datasets)
            stop_ids = self._setup.pretrained.stop_ids
            if config.stop_strings:
                self._hooks = Hooks(find_stop=StopStrings(self._setup.pretrained.tokenizer, config.stop_strings))
        else:
            longest, self.tiles = limit, row_format.tiles_per_row(None, limit)
            # The stop ids are constants of the program, and their values change no size.
            stop_ids = (0,)
        self.width = round_up(limit if row_format.has_environment else longest, model.length_multiple)
        if row_format.has_environment:
            self.tiles = max(self.tiles, row_format.tool_tiles(self.width))
        shape = engine_shape(
            model,
            mesh,
            prompts=self._setup.batch_size * config.batches_per_rollout,
            prompt_width=self.width,
            group=draw.generations,
            new_tokens=config.max_completion_length,
            prompts_at_once=config.sampling_microbatch_size,
            cache_tokens=config.kv_cache_tokens,
            has_turns=row_format.has_turns,
            splits_groups=row_format.has_environment,
            image_tokens=row_format.tool_image_length,
        )
        self._tool_tiles = row_format.tool_tiles(min(row_format.tool_image_length, shape.image_tokens))
        if self._tool_tiles:
            self._hooks = self._hooks._replace(image_rows=self._image_rows)
        self.rows = shape.prefill_rows
        sampling = Sampling(config.max_completion_length, draw.temperature, config.top_k, config.top_p, config.min_p)
        self._programs = EnginePrograms(model, mesh, shape, sampling, stop_ids)

        self.kv_cache = KVCache(
            bytes_on_a_device(self._programs.abstract_cache),
            "The KV cache holds one whole sequence at least. Lower objective.max_completion_length.",
            "objective.kv_cache_tokens",
            int(shape.replicas * shape.page * shape.pages.max()),
            "objective.sampling_microbatch_size",
            self.rows // shard_count(mesh, "batch"),
        )

    def parts(self, prompts: Sequence[Example]) -> list[PromptRows]:
        """This host's rows of each part of `prompts`, ahead of `draw`. Safe on a prefetching thread.

        There are none with an environment, which has yet to add to the prompts.
        """
        return [] if self._has_environment else [self._part(part) for part in in_batches(prompts, self.rows)]

    def blank_part(self) -> PromptRows:
        """All hosts' rows of a part with no prompts."""
        return prompt_rows([], range(self.rows), self.width, self._setup.images, self.tiles)

    def draw(
        self,
        params: Params,
        prompts: Sequence[Example | Sequence[Example]],
        number: int,
        *,
        training: bool,
        first: int = 0,
        parts: Sequence[PromptRows] = (),
        turns: Turns | None = None,
        on_group: Callable[[int, Completions], None] | None = None,
    ) -> Completions:
        """A group of completions for each of `prompts`, which are the `number`-th batch's from its `first` on.

        A group has one prompt, or with an environment one for each member. Without `parts`, the rows are made as they
        are needed. `on_group` gets each group as it ends, and must not block.
        """
        group = self._programs.shape.group
        assert turns is None or self._programs.shape.has_turns
        requests, distinct = [], []
        for index, prompt in enumerate(prompts):
            seeds = np.array([self._setup.seed, training, number, first + index], np.uint32)
            keys = np.asarray(_group_keys(seeds, group))
            own = [prompt] * group if isinstance(prompt, Example) else prompt
            for example, members in by_prompt(own, range(group)):
                requests.append(request_for(index, example, members, keys[members], self._setup.images))
                distinct.append(example)

        def rows_of(index: int) -> PromptRows:
            part = parts[index] if parts else self._part(distinct[index * self.rows :][: self.rows])
            return on_devices(part, row_sharding(self._mesh))

        hooks = self._hooks._replace(turns=turns, on_group=on_group)
        scheduler = Scheduler(SamplingEngine(self._programs, params), requests, rows_of, hooks)
        completions = scheduler.run()
        if scheduler.evicted_tokens > completions.lengths.sum() and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The KV cache of {self.kv_cache.tokens:,} tokens was so full that most tokens were sampled again. "
                "Raise objective.kv_cache_tokens, or lower objective.sampling_microbatch_size."
            )
        return completions

    def lowered(self, name: str, params: Params, part: PromptRows) -> Iterator[tuple[str, jax.stages.Lowered, int]]:
        """The engine's programs, each with the bytes that sampling holds on a device beside its arguments."""
        blank = self._image_inputs([], range(shard_count(self._mesh, "batch")))
        images = abstract_like(blank, row_sharding(self._mesh))
        for program, traced, beside in traced_programs(self._programs, params, part, images):
            yield name if program == "decode" else f"{name}_{program}", traced.lower(), beside

    def _part(self, prompts: Sequence[Example]) -> PromptRows:
        own = local_rows(self._mesh, self.rows)
        return prompt_rows(prompts, own, self._width_for(prompts), self._setup.images, self.tiles)

    def _image_rows(self, blocks: Sequence[Example]) -> ImageInputs:
        return on_devices(self._image_inputs(blocks, local_rows(self._mesh, len(blocks))), row_sharding(self._mesh))

    def _image_inputs(self, blocks: Sequence[Example], rows: Sequence[int]) -> ImageInputs | None:
        """Those `rows` of the inputs for tools' images, if there can be any."""
        width = self._programs.shape.image_tokens
        return prompt_rows(blocks, rows, width, self._setup.images, self._tool_tiles).image_inputs

    def _width_for(self, prompts: Sequence[Example]) -> int:
        """The whole width, or a half or a quarter of it. Rows with images keep their one shape."""
        multiple, longest = self._setup.model.length_multiple, max(len(example.prompt) for example in prompts)
        narrower = () if self.tiles else (round_up(self.width // share, multiple) for share in (4, 2))
        return next((width for width in narrower if width >= max(longest, _NARROWEST)), self.width)


@jax.jit(static_argnums=1)
def _group_keys(seeds: Int[Array, "4"], group: int) -> UInt32[Array, "group key"]:
    """From the run's seed, whether this is training, the batch's number and the prompt's. So no mesh changes a key."""
    key = jax.random.key(seeds[0])
    for seed in seeds[1:]:
        key = jax.random.fold_in(key, seed)
    return jax.random.key_data(jax.random.split(key, group))
