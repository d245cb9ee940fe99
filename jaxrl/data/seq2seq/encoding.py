"""Sources and targets to the token ids that transformers gives them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jaxrl.data.config import DataConfig
from jaxrl.data.example import Cut, Example
from jaxrl.data.records.record import Dropped, Record
from jaxrl.data.seq2seq.fields import is_tokenised, is_translation, read_texts, read_tokens
from jaxrl.data.seq2seq.frames import Frame, read_frames
from jaxrl.data.text.drafts import Draft, Tokens
from jaxrl.data.text.encoding import Encoder
from jaxrl.errors import UserError
from jaxrl.hub.tokenizer import language_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_Part = tuple[Frame, list[int]]
"""A text's tokens, and the frame that goes round them."""


class Seq2SeqEncoder(Encoder):
    """An example's prompt is the source, and its answers are the targets. A text that is too long loses its end."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", config: DataConfig) -> None:
        if tokenizer.pad_token_id is None:
            raise UserError("The tokenizer has no pad token. Set its pad_token, which is in tokenizer_config.json.")
        super().__init__(tokenizer, config)
        self.limits = {key: getattr(config, key) for key in ("max_source_length", "max_target_length")}
        self.languages = language_ids(tokenizer)
        self._special_ids = set(tokenizer.all_special_ids)
        self.source_frame, self.target_frame = read_frames(tokenizer, config.src_lang, config.tgt_lang)
        for key, frame in [("max_source_length", self.source_frame), ("max_target_length", self.target_frame)]:
            if (limit := getattr(config, key)) <= len(frame.tokens):
                raise UserError(f"{key} is {limit}, which the special tokens alone fill. Raise it.")
        prefix, bare, spaced = (tokens.ids for tokens in self.tokenize([config.prefix.rstrip(), "a", " a"]))
        if config.prefix and len(prefix) + len(self.source_frame.tokens) >= config.max_source_length:
            raise UserError(f"The prefix takes {len(prefix)} tokens, and leaves none of max_source_length. Raise that.")
        if config.add_prefix_space and bare == spaced:
            raise UserError("add_prefix_space has no effect with this tokenizer. Leave it out.")

    def pair(self, record: Record, *, needs_target: bool = True) -> Draft:
        """Drafts a source and its target, from text, a `translation` dict or token ids.

        Args:
            record: The record, on which findings are noted.
            needs_target: Whether a record without a target is an error.

        Returns:
            The draft. An example from text keeps its two texts, against which predictions are scored.
        """
        if not is_translation(record):
            self.refuse_unread_languages(record)
        if not is_tokenised(record):
            texts = read_texts(record, self.config, needs_target=needs_target)
            kept = Record(dict(zip(("source", "target"), texts, strict=False)), record.number, record.place)
            return self.texts(record, *texts).then(lambda example: replace(example, record=kept))
        if unread := self.config.changed("prefix", "add_prefix_space"):
            raise record.error("input_ids", f"it is already tokenised, so {unread[0]} has no effect. Leave that out.")
        rows = read_tokens(record, needs_target=needs_target)
        parts = list(map(self._unframed, (self.source_frame, self.target_frame), rows))
        return Draft([], lambda _: self._example(record, parts))

    def texts(self, record: Record, source: str, *targets: str) -> Draft:
        """Drafts a source with any number of targets.

        Args:
            record: The record, on which findings are noted.
            source: The source, without the prefix.
            targets: The targets.

        Returns:
            The draft.
        """

        def finish(tokens: Sequence[Tokens]) -> Example:
            if not all(text.ids for text in tokens):
                raise Dropped("a text has no tokens")
            if (unknown := self.tokenizer.unk_token_id) is not None and any(unknown in x.ids for x in tokens[1:]):
                record.notes.add("the target has characters that the tokenizer does not know")
            frames = [self.source_frame, *[self.target_frame] * len(targets)]
            return self._example(record, [(frame, text.ids) for frame, text in zip(frames, tokens, strict=True)])

        space = " " if self.config.add_prefix_space else ""
        return Draft([space + text.removeprefix(space) for text in (self.config.prefix + source, *targets)], finish)

    def refuse_unread_languages(self, record: Record) -> None:
        """Refuses `src_lang` and `tgt_lang` for a record of plain text, if the tokenizer has no use for them either."""
        if not self.languages and (unread := self.config.changed("src_lang", "tgt_lang")):
            raise UserError(
                f"{record.place} has no translation dict and the tokenizer no language tokens, so {unread[0]} has no "
                "effect. Leave it out; T5 learns its task from a prefix."
            )

    def _unframed(self, frame: Frame, ids: list[int]) -> _Part:
        """A tokenised row has a frame of its own, which may name another language, or be missing."""
        end = len(ids)
        while end > max(len(ids) - len(frame.closing), 0) and ids[end - 1] in self._special_ids:
            end -= 1
        return Frame([], ids[end:]), ids[:end]

    def _example(self, record: Record, parts: Sequence[_Part]) -> Example:
        rows, cuts = [], []
        for number, (frame, ids) in enumerate(parts):
            side = "target" if number else "source"
            room = getattr(self.config, f"max_{side}_length") - len(frame.tokens)
            rows.append(np.array(frame.opening + ids[:room] + frame.closing, np.int32))
            if len(ids) > room:
                record.notes.add(f"the {side} lost its end to max_{side}_length")
                cuts.append(Cut(number, len(frame.opening) + room, tuple(ids[room:])))
        source, *targets = rows
        return Example(source, tuple(targets), np.ones(sum(map(len, targets)), bool), cuts=tuple(cuts))
