"""An example on its way: the texts that it needs, and their tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxrl.data.example import Example
from jaxrl.data.templates import Span


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    encoding: Any
    """The tokenizer's own account. It lacks a BOS that was put before it."""

    @cached_property
    def spans(self) -> list[Span]:
        offsets = self.encoding.offsets
        return [(0, 0)] * (len(self.ids) - len(offsets)) + offsets

    def overlapping(self, spans: list[Span]) -> Bool[np.ndarray, " tokens"]:
        """The tokens that have a character in one of `spans`."""
        return np.array(
            [any(start < high and low < max(end, start + 1) for low, high in spans) for start, end in self.spans], bool
        )

    def inside(self, spans: list[Span]) -> Bool[np.ndarray, " tokens"]:
        """The tokens that have all their characters in one of `spans`."""
        return np.array([any(low <= start and end <= high for low, high in spans) for start, end in self.spans], bool)


class Draft(NamedTuple):
    """An example that waits for its texts to be tokenised, which is done for many records at once."""

    texts: Sequence[str]
    finish: Callable[[Sequence[Tokens]], Example]

    def then(self, change: Callable[[Example], Example]) -> "Draft":
        return Draft(self.texts, lambda tokens: change(self.finish(tokens)))
