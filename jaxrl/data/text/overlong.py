"""Records over the length limits, before and after their tokens are cut: old turns, vast texts, and `if_too_long`."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxrl.data.example import Cut, Example
from jaxrl.data.records.messages import END_THINK, SYSTEM_ROLES, Message, parts_of, split_reasoning, with_content
from jaxrl.data.records.record import Content, Dropped, Messages, Record
from jaxrl.data.text.drafts import Tokens
from jaxrl.errors import UserError

_LOST_OLD_TURNS = "the conversation lost its oldest turns to the length limit"
_VAST = "it is far over the length limit, so only some of it was tokenised and measured"
# Ordinary text has about four.
_MOST_CHARACTERS_A_TOKEN = 32
_ALWAYS_TOKENISED = 2**16


class Shorter(NamedTuple):
    """A conversation without its oldest turns."""

    messages: Messages
    start: int
    """The token at which the turns that are gone began."""


def within_reach(record: Record, content: Content, limit: int, *, is_answer: bool = False) -> Content:
    """`content` without what no cut to `limit` tokens would keep, so that a vast record costs no more than others."""
    reach = max(limit * _MOST_CHARACTERS_A_TOKEN, _ALWAYS_TOKENISED)
    if record.images:
        return content
    if isinstance(content, str):
        return _ends(record, content, reach)
    if len(content) <= limit and sum(map(_size, content)) <= reach:
        return content
    # Each turn takes a token at least, which is what so many characters do.
    sizes = np.cumsum([0, *(max(_size(message), reach // limit) for message in content)])
    starts = [] if is_answer else _exchange_starts(content)
    first = max((start for start in starts if sizes[-1] - sizes[start] > reach), default=0)
    # Within the last exchange, rounds of tool use go from the end.
    answers = [at for at in range(starts[-1] if starts else 0, len(content)) if content[at]["role"] == "assistant"]
    if content[-1]["role"] == "assistant":
        last = next((at for at in answers if sizes[at] - sizes[answers[0]] > reach), len(content))
        kept = _from_turn(content[: last + 1], first)
    else:
        kept = _from_turn(content, first)
    if len(kept) < len(content):
        record.notes.add(_VAST)
    return [_with_ends(record, message, reach) if _size(message) > 2 * reach else message for message in kept]


def without_old_turns(record: Record, messages: Messages, text: str, tokens: Tokens, excess: int) -> Shorter | None:
    """The messages less the oldest exchanges that take `excess` tokens.

    The system's messages and the last exchange always stay. Gives None if there is nothing else, or no excess.
    """
    if not excess or record.images or len(starts := _exchange_starts(messages)) < 2:
        return None
    offsets, offset = [], 0
    for message in messages[: starts[-1] + 1]:
        # A template may move the system's text, and drop an answer's reasoning.
        own = "" if message["role"] in SYSTEM_ROLES else split_reasoning(message)[1].strip()
        found = text.find(own, offset)
        offsets.append(max(found, offset))
        offset = found + len(own) if found >= 0 else offset
    before = np.searchsorted(tokens.spans[:, 1], [offsets[start] for start in starts], side="right")
    enough = (start for start, count in zip(starts, before, strict=True) if count - before[0] >= excess)
    record.notes.add(_LOST_OLD_TURNS)
    return Shorter(_from_turn(messages, next(enough, starts[-1])), int(before[0]))


def with_old_turns_as_cut(example: Example, ids: list[int], start: int, *, with_answer: bool) -> Example:
    """`example` with a cut for its lost turns. `ids` had them from `start`, and the answer too if `with_answer`."""
    cuts = [cut for cut in example.cuts if with_answer or cut.part == 0]
    remaining = (len(example) if with_answer else len(example.prompt)) + sum(len(cut.tokens) for cut in cuts)
    at = start
    for cut in sorted(cuts):
        if cut.part == 0 and cut.at < at:
            at -= min(len(cut.tokens), at - cut.at)
    lost = Cut(0, min(at, len(example.prompt)), tuple(ids[start : start + max(len(ids) - remaining, 1)]))
    return replace(example, cuts=(*example.cuts, lost))


def require_whole(record: Record, example: Example, if_too_long: str, limits: Mapping[str, int | None]) -> None:
    """Drops or refuses a record of which something was cut, unless `if_too_long` allows that."""
    if if_too_long == "cut":
        return
    is_vast, has_fewer_tiles = _VAST in record.notes, any(image.tiling for image in example.images)
    if not (example.cuts or is_vast or has_fewer_tiles):
        return
    if if_too_long == "drop":
        raise Dropped("it is over the length limit")
    prompt, *answers = (
        len(ids) + sum(len(cut.tokens) for cut in example.cuts if cut.part == part)
        for part, ids in enumerate([example.prompt, *example.answers])
    )
    length = f"{'over ' if is_vast or has_fewer_tiles else ''}{prompt + max(answers, default=0)} tokens"
    share = f", {prompt} of them before its answer" if answers and prompt > 1 else ""
    raise too_long(record, f"it has {length}{share}", limits)


def too_long(record: Record, problem: str, limits: Mapping[str, int | None]) -> UserError:
    """The error for a record that is over the `limits`, which are given by their keys."""
    named = " and ".join(f"data.{key} is {value}" for key, value in limits.items() if value)
    return UserError(
        f"{record.place}: {problem}, and {named}. Raise the limit, or set data.if_too_long to cut or drop."
    )


def _ends(record: Record, text: str, reach: int) -> str:
    if len(text) <= 2 * reach:
        return text
    record.notes.add(_VAST)
    return text[:reach] + text[-reach:]


def _with_ends(record: Record, message: Message, reach: int) -> Message:
    """The reasoning and the text each keep their two ends, and so the tag between them stays."""
    if any("text" not in part for part in parts_of(message)):
        return message
    pieces = message["content"].partition(END_THINK)
    clipped = with_content(message, "".join(_ends(record, piece, reach) for piece in pieces))
    if "reasoning_content" in message:
        clipped["reasoning_content"] = _ends(record, message["reasoning_content"], reach)
    return clipped


def _size(message: Message) -> int:
    return len(message["content"]) + len(message.get("reasoning_content", ""))


def _exchange_starts(messages: Messages) -> list[int]:
    """Where a user speaks first, or after another role. What follows up to the next such turn stands or goes as one."""
    roles = itertools.pairwise([None, *(message["role"] for message in messages)])
    return [at for at, (previous, role) in enumerate(roles) if role == "user" and previous != "user"]


def _from_turn(messages: Messages, first: int) -> Messages:
    return [message for message in messages[:first] if message["role"] in SYSTEM_ROLES] + messages[first:]
