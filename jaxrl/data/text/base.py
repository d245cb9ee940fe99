"""What every kind of draft needs: the tokenizer, a record's chat template, and fitting to the limits."""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxrl.data.config import DataConfig
from jaxrl.data.example import Example
from jaxrl.data.records.pairs import common_length
from jaxrl.data.records.record import IMAGE_FIELDS, Content, Messages, Record, images_in
from jaxrl.data.text.coverage import note_tagged_reasoning, note_unread_keys
from jaxrl.data.text.drafts import Draft, Tokens
from jaxrl.data.text.fitting import Answer, Fitter, Passage, Prompt
from jaxrl.data.text.overlong import with_old_turns_as_cut, without_old_turns
from jaxrl.data.text.templates import Template, Templates
from jaxrl.hub.tokenizer import marker_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Opening(NamedTuple):
    """A prompt, and what it is as text and as tokens with no answer after it."""

    content: Content
    template: Template | None
    text: str
    tokens: Tokens


class BaseEncoder:
    """Turns texts into tokens, and a prompt's and its answers' into an example. `Encoder` chooses the texts."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        config: DataConfig,
        now: datetime | None = None,
        how_to_load_tower: str | None = None,
    ) -> None:
        """Prepares the encoding of one run.

        Args:
            tokenizer: The model's tokenizer, with its chat template.
            config: The limits and the template's variables.
            now: The time for templates that write the date. By default it is the present.
            how_to_load_tower: The remedy for an image, if the model has a vision tower that was left out.
        """
        self._how_to_load_tower = how_to_load_tower
        self.tokenizer, self.config, self.now = tokenizer, config, now or datetime.now()
        self.fitter = Fitter(config)
        self.limits = {"max_length": config.max_length, "max_prompt_length": config.max_prompt_length}
        """The keys that a record's length is held to."""
        self._templates = Templates(tokenizer, config.chat_template_kwargs, self.now)
        bos = tokenizer.bos_token_id
        self._bos = [bos] if tokenizer("a")["input_ids"][:1] == [bos] else []
        self._eos = tokenizer.eos_token or ""
        self._special = self._pattern_of(tokenizer.all_special_tokens)
        self._markers = marker_ids(tokenizer)
        self._protected: list[int] = []
        """Tokens that are never cut, even from a message's own text."""

    def tokenize(self, texts: Sequence[str]) -> list[Tokens]:
        """Tokenises texts without adding tokens: a template writes its own BOS, and plain text gets one later.

        Args:
            texts: The texts of any number of drafts.

        Returns:
            The tokens of each.
        """
        if not texts:
            return []
        encoded = self.tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        encodings = encoded.encodings or [None] * len(texts)
        return [Tokens(ids, encoding) for ids, encoding in zip(encoded["input_ids"], encodings, strict=True)]

    def finish(self, draft: Draft) -> Example:
        """Tokenises the texts of one draft, and makes its example."""
        return draft.finish(self.tokenize(draft.texts))

    @staticmethod
    def _pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def _refuse_images(self, record: Record, content: Content) -> None:
        remedy = "this model reads text only. Remove the images, or choose a vision-language model."
        if self._how_to_load_tower:
            remedy = f"it has an image, but the model's vision tower is not loaded. {self._how_to_load_tower}"
        for name in IMAGE_FIELDS:
            if name in record.fields and images_in(record.fields[name]):
                raise record.error(name, remedy)
        if isinstance(content, list) and any("text" not in part for turn in content for part in turn.get("parts", ())):
            raise record.error("content", remedy)

    def _template(self, record: Record, prompt: Messages, *answers: Messages) -> Template:
        """The record's template, once its messages are checked."""
        messages = [message for part in (prompt, *answers) for message in part]
        self._refuse_images(record, messages)
        template = self._templates.of(record)
        if any(self._special.search(message["content"]) for message in messages):
            record.notes.add("a message holds a special token, which the model reads as that token")
        note_tagged_reasoning(template, messages)
        if any(len(message) > 2 for message in messages):
            for answer in answers or [[]]:
                note_unread_keys(template, prompt + answer)
        return template

    def _opened(self, content: Content, tokens: Tokens) -> Tokens:
        """The tokens of `content`, with the BOS that plain text lacks."""
        if not isinstance(content, str) or tokens.ids[:1] == self._bos:
            return tokens
        return Tokens(self._bos + tokens.ids, tokens.encoding)

    def _closed(self, text: str) -> str:
        """The text, ending with one EOS."""
        return text if text.rstrip().endswith(self._eos) else text + self._eos

    def _fitted(
        self,
        record: Record,
        opening: Opening,
        alone: list[int],
        tails: Sequence[Answer],
        redraft: Callable[[Messages], Draft],
    ) -> Example:
        """The example of the prompt's tokens `alone` and the answers'. `redraft` starts again with fewer turns."""
        prompt, template, text, tokens = opening
        if isinstance(prompt, list):
            excess = self.fitter.excess(len(alone), max((len(tail.ids) for tail in tails), default=0))
            if shorter := without_old_turns(record, prompt, text, tokens, excess):
                example = self.finish(redraft(shorter.messages))
                return with_old_turns_as_cut(example, alone, shorter.start, with_answer=False)
        passages = partial(self._passages, template, prompt, text, tokens, len(alone)) if alone else list
        example = self.fitter.fit(record, Prompt(alone, passages), tails)
        if len(tails) > 1 and example.answers[0].tobytes() == example.answers[1].tobytes():
            are_equal = tails[0].ids == tails[1].ids
            record.notes.add("the answers are equal" if are_equal else "the answers differ only after the cut")
        return example

    def _passages(
        self, template: Template | None, prompt: Any, text: str, tokens: Tokens, length: int
    ) -> list[Passage]:
        """The prompt's own text among the first `length` of the `tokens` of `text`."""
        ids = tokens.ids[:length]
        if template is None:
            passages = [Passage(np.flatnonzero(~np.isin(ids, self.tokenizer.all_special_ids)))]
        else:
            agreed = common_length(text, template.render(prompt, as_prompt=True))
            removable, passages = ~np.isin(ids, self._protected), []
            for (start, end), is_system in template.content_spans(prompt):
                inside = tokens.inside((start, min(end, agreed)))[:length]
                passages.append(Passage(np.flatnonzero(inside & removable), is_system))
        return [passage for passage in passages if len(passage.positions)]
