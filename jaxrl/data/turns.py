"""Conversations as other tools write them, in the form that chat templates take. `Record` checks them later."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.data.records import Messages, Record
from jaxrl.data.sources.json_text import Written

_LIST = list | tuple | np.ndarray
_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(["gpt", "chatgpt", "bard", "bing"], "assistant")


def turn(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def is_sharegpt(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, Mapping) and first.get("from") is not None and "value" in first


def as_messages(value: Any) -> Any:
    """A list of messages, or a single one, as a list with `role` and `content`. Anything else stays as it is."""
    if isinstance(value, Mapping) and (is_sharegpt(value) or "role" in value):
        value = [value]
    return [_message(message) for message in value] if isinstance(value, list | tuple) else value


def _message(message: Any) -> Any:
    if not isinstance(message, Mapping):
        return message
    if is_sharegpt(message):
        speaker = str(message["from"]).strip().lower()
        message = turn(_ROLES.get(speaker, speaker), message["value"])
    elif isinstance(role := message.get("role"), str) and role != role.strip().lower():
        message = {**message, "role": role.strip().lower()}
    return {**message, "content": content.text} if isinstance(content := message.get("content"), Written) else message


def role_of(value: Any, index: int) -> str | None:
    """Who speaks that turn, if `value` is a conversation."""
    is_conversation = isinstance(value, list) and value and isinstance(value[index], Mapping)
    return value[index].get("role") if is_conversation else None


def words_of(value: Any) -> str:
    """All the text in a field, with its white space evened out."""
    if isinstance(value, Mapping):
        return words_of(value.get("content") or value.get("text"))
    if isinstance(value, list | tuple):
        return " ".join(map(words_of, value))
    return "" if value is None else " ".join(str(value).split())


def holds(whole: Any, part: Any) -> bool:
    return words_of(part) in words_of(whole)


def with_system(record: Record, name: str, system: str, turns: Messages) -> Messages:
    if role_of(turns, 0) != "system":
        return [turn("system", system), *turns]
    if not holds(turns[0], system):
        remedy = f"Set data.columns to {{{name}: null}}, or remove one."
        raise record.error(name, f"the conversation has another system turn. {remedy}")
    return turns


def earlier_turns(record: Record, history: Any) -> Messages:
    """Alpaca's `history` is a list of questions, each with its answer."""
    if history is None or (isinstance(history, str) and not history):
        return []
    if not isinstance(history, _LIST) or not all(isinstance(pair, _LIST) and len(pair) == 2 for pair in history):
        raise record.error(
            "history",
            f"expected a list of [question, answer], but found {history!r:.60}. "
            "Mend it, or set data.columns to {history: null}.",
        )
    return [turn(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)]
