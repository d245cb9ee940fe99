"""From records, each a line of running text, to the rows of the streams in the order in which they are trained on."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool

from jaxrl.data.batching.streams import StreamRow, Streams, StreamShape, join_lines, word_start_table
from jaxrl.data.example import Example, Ids
from jaxrl.data.records.record import Dropped, Record
from jaxrl.data.store.dataset import Dataset, Examples
from jaxrl.data.store.selection import shuffle_groups
from jaxrl.data.text.drafts import Draft, Tokens
from jaxrl.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

END_OF_DOCUMENT = "<eod>"


def row_example(row: StreamRow) -> Example:
    """A stream's row as an example, with the row's arrays as its extras."""
    return Example(row.input_ids, extras=row._asdict())


class Corpus:
    """What a tokenizer makes of running text."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", model_name: str, vocabulary: int) -> None:
        for name in ("sep_token", "cls_token"):
            if getattr(tokenizer, name) is None:
                raise UserError(
                    f"model.name: the tokenizer of {model_name} has no {name}, and plm closes each row with SEP and "
                    f"CLS. Set {name} in its tokenizer_config.json, or use an XLNet tokenizer."
                )
        self.tokenizer, self.unk_id = tokenizer, tokenizer.unk_token_id
        self.sep_id, self.cls_id = tokenizer.sep_token_id, tokenizer.cls_token_id
        ids = tokenizer.get_vocab()
        self.ending = np.array([ids[END_OF_DOCUMENT]] if END_OF_DOCUMENT in ids else [], np.int32)
        if (largest := max(self.sep_id, self.cls_id, *self.ending.tolist())) >= vocabulary:
            raise UserError(
                f"model.name: the tokenizer of {model_name} has {tokenizer.convert_ids_to_tokens(largest)} as token "
                f"{largest}, but the model has only {vocabulary}. Raise vocab_size, or use the model's own tokenizer."
            )

    def encode(self, record: Record) -> Draft:
        text = record.content("text")
        if not isinstance(text, str):
            raise record.error("text", "plm trains on plain text, not on messages. Write it as a string.")

        def finish(tokens: Sequence[Tokens]) -> Example:
            ids = tokens[0].ids
            if not ids or text.isspace():
                raise Dropped("the text is empty")
            if self.sep_id in ids or self.cls_id in ids:
                raise Dropped("the text holds SEP or CLS, which the model would take for the end of a segment")
            if self.unk_id in ids:
                record.notes.add("the tokenizer does not know some of its characters")
            return Example(np.array(ids, np.int32))

        return Draft([text], finish)

    def arrange(self, lines: Dataset, shape: StreamShape, seed: int, *, shuffle: bool) -> Dataset:
        """The first row of every stream, then the second of each, and so on. A row's place is its first line's."""
        is_last = _ends_a_document(lines)
        if shuffle and is_last.sum() == 1:
            logger.warning(f"{lines.report.source} is one document, so data.shuffle has nothing to reorder.")
        order = shuffle_groups(is_last.cumsum() - is_last, seed) if shuffle else np.arange(len(is_last))
        ids = [self._line(lines.examples[index], is_last[index]) for index in order.tolist()]
        ends = np.cumsum([len(line) for line in ids])
        if ends[-1] < shape.least_tokens:
            raise UserError(
                f"{lines.report.source} is too short for one batch: it has {ends[-1]} tokens, and {shape.streams} "
                f"streams with rows of {shape.length} need {shape.least_tokens}. "
                "Add text, or lower train.batch_size or data.max_length."
            )
        streams = Streams(join_lines(ids, self._starts_word), shape, seed)
        step, stream = np.divmod(np.arange(streams.steps * shape.streams), shape.streams)
        first_lines = order[np.searchsorted(ends, streams.start(stream, step), side="right")]

        def make(index: int) -> Example:
            return row_example(streams.row(int(stream[index]), int(step[index])))

        # The rows follow from the text and the config, so none has to be made for the digest.
        digest = b"".join(hashlib.sha256(array.data).digest() for array in streams.text)
        lengths = np.full(len(step), shape.length)
        return replace(
            lines,
            examples=Examples(len(step), make, digest),
            files=lines.files[first_lines],
            numbers=lines.numbers[first_lines],
            sizes=lengths,
            lengths=lengths,
            prompt_lengths=lengths,
            tiles=np.zeros_like(lengths),
        )

    @cached_property
    def _starts_word(self) -> Bool[np.ndarray, " vocab"]:
        return word_start_table(self.tokenizer)

    def _line(self, line: Example, is_last: bool) -> Ids:
        return np.append(line.prompt, self.ending) if is_last else line.prompt


def _ends_a_document(lines: Dataset) -> Bool[np.ndarray, " lines"]:
    """A document ends with its file, or at a gap in the records' numbers, such as a blank line leaves."""
    return np.append((np.diff(lines.numbers) != 1) | (np.diff(lines.files) != 0), True)
