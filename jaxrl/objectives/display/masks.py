"""Attention masks as small pictures."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Int

from jaxrl.objectives.display.shown import HIDDEN, Kind, Mask

_MOST_LINES = 256

Sees = Callable[[Int[np.ndarray, "queries 1"], Int[np.ndarray, " keys"]], Bool[np.ndarray, "queries keys"]]


def draw_mask(caption: str, kinds: Sequence[Kind], sees: Sees) -> Mask:
    """The mask over slots of these kinds. `sees` is asked only for what is drawn, so a long row costs no more."""
    slots = evenly(len(kinds), _MOST_LINES)
    letters = np.array([kinds[slot][0] for slot in slots])
    cells = np.where(sees(slots[:, None], slots), letters[:, None], HIDDEN)
    return Mask(caption, len(kinds), ["".join(line) for line in cells])


def evenly(count: int, most: int) -> Int[np.ndarray, " chosen"]:
    """Up to `most` of the numbers below `count`, at even distances."""
    return np.arange(chosen := min(count, most)) * count // max(chosen, 1)
