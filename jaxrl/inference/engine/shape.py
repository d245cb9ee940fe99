"""An engine's static sizes: its slots, and the pages of its KV cache."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from jaxrl.data.batching.packing import round_up
from jaxrl.devices.platform import platform_of
from jaxrl.devices.sharding import SPREAD, decoding_mesh, shard_count
from jaxrl.devices.slices import chip_of
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.decoder.spec import AttentionSpec, DeltaNetSpec, LayerKind

MAX_STEPS = 32
"""The most tokens that a slot decodes before the host looks at it."""
_GROUPS_PER_FULL_GROUP = 4
"""Slots may serve this many times the groups that would fill them, as a group's members end one by one."""
_SHARE_OF_A_CHIP = 0.25
_TOKENS_PER_SLOT = 256
"""A default cache has room for so many beside the prompts, or long prompts would leave most slots idle."""
_GROWTH = 4
RECURRENT = 0
"""The window of a layer that keeps no keys. One page holds all its state of a prompt, or of a completion."""


@dataclass(frozen=True)
class Tiling:
    """How much work one operation takes on."""

    page: int
    """A page's tokens on one device."""
    slots: int
    """The slots whose pages attention reads at once."""
    fewest_slots: int
    """Decoding fewer than these saves too little to be worth another program."""
    append_rows: int
    append_tokens: int


_CPU_TILING = Tiling(page=64, slots=4, fewest_slots=8, append_rows=1, append_tokens=32)
_ACCELERATOR_TILING = Tiling(page=128, slots=64, fewest_slots=64, append_rows=8, append_tokens=64)


class CacheSize(NamedTuple):
    """A replica's pages."""

    of_kinds: Int[np.ndarray, " kinds"]
    of_layers: Int[np.ndarray, " layers"]

    @property
    def total(self) -> int:
        return int(self.of_layers.sum())


@dataclass(frozen=True)
class EngineShape:
    """Each of the `replicas` along `mesh.data` has its own slots and pages. Those counts are for one of them.

    Layers with the same window are one kind, and have the same page numbers.
    """

    replicas: int
    prompts: int
    """The most that a replica gets in one run."""
    prefill_rows: int
    """The prompts that all replicas together prefill at once."""
    prompt_width: int
    group: int
    new_tokens: int
    slots: int
    has_turns: bool
    """Whether sequences pause for replies, and keep their pages meanwhile."""
    splits_groups: bool
    """Whether a group's members may each have a prompt of their own."""
    page: int
    tiling: Tiling
    layer_windows: tuple[int | None, ...]
    """Of each layer that has a cache of its own."""
    cache_tokens: int | None
    """A bound on the cache, which gives way to `least_pages`."""
    first_cache_tokens: int | None
    """The size that it starts at, if it grows when it is full."""
    image_tokens: int = 0
    """The longest block of an image in a reply. It is appended in one pass, since its tokens may see each other."""
    image_rows: int = 0
    """The images that a replica appends at once: one for each of its devices that share a batch."""

    @cached_property
    def windows(self) -> tuple[int | None, ...]:
        """Of each kind of layer."""
        return tuple(dict.fromkeys(self.layer_windows))

    @cached_property
    def layer_kinds(self) -> Int[np.ndarray, " layers"]:
        return np.array([self.windows.index(window) for window in self.layer_windows], np.int32)

    @property
    def widths(self) -> tuple[int, ...]:
        """The numbers of slots that decoding is compiled for. With turns, timing would choose among them."""
        narrower = () if self.has_turns else (self.slots // 2, self.slots // 4)
        return self.slots, *(width for width in narrower if width >= self.tiling.fewest_slots)

    def groups(self, slots: int) -> int:
        """The most prompts that so many slots serve at once."""
        if self.splits_groups:
            return slots
        return min(self.prompts, slots, _GROUPS_PER_FULL_GROUP * math.ceil(slots / self.group))

    def pages_of(self, tokens: int) -> int:
        return math.ceil(tokens / self.page)

    @cached_property
    def prompt_pages(self) -> Int[np.ndarray, " kinds"]:
        """The most that a prompt holds."""
        return self._held(self.prompt_width, ahead=0)

    @cached_property
    def completion_pages(self) -> Int[np.ndarray, " kinds"]:
        """The most that a completion holds."""
        return self._held(self.new_tokens, ahead=max(MAX_STEPS, self.tiling.append_tokens, self.image_tokens))

    @property
    def least_pages(self) -> Int[np.ndarray, " kinds"]:
        """With these, one completion at a time can reach the limit."""
        return self.prefill_rows // self.replicas * self.prompt_pages + self.completion_pages

    @cached_property
    def pages(self) -> Int[np.ndarray, " kinds"]:
        """Those of one layer of each kind, at the cache's full size."""
        completions = self.prompts * self.group
        prompts = completions if self.splits_groups else self.prompts
        if not self.has_turns:
            prompts = min(prompts, self.groups(self.slots) + self.prefill_rows // self.replicas)
            completions = self.slots
        most = prompts * self.prompt_pages + completions * self.completion_pages
        if self.cache_tokens is None:
            return np.maximum(most, self.least_pages)
        return np.maximum(np.minimum(self.cache_tokens // self.page, most), self.least_pages)

    @cached_property
    def cache_sizes(self) -> list[CacheSize]:
        """Those that the cache passes through as it grows. Each has programs of its own."""
        counts = [np.minimum(self.pages, self.pages_of(self.first_cache_tokens or self.page * self.pages.max()))]
        while (counts[-1] < self.pages).any():
            counts.append(np.minimum(self.pages, _GROWTH * counts[-1]))
        return [CacheSize(pages, pages[self.layer_kinds]) for pages in counts]

    def _held(self, length: int, ahead: int) -> Int[np.ndarray, " kinds"]:
        """The pages of a run of tokens whose next `ahead` have room. A window may start anywhere in a page."""
        whole = self.pages_of(length)
        held = [whole if size is None else min(whole, self.pages_of(size + ahead) + 1) for size in self.windows]
        return np.where(np.array(self.windows) == RECURRENT, 1, held)


def engine_shape(
    model: LanguageModel,
    mesh: Mesh,
    *,
    prompts: int,
    prompt_width: int,
    group: int,
    new_tokens: int,
    prompts_at_once: int | None = None,
    cache_tokens: int | None = None,
    has_turns: bool = False,
    splits_groups: bool = False,
    image_tokens: int = 0,
) -> EngineShape:
    """Sizes an engine for runs of up to that many `prompts`, each with a `group` of completions.

    There are slots for the completions of `prompts_at_once` on each device that shares a batch, or else for all.
    `cache_tokens` is for all replicas together.
    """
    shards, replicas = shard_count(mesh, "batch"), shard_count(mesh, "replica")
    share = math.ceil(prompts / shards)
    rows = shards * min(share, prompts_at_once or share)
    whole_parts, rest = divmod(prompts, rows)
    own_prompts = whole_parts * rows // replicas + min(rest, rows // replicas)
    slots = min(own_prompts, rows // replicas) * group
    is_cpu = platform_of(mesh) == "cpu"
    tiling = _CPU_TILING if is_cpu else _ACCELERATOR_TILING
    page = tiling.page * decoding_mesh(mesh, model.spec.kv_heads).shape[SPREAD]
    modest = rows // replicas * round_up(prompt_width, page) + slots * round_up(_TOKENS_PER_SLOT, page)
    if cache_tokens:
        cache_tokens //= replicas
    elif chip := chip_of(mesh.devices.flat[0].device_kind):
        room = _SHARE_OF_A_CHIP * chip.usable_hbm_bytes * mesh.size / replicas
        cache_tokens = max(int(room / _token_bytes(model)), modest)
    windows = [_window(kind, prompt_width + new_tokens) for kind in model.spec.layer_kinds if kind.block.source is None]
    return EngineShape(
        replicas=replicas,
        prompts=own_prompts,
        prefill_rows=rows,
        prompt_width=prompt_width,
        group=group,
        new_tokens=new_tokens,
        slots=slots,
        has_turns=has_turns,
        splits_groups=splits_groups,
        page=page,
        tiling=tiling,
        layer_windows=tuple(windows),
        cache_tokens=cache_tokens,
        # A CPU takes long to allocate memory, and an accelerator's is planned ahead.
        first_cache_tokens=modest if is_cpu else None,
        image_tokens=round_up(min(image_tokens, new_tokens), model.length_multiple),
        image_rows=shards // replicas,
    )


def _window(kind: LayerKind, longest: int) -> int | None:
    """A window that holds the longest sequence is none."""
    if isinstance(kind.block.mixer, DeltaNetSpec):
        return RECURRENT
    return kind.window if kind.window and kind.window < longest else None


def _token_bytes(model: LanguageModel) -> int:
    """Of a token's keys and values in all layers."""
    mixers = [kind.block.mixer for kind in model.spec.layer_kinds if kind.block.source is None]
    width = sum(mixer.kv_heads * mixer.head_dim for mixer in mixers if isinstance(mixer, AttentionSpec))
    return 2 * max(width, 1) * np.dtype(model.dtype).itemsize
