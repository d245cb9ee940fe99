"""The one form of a message, into which every source is read before a chat template sees it.

A message is a dict with `role` and `content`, which is text. It has the following keys only where they apply:

- `parts`: the content as text and images, if it was given so.
- `reasoning_content` and `tool_calls`.
- `trained`: the user's own mark. Without one, the assistant's turns are trained on and no others.
- any other key, as it was given. The template may read it, and else it is reported.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.data.records.reporter import Reporter
from jaxrl.data.records.tools import read_calls, result_as_text, without_nulls

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
SYSTEM_ROLES, RESULT_ROLES = ("system", "developer"), ("tool", "ipython")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
THINK, END_THINK = "<think>", "</think>"

VIDEO_AND_AUDIO = {
    spelling.format(medium): medium for medium in ("video", "audio") for spelling in ("{}", "{}s", "{}_url", "input_{}")
}
"""The types of part and the fields that hold what no model here reads."""

_CALL_KEYS = ("tool_calls", "function_call")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
# Each tool's flag, and the value with which it means "train on this turn".
_FLAGS = dict.fromkeys(["weight", "loss", "train", "training", "trained", "step_loss_mask"], True) | {"masked": False}
_PART_KEYS = {"type", "text", "value", "content", "image", "path", "url"}
_IMAGE_KEYS = {"image_url", "detail", "file_id", "index"}
_READ = {"role", "content", "parts", *REASONING_KEYS, *_CALL_KEYS, *_FLAGS}


def read_message(record: Reporter, name: str, given: Any) -> Message | None:
    """Checks a message, and puts it into the one form.

    Args:
        record: The record, on which findings are noted.
        name: Where the message stands, such as `messages[2]`.
        given: The message as the data has it.

    Returns:
        The message, or None if its content is null.
    """
    if not isinstance(given, Mapping) or "role" not in given or not given.keys() & {"content", "parts", *_CALL_KEYS}:
        raise record.error(name, f'expected {{"role": ..., "content": ...}}, but found {given!r:.60}.')
    role, content = given["role"], given.get("content")
    if role not in ROLES:
        raise record.error(name, f"unknown role {role!r:.30}. Use one of {', '.join(ROLES)}.")
    message = {"role": role}
    if given.keys() != {"role", "content"}:
        # Tables give every message every key, with nulls that a template would take for values.
        filled = {key: value for key, value in given.items() if value is not None}
        message |= {key: without_nulls(value) for key, value in filled.items() if key not in _READ}
        message |= _reasoning(record, name, filled) | _calls(record, name, filled) | _mark(record, name, filled)
        if content is not None and "parts" in filled:
            raise record.error(name, "it has both content and parts. Keep one of them.")
        content = filled.get("content", filled.get("parts"))
    if content is None:
        return message | {"content": ""} if message.keys() & {"tool_calls", "reasoning_content"} else None
    if isinstance(content, np.ndarray):
        content = content.tolist()
    if role in RESULT_ROLES and not isinstance(content, str) and not _is_in_parts(content):
        content = result_as_text(record, content)
    if isinstance(content, list):
        message["parts"] = [_part(record, name, part) for part in content]
        content = "".join(part.get("text", "") for part in message["parts"])
    message["content"] = record.text(f"{name}.content", content)
    return message


def parts_of(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A message's content as a list of text and image parts."""
    return message.get("parts") or [{"type": "text", "text": message["content"]}]


def as_given(message: Message) -> dict[str, Any]:
    """The message as data has it, so that it can be read again: any parts are its content."""
    if "parts" not in message:
        return message
    return {key: value for key, value in message.items() if key != "parts"} | {"content": message["parts"]}


def is_image_part(part: Any) -> bool:
    """Whether a part of a message's content, as the data has it, stands for an image."""
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_PARTS


def is_trained(message: Message) -> bool:
    """Whether the message is the assistant's, and not marked to be left out of the loss."""
    return message["role"] == "assistant" and message.get("trained", True)


def with_content(message: Message, content: str) -> Message:
    """The message with that text in place of its own text, images and reasoning."""
    kept = {key: value for key, value in message.items() if key not in ("parts", "reasoning_content")}
    return kept | {"content": content}


def without_images(message: Message) -> Message:
    """The message with its text alone."""
    return {key: value for key, value in message.items() if key != "parts"}


def split_reasoning(message: Message) -> tuple[str, str]:
    """An assistant's reasoning, from its own key or from between `<think>` tags, and the rest of its text."""
    if "reasoning_content" in message or message["role"] != "assistant" or END_THINK not in message["content"]:
        return message.get("reasoning_content", ""), message["content"]
    reasoning, _, text = message["content"].partition(END_THINK)
    return reasoning.strip().removeprefix(THINK).strip(), text.lstrip()


def _reasoning(record: Reporter, name: str, given: Mapping[str, Any]) -> Message:
    texts = {record.text(f"{name}.{key}", given[key]) for key in REASONING_KEYS if key in given} - {""}
    if len(texts) > 1:
        raise record.error(name, f"it has different texts in two of {', '.join(REASONING_KEYS)}. Keep one.")
    return {"reasoning_content": texts.pop()} if texts else {}


def _calls(record: Reporter, name: str, given: Mapping[str, Any]) -> Message:
    calls = [call for key in _CALL_KEYS if key in given for call in read_calls(record, f"{name}.{key}", given[key])]
    return {"tool_calls": calls} if calls else {}


def _mark(record: Reporter, name: str, given: Mapping[str, Any]) -> Message:
    marks = set()
    for key in sorted(given.keys() & _FLAGS):
        spelling = str(given[key]).lower()
        if spelling not in ("0", "0.0", "false", "1", "1.0", "true"):
            problem = f"expected 0, 1, true or false, but found {given[key]!r:.30}."
            raise record.error(f"{name}.{key}", f"{problem} A turn is either trained on or not.")
        marks.add((spelling in ("1", "1.0", "true")) == _FLAGS[key])
    if len(marks) > 1:
        raise record.error(name, f"{' and '.join(sorted(given.keys() & _FLAGS))} contradict each other. Keep one.")
    return {"trained": marks.pop()} if marks else {}


def _is_in_parts(content: Any) -> bool:
    """A tool's result may be any list, and so only one of typed parts is read as parts."""
    if not isinstance(content, list) or not content or not all(isinstance(part, Mapping) for part in content):
        return False
    # A search's hit may have the type "video" too, but holds none.
    return all(
        kind in (*_TEXT_PARTS, *_IMAGE_PARTS) or (kind in VIDEO_AND_AUDIO and part.get(kind) is not None)
        for part in content
        for kind in [str(part.get("type"))]
    )


def _part(record: Reporter, name: str, part: Any) -> dict[str, Any]:
    def first_of(*keys: str) -> Any:
        return next((part[key] for key in keys if part.get(key) is not None), None)

    def note_keys_beyond(known: set[str]) -> None:
        for key in filled.keys() - known - _FLAGS.keys():
            record.notes.add(f"a part of a message has the key {key!r:.60}, which nothing reads")

    filled = {key: value for key, value in part.items() if value is not None} if isinstance(part, Mapping) else {}
    if _mark(record, name, filled) == {"trained": False}:
        raise record.error(name, "one of its parts is marked as not trained on. Only a whole turn can be: mark that.")
    kind = filled.get("type")
    if kind in _TEXT_PARTS or (kind is None and "text" in filled):
        note_keys_beyond(_PART_KEYS)
        return {"type": "text", "text": record.text(name, first_of("text", "value", "content"))}
    if kind not in _IMAGE_PARTS:
        if found := next((key for key in [str(kind), *filled] if key in VIDEO_AND_AUDIO), None):
            raise record.error(name, f"jaxrl reads no {VIDEO_AND_AUDIO[found]}. Remove the {found!r} part.")
        raise record.error(name, f'each part needs "type": "text", "image" or "image_url", but found {part!r:.60}.')
    note_keys_beyond(_PART_KEYS | _IMAGE_KEYS)
    image, detail = first_of("image", "image_url", "path", "url", "value"), filled.get("detail")
    if isinstance(image, Mapping) and "url" in image:
        image, detail = image["url"], image.get("detail")
    if image is None and "file_id" in filled:
        raise record.error(name, "an image has a file_id, and nothing is fetched. Give its path or a data: URL.")
    if detail not in (None, "auto"):
        record.notes.add("an image has the key 'detail', which nothing reads: its size is the processor's choice")
    return {"type": "image"} | ({} if image is None else {"image": image})
