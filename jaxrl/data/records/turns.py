"""Conversations as other tools spell them, under our keys and roles. `messages.py` checks them later."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.data.records.literals import parse_cell
from jaxrl.data.records.messages import END_THINK, REASONING_KEYS, ROLES, SYSTEM_ROLES
from jaxrl.data.records.record import JsonFloat, Messages, Record

_LIST = list | tuple | np.ndarray
_CALLERS = ("function_call", "tool_call")
_SPEAKERS = (
    {"human": "user"}
    | dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", *_CALLERS], "assistant")
    | dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool")
)
_OPENS_A_LIST = re.compile(r"\s*\[\s*\{")
_OPENS_A_CONVERSATION = re.compile(
    rf"""\s*\[\s*\{{\s*["'](role|from)["']\s*:\s*["']({"|".join([*ROLES, *_SPEAKERS])})["']""", re.IGNORECASE
)


def turn(role: str, content: Any) -> dict[str, Any]:
    """One turn of a conversation, as a message."""
    return {"role": role, "content": content}


def is_sharegpt(value: Any) -> bool:
    """Whether it is a message, or a list of them, with ShareGPT's `from` and `value`."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, Mapping) and first.get("from") is not None and "value" in first


def from_text(record: Record, name: str, text: str, *, must_be_messages: bool) -> Any:
    """The conversation that `text` spells in JSON, or as pandas does in Python. Any other text stays as it is."""
    if name in ("chosen", "rejected") and text.startswith("{"):
        # LLaMA-Factory's pairs have a single message for an answer.
        answer = parse_cell(text)
        return answer if role_of(as_messages(answer), 0) == "assistant" and _are_messages(answer) else text
    if not _OPENS_A_LIST.match(text):
        return text
    if isinstance(value := parse_cell(text), list):
        return value if must_be_messages or _are_messages(value) else text
    if must_be_messages or _OPENS_A_CONVERSATION.match(text):
        raise record.error(name, "it starts like a list of messages, but is not one. Write it as JSON.")
    return text


def as_messages(value: Any) -> Any:
    """A list of messages, or a single one, as a list with `role` and `content`. Anything else stays as it is."""
    if isinstance(value, Mapping) and (is_sharegpt(value) or "role" in value):
        value = [value]
    if not isinstance(value, list | tuple):
        return value
    messages: list[Any] = []
    for given in value:
        message, is_a_call = _message(given) if isinstance(given, Mapping) else (given, False)
        # ms-swift gives each call a message of its own, after the text that goes with it.
        if is_a_call and role_of(messages, -1) == "assistant" and _can_join(messages[-1], message):
            calls = [*(messages[-1].get("tool_calls") or ()), *message["tool_calls"]]
            messages[-1] = {**messages[-1], "tool_calls": calls}
        else:
            messages.append(message)
    return messages


def _message(message: Mapping[str, Any]) -> tuple[Mapping[str, Any], bool]:
    """The message under our names, and whether its role says that its content is a call."""
    if is_sharegpt(message):
        others = {key: value for key, value in message.items() if key not in ("from", "value")}
        message = others | turn(str(message["from"]), message["value"])
    if isinstance(content := message.get("content"), JsonFloat):
        message = {**message, "content": content.text}
    if not isinstance(role := message.get("role"), str) or role in ROLES:
        return message, False
    speaker = role.strip().lower()
    message = {**message, "role": _SPEAKERS.get(speaker, speaker)}
    if speaker not in _CALLERS or content is None:
        return message, False
    # LLaMA-Factory puts the reasoning before the call.
    reasoning, end, call = content.rpartition(END_THINK) if isinstance(content, str) else ("", "", content)
    return {**message, "content": reasoning + end, "tool_calls": [call]}, True


def _can_join(earlier: Mapping[str, Any], call: Mapping[str, Any]) -> bool:
    """Whether the call says nothing, such as a weight, that the turn before it does not."""
    keys = {*earlier, *call} - {"content", "tool_calls", *REASONING_KEYS}
    has_text = any(call.get(key) for key in ("content", *REASONING_KEYS))
    takes_calls = isinstance(earlier.get("tool_calls"), list | None)
    return takes_calls and not has_text and all(earlier.get(key) == call.get(key) for key in keys)


def _are_messages(value: Any) -> bool:
    return all(
        isinstance(message, Mapping) and message.get("role") in ROLES and message.keys() & {"content", "tool_calls"}
        for message in as_messages(value)
    )


def role_of(value: Any, index: int) -> str | None:
    """Who speaks that turn, if `value` is a conversation."""
    is_conversation = isinstance(value, list) and value and isinstance(value[index], Mapping)
    return value[index].get("role") if is_conversation else None


def words_of(value: Any) -> str:
    """All the text in a field, with its white space evened out."""
    if isinstance(value, str):
        return " ".join(value.split())
    if isinstance(value, Mapping):
        return words_of(value.get("content") or value.get("text"))
    if isinstance(value, list | tuple):
        return " ".join(map(words_of, value))
    return "" if value is None else words_of(str(value))


def holds(whole: Any, part: Any) -> bool:
    """Whether the words of `part` stand in `whole`. Either may be text or messages."""
    return words_of(part) in words_of(whole)


def with_system(record: Record, name: str, system: str, turns: Messages) -> Messages:
    """`turns`, opened by the system message from the field `name`, unless they have it already."""
    if role_of(turns, 0) not in SYSTEM_ROLES:
        return [turn("system", system), *turns]
    if not holds(turns[0], system):
        remedy = f"Set data.columns to {{{name}: null}}, or remove one."
        raise record.error(name, f"the conversation has another system turn. {remedy}")
    return turns


def earlier_turns(record: Record, history: Any) -> Messages:
    """Alpaca's `history`, which is a list of questions with their answers, as messages."""
    if history is None or (isinstance(history, str) and not history):
        return []
    if not isinstance(history, _LIST) or not all(isinstance(pair, _LIST) and len(pair) == 2 for pair in history):
        raise record.error(
            "history",
            f"expected a list of [question, answer], but found {history!r:.60}. "
            "Mend it, or set data.columns to {history: null}.",
        )
    return [turn(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)]
