"""A corpus as streams of XLNet's rows, `[reuse, A, SEP, B, SEP, CLS]`, each of which goes on from step to step.

The corpus is read as a ring. The streams start at even distances around it and move on by `reuse_len` tokens a step,
so an epoch puts every token into a reused part, and the text in a stream's memory is the text just before its row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import regex
from jaxtyping import ArrayLike, Bool, Int

from jaxrl.data.example import Ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ADDED_TOKENS = 3
"""SEP, SEP and CLS."""

_WITHIN_WORD, _WORD, _LINE = range(3)
# A letter or digit goes on with the word before it, unless its script is written without spaces. U+FFFD is what a
# part of a character's bytes decodes to.
_CONTINUES = regex.compile(r"(?V1)[[\w\uFFFD]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}]]")


class Text(NamedTuple):
    """Tokens, and the kind of break that comes before each: none, a word's or a line's."""

    ids: Ids
    breaks: Int[np.ndarray, " tokens"]


class StreamRow(NamedTuple):
    """One row of a stream, or several with leading axes."""

    input_ids: Int[np.ndarray, "*rows length"]
    segment_ids: Int[np.ndarray, "*rows length"]
    word_starts: Bool[np.ndarray, "*rows length"]
    """In the row's own direction: in a reversed row, a word starts with its last piece."""
    is_reversed: Bool[np.ndarray, "*rows"]
    has_past: Bool[np.ndarray, "*rows"]
    """False in a stream's first row of an epoch, where its memory is emptied."""


def word_start_table(tokenizer: "PreTrainedTokenizerBase") -> Bool[np.ndarray, " vocab"]:
    """Finds the tokens that begin a word. Tokenizers mark that in different ways, but all decode a space before it.

    Args:
        tokenizer: Any tokenizer.

    Returns:
        A flag for each token of the vocabulary.
    """
    anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
    pairs = [anchor, *([*anchor, token] for token in range(len(tokenizer)))]
    alone, *joined = tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
    return np.array([not _CONTINUES.match(text, len(alone)) for text in joined])


def join_lines(lines: Sequence[Ids], starts_word: Bool[np.ndarray, " vocab"]) -> Text:
    """Joins lines into one running text.

    Args:
        lines: Each line's tokens.
        starts_word: The result of `word_start_table`.

    Returns:
        The tokens, with the break before each.
    """
    ids = np.concatenate(lines, dtype=np.int32)
    breaks = np.where(starts_word[ids], np.int8(_WORD), np.int8(_WITHIN_WORD))
    breaks[np.cumsum([0, *map(len, lines[:-1])])] = _LINE
    return Text(ids, breaks)


@dataclass(frozen=True)
class StreamShape:
    """The sizes and special tokens of all rows. With `bi_data`, the second half read backwards what the first read."""

    streams: int
    length: int
    reuse_len: int
    mem_len: int
    bi_data: bool
    sep_id: int
    cls_id: int

    @property
    def forward_streams(self) -> int:
        """How many streams read forwards."""
        return self.streams // 2 if self.bi_data else self.streams

    @property
    def pair_length(self) -> int:
        """The tokens of A and B together."""
        return self.length - self.reuse_len - ADDED_TOKENS

    @property
    def least_tokens(self) -> int:
        """The shortest corpus: a row for each stream, and room for a B that is in neither the row nor its memory."""
        text = self.reuse_len + self.pair_length
        return max(self.forward_streams * text, self.mem_len + text + self.pair_length)


@dataclass(frozen=True)
class Streams:
    """All rows of a corpus. Each is made when it is asked for, from the seed, its stream and its step alone."""

    text: Text
    shape: StreamShape
    seed: int

    @property
    def steps(self) -> int:
        """The rows of each stream in an epoch."""
        return math.ceil(len(self.text.ids) / (self.shape.forward_streams * self.shape.reuse_len))

    def start(self, stream: Int[ArrayLike, "*rows"], step: Int[ArrayLike, "*rows"]) -> Int[np.ndarray, "*rows"]:
        """Where in the text a row's first token is."""
        shape, tokens = self.shape, len(self.text.ids)
        is_reversed, lane = np.divmod(stream, shape.forward_streams)
        read = np.asarray(step) * shape.reuse_len
        offset = np.where(is_reversed, self.steps * shape.reuse_len - 1 - read, read)
        return (lane * tokens // shape.forward_streams + offset) % tokens

    def row(self, stream: int, step: int) -> StreamRow:
        """Makes one row. A follows the reused part, and half of the time B follows A; otherwise it is from elsewhere.

        Args:
            stream: The stream's number.
            step: The step within the epoch.

        Returns:
            The row, with no leading axis.
        """
        shape, rng = self.shape, np.random.default_rng([self.seed, stream, step])
        start, is_reversed = self.start(stream, step), stream >= shape.forward_streams

        def read(offset: int, count: int) -> Text:
            ahead = offset + np.arange(count)
            positions = start - ahead if is_reversed else start + ahead
            # Read backwards, the break before a token is the one that followed it.
            breaks = self.text.breaks.take(positions + is_reversed, mode="wrap")
            return Text(self.text.ids.take(positions, mode="wrap"), breaks)

        def best_break(offset: int, count: int) -> int:
            breaks = read(offset, count).breaks
            return offset + int(rng.choice(np.flatnonzero(breaks == breaks.max())))

        end = shape.reuse_len + shape.pair_length
        b_start = a_end = best_break(shape.reuse_len + 1, shape.pair_length - 1)
        if rng.random() < 0.5:
            # Never from this row or its memory, where B would give their targets away.
            last = len(self.text.ids) - shape.mem_len - shape.pair_length
            near = int(rng.integers(end, last + 1))
            b_start = best_break(near, min(shape.pair_length, last + 1 - near))

        first, second = read(0, a_end), read(b_start, end - a_end)
        starts = np.concatenate([first.breaks, [_WORD], second.breaks, [_WORD, _WORD]]) > _WITHIN_WORD
        ids = np.concatenate([first.ids, [shape.sep_id], second.ids, [shape.sep_id, shape.cls_id]], dtype=np.int32)
        segments = np.repeat(np.arange(3, dtype=np.int32), [a_end + 1, end - a_end + 1, 1])
        return StreamRow(ids, segments, starts, np.array(is_reversed), np.array(step > 0))
