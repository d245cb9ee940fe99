"""A corpus as streams of XLNet's rows, `[reuse, A, SEP, B, SEP, CLS]`, each of which goes on from step to step.

The corpus is read as a ring. The streams start at even distances around it and move on by `reuse_len` tokens a step,
so an epoch puts every token into a reused part, and the text in a stream's memory is the text just before its row.
"""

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
    input_ids: Int[np.ndarray, "*rows length"]
    segment_ids: Int[np.ndarray, "*rows length"]
    word_starts: Bool[np.ndarray, "*rows length"]
    """In the row's own direction: in a reversed row, a word starts with its last piece."""
    is_reversed: Bool[np.ndarray, "*rows"]
    has_past: Bool[np.ndarray, "*rows"]
    """False in a stream's first row of an epoch, where its memory is emptied."""


def word_start_table(tokenizer: "PreTrainedTokenizerBase") -> Bool[np.ndarray, " vocab"]:
    """Which tokens begin a word. Tokenizers mark that in different ways, but all decode a space before it."""
    anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
    pairs = [anchor, *([*anchor, token] for token in range(len(tokenizer)))]
    alone, *joined = tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
    return np.array([not _CONTINUES.match(text, len(alone)) for text in joined])


def join_lines(lines: Sequence[Ids], starts_word: Bool[np.ndarray, " vocab"]) -> Text:
    ids = np.concatenate(lines, dtype=np.int32)
    breaks = np.where(starts_word[ids], np.int8(_WORD), np.int8(_WITHIN_WORD))
    breaks[np.cumsum([0, *map(len, lines[:-1])])] = _LINE
    return Text(ids, breaks)


@dataclass(frozen=True)
class StreamShape:
    """With `bi_data`, the second half of the streams read backwards what the first half read."""

    streams: int
    length: int
    reuse_len: int
    mem_len: int
    bi_data: bool
    sep_id: int
    cls_id: int

    @property
    def forward_streams(self) -> int:
        return self.streams // 2 if self.bi_data else self.streams

    @property
    def pair_length(self) -> int:
        """The tokens of A and B together."""
        return self.length - self.reuse_len - ADDED_TOKENS

    @property
    def least_tokens(self) -> int:
        """A row of its own for each stream, and room for a B that is in neither the row nor its memory."""
        text = self.reuse_len + self.pair_length
        return max(self.forward_streams * text, self.mem_len + text + self.pair_length)


@dataclass(frozen=True)
class Streams:
    """A row is made when it is asked for, from the seed and its place alone."""

    text: Text
    layout: StreamShape
    seed: int

    @property
    def steps(self) -> int:
        """The rows of each stream in an epoch."""
        return -(-len(self.text.ids) // (self.layout.forward_streams * self.layout.reuse_len))

    def start(self, stream: Int[ArrayLike, "*rows"], step: Int[ArrayLike, "*rows"]) -> Int[np.ndarray, "*rows"]:
        """Where in the text a row's first token is."""
        layout, tokens = self.layout, len(self.text.ids)
        is_reversed, lane = np.divmod(stream, layout.forward_streams)
        read = np.asarray(step) * layout.reuse_len
        offset = np.where(is_reversed, self.steps * layout.reuse_len - 1 - read, read)
        return (lane * tokens // layout.forward_streams + offset) % tokens

    def row(self, stream: int, step: int) -> StreamRow:
        """A follows the reused part. Half of the time B follows A, and otherwise it comes from elsewhere."""
        layout, rng = self.layout, np.random.default_rng([self.seed, stream, step])
        start, is_reversed = self.start(stream, step), stream >= layout.forward_streams

        def read(offset: int, count: int) -> Text:
            ahead = offset + np.arange(count)
            places = start - ahead if is_reversed else start + ahead
            # Read backwards, the break before a token is the one that followed it.
            breaks = self.text.breaks.take(places + is_reversed, mode="wrap")
            return Text(self.text.ids.take(places, mode="wrap"), breaks)

        def best_break(offset: int, count: int) -> int:
            breaks = read(offset, count).breaks
            return offset + int(rng.choice(np.flatnonzero(breaks == breaks.max())))

        end = layout.reuse_len + layout.pair_length
        b_start = a_end = best_break(layout.reuse_len + 1, layout.pair_length - 1)
        if rng.random() < 0.5:
            # Never from this row or its memory, where B would give their targets away.
            last = len(self.text.ids) - layout.mem_len - layout.pair_length
            near = int(rng.integers(end, last + 1))
            b_start = best_break(near, min(layout.pair_length, last + 1 - near))

        first, second = read(0, a_end), read(b_start, end - a_end)
        starts = np.concatenate([first.breaks, [_WORD], second.breaks, [_WORD, _WORD]]) > _WITHIN_WORD
        ids = np.concatenate([first.ids, [layout.sep_id], second.ids, [layout.sep_id, layout.cls_id]], dtype=np.int32)
        segments = np.repeat(np.arange(3, dtype=np.int32), [a_end + 1, end - a_end + 1, 1])
        return StreamRow(ids, segments, starts, np.array(is_reversed), np.array(step > 0))
