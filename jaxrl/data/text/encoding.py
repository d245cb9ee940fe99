"""Text and messages to the token ids of a prompt and its answers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxrl.data.example import Example, Ids
from jaxrl.data.records.pairs import common_length
from jaxrl.data.records.record import Content, Dropped, Messages, Record
from jaxrl.data.text.base import BaseEncoder, Opening
from jaxrl.data.text.coverage import check_context
from jaxrl.data.text.dialects import Span
from jaxrl.data.text.drafts import Draft, Tokens
from jaxrl.data.text.fitting import Answer, Prompt
from jaxrl.data.text.overlong import with_old_turns_as_cut, within_reach, without_old_turns
from jaxrl.data.text.scoring import is_empty, scored_turns
from jaxrl.data.text.transcripts import ENDS_DIFFERENTLY, marked_transcript, transcript


class Encoder(BaseEncoder):
    """Gives TRL's token ids for whatever fits `data.max_length`, and notes on the record what it cuts."""

    def answers(self, record: Record, prompt: Content, answers: Mapping[str, Content]) -> Draft:
        """Drafts a prompt with its answers.

        Args:
            record: The record, on which findings are noted.
            prompt: Text or messages.
            answers: Each answer in the same form, under the name of its field.

        Returns:
            The draft of an example in which each answer fits `data.max_length` with the prompt.
        """
        for name, answer in answers.items():
            self._check_answer(record, prompt, name, answer)
        limit = self.config.max_length
        clipped = [within_reach(record, answer, limit, is_answer=True) for answer in answers.values()]
        return self._answers(record, within_reach(record, prompt, limit), clipped)

    def sequences(
        self,
        record: Record,
        prompt: Content,
        answers: Mapping[str, Content],
        pad_id: int | None,
        *,
        strict: bool = True,
    ) -> Draft:
        """Drafts a prompt with its answers as a reward model reads them: each with the prompt as one whole text.

        Args:
            record: The record, on which findings are noted.
            prompt: Text or messages, which may be empty.
            answers: What follows it, in the same form, under the name of its field.
            pad_id: The token that transformers passes over to find the end of a text.
            strict: Whether to refuse tool calls and results that the chat template leaves out.

        Returns:
            The draft of an example in which one token of each answer is scored: its last that is not `pad_id`.
        """
        for name, answer in answers.items():
            self._check_form(record, prompt, name, answer)
        limit = self.config.max_length
        clipped = [within_reach(record, answer, limit, is_answer=True) for answer in answers.values()]

        def scored_at_the_ends(example: Example) -> Example:
            ends = [np.arange(len(ids)) == _last_before_padding(ids, pad_id) for ids in example.answers]
            return replace(example, trained=np.concatenate(ends))

        draft = self._sequences(record, within_reach(record, prompt, limit), clipped, pad_id, strict)
        return draft.then(scored_at_the_ends)

    def conversation(self, record: Record, messages: Messages) -> Draft:
        """Drafts a conversation, of which only the assistant's turns are scored.

        Args:
            record: The record, on which findings are noted.
            messages: The conversation.

        Returns:
            The draft of an example whose one answer starts with the first scored token.
        """
        end = scored_turns(record, messages)[-1] + 1
        kept: Any = within_reach(record, messages[:end], self.config.max_length)
        return self._conversation(record, kept, messages[end:])

    def text(self, record: Record, text: str) -> Draft:
        """Drafts plain text, all of which is scored but the first token.

        Args:
            record: The record, on which findings are noted.
            text: The text.

        Returns:
            The draft of one example, or of several with `data.split_long_text`.
        """

        def finish(tokens: Sequence[Tokens]) -> Example:
            ids = self._opened(text, tokens[0]).ids
            if is_empty(text) or len(ids) < 2:
                raise Dropped("the text is empty")
            return self.fitter.fit_text(record, ids)

        self._refuse_images(record, text)
        if self.config.split_long_text:
            return Draft([self._closed(text)], finish, partial(self.fitter.split_text, bos=self._bos))
        return Draft([self._closed(str(within_reach(record, text, self.config.max_length)))], finish)

    def prompt(self, record: Record, prompt: Content) -> Draft:
        """Drafts a prompt to sample from.

        Args:
            record: The record, on which findings are noted.
            prompt: Text or messages.

        Returns:
            The draft of an example with no answer, within `data.max_prompt_length`.
        """
        limit = self.config.max_prompt_length
        return self._answers(record, within_reach(record, prompt, limit) if limit else prompt, [])

    def _answers(self, record: Record, prompt: Content, answers: Sequence[Any]) -> Draft:
        template = None
        spans: list[list[Span]] = [[] for _ in answers]
        if isinstance(prompt, str):
            self._refuse_images(record, prompt)
            texts = [prompt, *(self._closed(prompt + answer) for answer in answers)]
        elif not prompt:
            raise Dropped("the prompt is empty")
        else:
            template = self._template(record, prompt, *answers)
            texts = [template.render(prompt, as_prompt=True)]
            for number, answer in enumerate(answers):
                scored = scored_turns(record, prompt + answer, first=len(prompt))
                text, spans[number] = transcript(template, prompt + answer, scored)
                check_context(template, (prompt + answer)[: scored[-1]], scored, text)
                texts.append(text)
            if not answers:
                check_context(template, prompt, (), texts[0])

        def finish(tokens: Sequence[Tokens]) -> Example:
            opening, *wholes = (self._opened(prompt, each) for each in tokens)
            if not opening.ids:
                raise Dropped("the prompt is empty")
            if is_empty(prompt):
                record.notes.add("the prompt is empty")
            alone, tails = self._parted(record, prompt, answers, opening.ids, wholes, spans)
            redraft = partial(self._answers, record, answers=answers)
            return self._fitted(record, Opening(prompt, template, texts[0], opening), alone, tails, redraft)

        return Draft(texts, finish)

    def _sequences(
        self, record: Record, prompt: Content, answers: Sequence[Any], pad_id: int | None, strict: bool
    ) -> Draft:
        template = None
        if isinstance(prompt, str):
            self._refuse_images(record, prompt)
            texts = [prompt, *(self._closed(prompt + answer) for answer in answers)]
        else:
            template = self._template(record, prompt, *answers)
            texts = [template.render(prompt, as_prompt=True) if prompt else ""]
            for answer in answers:
                texts.append(template.render(prompt + answer))
                if strict:
                    check_context(template, prompt + answer, (), texts[-1])

        def finish(tokens: Sequence[Tokens]) -> Example:
            opening, *wholes = (self._opened(prompt, each) for each in tokens)
            if not all(whole.ids for whole in wholes):
                raise Dropped("an answer has no tokens")
            if is_empty(prompt):
                record.notes.add("the prompt is empty")
            # Even an empty answer has the token at which it is scored to itself.
            ends = [_last_before_padding(whole.ids, pad_id) for whole in wholes]
            shared = min(common_length(opening.ids, *(whole.ids for whole in wholes)), *ends)
            tails = [Answer.all_trained(whole.ids[shared:]) for whole in wholes]
            redraft = partial(self._sequences, record, answers=answers, pad_id=pad_id, strict=strict)
            return self._fitted(
                record, Opening(prompt, template, texts[0], opening), opening.ids[:shared], tails, redraft
            )

        return Draft(texts, finish)

    def _parted(
        self,
        record: Record,
        prompt: Content,
        answers: Sequence[Any],
        opening: list[int],
        wholes: Sequence[Tokens],
        spans: Sequence[list[Span]],
    ) -> tuple[list[int], list[Answer]]:
        """The prompt's tokens and each answer's. Tokens can merge, so the answers start at the first that differs."""
        shared = common_length(opening, *(whole.ids for whole in wholes))
        if shared == 0 and isinstance(prompt, str):
            return opening, [Answer.all_trained(x.ids) for x in self.tokenize(list(map(self._closed, answers)))]
        if shared == 0:
            problem = "the chat template starts it differently once it has an answer. Mend the template."
            raise record.error("prompt", problem)
        if shared < len(opening) and not isinstance(prompt, str):
            record.notes.add(ENDS_DIFFERENTLY)
        tails = []
        for answer, whole, scored in zip(answers, wholes, spans, strict=True):
            tail = Answer.all_trained(whole.ids[shared:])
            if not tail.ids:
                raise Dropped("an answer has no tokens")
            if scored and len(answer) > 1:
                tail = Answer(tail.ids, whole.overlapping(scored)[shared:])
            tails.append(tail)
        if tails and not isinstance(prompt, str):
            self._note_a_missing_end(record, tails[0].ids)
        return opening[:shared], tails

    def _conversation(self, record: Record, messages: Messages, unscored: Messages) -> Draft:
        """`messages` ends with a scored turn. A template with marks sees the `unscored` turns after it too."""
        scored, template = scored_turns(record, messages), self._template(record, messages)
        text, spans = marked_transcript(template, messages + unscored, scored) or transcript(template, messages, scored)
        check_context(template, messages, scored, text)

        def finish(tokens: Sequence[Tokens]) -> Example:
            whole = self._opened(messages, tokens[0])
            trained = whole.overlapping(spans)
            positions = np.flatnonzero(trained[1:]) + 1
            if not len(positions):
                raise Dropped("an answer has no tokens")
            start, end = int(positions[0]), int(positions[-1]) + 1
            if shorter := without_old_turns(record, messages, text, whole, self.fitter.excess(start, end - start)):
                example = self.finish(self._conversation(record, shorter.messages, unscored))
                return with_old_turns_as_cut(example, whole.ids[:end], shorter.start, with_answer=True)
            self._note_a_missing_end(record, (whole.ids[position] for position in positions[::-1]))
            passages = partial(self._passages, template, messages[: scored[0]], text, whole, start)
            answer = Answer(whole.ids[start:end], trained[start:end])
            return self.fitter.fit(record, Prompt(whole.ids[:start], passages), [answer])

        return Draft([text], finish)

    def _check_answer(self, record: Record, prompt: Content, name: str, answer: Content) -> None:
        self._check_form(record, prompt, name, answer)
        if isinstance(answer, list) and answer[0]["role"] != "assistant":
            raise record.error(name, f"it starts with a {answer[0]['role']} turn. Move that turn to the prompt.")

    def _check_form(self, record: Record, prompt: Content, name: str, answer: Content) -> None:
        if isinstance(prompt, str) != isinstance(answer, str):
            raise record.error(name, "it and the prompt must both be text, or both be lists of messages.")
        if answer == []:
            raise Dropped("an answer has no tokens")
        if is_empty(answer):
            record.notes.add(f"{name} is empty")

    def _note_a_missing_end(self, record: Record, scored: Iterable[int]) -> None:
        if self._markers.isdisjoint(scored):
            remedy = "mend that with model.chat_template_path"
            record.notes.add(f"no end token is scored, so stopping is not learnt: {remedy}")


def _last_before_padding(ids: Sequence[int] | Ids, pad_id: int | None) -> int:
    """The index of the last token that is not `pad_id`, or 0 if there is none."""
    return next((index for index in reversed(range(len(ids))) if ids[index] != pad_id), 0)
