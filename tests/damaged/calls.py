"""Damaged tool calls in a model's turn. Any turn is a message, so here even a clear error would be a failure."""

import functools
import json
import re

from transformers.utils import get_json_schema

from tests.damaged.mutations import altered, damaged
from tests.inference import test_replies as channels
from tests.objectives.grpo.turns import test_chat as chats
from tests.objectives.grpo.turns.scripted import multiply

_SCHEMAS = [get_json_schema(multiply)]
_WHOLE = '{"name": "multiply", "arguments": ARGUMENTS}'
_PARAMETERS = "<parameter=a>\n3\n</parameter>\n<parameter=b>\nARGUMENTS\n</parameter>"
# Each dialect's chat template, and a turn in it.
DIALECTS = {
    "hermes": (chats.HERMES, f"<think>Hm.</think>\nSo:\n<tool_call>\n{_WHOLE}\n</tool_call>"),
    "qwen3-coder": (chats.XML, f"So:\n<tool_call>\n<function=multiply>\n{_PARAMETERS}\n</function>\n</tool_call>"),
    "llama-3": (chats.LLAMA, '<|python_tag|>{"name": "multiply", "parameters": ARGUMENTS}'),
    "mistral": (chats.MISTRAL, f"[TOOL_CALLS] [{_WHOLE}]"),
    "mistral-3": (chats.MISTRAL_3, "[TOOL_CALLS]multiply[CALL_ID]abcde1234[ARGS]ARGUMENTS" * 2),
    "granite-3": (chats.GRANITE, f"<|tool_call|>[{_WHOLE}]"),
    "olmo-3": (chats.OLMO, '<function_calls>multiply(a=3, b="x")\nmultiply(a=ARGUMENTS)</function_calls>'),
    "gpt-oss": (channels.HARMONY, f"{channels.ANALYSIS}{channels.PREAMBLE}{channels.TO_F}ARGUMENTS"),
    "gemma-4": (channels.GEMMA, f"{channels.THOUGHT}{channels.GEMMA_CALL}<|tool_call>call:fARGUMENTS<tool_call|>"),
    "ministral-3": (channels.MINISTRAL, "[THINK]Hm.[/THINK][TOOL_CALLS]multiply[ARGS]ARGUMENTS"),
}


@functools.cache
def reader_of(dialect):
    """A function from the text of a turn to its message."""
    template, _ = DIALECTS[dialect]
    if template in (channels.HARMONY, channels.GEMMA, channels.MINISTRAL):
        reader, ids = channels.reading(template)
        parse = functools.partial(reader.message, schemas=_SCHEMAS)
    else:
        parse, ids = chats.chat_with(template).parse, chats.ids
    return lambda turn: parse(ids(turn), ids("?"))


def _turns(dialect, _):
    parse, (_, sample) = reader_of(dialect), DIALECTS[dialect]
    assert parse(sample.replace("ARGUMENTS", "{}") + "</s>")["tool_calls"]
    tags = re.findall(r"<[^<>]+>|\[[/A-Z_]+\]", sample)
    words = [word.encode() for word in [*tags, "<think>", "</s>", "a=", ")\n", " ", "\n", "a"]]

    def make(rng):
        arguments, is_altered = {"a": 3, "b": ["4"]}, rng.random() < 0.2
        arguments = altered(arguments, rng, ["a", "name"]) if is_altered else arguments
        turn = (sample.replace("ARGUMENTS", json.dumps(arguments)) + "</s>").encode()
        return (turn if is_altered else damaged(turn, rng, words),)

    def read(turn):
        # The sampler ends a turn at its first stop token.
        text, stop, _ = turn.decode(errors="replace").partition("</s>")
        try:
            message = parse(text + stop)
        except ValueError as error:
            raise AssertionError("A model's turn must never stop a run.") from error
        assert isinstance(message["content"], str)
        for call in message.get("tool_calls", ()):
            assert isinstance(call["function"]["name"], str)
        return json.dumps(message)

    return make, read


PARSERS = {f"calls/{dialect}": functools.partial(_turns, dialect) for dialect in DIALECTS}
