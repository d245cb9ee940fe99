"""Conversations as text, through the tokenizer's chat template."""

import re
from collections import deque
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from jaxrl.data.records.messages import END_THINK, SYSTEM_ROLES, Message, parts_of
from jaxrl.data.records.record import Messages, Record
from jaxrl.data.records.tools import parsed, read_tools, without_nulls
from jaxrl.data.text.dialects import Dialect, ImageSpelling, Span, TemplateFailure
from jaxrl.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Noncharacters, which Unicode reserves for a program's own use.
_OPEN, _OPEN_SYSTEM, _CLOSE = _MARKS = "\ufdd0", "\ufdd1", "\ufdd2"
_MARKED = re.compile(f"[{_OPEN}{_OPEN_SYSTEM}][^{''.join(_MARKS)}]*{_CLOSE}")
_DATE = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_RESERVED = ("messages", "add_generation_prompt", "continue_final_message", "chat_template", "conversations")


class Template:
    """The chat template, with one record's `tools` and `chat_template_kwargs`."""

    def __init__(self, dialect: Dialect, record: Record, options: dict[str, Any]) -> None:
        self.dialect, self.record, self.options = dialect, record, options
        # Each step of a transcript starts from the text on which the last one ended.
        self._recent: deque[tuple[Messages, bool, str]] = deque(maxlen=4)

    def render(self, messages: Messages, *, as_prompt: bool = False) -> str:
        """The messages as text. As a prompt, it ends with the assistant's header."""
        for earlier, was_prompt, text in self._recent:
            if was_prompt == as_prompt and earlier == messages:
                return text
        try:
            text = self.dialect.render(messages, self.options, as_prompt=as_prompt)
        except TemplateFailure as failure:
            raise UserError(f"{self.record.place}: {failure}") from failure
        self._recent.append((messages, as_prompt, text))
        return text

    def probe(self, messages: Messages, *, as_prompt: bool = False, **changes: Any) -> str:
        """The text of messages that we have altered, or none if the template fails: that is not the user's fault."""
        try:
            return self.dialect.render(messages, self.options | changes, as_prompt=as_prompt)
        except TemplateFailure:
            return ""

    def content_spans(self, messages: Messages) -> list[tuple[Span, bool]]:
        """Where each message's own text lies in their prompt, and whether it is the system's."""
        marked = self.probe([_with_marks(message) for message in messages], as_prompt=True)
        if re.sub(f"[{''.join(_MARKS)}]", "", marked) != self.render(messages, as_prompt=True):
            return []
        return [
            ((match.start() - 2 * count, match.end() - 2 * (count + 1)), match[0][0] == _OPEN_SYSTEM)
            for count, match in enumerate(_MARKED.finditer(marked))
        ]


class Templates:
    """A tokenizer's chat templates, of which most have one, with the options of a whole run."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        options: Mapping[str, Any],
        now: datetime,
        images: ImageSpelling | None = None,
    ) -> None:
        self._tokenizer, self._now, self._images = tokenizer, now, images or ImageSpelling()
        self._options = options
        self._dialects: dict[bool, Dialect] = {}
        for key in options:
            if not tokenizer.chat_template:
                raise UserError("chat_template_kwargs has no effect, as the model has no chat template. Leave it out.")
            if key in _RESERVED:
                raise UserError(f"chat_template_kwargs: {key} is set by jaxrl. Leave it out.")
            if not any(self._dialect(has_tools).mentions(key) for has_tools in (False, True)):
                raise UserError(f"chat_template_kwargs: the chat template does not read {key}. Leave it out.")

    def of(self, record: Record) -> Template:
        """The template for a record, with the record's own tools and variables."""
        if not self._tokenizer.chat_template:
            raise UserError(
                f"{record.place} holds messages, but the model has no chat template. "
                "Set model.chat_template_path, choose an instruction-tuned model, or use plain text."
            )
        if record.fields.keys().isdisjoint(("tools", "chat_template_kwargs")) and "tools" not in self._options:
            return Template(self._dialect(False), record, {"tools": None})
        own = parsed(record, "chat_template_kwargs", record.take("chat_template_kwargs"))
        if not isinstance(own, Mapping | None):
            raise record.error("chat_template_kwargs", f"expected an object, but found {own!r:.60}.")
        own = without_nulls(own or {})
        options = {**self._options, **own}
        tools = read_tools(record, record.take("tools"))
        options["tools"] = tools or read_tools(record, options.get("tools"))
        dialect = self._dialect(bool(options["tools"]))
        for key in own:
            if key in _RESERVED:
                raise record.error("chat_template_kwargs", f"{key} is set by jaxrl. Leave it out.")
            if not dialect.mentions(key):
                record.notes.add(f"the chat template does not read {key!r:.60} of chat_template_kwargs")
        return Template(dialect, record, options)

    def _dialect(self, has_tools: bool) -> Dialect:
        if has_tools not in self._dialects:
            source = self._tokenizer.get_chat_template(tools=[{}] if has_tools else None)
            # transformers passes a template no functions, so each call for the date is replaced by its result.
            source = _DATE.sub(lambda call: repr(self._now.strftime(call[2])), source)
            variables = {**self._tokenizer.special_tokens_map, **self._options}
            self._dialects[has_tools] = Dialect(source, variables, self._images)
        return self._dialects[has_tools]


def _with_marks(message: Message) -> Message:
    opening = _OPEN_SYSTEM if message["role"] in SYSTEM_ROLES else _OPEN

    def mark(text: str) -> str:
        # After any reasoning and inside the white space, both of which templates often remove.
        reasoning, end, rest = text.rpartition(END_THINK) if message["role"] == "assistant" else ("", "", text)
        return reasoning + end + rest.replace(core, opening + core + _CLOSE, 1) if (core := rest.strip()) else text

    parts = [part | {"text": mark(part["text"])} if "text" in part else part for part in parts_of(message)]
    return message | {"parts": parts}
