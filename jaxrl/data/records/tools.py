"""Tools and their calls in one form: OpenAI's, with each call's arguments as a dict."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from jaxrl.data.records.limits import beyond_limits
from jaxrl.data.records.literals import parse_literal
from jaxrl.data.records.reporter import Reporter

_NULLS = "nulls in tools, calls or results are left out, as a table's padding: write them as JSON text to keep them"
# As OpenAI, Llama, LangChain and Anthropic write it.
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def read_tools(record: Reporter, tools: Any) -> list[Any] | None:
    """The schemas of a record's tools, each as `{"type": "function", "function": ...}`."""
    schemas = []
    for tool in _objects(record, "tools", tools):
        is_bare = "name" in tool and "type" not in tool
        schemas.append({"type": "function", "function": tool} if is_bare else tool)
    return schemas or None


def read_calls(record: Reporter, name: str, calls: Any) -> list[dict[str, Any]]:
    """Each call as `{"type": "function", "function": {"name": ..., "arguments": ...}}`, with its `id` if it has one."""
    read = []
    for call in _objects(record, name, calls):
        if isinstance(call.get("function"), Mapping):
            function, outer = call["function"], call
        else:
            outer = {key: call[key] for key in ("id", "type") if key in call}
            function = {key: value for key, value in call.items() if key not in outer}
        if not isinstance(function.get("name"), str):
            raise record.error(name, f'expected {{"name": ..., "arguments": ...}}, but found {call!r:.60}.')
        key = next((key for key in _ARGUMENT_KEYS if key in function), "arguments")
        others = {other: value for other, value in function.items() if other not in ("name", key)}
        for other in others:
            record.notes.add(f"a call has the key {other!r:.60}, which is not read as its arguments")
        # The order is fixed, since some templates print the whole object.
        function = {"name": function["name"], "arguments": _arguments(record, function.get(key))} | others
        read.append({"type": None} | outer | {"type": "function", "function": function})
    return read


def result_as_text(record: Reporter, result: Any) -> str:
    """A tool's result that is not text, as JSON."""
    if _holds_a_null(result, None):
        record.notes.add(_NULLS)
    return json.dumps(without_nulls(result), ensure_ascii=False, default=str)


def without_nulls(value: Any) -> Any:
    """`value` in plain lists and dicts. Arrow gives every object the keys of all the others, with nulls."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [without_nulls(item) for item in value]
    return value


def parsed(record: Reporter, name: str, value: Any) -> Any:
    """A value that may be JSON text, as tables store what varies in shape. An empty cell is None."""
    if isinstance(value, float) and np.isnan(value):
        return None
    if not isinstance(value, str):
        return value
    try:
        return parse_literal(value) if value.strip() else None
    except ValueError as error:
        raise record.error(name, f"not valid JSON ({error}). Write it as JSON.") from error


def _objects(record: Reporter, name: str, value: Any) -> list[dict[str, Any]]:
    """One object or a list of them, any of which may be JSON text."""
    if isinstance(value, str | float):
        value = parsed(record, name, value)
        return [] if value is None else _checked(record, name, value)
    objects = []
    for item in value if isinstance(value, list | tuple | np.ndarray) else [value]:
        if isinstance(item, str):
            objects += _objects(record, name, item)
        elif item is not None:
            objects += _checked(record, name, without_nulls(item))
            if _holds_a_null(item):
                record.notes.add(_NULLS)
    return objects


def _checked(record: Reporter, name: str, value: Any) -> list[dict[str, Any]]:
    """`value` as a list of objects."""
    objects = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in objects):
        raise record.error(name, f"expected a list of objects, but found {value!r:.60}.")
    return objects


def _holds_a_null(value: Any, keys: tuple[str, ...] | None = ("function", *_ARGUMENT_KEYS)) -> bool:
    """Whether a null stands where it could have been meant, which is inside arguments or parameters."""
    if isinstance(value, list | tuple | np.ndarray):
        return any(_holds_a_null(item, None) for item in value)
    if not isinstance(value, Mapping):
        return False
    if keys is None:
        return any(item is None or _holds_a_null(item, None) for item in value.values())
    return any(_holds_a_null(value.get(key), keys if key == "function" else None) for key in keys)


def _arguments(record: Reporter, arguments: Any) -> Any:
    """A call's arguments as a dict, if they are one or spell one in JSON."""
    if arguments is None or arguments == "":
        return {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(arguments), dict) and not beyond_limits(value):
                return value
    if not isinstance(arguments, dict):
        # A rejected answer may be malformed on purpose.
        record.notes.add("a call's arguments are not a JSON object, and go to the chat template as they are")
    return arguments
