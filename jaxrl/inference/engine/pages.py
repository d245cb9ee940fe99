"""The host's account of the KV cache: which pages are free, and which hold each run of tokens."""

import numpy as np
from jaxtyping import Int

from jaxrl.inference.engine.cache import NO_PAGE
from jaxrl.inference.engine.shape import RECURRENT, EngineShape

FreePages = list[list[int]]
"""A replica's free pages, for each kind of layer."""


class PageTable:
    """The pages of a prompt or of a completion. A layer with a window holds only those that it can still see."""

    def __init__(self, shape: EngineShape, free: FreePages, longest: int) -> None:
        self._shape, self._free = shape, free
        self.pages: Int[np.ndarray, "kinds pages"] = np.full(
            (len(shape.windows), shape.pages_of(longest)), NO_PAGE, np.int32
        )
        self._held = [range(0)] * len(shape.windows)

    @property
    def counts(self) -> Int[np.ndarray, " kinds"]:
        return np.array([len(held) for held in self._held])

    def reserve(self, start: int, stop: int) -> bool:
        """Holds the pages that the tokens from `start` to `stop` read and write, if enough are free."""
        wanted = [self._needed(window, start, stop) for window in self._shape.windows]
        if wanted == self._held:
            return True
        if any(len(new) - len(old) > len(free) for new, old, free in zip(wanted, self._held, self._free, strict=True)):
            return False
        self._hold(wanted)
        return True

    def release(self) -> None:
        self._hold([range(0)] * len(self._held))

    def _needed(self, window: int | None, start: int, stop: int) -> range:
        last = self._shape.pages_of(stop)
        if window == RECURRENT:
            return range(min(last, 1))
        first = max(start - window + 1, 0) // self._shape.page if window else 0
        return range(min(first, last), last)

    def _hold(self, wanted: list[range]) -> None:
        for pages, free, old, new in zip(self.pages, self._free, self._held, wanted, strict=True):
            for number in _without(old, new):
                free.append(int(pages[number]))
                pages[number] = NO_PAGE
            for number in _without(new, old):
                pages[number] = free.pop()
        self._held = wanted


def _without(numbers: range, others: range) -> list[int]:
    below = range(numbers.start, min(numbers.stop, others.start))
    return [*below, *range(max(numbers.start, others.stop), numbers.stop)]
