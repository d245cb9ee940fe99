"""Text fields as plain Python, however a table, pandas or JSON gave them."""

import math
from typing import Any

import numpy as np

from jaxrl.data.records.columns import ANSWERS, CONVERSATIONS, MATERIALS
from jaxrl.data.records.record import JsonFloat, Record
from jaxrl.data.records.turns import as_messages, from_text, role_of


def parse_conversation(record: Record, name: str, text: str, *, has_question: bool) -> Any:
    """The messages that a field spells as text, or else the text.

    A task may be about a conversation: to summarise the one in its input, or to write one as its answer. Those stay
    text.

    Args:
        record: For errors and findings.
        name: The field.
        text: Its value.
        has_question: Whether the record has a question, to which an `input` would be the material.

    Returns:
        The parsed value, not yet under our keys and roles, or `text`.
    """
    if name == "text" or (name in MATERIALS and has_question):
        return text
    value = from_text(record, name, text, must_be_messages=name in CONVERSATIONS)
    if name in ANSWERS and role_of(as_messages(value), 0) not in (None, "assistant"):
        record.notes.add(f"{name} spells a whole conversation, and is trained on as text")
        return text
    return value


def plain_value(value: Any) -> Any:
    """`value` with an array as a list, a float as its text, and NaN, which is pandas' missing value, as None."""
    if isinstance(value, np.floating):
        # As a Python float, the float32 0.1 would be 0.10000000149011612.
        value = float(str(value))
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if not isinstance(value, float):
        return value
    if math.isnan(value):
        return None
    return value.text if isinstance(value, JsonFloat) else str(value)
