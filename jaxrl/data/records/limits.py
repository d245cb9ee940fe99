"""Bounds on a row and on a message about it, which real data never reaches."""

from collections.abc import Mapping
from typing import Any

MAX_CHARACTERS = 2**24
MAX_DEPTH = 64
TOO_LONG = f"the row has over {MAX_CHARACTERS:,} characters. Split it into several records, one to a line."
TOO_DEEP = f"the row is nested over {MAX_DEPTH} levels deep. Flatten it."
_LONGEST_MESSAGE = 2000


def beyond_limits(row: Any) -> str | None:
    """What is wrong with the row's size or its nesting, if anything."""
    size, level = 0, [row]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, list | tuple | Mapping):
                size += len(value)
                below += value.values() if isinstance(value, Mapping) else value
            if size > MAX_CHARACTERS:
                return TOO_LONG
        if not (level := below):
            return None
    return TOO_DEEP


def shortened(message: str) -> str:
    """An error's message, without its middle if the names and values that it quotes are too long to read."""
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} ... {message[-half:]}"
