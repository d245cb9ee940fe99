"""The records of OpenAI, ms-swift, LLaMA-Factory and verl, rewritten with the fields that `shapes.py` reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.data.records.columns import ANSWERS, CONVERSATIONS, LABELS
from jaxrl.data.records.labels import parse_label
from jaxrl.data.records.record import Record
from jaxrl.data.records.tools import parsed
from jaxrl.data.records.turns import as_messages, from_text, role_of, turn

_OPENAI_PAIR = {"preferred_output": "chosen", "non_preferred_output": "rejected"}
_SWIFT_REJECTED = ("rejected_response", "rejected_messages")
_KINDS_WITH_PAIRS = ("preference", "unpaired")
_KEYS = {*_OPENAI_PAIR, *_SWIFT_REJECTED, *LABELS, "functions", "enable_thinking"}


def convert(record: Record, given: dict[str, Any], kind: str) -> tuple[dict[str, Any], str | None]:
    """Replaces the fields that only one framework has with the common ones.

    Args:
        record: For errors and findings.
        given: Its fields, under our names.
        kind: The kind of record that the objective wants.

    Returns:
        The new fields, and the framework's name if the record is a pair in a form of its own.
    """
    if given.keys().isdisjoint(_KEYS):
        return given, None
    fields, framework = dict(given), None
    if _filled(fields, *_OPENAI_PAIR):
        framework = "OpenAI"
        _openai_pair(record, fields)
    elif kind in _KINDS_WITH_PAIRS and _filled(fields, *_SWIFT_REJECTED) and not _filled(fields, "chosen", "rejected"):
        framework = "ms-swift"
        _swift_pair(record, fields)
    has_messages = any(role_of(fields.get(name), 0) for name in (*CONVERSATIONS, "prompt", "chosen"))
    if has_messages and _filled(fields, "functions") and not _filled(fields, "tools"):
        fields["tools"] = fields.pop("functions")
    if has_messages and kind != "prompt" and _filled(fields, "enable_thinking"):
        _thinking_switch(record, fields)
    if kind == "sft":
        _note_a_bad_label(record, fields)
    return fields, framework


def _openai_pair(record: Record, fields: dict[str, Any]) -> None:
    request = parsed(record, "input", fields.pop("input", None))
    if not isinstance(request, Mapping) or "messages" not in request:
        raise record.error("input", f'expected {{"messages": ...}} beside preferred_output, but found {request!r:.60}.')
    given = {key: value for key, value in request.items() if value is not None}
    given["prompt"] = _messages(record, "input", given.pop("messages", None))
    for theirs, ours in _OPENAI_PAIR.items():
        given[ours] = _messages(record, theirs, fields.pop(theirs, None))
    if twice := _filled(fields, *given):
        raise record.error(twice, "preferred_output and its input give it too. Remove one of them.")
    fields.update(given)


def _swift_pair(record: Record, fields: dict[str, Any]) -> None:
    """`messages` ends in the chosen answer. The rejected one replaces it, or comes with a conversation of its own."""
    name = _filled(fields, *_SWIFT_REJECTED)
    assert name
    rejected = _messages(record, name, fields.pop(name))
    if not (conversation := _filled(fields, *CONVERSATIONS)):
        # The older form, with `query` and `response`.
        fields.update(chosen=fields.pop("response", None), rejected=rejected)
        return
    chosen = fields.pop(conversation)
    if role_of(chosen, -1) != "assistant":
        raise record.error(conversation, f"beside {name}, it must end with the chosen answer. Add that turn.")
    if name == "rejected_messages":
        fields.update(chosen=chosen, rejected=rejected)
        return
    start = max((at + 1 for at in range(len(chosen)) if role_of(chosen, at) == "user"), default=len(chosen) - 1)
    rejected = rejected if isinstance(rejected, list) else [turn("assistant", rejected)]
    fields.update({conversation: chosen[:start]}, chosen=chosen[start:], rejected=rejected)


def _thinking_switch(record: Record, fields: dict[str, Any]) -> None:
    """verl has a column for what TRL keeps among `chat_template_kwargs`."""
    options = parsed(record, "chat_template_kwargs", fields.get("chat_template_kwargs")) or {}
    switch = str(fields["enable_thinking"]).lower()
    if switch in ("true", "false") and isinstance(options, Mapping) and options.get("enable_thinking") is None:
        del fields["enable_thinking"]
        fields["chat_template_kwargs"] = {**options, "enable_thinking": switch == "true"}


def _note_a_bad_label(record: Record, fields: dict[str, Any]) -> None:
    # Beside plain text, a label is more likely to be a class.
    if not _filled(fields, *CONVERSATIONS, *ANSWERS):
        return
    for name in LABELS:
        if parse_label(fields.get(name)) is False:
            remedy = (
                f"remove such records, use objective.name=kto, or if that is meant set data.columns to {{{name}: null}}"
            )
            record.notes.add(f"{name} marks the answer as bad, but SFT trains on it: {remedy}")


def _messages(record: Record, name: str, value: Any) -> Any:
    if isinstance(value, str):
        value = from_text(record, name, value, must_be_messages=False)
    return as_messages(value.tolist() if isinstance(value, np.ndarray) else value)


def _filled(fields: Mapping[str, Any], *names: str) -> str | None:
    """The first of these fields that has a value. For none, a table has an empty cell and pandas NaN."""
    for name in names:
        value = fields.get(name)
        if not isinstance(value, str | float | None) or (value and value == value):
            return name
    return None
