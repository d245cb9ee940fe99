"""A tiny model with a chat template for tools, and a stand-in for the sampler that says what a script tells it to."""

import json
from pathlib import Path

import numpy as np

from jaxrl.inference.completions import Completions, no_images
from tests import tiny

RECIPE_TEMPLATE = Path(__file__).parents[4] / "configs" / "tools" / "chat_template.jinja"
HERMES = RECIPE_TEMPLATE.read_text().replace("<|im_start|>", "<turn>").replace("<|im_end|>", "</s>")


def write_model(folder, template=HERMES, **settings):
    return tiny.write_tokenizer(tiny.write_model(folder, **settings), template=template)


def multiply(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: One factor.
        b: The other.
    """
    return a * b


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def play(turns, scripts, limit, stop_ids=(tiny.EOS,)):
    """The completions whose turns have the token ids `scripts[prompt][member]`, as far as the replies let them go."""
    shape = len(scripts), len(scripts[0])
    tokens, sampled = ({key: [] for key in np.ndindex(shape)} for _ in range(2))
    left = {key: iter(scripts[key[0]][key[1]]) for key in tokens}
    speaking, waiting, images = list(tokens), 0, no_images(shape)
    while speaking or waiting:
        for key in speaking:
            turn = next(left[key])[: limit - len(tokens[key])]
            tokens[key] += turn
            sampled[key] += [True] * len(turn)
            if turn[-1] in stop_ids:
                turns.turn_ended(*key, list(tokens[key]))
                waiting += 1
        replies = turns.replies(wait=True)
        waiting -= len(replies)
        speaking = [key for key, reply in replies.items() if reply.tokens]
        for key in speaking:
            tokens[key] += replies[key].tokens
            images[key] += tuple(image.info for image in replies[key].images)
            sampled[key] += [False] * len(replies[key].tokens)
            assert len(tokens[key]) < limit

    def padded(rows, dtype):
        return np.array([row + [0] * (limit - len(row)) for row in rows.values()], dtype).reshape(*shape, limit)

    lengths = np.reshape([len(row) for row in tokens.values()], shape)
    finished = np.reshape([row[-1] in stop_ids for row in tokens.values()], shape)
    logps = np.zeros((*shape, limit), np.float32)
    routes = np.zeros((*shape, limit, 0), np.uint16)
    return Completions(padded(tokens, np.int32), logps, lengths, finished, padded(sampled, bool), routes, images)
