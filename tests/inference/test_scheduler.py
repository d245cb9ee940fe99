"""The scheduler and the page tables, over programs in plain Python whose cache holds the tokens themselves."""

import zlib
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.devices import stopping
from jaxrl.inference.engine.cache import NO_PAGE
from jaxrl.inference.engine.programs import Drawn
from jaxrl.inference.engine.scheduler import Hooks
from jaxrl.inference.engine.shape import MAX_STEPS, EngineShape, Tiling
from tests.inference.engines import ScriptedTurns, reply_to, run

STOP = 0


def next_token(key, time, views):
    """Depends on every token that some layer sees."""
    return zlib.crc32(repr((list(map(int, key)), time, views)).encode()) % 23


def expected(prompt, key, shape):
    tokens = []
    while len(tokens) < shape.new_tokens:
        views = [(prompt + tokens)[-(size or 0) :] for size in shape.windows]
        tokens.append(next_token(key, len(tokens), views))
        if tokens[-1] == STOP:
            if not (shape.has_turns and (reply := reply_to(tokens, shape.new_tokens))):
                break
            tokens += reply
    return tokens


def drawn_as(tokens):
    """The one layer's fingerprint is the token's successor."""
    return Drawn(tokens, np.zeros(tokens.shape), np.uint16(tokens[..., None] + 1))


class PlainPrograms:
    expert_layers = 1
    stop_ids = (STOP,)
    weights = SimpleNamespace(lay_out=lambda params: None)

    def __init__(self, shape, choose=next_token):
        self.shape, self.choose, self.prompts_read, self.live, self.computed = shape, choose, 0, 0, 0
        self.sizes = [size.of_kinds for size in shape.cache_sizes]

    def allocate(self):
        return [np.full((self.shape.replicas, count, self.shape.page), -1) for count in self.sizes[0]]

    def grow(self, cache):
        del self.sizes[0]
        return [np.pad(x, ((0, 0), (0, n - x.shape[1]), (0, 0))) for x, n in zip(cache, self.sizes[0], strict=True)]

    def prefill(self, params, rows):
        self.prompts_read += np.count_nonzero(rows.lengths)
        return [row[:length].tolist() for row, length in zip(rows.tokens, rows.lengths, strict=True)]

    def store(self, weights, cache, prompts, pages, keys):
        shape, tokens = self.shape, np.zeros(keys.shape[:2], int)
        for row, prompt in enumerate(prompts):
            for index, token in enumerate(prompt):
                self.write(cache, row * shape.replicas // len(prompts), pages[row], index, token)
            views = [prompt[-(size or 0) :] for size in shape.windows]
            tokens[row] = [self.choose(key, 0, views) for key in keys[row]]
        return cache, drawn_as(tokens)

    def decode(self, weights, cache, slots, stretch):
        width = len(stretch.steps) // self.shape.replicas
        assert width in self.shape.widths
        tokens, counts = np.zeros((len(stretch.steps), MAX_STEPS), int), np.zeros(len(stretch.steps), int)
        last, live = stretch.tokens.tolist(), np.flatnonzero(stretch.steps).tolist()
        while len(live) >= max(stretch.least_live, 1):
            self.live, self.computed = self.live + len(live), self.computed + len(last)
            for slot in live:
                replica, index = slot // width, int(slots.written[slot] + counts[slot])
                self.write(cache, replica, slots.pages[slot], index, last[slot])
                last[slot] = self.choose(stretch.keys[slot], index + 1, self.read(cache, slots, replica, slot, index))
                tokens[slot, counts[slot]] = last[slot]
                counts[slot] += 1
            live = [slot for slot in live if last[slot] != STOP and counts[slot] < stretch.steps[slot]]
        return cache, drawn_as(tokens), counts

    def append(self, weights, cache, slots, tokens, counts):
        for slot, count in enumerate(counts):
            for step, token in enumerate(tokens[slot, :count]):
                replica = slot * self.shape.replicas // len(counts)
                self.write(cache, replica, slots.pages[slot], slots.written[slot] + step, token)
        return cache

    def write(self, cache, replica, pages, index, token):
        for kind, page in enumerate(pages[:, index // self.shape.page]):
            if page != NO_PAGE:
                cache[kind][replica, page, index % self.shape.page] = token

    def read(self, cache, slots, replica, slot, index):
        prompts, group = len(slots.readers) // self.shape.replicas, slots.readers.shape[1]
        row, member = replica * prompts + slots.seats[slot] // group, slots.seats[slot] % group
        assert slots.readers[row, member] == slot % (len(slots.seats) // self.shape.replicas)
        runs = (slots.prompt_pages[row], slots.prompt_lengths[row]), (slots.pages[slot], index + 1)
        return [
            np.concatenate([cache[kind][replica, pages[kind]].ravel()[:n] for pages, n in runs])[
                -(size or 0) :
            ].tolist()
            for kind, size in enumerate(self.shape.windows)
        ]


@pytest.fixture(autouse=True, scope="module")
def _arrays_are_on_the_host():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stopping, "fetch", jax.device_get)
        yield


def shape_of(**sizes):
    defaults = {
        "replicas": 1,
        "prompts": 7,
        "prefill_rows": 2,
        "prompt_width": 12,
        "group": 3,
        "new_tokens": 90,
        "slots": 6,
        "has_turns": False,
        "splits_groups": False,
        "page": 4,
        "tiling": Tiling(page=4, slots=1, fewest_slots=1, append_rows=2, append_tokens=3),
        "layer_windows": (None,),
        "cache_tokens": None,
        "first_cache_tokens": None,
    }
    return EngineShape(**defaults | sizes)


def keys_for(prompts, group):
    return np.arange(prompts * group * 2, dtype=np.uint32).reshape(prompts, group, 2)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    prompts=st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=12), min_size=1, max_size=7),
    shape=st.builds(
        shape_of,
        replicas=st.sampled_from([1, 2]),
        prefill_rows=st.sampled_from([2, 4]),
        group=st.sampled_from([1, 3, 6]),
        new_tokens=st.sampled_from([1, 7, 90]),
        slots=st.integers(1, 9),
        has_turns=st.booleans(),
        layer_windows=st.sampled_from([(None,), (5,), (9, None, 9)]),
        cache_tokens=st.sampled_from([None, 1, 160]),
        first_cache_tokens=st.sampled_from([None, 9]),
    ),
    delay=st.integers(0, 4),
)
def test_a_completion_follows_from_its_prompt_and_key_whatever_the_slots_pages_and_delays(prompts, shape, delay):
    keys, programs, ended = keys_for(len(prompts), shape.group), PlainPrograms(shape), {}
    turns = ScriptedTurns(shape.new_tokens, delay)
    hooks = Hooks(turns if shape.has_turns else None, on_group=lambda n, x: ended.update({n: x.lengths.copy()}))
    drawn = run(programs, None, prompts, keys, hooks)
    for row, member in np.ndindex(drawn.lengths.shape):
        tokens = drawn.tokens[row, member, : ended[row][member]].tolist()
        assert tokens == expected(prompts[row], keys[row, member], shape)
        assert drawn.finished[row, member] == (tokens[-1] == STOP)
    np.testing.assert_array_equal(drawn.routes[..., 0], (drawn.tokens + 1) * drawn.sampled)
    assert programs.prompts_read == len(prompts)
    assert len(set(turns.asked)) == len(turns.asked), "an evicted sequence's tools do not run again"


def test_others_decode_to_their_end_while_one_waits_for_its_reply():
    ended = []

    class Slow(ScriptedTurns):
        def replies(self, wait):
            held = {} if len(ended) == 6 else {name: self.pending.pop(name) for name in self.pending.keys() & {(0, 0)}}
            ready = super().replies(wait)
            assert ready or not wait
            self.pending |= held
            return ready

    hooks = Hooks(Slow(90, delay=0), on_group=lambda number, _: ended.append(number))
    run(PlainPrograms(shape_of(has_turns=True)), None, [[1, 2]] * 7, keys_for(7, 3), hooks)
    assert ended[-1] == 0


def test_a_finished_sequences_slot_goes_to_a_waiting_one():
    lengths = np.random.default_rng(0).lognormal(4.0, 0.45, 512).astype(int)
    shape = shape_of(prompts=32, prefill_rows=4, group=8, slots=32, new_tokens=384, page=32)
    programs = PlainPrograms(shape, choose=lambda key, time, views: int(time < lengths[key[0]]))
    programs.read = lambda *_: None
    run(programs, None, [[1]] * 32, keys_for(32, 8), Hooks())
    assert programs.live == lengths[::2].sum()
    assert programs.live / programs.computed > 0.9


def test_a_window_bounds_its_layers_cache_whatever_the_limit():
    short, long = (shape_of(layer_windows=(16, None), new_tokens=limit).pages for limit in (1024, 16384))
    assert long[0] == short[0] < short[1] / 10


def test_short_answers_take_the_same_cache_under_any_limit():
    def pages_used(limit):
        programs = PlainPrograms(shape_of(new_tokens=limit, first_cache_tokens=16), lambda key, time, _: int(time < 9))
        run(programs, None, [[1]] * 7, keys_for(7, 3), Hooks())
        return programs.sizes[0].item()

    assert pages_used(128) == pages_used(4096)


def test_a_stop_string_ends_a_conversation_even_on_a_stop_token():
    turns = ScriptedTurns(90, delay=0)
    hooks = Hooks(turns, find_stop=lambda tokens, seen: len(tokens) if tokens[-1] == STOP else None)
    drawn = run(PlainPrograms(shape_of(has_turns=True)), None, [[1]], keys_for(1, 3), hooks)
    assert drawn.finished.any()
    assert not turns.asked
