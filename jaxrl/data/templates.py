"""Conversations as text, through the tokenizer's chat template."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any

import jinja2

from jaxrl.data.records import Messages, Record, parts_of
from jaxrl.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Span = tuple[int, int]
"""A range of characters."""

# Noncharacters, which Unicode reserves for a program's own use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_DATE = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")


class Template:
    """The chat template, with one record's `tools` and `chat_template_kwargs`."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        record: Record,
        now: datetime,
        typed: bool = False,
        placeholder: str = "",
    ) -> None:
        """A `typed` template takes each message's content as a list of parts. Another gets an image's `placeholder`."""
        if not tokenizer.chat_template:
            raise UserError(
                f"{record.place} holds messages, but the model has no chat template. "
                "Set model.chat_template_path, choose an instruction-tuned model, or use plain text."
            )
        self._tokenizer, self._record, self._typed, self._placeholder = tokenizer, record, typed, placeholder
        self._options = {
            "tools": self._option("tools", list) or None,
            **(self._option("chat_template_kwargs", Mapping) or {}),
        }
        # transformers passes a template no functions, so the calls that ask for the date are replaced by their result.
        source = tokenizer.get_chat_template(tools=self._options["tools"])
        self._options["chat_template"] = _DATE.sub(lambda call: repr(now.strftime(call[2])), source)

    def render(self, messages: Messages, *, as_prompt: bool = False, **changes: Any) -> str:
        """As a prompt, the text ends with the assistant's header."""
        apply = partial(self._tokenizer.apply_chat_template, self._as_read(messages))
        try:
            return str(apply(tokenize=False, add_generation_prompt=as_prompt, **self._options | changes))
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise UserError(
                f"{self._record.place}: the chat template refuses these messages ({error}). Mend their roles or order."
            ) from error

    def ignores_tools(self, messages: Messages) -> bool:
        """Whether the record has `tools` or `tool_calls` that leave no trace in the text."""
        without_calls = [{key: value for key, value in x.items() if key != "tool_calls"} for x in messages]
        if any(x.get("tool_calls") for x in messages) and self.render(without_calls) == self.render(messages):
            return True
        return bool(self._options["tools"]) and self.render(messages, tools=None) == self.render(messages)

    def content_spans(self, messages: Messages) -> list[Span]:
        """Where the messages' own text lies in their prompt. The rest is the template's."""

        def mark(content: str) -> str:
            # Inside the white space, which templates often trim.
            return content.replace(core := content.strip(), _OPEN + core + _CLOSE, 1) if content.strip() else content

        def with_marks(message: dict[str, Any]) -> dict[str, Any]:
            parts = [part | {"text": mark(part["text"])} if "text" in part else part for part in parts_of(message)]
            return message | {"content": mark(message["content"]), "parts": parts}

        marked = self.render(list(map(with_marks, messages)), as_prompt=True)
        if re.sub(f"[{_OPEN}{_CLOSE}]", "", marked) != self.render(messages, as_prompt=True):
            return []
        found = re.finditer(f"{_OPEN}[^{_OPEN}{_CLOSE}]*{_CLOSE}", marked)
        return [(match.start() - 2 * n, match.end() - 2 * (n + 1)) for n, match in enumerate(found)]

    def marked_spans(self, messages: Messages) -> list[Span] | None:
        """What `{% generation %}` marks in `render(messages)`, or None if the template has no such marks."""
        if not re.search(r"{%-?\s*generation\s*-?%}", self._options["chat_template"]):
            return None
        from transformers.utils.chat_template_utils import render_jinja_template

        options: dict[str, Any] = self._tokenizer.special_tokens_map | self._options
        rendered: Any = render_jinja_template([self._as_read(messages)], return_assistant_tokens_mask=True, **options)
        return rendered[1][0]

    def _as_read(self, messages: Messages) -> Messages:
        def content(message: dict[str, Any]) -> Any:
            if self._typed:
                return [{key: x[key] for key in ("type", "text") if key in x} for x in parts_of(message)]
            return "".join(part.get("text", self._placeholder) for part in parts_of(message))

        return [{key: x for key, x in turn.items() if key != "parts"} | {"content": content(turn)} for turn in messages]

    def _option(self, name: str, kind: type) -> Any:
        value = self._record.take(name)
        try:
            # Tables store these as JSON text, since their shape varies from row to row.
            value = json.loads(value) if isinstance(value, str) and value else value
        except ValueError as error:
            raise self._record.error(name, f"not valid JSON ({error}).") from error
        if value and not isinstance(value, kind):
            expected = "a list" if kind is list else "an object"
            raise self._record.error(name, f"expected {expected}, but found {value!r:.60}.")
        return value
