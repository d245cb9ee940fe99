"""Text and messages to the token ids of a prompt and its answers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from jaxrl.data.config import DataConfig
from jaxrl.data.drafts import Draft, Tokens
from jaxrl.data.example import Example
from jaxrl.data.fitting import Answer, Fitter, Prompt
from jaxrl.data.pairs import common_length
from jaxrl.data.records import IMAGE_FIELDS, Content, Dropped, Messages, Record, images_in, parts_of
from jaxrl.data.templates import Span, Template
from jaxrl.data.transcripts import answer_text, transcript
from jaxrl.errors import UserError
from jaxrl.models.tokenizer import marker_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Encoder:
    """Gives TRL's token ids for whatever fits `data.max_length`, and notes on the record what it cuts."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", config: DataConfig, now: datetime | None = None) -> None:
        """`now` is the time for templates that write the date."""
        self.tokenizer, self.config, self.now = tokenizer, config, now or datetime.now()
        self.fitter = Fitter(config)
        bos = tokenizer.bos_token_id
        self._bos = [bos] if tokenizer("a")["input_ids"][:1] == [bos] else []
        self._special = self._pattern_of(tokenizer.all_special_tokens)
        self._markers = marker_ids(tokenizer)
        self._protected: list[int] = []
        """Tokens that are never cut, even from a message's own text."""

    def tokenize(self, texts: Sequence[str]) -> list[Tokens]:
        """The tokenizer adds nothing: a template writes its own BOS, and plain text gets exactly one of each."""
        if not texts:
            return []
        encoded = self.tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        encodings = encoded.encodings or [None] * len(texts)
        return [Tokens(ids, encoding) for ids, encoding in zip(encoded["input_ids"], encodings, strict=True)]

    def finish(self, draft: Draft) -> Example:
        """One example on its own."""
        return draft.finish(self.tokenize(draft.texts))

    def answers(self, record: Record, prompt: Content, answers: Mapping[str, Content]) -> Draft:
        """A prompt with answers, which are named by their fields."""
        for name, answer in answers.items():
            self._check_answer(record, prompt, name, answer)

        def finish(tokens: Sequence[Tokens]) -> Example:
            alone = self._as_prompt(record, prompt, tokens[0]).ids
            wholes = [self._opened(prompt, whole).ids for whole in tokens[1:]]
            # Tokens can merge across the boundary. The answers start at the first token that differs.
            shared = common_length(alone, *wholes)
            if shared == 0 and isinstance(prompt, str):
                tails = [x.ids for x in self.tokenize([self._closed(str(answer)) for answer in answers.values()])]
            elif shared == 0:
                problem = "the chat template starts it differently once it has an answer. Mend the template."
                raise record.error("prompt", problem)
            else:
                if shared < len(alone) and not isinstance(prompt, str):
                    record.notes.add("the chat template ends the prompt differently once it has an answer")
                alone, tails = alone[:shared], [whole[shared:] for whole in wholes]
            if not all(tails):
                raise Dropped("an answer has no tokens")
            if not isinstance(prompt, str):
                self._note_a_missing_end(record, tails[0])

            example = self._fit(record, prompt, alone, *map(Answer.all_trained, tails))
            if len(tails) > 1 and np.array_equal(example.answers[0], example.answers[1]):
                are_equal = tails[0] == tails[1]
                record.notes.add("the answers are equal" if are_equal else "the answers differ only after the cut")
            return example

        opening = self._prompt_text(record, prompt)
        return Draft([opening, *(self._answered(record, prompt, opening, x) for x in answers.values())], finish)

    def conversation(self, record: Record, messages: Messages) -> Draft:
        """A conversation, of which only the assistant's turns are scored."""
        turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant" and turn > 0]
        if not turns:
            raise Dropped("no assistant turn follows another turn")
        if any(_is_empty([messages[turn]]) for turn in turns):
            record.notes.add("an assistant turn is empty")
        text, spans = self._with_assistant_spans(record, messages)

        def finish(tokens: Sequence[Tokens]) -> Example:
            whole = self._opened(messages, tokens[0])
            trained = whole.overlapping(spans)
            scored = np.flatnonzero(trained[1:]) + 1
            if not len(scored):
                raise Dropped("an answer has no tokens")
            self._note_a_missing_end(record, [whole.ids[place] for place in scored])
            start, end = scored[0], scored[-1] + 1
            answer = Answer(whole.ids[start:end], trained[start:end])
            return self._fit(record, messages[: turns[0]], whole.ids[:start], answer)

        return Draft([text], finish)

    def text(self, record: Record, text: str) -> Draft:
        """Plain text, all of which is scored but the first token."""

        def finish(tokens: Sequence[Tokens]) -> Example:
            ids = self._opened(text, tokens[0]).ids
            if not text.strip() or len(ids) < 2:
                raise Dropped("the text is empty")
            return self.fitter.fit_text(record, ids)

        return Draft([self._whole_text(record, text)], finish)

    def prompt(self, record: Record, prompt: Content) -> Draft:
        """A prompt to sample from, within `data.max_prompt_length`."""

        def finish(tokens: Sequence[Tokens]) -> Example:
            return self._fit(record, prompt, self._as_prompt(record, prompt, tokens[0]).ids)

        return Draft([self._prompt_text(record, prompt)], finish)

    def _check_answer(self, record: Record, prompt: Content, name: str, answer: Content) -> None:
        if isinstance(prompt, str) != isinstance(answer, str):
            raise record.error(name, "it and the prompt must both be text, or both be lists of messages.")
        if isinstance(answer, list) and answer and answer[0]["role"] != "assistant":
            raise record.error(name, f"it starts with a {answer[0]['role']} turn. Move that turn to the prompt.")
        if _is_empty(answer):
            record.notes.add(f"{name} is empty")

    def _note_a_missing_end(self, record: Record, scored: list[int]) -> None:
        if self._markers.isdisjoint(scored):
            remedy = "mend that with model.chat_template_path"
            record.notes.add(f"no end token is scored, so stopping is not learnt: {remedy}")

    def _fit(self, record: Record, prompt: Content, ids: list[int], *answers: Answer) -> Example:
        return self.fitter.fit(record, Prompt(ids, lambda: self._removable(record, prompt, ids)), answers)

    def _removable(self, record: Record, prompt: Content, ids: list[int]) -> Int[np.ndarray, " places"]:
        """The places of a prompt's own text. BOS and the template's tokens are not among them."""
        (tokens,) = (self._opened(prompt, x) for x in self.tokenize([self._prompt_text(record, prompt)]))
        if isinstance(prompt, str):
            removable = ~np.isin(tokens.ids, self.tokenizer.all_special_ids)
        else:
            removable = tokens.inside(self._template(record).content_spans(prompt))
        return np.flatnonzero((removable & ~np.isin(tokens.ids, self._protected))[: common_length(ids, tokens.ids)])

    @staticmethod
    def _pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def _refuse_images(self, record: Record, content: Content) -> None:
        remedy = "this model reads text only. Remove the images, or choose a vision-language model."
        for name in IMAGE_FIELDS:
            if images_in(record.fields.get(name)):
                raise record.error(name, remedy)
        if not isinstance(content, str) and any("text" not in part for turn in content for part in parts_of(turn)):
            raise record.error("content", remedy)

    def _template(self, record: Record) -> Template:
        return Template(self.tokenizer, record, self.now)

    def _prompt_text(self, record: Record, prompt: Content) -> str:
        self._refuse_images(record, prompt)
        if isinstance(prompt, str):
            return prompt
        return self._template(record).render(prompt, as_prompt=True) if prompt else ""

    def _as_prompt(self, record: Record, prompt: Content, tokens: Tokens) -> Tokens:
        tokens = self._opened(prompt, tokens)
        if not tokens.ids:
            raise Dropped("the prompt is empty")
        if _is_empty(prompt):
            record.notes.add("the prompt is empty")
        return tokens

    def _whole_text(self, record: Record, content: Content) -> str:
        self._refuse_images(record, content)
        if isinstance(content, str):
            return self._closed(content)
        if any(self._special.search(message["content"]) for message in content):
            record.notes.add("a message holds a special token, which the model reads as that token")
        template = self._template(record)
        if template.ignores_tools(content):
            raise UserError(
                f"{record.place}: the chat template leaves out its tools or tool_calls. "
                "Remove them, or set model.chat_template_path to a template that writes them."
            )
        return template.render(content)

    def _answered(self, record: Record, prompt: Content, opening: str, answer: Content) -> str:
        """The text of a prompt and an answer, which starts with the prompt's own `opening` if it can."""
        whole = self._whole_text(record, prompt + answer)  # type: ignore[operator]
        if isinstance(prompt, str) or isinstance(answer, str) or whole.startswith(opening):
            return whole
        if not (added := answer_text(self._template(record), prompt, answer)):
            return whole
        record.notes.add("the chat template rewrites an answered prompt, which is kept as it is sampled from")
        return opening + added

    def _with_assistant_spans(self, record: Record, messages: Messages) -> tuple[str, list[Span]]:
        """A conversation's text, and where the assistant's turns lie, each from after its header to its end."""
        whole, template = self._whole_text(record, messages), self._template(record)
        if (spans := template.marked_spans(messages)) is not None:
            return whole, spans
        if (joined := transcript(template, messages)) is None:
            raise record.error(
                "messages",
                "the chat template writes a turn that does not follow on from the assistant's header. Use prompt "
                "and completion, or set model.chat_template_path to a template with {% generation %} marks.",
            )
        if not whole.startswith(joined[0]):
            record.notes.add("the chat template rewrites earlier turns, which are kept as they are sampled")
        return joined

    def _opened(self, content: Content, tokens: Tokens) -> Tokens:
        """The tokens of `content`, with the BOS that plain text lacks."""
        if not isinstance(content, str) or tokens.ids[:1] == self._bos:
            return tokens
        return Tokens(self._bos + tokens.ids, tokens.encoding)

    def _closed(self, text: str) -> str:
        eos = self.tokenizer.eos_token or ""
        return text if text.rstrip().endswith(eos) else text + eos


def _is_empty(content: Content) -> bool:
    if isinstance(content, str):
        return not content.strip()
    has_image = any("text" not in part for message in content for part in parts_of(message))
    return not has_image and not any(message["content"].strip() or message.get("tool_calls") for message in content)
