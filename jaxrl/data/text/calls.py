"""Tool calls respelt for the chat templates that cannot take them in their usual form."""

import json
from functools import partial
from typing import Any

from jaxrl.data.records.messages import RESULT_ROLES
from jaxrl.data.records.record import Messages

_SMOLLM3, _GRANITE = "<tool_call>", "<|tool_call|>"
CALL_TAGS = (_SMOLLM3, _GRANITE)
"""The tags with which a template may ask for calls that it does not write itself."""

_as_json = partial(json.dumps, ensure_ascii=False, default=str)


def calls_as_text(calls: list[dict[str, Any]], tag: str) -> str:
    """The calls in the format that one of `CALL_TAGS` opens."""
    functions = [{key: call["function"][key] for key in ("name", "arguments")} for call in calls]
    if tag == _GRANITE:
        return tag + _as_json(functions)
    return "\n".join(f"{tag}\n{_as_json(function)}\n</tool_call>" for function in functions)


def with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    """The call with its arguments as JSON."""
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else _as_json(arguments)
    return call | {"function": call["function"] | {"arguments": text}}


def with_call_ids(messages: Messages) -> Messages:
    """Ties each result to its call, by name or else by order. Without ids, Gemma 4 names all for the last call."""
    tied: Messages = []
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if "tool_calls" in message:
            waiting = [{"id": str(number)} | call for number, call in enumerate(message["tool_calls"])]
            tied.append(message | {"tool_calls": list(waiting)})
        elif message["role"] in RESULT_ROLES and waiting:
            call = next((call for call in waiting if call["function"]["name"] == message.get("name")), waiting[0])
            waiting.remove(call)
            tied.append({"tool_call_id": call["id"], "name": call["function"]["name"]} | message)
        else:
            tied.append(message)
    return tied
