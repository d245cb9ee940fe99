"""The check after any chat template: each piece of a record's text is in what the model reads, or is reported.

It looks only at the template's output, and so holds for templates that nobody has seen.
"""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, Literal

from jaxrl.data.records.messages import RESULT_ROLES, SYSTEM_ROLES, Message, parts_of, split_reasoning
from jaxrl.data.records.record import Messages
from jaxrl.data.text.templates import Template
from jaxrl.errors import UserError

Piece = Literal["reasoning", "text", "calls"]

_WORD = re.compile(r"\w+|[^\w\s]")
_KNOWN_KEYS = {"role", "content", "parts", "reasoning_content", "tool_calls", "trained"}
# These tie a result to its call, which many templates do by their order alone.
_RESULT_KEYS = {*_KNOWN_KEYS, "tool_call_id", "name"}


def missing(message: Message, text: str) -> set[Piece]:
    """The pieces of `message` that `text` lacks."""
    if len(message) == 2 and message["content"].strip() in text:
        return set()
    lost: set[Piece] = set()
    reasoning, rest = split_reasoning(message)
    texts = [part.get("text", "") for part in parts_of(message)] if rest is message["content"] else [rest]
    after_reasoning = _find([reasoning], text, 0)
    if _find(texts, text, after_reasoning or 0) is None:
        # What looked like the reasoning may be the answer, if it has the same words.
        lost.add("text" if _find(texts, text, 0) is None else "reasoning")
    if after_reasoning is None:
        lost.add("reasoning")
    place: int | None = 0
    for call in message.get("tool_calls", ()):
        # Arguments are looked for one by one, since some templates sort them.
        place = _find([call["function"]["name"]], text, place or 0)
        if place is None or any(_find([leaf], text, 0) is None for leaf in _leaves(call["function"]["arguments"])):
            lost.add("calls")
    return lost


def check_context(template: Template, messages: Messages, scored: Collection[int], text: str) -> None:
    """Reports or refuses what `text` lacks of the tools, and of the turns that are not `scored`."""
    notes, dialect = template.record.notes, template.dialect
    if template.options["tools"]:
        prompt = messages[: min(scored, default=len(messages))]
        if template.probe(prompt, as_prompt=True, tools=None) == template.render(prompt, as_prompt=True):
            raise left_out(template, "its tools")
    for turn, message in enumerate(messages):
        if turn in scored:
            continue
        role, lost = message["role"], missing(message, text)
        if "calls" in lost:
            raise left_out(template, "its tool_calls, or some of them")
        # A short text may stand elsewhere by chance, so these two roles are also tried on their own.
        if role in RESULT_ROLES and (lost or dialect.skips_results):
            raise left_out(template, "its tools' results")
        if "text" in lost or (role in SYSTEM_ROLES and message["content"].strip() and dialect.skips_the_system):
            notes.add(f"the chat template leaves out text of the {role}'s that is not scored")
        if "reasoning" in lost:
            notes.add("the chat template leaves out the reasoning of a turn that is not scored, as it does in use")


def note_unread_keys(template: Template, messages: Messages) -> None:
    """Reports the other keys of the messages, unless the template writes something else without them."""
    own = [x.keys() - (_RESULT_KEYS if x["role"] in RESULT_ROLES else _KNOWN_KEYS) for x in messages]
    for key in set().union(*own):
        if template.dialect.mentions(key):
            without = [
                {name: value for name, value in message.items() if name != key or key not in keys}
                for message, keys in zip(messages, own, strict=True)
            ]
            if template.probe(without) != template.probe(messages):
                continue
        template.record.notes.add(f"a message has the key {key!r:.60}, which nothing reads")


def left_out(template: Template, what: str) -> UserError:
    return UserError(
        f"{template.record.place}: the chat template leaves out {what}. "
        "Remove them, or set model.chat_template_path to a template that writes them."
    )


def _find(pieces: list[str], text: str, start: int) -> int | None:
    """Where the last of `pieces` ends in `text`, if all stand there in order. A template may escape or respace them."""
    for piece in map(str.strip, pieces):
        if (found := text.find(piece, start)) >= 0:
            start = found + len(piece)
        elif (end := _find_words(piece, text, start) or _find_words(json.dumps(piece)[1:-1], text, start)) is not None:
            start = end
        else:
            return None
    return start


def _find_words(piece: str, text: str, start: int) -> int | None:
    for word in _WORD.finditer(piece):
        if (start := text.find(word[0], start)) < 0:
            return None
        start += len(word[0])
    return start


def _leaves(arguments: Any) -> Iterator[str]:
    """The texts and whole numbers in a call's arguments. Templates spell other values in many ways."""
    if isinstance(arguments, dict | list):
        for value in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from _leaves(value)
    elif isinstance(arguments, str | int) and not isinstance(arguments, bool):
        yield str(arguments)
