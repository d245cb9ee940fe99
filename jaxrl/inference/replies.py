"""A sampled turn as text or as a message.

Some families mark reasoning and calls with special tokens, without which these would run into the answer.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from jaxrl.data.records.messages import END_THINK, THINK, Message
from jaxrl.data.text.channels import ChannelTags, channel_tags
from jaxrl.hub.tokenizer import template_markers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ResponseTemplate = dict[str, Any]
Schemas = list[Any] | None

_HARMONY = _START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_END_CALL = "<tool_call|>"
# Harmony's f{"x": "a"}, Gemma's call:f{x:<|"|>a<|"|>} and Mistral's f[ARGS]{"x": "a"}.
_CALL: ResponseTemplate = {
    "start_anchor_pattern": r"\Z",
    "fields": {
        "tool_calls": {
            "open_pattern": r"\A(?:call:)?(?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*(?=\{)",
            "content": "json",
            "content_args": {"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True},
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        }
    },
}
# Messages are copied and written by recursion.
_MOST_DEPTH = 64


class Part(NamedTuple):
    """A stretch of a turn."""

    kind: Literal["reasoning", "preamble", "call", "answer"]
    """A preamble tells the user of the call that follows it."""
    text: str


class ReplyReader:
    """Reads a turn that is all answer. Any `<think>` tags in it are text like the rest."""

    reasoning_key = "reasoning_content"

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids

    def text(self, turn: Sequence[int], context: Sequence[int]) -> str:
        """The tokens `turn`, which follow `context`, for a person. More tokens only add to the text."""
        parts, text = self._parts(self._without_stop(turn), context), ""
        for number, (kind, own) in enumerate(parts, 1):
            opening, closing = {
                "reasoning": (f"{THINK}\n", ("" if own.endswith("\n") else "\n") + f"{END_THINK}\n\n"),
                "preamble": ("", "\n\n"),
                "call": ("<tool_call>", "</tool_call>"),
                "answer": ("", ""),
            }[kind]
            is_closed = number < len(parts) or turn[-1] in self._stop_ids
            text += opening + own + (closing if is_closed else "")
        return text

    def message(self, turn: Sequence[int], context: Sequence[int], schemas: Schemas = None) -> Message:
        """The same as the assistant's message. Arguments get the types of `schemas`; a malformed call is plain text."""
        thoughts, texts, calls = [], [], []
        parts = self._parts(self._without_stop(turn), context)
        has_answer = any(part.kind == "answer" for part in parts)
        for kind, text in parts:
            if kind == "reasoning":
                thoughts.append(text.strip())
            elif kind == "call" and (
                call := parse_message(self._tokenizer, text, _CALL, "", schemas).get("tool_calls")
            ):
                calls += call
            elif kind != "preamble" or not has_answer:
                texts.append(text)
        others = {self.reasoning_key: "\n\n".join(filter(None, thoughts)), "tool_calls": calls}
        return {"role": "assistant", "content": self._content(texts)} | {key: x for key, x in others.items() if x}

    def _parts(self, turn: Sequence[int], context: Sequence[int]) -> list[Part]:
        return [Part("answer", self._decode(turn))]

    def _content(self, texts: list[str]) -> str:
        return "".join(texts)

    def _without_stop(self, turn: Sequence[int]) -> Sequence[int]:
        """A stop token need not be a special one."""
        return turn[:-1] if turn and turn[-1] in self._stop_ids else turn

    def _decode(self, ids: Sequence[int], *, with_special: bool = False) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=not with_special))


class _ChannelReader(ReplyReader):
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int], tags: Collection[str]) -> None:
        super().__init__(tokenizer, stop_ids)
        self._spellings = {id: x.content for id, x in tokenizer.added_tokens_decoder.items() if x.content in tags}

    def _content(self, texts: list[str]) -> str:
        return "".join(texts).strip()

    def _split(self, turn: Sequence[int]) -> Iterator[tuple[str, Sequence[int]]]:
        """Each tag with the tokens up to the next. A tag that is spelt with ordinary tokens is text."""
        tag, start = "", 0
        for position, id in enumerate(turn):
            if id in self._spellings:
                yield tag, turn[start:position]
                tag, start = self._spellings[id], position + 1
        yield tag, turn[start:]


class _HarmonyReader(_ChannelReader):
    """gpt-oss writes a turn as several messages, each with a header that names its channel and any recipient."""

    reasoning_key = "thinking"

    def _parts(self, turn: Sequence[int], context: Sequence[int]) -> list[Part]:
        parts, header = [], ""
        for tag, ids in self._split(turn):
            # A model that has not learnt the format may write no header at all.
            if not tag and not "to=".startswith(self._decode(ids).lstrip()[:3]):
                parts.append(Part("answer", self._decode(ids)))
                continue
            if tag != _MESSAGE:
                header += tag + self._decode(ids, with_special=True)
                continue
            if recipient := _RECIPIENT.search(header):
                parts.append(Part("call", recipient[1] + self._decode(ids)))
            elif f"{_CHANNEL}analysis" in header:
                parts.append(Part("reasoning", self._decode(ids)))
            elif f"{_CHANNEL}commentary" in header:
                parts.append(Part("preamble", self._decode(ids)))
            else:
                parts.append(Part("answer", self._decode(ids)))
            # Whatever follows a call or the answer is the model's guess at what others will say.
            if parts[-1].kind in ("call", "answer"):
                break
            header = ""
        return parts


class _TagReader(_ChannelReader):
    """Gemma 4 and Ministral 3 write reasoning between two tags, and each call after another."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int], tags: ChannelTags) -> None:
        super().__init__(tokenizer, stop_ids, (tags.open, tags.close, tags.call, _END_CALL))
        self._tags = tags

    def _parts(self, turn: Sequence[int], context: Sequence[int]) -> list[Part]:
        tags, parts = self._tags, []
        opening = tags.open + tags.label
        is_reasoning = self._decode(context[-len(opening) :], with_special=True).endswith(opening)
        for tag, ids in self._split(turn):
            text = self._decode(ids)
            if tag == tags.open:
                is_reasoning = True
                parts.append(Part("reasoning", "" if tags.label.startswith(text) else text.removeprefix(tags.label)))
            elif is_reasoning and tag != tags.close:
                # A call that the model only thinks about is not made.
                parts[-1:] = [Part("reasoning", (parts[-1].text if parts else "") + text)]
            elif tag == tags.call:
                parts.append(Part("call", self._decode(ids, with_special=True)))
            elif tag or text:
                is_reasoning = False
                parts.append(Part("answer", text))
        return parts


def reply_reader(tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int]) -> ReplyReader:
    """The reader for turns that follow a prompt in the tokenizer's chat template."""
    added = tokenizer.added_tokens_decoder
    markers = {added[id].content for id in template_markers(tokenizer)}
    if markers.issuperset(_HARMONY):
        return _HarmonyReader(tokenizer, stop_ids, _HARMONY)
    if (tags := channel_tags(str(tokenizer.chat_template))) and markers >= {tags.open, tags.close}:
        return _TagReader(tokenizer, stop_ids, tags)
    return ReplyReader(tokenizer, stop_ids)


def parse_message(
    tokenizer: "PreTrainedTokenizerBase",
    turn: str | list[int],
    template: ResponseTemplate,
    context: str | list[int],
    schemas: Schemas,
) -> Message:
    """What transformers' `parse_response` finds in a turn, which is nothing if the turn is malformed."""
    # The model may write anything, and the parser's errors are of many kinds.
    with suppress(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
        message = tokenizer.parse_response(turn, template, prefix=context, tools=schemas)
        functions = [call["function"] for call in message.get("tool_calls", ())]
        for function in functions:
            if function.get("arguments") is None:
                function["arguments"] = {}
        if all(isinstance(function["name"], str) for function in functions) and _depth(message) <= _MOST_DEPTH:
            content = (message.get("content") or "").removesuffix(tokenizer.eos_token or "")
            return {"role": "assistant"} | message | {"content": content}
    return {}


def _depth(value: Any) -> int:
    """How deeply lists and dicts are nested in `value`."""
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
