"""One chat template: how it wants messages spelt, which is found by trying it, and what it writes for them."""

import re
import traceback
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jinja2

from jaxrl.data.records.messages import (
    END_THINK,
    REASONING_KEYS,
    THINK,
    Message,
    parts_of,
    split_reasoning,
    with_content,
)
from jaxrl.data.records.record import Messages
from jaxrl.data.text.calls import CALL_TAGS, calls_as_text, with_arguments_as_text, with_call_ids
from jaxrl.data.text.channels import GEMMA_4, channel_tags

Span = tuple[int, int]
"""A range of characters."""

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
"""What a template's special tokens look like."""

_OURS = ("parts", "trained")
_STAND_IN_ROLES = {"developer": "system", "ipython": "tool"}
_QUESTION = {"role": "user", "content": "QUESTION"}
_ANSWER = {"role": "assistant", "content": "ANSWER"}
_CALL = {"type": "function", "function": {"name": "NAME", "arguments": {"KEY": "VALUE"}}, "id": "abcde1234"}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "OUTCOME", "name": "NAME", "tool_call_id": _CALL["id"]}
_TOOL = {"type": "function", "function": {"name": "NAME", "description": "", "parameters": {"properties": {}}}}


class TemplateFailure(Exception):
    """A chat template that raised an error. The message says what went wrong and what to do."""


class _CallStyle(NamedTuple):
    arguments_as_text: bool
    null_content: bool
    """Whether the template writes a call only if the content is null."""
    tag_in_content: str = ""
    """The tag with which the template asks for calls, if it takes them only as a message's own text."""


class ImageSpelling(NamedTuple):
    """How a conversation's images are written."""

    typed: bool | None = None
    """Whether the template takes a content as a list of parts. With None, it does only if it writes no plain one."""
    placeholder: str = ""
    """The text for an image, if it does not take parts."""
    for_tokenizer: Callable[[str], str] = str
    """What the model's processor does to the template's text."""


class Dialect:
    """Renders messages with one chat template, after respelling them as that template wants them."""

    def __init__(self, source: str, variables: Mapping[str, Any], images: ImageSpelling) -> None:
        """Tries the template, to learn its habits.

        Args:
            source: The template, in Jinja.
            variables: What goes to every rendering.
            images: How it is given images.
        """
        self._source, (typed, self._placeholder, self._for_tokenizer) = source, images
        self.has_generation_marks = bool(re.search(r"{%-?\s*generation\s*-?%}", source))
        self.channel_tags = channel_tags(source)
        self._words = set(re.findall(r"\w+", source))
        # transformers copies every variable at each rendering.
        self._variables = {name: value for name, value in variables.items() if name in self._words}
        self._roles = {role: usual for role, usual in _STAND_IN_ROLES.items() if not re.search(f"{role}['\"]", source)}
        self._typed = bool(typed)
        self._stray_header = ""
        self.skipped_turns = lru_cache(1024)(self._skipped_turns)
        if typed is None and "QUESTION" not in self._try([_QUESTION]):
            self._typed = True
            text = self._try([_QUESTION])
            self._typed = "QUESTION" in text and "'type'" not in text
        self._stray_header = self._find_stray_header()

    def render(self, messages: Messages, options: Mapping[str, Any], *, as_prompt: bool = False) -> str:
        """The messages as text. As a prompt, it ends with the assistant's header. Raises `TemplateFailure`."""
        text, _ = self._apply(self._all_spelt(messages), {**options, "add_generation_prompt": as_prompt})
        return self._for_tokenizer(text if as_prompt else text.removesuffix(self._stray_header))

    def render_with_marks(self, messages: Messages, options: Mapping[str, Any]) -> tuple[str, list[Span]]:
        """The text, and what `{% generation %}` marks in it."""
        text, marks = self._apply(self._all_spelt(messages), {**options, "return_assistant_tokens_mask": True})
        written = self._for_tokenizer
        return written(text), [(len(written(text[:start])), len(written(text[:end]))) for start, end in marks]

    def mentions(self, variable: str) -> bool:
        """Whether the template's source has that word."""
        return variable in self._words

    @cached_property
    def closing(self) -> str | None:
        """What follows the last answer's text."""
        _, found, closing = self._try([_QUESTION, _ANSWER]).rpartition("ANSWER")
        return closing if found else None

    def header(self, options: Mapping[str, Any]) -> str:
        """What makes a prompt of a conversation."""
        return self._try([_QUESTION], options, as_prompt=True).removeprefix(self._try([_QUESTION], options))

    def next_header(self, answer: Message) -> str:
        """The tag that follows `answer`, if the template closes no answer. GLM stops at the next turn's header."""
        if self.closing != "":
            return ""
        turns = [_QUESTION, _CALLING, _RESULT] if "tool_calls" in answer else [_QUESTION, _ANSWER, _QUESTION]
        ending = self._try(turns[:2])[-len("ANSWER") :]
        tag = TAG.match(self._try(turns).partition(ending)[2]) if ending else None
        return tag[0] if tag else ""

    @cached_property
    def marks_other_roles(self) -> bool:
        """Whether `{% generation %}` marks a user's text."""
        try:
            text, marks = self.render_with_marks([_QUESTION, _ANSWER], {})
        except TemplateFailure:
            return False
        return any("QUESTION" in text[start:end] for start, end in marks)

    @cached_property
    def has_own_reasoning_format(self) -> bool:
        """Whether it writes reasoning, and that is not between `<think>` tags."""
        text = self._try([_QUESTION, _ANSWER | {"reasoning_content": "THOUGHT"}])
        return bool(self.channel_tags) or ("THOUGHT" in text and END_THINK not in text)

    @cached_property
    def _call_style(self) -> _CallStyle:
        styles = [_CallStyle(as_text, null) for null in (False, True) for as_text in (False, True)]
        for style in styles:
            try:
                text, _ = self._apply([self._spelt(_QUESTION), self._spelt(_CALLING, style)], {})
            except TemplateFailure:
                continue
            # A template that expects text prints a dict as Python does.
            if "VALUE" in text and "{'KEY': 'VALUE'}" not in text:
                return style
        prompt = self._try([_QUESTION], {"tools": [_TOOL]}, as_prompt=True)
        return _CallStyle(False, False, next((tag for tag in CALL_TAGS if tag in prompt), ""))

    @cached_property
    def _doubles_reasoning(self) -> bool:
        """Whether it writes an empty reasoning block before one that stands in the content."""
        text = f"{THINK}R{END_THINK}ANSWER"
        answer = _ANSWER | {"content": [{"type": "text", "text": text}] if self._typed else text}
        try:
            return self._apply([self._spelt(_QUESTION), answer], {})[0].rpartition("QUESTION")[2].count(END_THINK) > 1
        except TemplateFailure:
            return False

    def _skipped_turns(self, roles: tuple[str, ...], start: int) -> list[int]:
        """The turns from `start` on whose text it leaves out of a prompt with these roles. `call` is a role here."""
        stand_ins = {"call": _CALLING, "tool": _RESULT, "ipython": _RESULT | {"role": "ipython"}}
        texts = {turn: f"Z{turn}Q" for turn, role in enumerate(roles) if role != "call"}
        messages = [
            stand_ins.get(role, {"role": role}) | {"content": texts.get(turn, "")} for turn, role in enumerate(roles)
        ]
        prompt = self._try(messages, as_prompt=True)
        return [turn for turn, text in texts.items() if prompt and turn >= start and text not in prompt]

    def _find_stray_header(self) -> str:
        """The assistant's header, if the template ends every conversation with it, as Llama 3.1's first did."""
        ending = self._try([_QUESTION, _ANSWER]).rpartition("ANSWER")[2]
        if "assistant" not in ending or ending != self._try([_QUESTION], as_prompt=True).rpartition("QUESTION")[2]:
            return ""
        tags = list(TAG.finditer(ending))
        return ending[tags[1].start() :] if len(tags) > 1 else ""

    def _all_spelt(self, messages: Messages) -> Messages:
        if self.channel_tags == GEMMA_4:
            messages = [own for message in with_call_ids(messages) for own in self._text_before_calls(message)]
        return [self._spelt(message) for message in messages]

    def _text_before_calls(self, message: Message) -> Messages:
        """Gemma 4's templates write the text beside a call after its results, although the model says it first."""
        if "tool_calls" not in message or not message["content"].strip():
            return [message]
        if not self._joins_answers:
            return [message | {"content": "", "parts": []}]
        return [{key: x for key, x in message.items() if key != "tool_calls"}, with_content(message, "")]

    @cached_property
    def _joins_answers(self) -> bool:
        """Whether it writes a call that follows an answer into the same turn."""
        return f"ANSWER{GEMMA_4.call}" in self._try([_QUESTION, _ANSWER, _CALLING])

    def _spelt(self, message: Message, style: _CallStyle | None = None) -> Message:
        if END_THINK in message["content"] and self._doubles_reasoning:
            reasoning, text = split_reasoning(message)
            if text != message["content"]:
                message = with_content(message, text) | {"reasoning_content": reasoning}
        if len(message) == 2 and not self._typed and message["role"] not in self._roles:
            return message
        spelt = {key: value for key, value in message.items() if key not in _OURS}
        spelt["role"] = self._roles.get(message["role"], message["role"])
        if self._typed:
            spelt["content"] = [{key: x[key] for key in ("type", "text") if key in x} for x in parts_of(message)]
        elif "parts" in message:
            spelt["content"] = "".join(part.get("text", self._placeholder) for part in parts_of(message))
        if "reasoning_content" in message:
            spelt |= dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
        if "tool_calls" in message:
            style = style or self._call_style
            if style.arguments_as_text:
                spelt["tool_calls"] = [with_arguments_as_text(call) for call in message["tool_calls"]]
            if style.null_content:
                spelt["content"] = None
            if style.tag_in_content and not self._typed:
                spelt["content"] += calls_as_text(spelt.pop("tool_calls"), style.tag_in_content)
        return spelt

    def _try(self, messages: Messages, options: Mapping[str, Any] | None = None, *, as_prompt: bool = False) -> str:
        try:
            return self.render(messages, options or {}, as_prompt=as_prompt)
        except TemplateFailure:
            return ""

    def _apply(self, messages: Messages, options: Mapping[str, Any]) -> tuple[str, list[Span]]:
        # Not `apply_chat_template`, which takes a null content out of its message.
        from transformers.utils.chat_template_utils import render_jinja_template

        variables: dict[str, Any] = {**self._variables, **options}
        try:
            rendered: Any = render_jinja_template([messages], chat_template=self._source, **variables)
        except Exception as error:
            # A template is a program, and may fail in any way.
            raise TemplateFailure(_explain(error, messages)) from error
        texts, spans = rendered
        # A message's own text has been checked, but the template may write any other value of the record.
        try:
            texts[0].encode()
        except UnicodeEncodeError as error:
            around = texts[0][: error.start + 1][-30:]
            raise TemplateFailure(f"{around!r} ends in half of a surrogate pair. Remove it.") from error
        return texts[0], spans[0] if spans else []


def _explain(error: Exception, messages: Messages) -> str:
    other = "set model.chat_template_path to another template"
    if isinstance(error, jinja2.TemplateSyntaxError):
        return f"the chat template is not valid Jinja, at its line {error.lineno} ({error.message}). Mend the template."
    roles = [message["role"] for message in messages]
    order = ", ".join(roles if len(roles) <= 8 else [*roles[:4], "...", *roles[-4:]])
    if type(error) is jinja2.TemplateError:
        # The template's own words, through `raise_exception`.
        return f"the chat template refuses these messages ({error}). Their roles are {order}. Mend them, or {other}."
    # Jinja gives the line of a failure while rendering only as a frame of the traceback.
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<template>"]
    where = f" at its line {lines[-1]}" if lines else ""
    return (
        f"the chat template fails{where} ({type(error).__name__}: {error}), on messages whose roles are {order}. "
        f"Give them what it expects there, or {other}."
    )
