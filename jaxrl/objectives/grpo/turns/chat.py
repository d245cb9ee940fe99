"""Between tokens and messages: parsing the model's turn, and the tokens in which it reads its tools' results."""

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from jaxrl.data.images.reader import ImageReader
from jaxrl.data.records.messages import Message
from jaxrl.data.records.pairs import common_length
from jaxrl.data.text.dialects import TemplateFailure
from jaxrl.data.text.templates import Template
from jaxrl.errors import UserError
from jaxrl.hub.tokenizer import marker_ids, template_markers
from jaxrl.inference.replies import ResponseTemplate, parse_message, reply_reader
from jaxrl.objectives.display.shown import ToolTurn
from jaxrl.objectives.grpo.turns.call_formats import response_templates

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CUT = " [cut]"
"""What follows a result that was cut."""

_QUESTION = {"role": "user", "content": "QUESTION"}
# Its value marks the call in a template's output, so no schema may hold it by chance.
_ARGUMENTS = {"key": "stand-in-value"}
_CALL_ID = re.compile(r'(?:"id":\s*"|\[CALL_ID\])([A-Za-z0-9]{9})\b')
_MOST_CHARACTERS_PER_TOKEN = 64
_ANOTHER_TEMPLATE = "Choose a model that calls tools, or set model.chat_template_path to a template that writes them."


class ToolChat:
    """A chat template with one set of tools. It is tried out when it is made, with `images` also on an image."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        template: Template,
        stop_ids: Collection[int],
        images: ImageReader | None = None,
    ) -> None:
        self._tokenizer, self._template, self._stop_ids = tokenizer, template, stop_ids
        self._schemas = template.options["tools"]
        self._reader = reply_reader(tokenizer, stop_ids)
        added = tokenizer.added_tokens_decoder
        special = {id for id in marker_ids(tokenizer) if added[id].special or id in stop_ids}
        spellings = [re.escape(added[id].content) for id in special | template_markers(tokenizer)]
        if images:
            spellings += [re.escape(images.tiler.placeholder), re.escape(images.tiler.text_of(images.spec.image_token))]
        self._control_token_start = re.compile(f"(?={'|'.join(spellings) or '(?!)'}).", re.DOTALL)
        try:
            self._check_template()
            if images:
                self._check_images(images)
            self._format = getattr(tokenizer, "response_template", None) or self._find_format()
        except TemplateFailure as failure:
            raise UserError(f"The model cannot use tools: {failure}") from failure

    def parse(self, turn: Sequence[int], context: Sequence[int]) -> Message:
        """The assistant's message in the tokens `turn`, which follow `context`. What does not parse is plain text."""
        message = self._parse(turn, context, self._format) if self._format else None
        return message or self._reader.message(turn, context, self._schemas)

    def cut(self, result: str, limit: int, kept: int) -> str:
        """`result` itself if it has at most `limit` tokens, and otherwise its first `kept` and then `CUT`."""
        start = result[: limit * _MOST_CHARACTERS_PER_TOKEN]
        ids = self._tokenize(start)
        if len(ids) <= limit and len(start) == len(result):
            return result
        return f"{self._tokenizer.decode(ids[:kept])}{CUT}"

    def result_ids(self, results: Sequence[Message], turn: Sequence[int] = ()) -> list[int]:
        """The tokens from after the stop token of `turn`, which made the calls, up to the assistant's next turn.

        They are taken from a stand-in conversation, so that no sampled text is ever tokenised. Each image among a
        result's `parts` is one placeholder.
        """
        # Mistral's templates tie a result to its call by an id, which the model makes up.
        written = _CALL_ID.findall(str(self._tokenizer.decode(list(turn))))
        ids = written if len(written) == len(results) else [f"call{number:05}" for number in range(len(results))]
        messages = [self._inert_result(result) | {"tool_call_id": id} for result, id in zip(results, ids, strict=True)]
        text = self._render([_calling(messages[0]["name"], ids[0]), *messages], as_prompt=True)
        tokens = self._tokenize(text.partition(_ARGUMENTS["key"])[2])
        return tokens[self._turn_length(tokens) :]

    def example(self) -> ToolTurn:
        """A call of the first tool, and what the model would read after it."""
        names = [schema["function"]["name"] for schema in self._schemas]
        reply = self.result_ids([{"role": "tool", "name": names[0], "content": "RESULT"}])
        return ToolTurn(names, *(str(self._tokenizer.decode(ids)) for ids in (self._written_call(), reply)))

    def _inert_result(self, result: Message) -> Message:
        inert: Message = {key: self._inert(result[key]) for key in ("name", "content")}
        if "parts" in result:
            inert["parts"] = [x | {"text": self._inert(x["text"])} if "text" in x else x for x in result["parts"]]
        return result | inert

    def _inert(self, text: str) -> str:
        """`text` with a space inside each control token, so that a result cannot end its turn or forge another."""
        return self._control_token_start.sub(r"\g<0> ", text)

    def _check_template(self) -> None:
        names = [schema["function"]["name"] for schema in self._schemas]
        prompt = self._render([], as_prompt=True)
        without_tools = self._template.probe([_QUESTION], as_prompt=True, tools=None)
        if prompt == without_tools or not all(name in prompt for name in names):
            raise UserError(f"The chat template leaves out the tools. {_ANOTHER_TEMPLATE}")
        if _ARGUMENTS["key"] not in self._render([_calling(names[0])]):
            raise UserError(f"The chat template leaves out tool calls. {_ANOTHER_TEMPLATE}")
        results = [{"role": "tool", "name": names[0], "content": "OUTCOME"}]
        if "OUTCOME" not in self._tokenizer.decode(self.result_ids(results)):
            raise UserError(
                f"The chat template leaves out tools' results, or writes no stop token before them. {_ANOTHER_TEMPLATE}"
            )

    def _check_images(self, images: ImageReader) -> None:
        name = self._schemas[0]["function"]["name"]
        ids = self.result_ids([{"role": "tool", "name": name, "content": "", "parts": [{"type": "image"}]}])
        remedy = "Set model.chat_template_path to a template that does, or leave objective.max_tool_image_length out."
        if ids.count(images.tiler.placeholder_id) != 1:
            raise UserError(f"The chat template does not write the images in tools' results. {remedy}")
        # Decoding starts from a reply's last token, and looks it up as text.
        block = images.tiler.image_tokens(images.spec.tile_size, images.spec.tile_size, 0)
        if ids[-1] == images.tiler.placeholder_id and block.ids[-1] == images.spec.image_token:
            raise UserError(f"The chat template does not write anything after a tool's image. {remedy}")

    def _written_call(self) -> list[int]:
        """The turn in which the model would call the first tool."""
        name = self._schemas[0]["function"]["name"]
        prompt, whole = self._render([], as_prompt=True), self._render([_calling(name)])
        # Some templates move the system message once the conversation goes on.
        header, rest = (text.rpartition(_QUESTION["content"])[2] for text in (prompt, whole))
        header_ids, ids = self._tokenize(header), self._tokenize(rest)
        turn = self._tokenize(rest[len(header) :]) if rest.startswith(header) else ids[common_length(header_ids, ids) :]
        return turn[: self._turn_length(turn)]

    def _find_format(self) -> ResponseTemplate | None:
        """The known format in which a call that the chat template wrote is read back. None if the reader needs none."""
        name, turn = self._schemas[0]["function"]["name"], self._written_call()

        def is_the_call(message: Message) -> bool:
            functions = [call["function"] for call in message.get("tool_calls", ())]
            return [(function["name"], function["arguments"]) for function in functions] == [(name, _ARGUMENTS)]

        if is_the_call(self._reader.message(turn, [])):
            return None
        formats = response_templates(str(self._tokenizer.decode([id])) for id in self._stop_ids)
        for candidate in formats.values():
            if is_the_call(self._parse(turn, [], candidate)):
                return candidate
        raise UserError(
            f"The chat template writes a tool call as {self._tokenizer.decode(turn)!r:.200}, which is none of the "
            f"known formats ({', '.join(formats)}, gpt-oss, Gemma 4). Describe it in a response_template in the "
            "model's tokenizer_config.json, or set model.chat_template_path to a template with a known format."
        )

    def _parse(self, turn: Sequence[int], context: Sequence[int], format: ResponseTemplate) -> Message:
        return parse_message(self._tokenizer, list(turn), format, list(context), self._schemas)

    def _turn_length(self, tokens: Sequence[int]) -> int:
        """How many tokens there are up to and with the first stop token."""
        return next((count for count, token in enumerate(tokens, 1) if token in self._stop_ids), len(tokens))

    def _render(self, turns: list[Message], *, as_prompt: bool = False) -> str:
        return self._template.dialect.render([_QUESTION, *turns], self._template.options, as_prompt=as_prompt)

    def _tokenize(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _calling(name: str, id: str = "call00000") -> Message:
    call: dict[str, Any] = {"type": "function", "function": {"name": name, "arguments": _ARGUMENTS}, "id": id}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
