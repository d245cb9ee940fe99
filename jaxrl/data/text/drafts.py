"""An example on its way: the texts that it needs, and their tokens."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from tokenizers import Encoding

from jaxrl.data.example import Example
from jaxrl.data.text.dialects import Span


@dataclass(frozen=True)
class Tokens:
    """A tokenised text."""

    ids: list[int]
    encoding: Encoding | None
    """The tokenizer's offsets, if it gives any. They lack a BOS that was put before the text."""

    @cached_property
    def spans(self) -> Int[np.ndarray, "tokens 2"]:
        """Where each token's characters start and end."""
        assert self.encoding is not None
        offsets = np.fromiter(chain.from_iterable(self.encoding.offsets), np.int64).reshape(-1, 2)
        return np.concatenate([np.zeros((len(self.ids) - len(offsets), 2), np.int64), offsets])

    def overlapping(self, spans: list[Span]) -> Bool[np.ndarray, " tokens"]:
        """The tokens that have a character in one of `spans`."""
        starts, ends = self.spans.T
        ends = np.maximum(ends, starts + 1)
        found = np.zeros(len(self.ids), bool)
        for low, high in spans:
            found |= (starts < high) & (low < ends)
        return found

    def inside(self, span: Span) -> Bool[np.ndarray, " tokens"]:
        """The tokens that have all their characters in `span`."""
        starts, ends = self.spans.T
        return (span[0] <= starts) & (ends <= span[1])


class Draft(NamedTuple):
    """An example that waits for its texts to be tokenised, which is done for many records at once."""

    texts: Sequence[str]
    finish: Callable[[Sequence[Tokens]], Example]
    split: Callable[[Example], Iterable[Example]] | None = None
    """Makes several examples of a long one."""

    def then(self, change: Callable[[Example], Example]) -> "Draft":
        """The draft whose finished example goes through `change`."""
        return Draft(self.texts, lambda tokens: change(self.finish(tokens)), self.split)
