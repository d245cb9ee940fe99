"""The check after any chat template: each piece of a record's text is in what the model reads, or is reported.

It looks only at the template's output, and so holds for templates that nobody has seen.
"""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, Literal

from jaxrl.data.records.messages import END_THINK, RESULT_ROLES, Message, parts_of, split_reasoning
from jaxrl.data.records.record import Messages
from jaxrl.data.text.templates import Template
from jaxrl.errors import UserError

Piece = Literal["reasoning", "text", "calls"]

_WORD = re.compile(r"\w+|[^\w\s]")
# What a template may put between two words, such as an escape or an indent.
_WIDEST_GAP = 16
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
    name_end: int | None = 0
    for call in message.get("tool_calls", ()):
        # Arguments are looked for one by one, since some templates sort them.
        name_end = _find([call["function"]["name"]], text, name_end or 0)
        if name_end is None or any(_find([leaf], text, 0) is None for leaf in _leaves(call["function"]["arguments"])):
            lost.add("calls")
    return lost


def check_context(template: Template, messages: Messages, scored: Collection[int], text: str) -> None:
    """Reports or refuses what `text` lacks of the tools, and of the turns that are not `scored`."""
    notes = template.record.notes
    if tools := template.options["tools"]:
        _require_tools(template, messages[: min(scored, default=len(messages))], tools)
    _note_results_out_of_order(template, messages)
    skipped = _skipped_turns(template, messages, scored)
    for turn, message in enumerate(messages):
        if turn in scored:
            continue
        role, lost = message["role"], missing(message, text)
        if "calls" in lost:
            raise left_out(template, "its tool_calls, or some of them")
        if role in RESULT_ROLES and (lost or turn in skipped):
            raise left_out(template, "its tools' results")
        if "text" in lost or (turn in skipped and message["content"].strip()):
            notes.add(f"the chat template leaves out text of the {role}'s that is not scored")
        if "reasoning" in lost:
            notes.add("the chat template leaves out the reasoning of a turn that is not scored, as it does in use")


def note_tagged_reasoning(template: Template, messages: Messages) -> None:
    """Reports `<think>` tags in an answer, if the model has another format for its reasoning."""
    is_tagged = any(END_THINK in message["content"] and message["role"] == "assistant" for message in messages)
    if is_tagged and template.dialect.has_own_reasoning_format:
        problem = "an answer has <think> tags, but the chat template has its own format for reasoning"
        template.record.notes.add(f"{problem}: give that as reasoning_content")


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
    """The error for a chat template that does not write `what`."""
    return UserError(
        f"{template.record.place}: the chat template leaves out {what}. "
        "Remove them, or set model.chat_template_path to a template that writes them."
    )


def _require_tools(template: Template, prompt: Messages, tools: list[Any]) -> None:
    text = template.render(prompt, as_prompt=True)
    if template.probe(prompt, as_prompt=True, tools=None) == text:
        raise left_out(template, "its tools")
    names = [tool["function"].get("name") for tool in tools if isinstance(tool.get("function"), dict)]
    if any(_find([name], text, 0) is None for name in names if isinstance(name, str)):
        raise left_out(template, "its tools, or some of them")


def _skipped_turns(template: Template, messages: Messages, scored: Collection[int]) -> set[int]:
    """The turns that the template does not write. Searching cannot tell: a short text may stand elsewhere too."""
    roles = tuple("call" if "tool_calls" in message else message["role"] for message in messages)
    # Each turn is read in the prompt of the next scored one.
    bounds = itertools.pairwise([-1, *sorted({*scored, len(messages)})])
    skipped = (template.dialect.skipped_turns(roles[:end], last + 1) for last, end in bounds if end > last + 1)
    return set().union(*skipped)


def _note_results_out_of_order(template: Template, messages: Messages) -> None:
    if template.dialect.mentions("tool_call_id"):
        return
    waiting: list[Any] = []
    for message in messages:
        if "tool_calls" in message:
            waiting = [call.get("id") for call in message["tool_calls"]]
        elif (id := message.get("tool_call_id")) and id in waiting and id != waiting.pop(0):
            template.record.notes.add("tools' results are not in their calls' order, by which the model ties them")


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
    """Where the words of `piece` end in `text`, if they stand there close together."""
    first, *others = _WORD.findall(piece)
    while (start := text.find(first, start)) >= 0:
        start += len(first)
        for word in others:
            if (found := text.find(word, start, start + _WIDEST_GAP + len(word))) < 0:
                break
            start = found + len(word)
        else:
            return start
    return None


def _leaves(arguments: Any) -> Iterator[str]:
    """The texts and numbers in a call's arguments. Templates spell a boolean in many ways, so its key stands for it."""
    if isinstance(arguments, dict):
        for key, value in arguments.items():
            yield from _leaves(key if isinstance(value, bool) else value)
    elif isinstance(arguments, list):
        for value in arguments:
            yield from _leaves(value)
    elif isinstance(arguments, str | int | float) and not isinstance(arguments, bool):
        yield str(arguments)
