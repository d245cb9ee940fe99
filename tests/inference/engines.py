"""Running the engine on token ids, with pages so small that short sequences fill many."""

import functools
from dataclasses import replace

import jax
import numpy as np

from jaxrl.data.example import Example
from jaxrl.devices.sharding import SPREAD, decoding_mesh
from jaxrl.inference.completions import Reply
from jaxrl.inference.engine.engine import SamplingEngine
from jaxrl.inference.engine.programs import EnginePrograms
from jaxrl.inference.engine.scheduler import Hooks, Request, Scheduler
from jaxrl.inference.engine.shape import Tiling, engine_shape
from jaxrl.inference.rows import prompt_rows
from tests.models.loading import TOKENS

PROMPTS = [TOKENS[:9], TOKENS[9:11], TOKENS[11:16]]
_programs = functools.cache(EnginePrograms)


def draw(loaded, sampling, stop_ids=(), group=3, prompts=PROMPTS, hooks=None, **sizes):
    model, params, mesh = loaded
    shape = engine_shape(
        model, mesh, prompts=len(prompts), prompt_width=16, group=group, new_tokens=sampling.max_new_tokens
    )
    tiling = Tiling(page=2, slots=max(group, 3), fewest_slots=64, append_rows=2, append_tokens=4)
    shape = replace(shape, page=2 * decoding_mesh(mesh, model.spec.kv_heads).shape[SPREAD], tiling=tiling, **sizes)
    keys = np.asarray(jax.random.key_data(jax.random.split(jax.random.key(0), (len(prompts), group))))
    return run(_programs(model, mesh, shape, sampling, stop_ids), params, prompts, keys, hooks or Hooks())


def run(programs, params, prompts, keys, hooks):
    shape, examples = programs.shape, [Example(np.array(prompt, np.int32)) for prompt in prompts]
    requests = [Request(n, len(prompt), range(shape.group), keys[n]) for n, prompt in enumerate(prompts)]

    def rows_of(part):
        rows = shape.prefill_rows
        return prompt_rows(examples[part * rows :], range(rows), shape.prompt_width, None, tiles=0)

    return Scheduler(SamplingEngine(programs, params), requests, rows_of, hooks).run()


def reply_to(tokens, limit):
    """From 0 to 6 tokens that follow from the completion, if they leave room."""
    reply = [1 + (sum(tokens) + n) % 5 for n in range(sum(tokens) % 7)]
    return reply if len(tokens) + len(reply) < limit else []


class ScriptedTurns:
    """Replies after up to `delay` looks for them."""

    def __init__(self, limit, delay):
        self.limit, self.delay, self.pending, self.asked = limit, delay, {}, []

    def turn_ended(self, prompt, member, tokens):
        assert (prompt, member) not in self.pending
        self.asked.append((prompt, member, len(tokens)))
        self.pending[prompt, member] = [len(self.asked) * 7 % (self.delay + 1), reply_to(tokens, self.limit)]

    def replies(self, wait):
        for each in self.pending.values():
            each[0] -= 1
        return {name: Reply(self.pending.pop(name)[1]) for name, (left, _) in list(self.pending.items()) if left < 0}
