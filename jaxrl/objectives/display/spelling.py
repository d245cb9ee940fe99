"""Token ids as the tokens that are shown."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax

from jaxrl.data.example import Cut, Example
from jaxrl.objectives.display.shown import Kind, Token

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONGEST_CUT = 200
_BYTES_IN_A_CHARACTER = 4
_RUNS = ("image", "sampled", "padding")


T = TypeVar("T")


class Member(NamedTuple):
    """An example of a batch, and the file and line that it came from."""

    example: Example
    place: str
    answer_names: Sequence[str] = ()
    """If they are not the same in all examples."""


def single_rows(rows: T) -> Iterator[T]:
    """Each row of a tree of arrays, as a tree of the same form."""
    leaves, structure = jax.tree.flatten(rows)
    for row in range(len(leaves[0])):
        yield jax.tree.unflatten(structure, [leaf[row : row + 1] for leaf in leaves])


class Speller:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._special = {*tokenizer.all_special_ids, *(id for id in added if added[id].special)}
        # Many tokenizers drop the space that opens a text, so each token is decoded after another.
        self._anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
        self._skipped = len(self._decode([]))

    def tokens(self, ids: Sequence[int], kinds: Sequence[Kind]) -> list[Token]:
        ids = [int(id) for id in ids]
        spelt = zip(kinds, ids, self._texts(ids), strict=True)
        return [Token(kind, id, text, id in self._special) for kind, id, text in spelt]

    def part(self, tokens: Sequence[Token], cuts: Sequence[Cut] = ()) -> list[Token]:
        """`tokens` with what was cut from them put back, and with each run of slots that hold no text as one."""
        whole, shown = list(tokens), []
        for cut in sorted(cuts, key=lambda cut: cut.at, reverse=True):
            whole[cut.at : cut.at] = self._cut(cut.tokens)
        for kind, group in itertools.groupby(whole, lambda token: token.kind):
            run = list(group)
            shown += [Token(kind, count=len(run))] if kind in _RUNS else run
        return shown

    def _cut(self, ids: Sequence[int]) -> list[Token]:
        if len(ids) <= _LONGEST_CUT:
            return self.tokens(ids, ["cut"] * len(ids))
        half = _LONGEST_CUT // 2
        return [*self._cut(ids[:half]), Token("cut", count=len(ids) - 2 * half), *self._cut(ids[-half:])]

    def _texts(self, ids: list[int]) -> list[str]:
        texts: list[str] = []
        while (at := len(texts)) < len(ids):
            readings = (self._text(ids[at : at + count]) for count in range(1, _BYTES_IN_A_CHARACTER + 1))
            whole = ((extra, text) for extra, text in enumerate(readings) if "\ufffd" not in text)
            extra, text = next(whole, (0, self._text(ids[at : at + 1])))
            texts += [text, *[""] * extra]
        return texts

    def _text(self, ids: list[int]) -> str:
        if len(ids) > 1 or ids[0] not in self._special:
            return self._decode(ids)[self._skipped :]
        return str(self._tokenizer.convert_ids_to_tokens(ids[0]))

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode([*self._anchor, *ids], clean_up_tokenization_spaces=False))
