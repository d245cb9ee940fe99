"""Lists and objects that a field spells as text: in JSON, or as pandas writes them, in Python."""

import ast
import json
from typing import Any

from jaxrl.data.records.limits import MAX_DEPTH, beyond_limits


def parse_literal(text: str) -> Any:
    """The value that the text spells. Raises `ValueError` if it spells none, or one that no row could hold."""
    try:
        value = json.loads(text.strip())
    except (ValueError, RecursionError) as error:
        try:
            # `literal_eval` runs no code.
            value = ast.literal_eval(text.strip())
            # Records are written as JSON later, in which no key is a tuple.
            json.dumps(value, default=lambda _: None)
        except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
            raise ValueError(str(error)) from error
    if beyond_limits(value):
        raise ValueError(f"over {MAX_DEPTH} levels of nesting")
    return value


def parse_cell(cell: str) -> Any:
    """The value that a cell spells, or None."""
    try:
        return parse_literal(cell)
    except ValueError:
        return None
