"""The sampling engine: a KV cache on the devices, and what can be done with it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, UInt32

from jaxrl.collate.rows import ImageInputs
from jaxrl.data.example import Example
from jaxrl.devices import stopping
from jaxrl.devices.sharding import bytes_on_a_device
from jaxrl.inference.engine.cache import NO_PAGE, Slots
from jaxrl.inference.engine.pages import FreePages, PageTable
from jaxrl.inference.engine.programs import EnginePrograms, PromptRows, Stretch
from jaxrl.inference.engine.sequences import CachedPrompt, Seating, TokenSequence, slots_of
from jaxrl.inference.engine.shape import EngineShape
from jaxrl.models.base import Params
from jaxrl.models.decoder.transformer import Inserted

GroupKeys = UInt32[np.ndarray, "members key"]
"""The data of a random key for each of a prompt's completions."""
ImageRows = Callable[[Sequence[Example]], ImageInputs]
"""Takes an image's block as the prompt of each row, or else no tokens. Gives their inputs, on the devices."""
_KEY_WORDS = 2
"""Of JAX's default kind of key."""


class Request(NamedTuple):
    """One row to prefill, and the members of a group that continue it."""

    prompt: int
    length: int
    members: Sequence[int]
    keys: GroupKeys
    position_shift: int = 0
    """What its images add to the positions of later tokens."""


class SamplingEngine:
    """It holds a cache and a layout of `params` while it lives. Every host makes the same calls.

    Before `decode` or an append, the caller must `reserve` pages for the tokens that they will write.
    """

    def __init__(self, programs: EnginePrograms, params: Params) -> None:
        self.shape, self.stop_ids, self.expert_layers = programs.shape, programs.stop_ids, programs.expert_layers
        self._programs, self._params = programs, params
        self._weights = programs.weights.lay_out(params)
        self._cache = stopping.launch(programs.allocate)
        self._size, *self._larger_sizes = self.shape.cache_sizes
        self._free: list[FreePages] = [
            [list(range(count)) for count in self._size.of_kinds] for _ in range(self.shape.replicas)
        ]
        self._prompts: set[CachedPrompt] = set()

    def prefill(self, rows: Callable[[], PromptRows], requests: Sequence[Request]) -> list[list[TokenSequence]] | None:
        """Reads prompts, and starts each of their completions with a token. None if the cache lacks room."""
        shape, keys = self.shape, [request.keys for request in requests]
        if (prompts := self._reserve_prompts(requests)) is None:
            return None
        pages = _blank_prompt_pages(shape)
        all_keys = np.zeros((shape.prefill_rows, shape.group, keys[0].shape[1]), np.uint32)
        for row, (prompt, own) in enumerate(zip(prompts, keys, strict=True)):
            pages[row], all_keys[row, : len(own)], prompt.readers = prompt.table.pages, own, len(own)
        prefilled = stopping.launch(self._programs.prefill, self._params, rows())
        self._cache, drawn = stopping.launch(
            self._programs.store, self._weights, self._cache, prefilled, pages, all_keys
        )
        drawn = stopping.fetch(drawn)
        tokens, logps = drawn.tokens.tolist(), drawn.logps.tolist()

        def start(row: int, member: int) -> TokenSequence:
            table = PageTable(shape, self._free[prompts[row].replica], shape.new_tokens)
            routes = np.zeros((shape.new_tokens, self.expert_layers), np.uint16)
            if drawn.routes is not None:
                routes[0] = drawn.routes[row, member]
            return TokenSequence(
                prompts[row], keys[row][member], table, routes, [tokens[row][member]], [logps[row][member]], [True]
            )

        return [[start(row, member) for member in range(len(own))] for row, own in enumerate(keys)]

    def decode(self, seating: Seating, steps: int, least_live: int) -> None:
        """Adds up to `steps` tokens to each sequence, and returns early when fewer than `least_live` go on."""
        slots, stretch = _decode_inputs(self.shape, seating, steps, least_live)
        self._cache, *results = stopping.launch(self._programs.decode, self._weights, self._cache, slots, stretch)
        (tokens, logps, routes), counts = stopping.fetch(results)
        for slot, sequence in enumerate(_flat(seating)):
            if sequence:
                if routes is not None:
                    sequence.routes[len(sequence.tokens) :][: counts[slot]] = routes[slot, : counts[slot]]
                sequence.extend(tokens[slot, : counts[slot]].tolist(), logps[slot, : counts[slot]].tolist())
                sequence.written += int(counts[slot])

    def append(self, seating: Seating) -> None:
        """Caches up to `append_tokens` more of the text that was added to each sequence from outside."""
        length = self.shape.tiling.append_tokens
        self._append(seating, [each.unread_text(length) if each else [] for each in _flat(seating)], length)

    def append_images(self, seating: Seating, image_rows: ImageRows) -> None:
        """Caches the block of each sequence's next image."""
        blocks = [each.unread_image() if each else [] for each in _flat(seating)]
        images = [(each.next_image.info,) if each and each.next_image else () for each in _flat(seating)]
        rows = [Example(np.array(ids, np.int32), images=own) for ids, own in zip(blocks, images, strict=True)]
        inserted = stopping.launch(self._programs.embed, self._params, image_rows(rows))
        self._append(seating, blocks, self.shape.image_tokens, inserted)

    def reserve(self, table: PageTable, start: int, stop: int) -> bool:
        """Gives `table` the pages that the tokens from `start` to `stop` need, unless the cache is full."""
        while not table.reserve(start, stop):
            if not self._larger_sizes:
                return False
            self._grow()
        return True

    def release(self, sequence: TokenSequence) -> None:
        """Frees a sequence's pages, and its prompt's if it was the last to read them."""
        sequence.table.release()
        sequence.prompt.readers -= 1
        if not sequence.prompt.readers:
            sequence.prompt.table.release()
            self._prompts.remove(sequence.prompt)

    def _append(self, seating: Seating, rows: Sequence[Sequence[int]], length: int, *inserted: Inserted) -> None:
        inputs = _append_inputs(self.shape, seating, rows, length)
        self._cache = stopping.launch(self._programs.append, self._weights, self._cache, *inputs, *inserted)
        for sequence, row in zip(_flat(seating), rows, strict=True):
            if sequence:
                sequence.written += len(row)

    def _grow(self) -> None:
        before, self._size = self._size, self._larger_sizes.pop(0)
        self._cache = stopping.launch(self._programs.grow, self._cache)
        for replica in self._free:
            for free, old, new in zip(replica, before.of_kinds, self._size.of_kinds, strict=True):
                free.extend(range(old, new))

    def _reserve_prompts(self, requests: Sequence[Request]) -> list[CachedPrompt] | None:
        shape, prompts = self.shape, []
        for row, request in enumerate(requests):
            replica = row * shape.replicas // shape.prefill_rows
            table = PageTable(shape, self._free[replica], shape.prompt_width)
            prompts.append(CachedPrompt(replica, request.length, table, request.length + request.position_shift))
        is_reserved = all(self.reserve(prompt.table, prompt.length, prompt.length) for prompt in prompts)
        # A prompt cannot be evicted, so all of them must leave room for one completion to reach the limit.
        room = np.tile(shape.pages - shape.completion_pages, (shape.replicas, 1))
        for prompt in (*self._prompts, *prompts):
            room[prompt.replica] -= prompt.table.counts
        if is_reserved and (room >= 0).all():
            self._prompts.update(prompts)
            return prompts
        for prompt in prompts:
            prompt.table.release()
        return None


def traced_programs(
    programs: EnginePrograms, params: Params, rows: PromptRows, images: ImageInputs | None = None
) -> Iterator[tuple[str, jax.stages.Traced, int]]:
    """Each large program at its widest, and the bytes of weights and cache on a device beside its arguments.

    `images` are those of one `append_images`, if replies may hold any.
    """
    shape, weights, cache = programs.shape, programs.weights.abstract, programs.abstract_cache
    yield "weights", programs.weights.traced(params), 0
    prefill = programs.prefill.trace(params, rows)
    yield "prefill", prefill, bytes_on_a_device((weights, cache))

    def placed(x: Any, sharding: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    own = bytes_on_a_device(params)
    prefilled = jax.tree.map(placed, prefill.out_info, programs.prefilled_shardings)
    keys = np.zeros((shape.prefill_rows, shape.group, _KEY_WORDS), np.uint32)
    yield "store", programs.store.trace(weights, cache, prefilled, _blank_prompt_pages(shape), keys), own
    empty = [[None] * shape.slots] * shape.replicas
    yield "decode", programs.decode.trace(weights, cache, *_decode_inputs(shape, empty, 0, 0)), own
    if shape.has_turns:
        empty = [[None] * shape.tiling.append_rows] * shape.replicas
        inputs = _append_inputs(shape, empty, [], shape.tiling.append_tokens)
        yield "append", programs.append.trace(weights, cache, *inputs), own
    if images:
        embed = programs.embed.trace(params, images)
        yield "embed", embed, bytes_on_a_device((weights, cache))
        pairs = zip(embed.out_info, programs.inserted_shardings, strict=True)
        inserted = Inserted._make(None if x is None else placed(x, sharding) for x, sharding in pairs)
        inputs = _append_inputs(shape, [[None] * shape.image_rows] * shape.replicas, [], shape.image_tokens)
        yield "append_images", programs.append.trace(weights, cache, *inputs, inserted), own


def _flat(seating: Seating) -> list[TokenSequence | None]:
    return [sequence for own in seating for sequence in own]


def _blank_prompt_pages(shape: EngineShape) -> Int[np.ndarray, "rows kinds prompt_pages"]:
    return np.full((shape.prefill_rows, len(shape.windows), shape.pages_of(shape.prompt_width)), NO_PAGE, np.int32)


def _decode_inputs(shape: EngineShape, seating: Seating, steps: int, least_live: int) -> tuple[Slots, Stretch]:
    sequences = _flat(seating)
    words = next((len(sequence.key) for sequence in sequences if sequence), _KEY_WORDS)
    tokens, counts = np.zeros((2, len(sequences)), np.int32)
    keys = np.zeros((len(sequences), words), np.uint32)
    for slot, sequence in enumerate(sequences):
        if sequence:
            tokens[slot], keys[slot] = sequence.tokens[-1], sequence.key
            counts[slot] = min(steps, shape.new_tokens - len(sequence.tokens))
    slots = slots_of(shape, seating, shape.groups(len(seating[0])), min(shape.group, len(seating[0])))
    return slots, Stretch._make([tokens, keys, counts, np.array(least_live, np.int32)])


def _append_inputs(
    shape: EngineShape, seating: Seating, rows: Sequence[Sequence[int]], length: int
) -> tuple[Slots, Int[np.ndarray, "slots length"], Int[np.ndarray, " slots"]]:
    slots = len(_flat(seating))
    tokens, counts = np.zeros((slots, length), np.int32), np.zeros(slots, np.int32)
    for slot, row in enumerate(rows):
        tokens[slot, : len(row)], counts[slot] = row, len(row)
    return slots_of(shape, seating, len(seating[0]), group=1), tokens, counts
