"""Dynamic sampling: replacing the groups whose rewards are all equal (Yu et al. 2025, arXiv:2503.14476)."""

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Int

Varied = Bool[np.ndarray, " prompts"]
"""Whether each group's rewards differ."""


def choose_groups(first: Varied, draw: Callable[[int], Varied], max_rounds: int) -> Int[np.ndarray, " prompts"]:
    """For each place of the `first` round, the group that is trained on, numbered through all rounds.

    `draw` samples that many further groups. A place that the last round leaves unfilled keeps its own group.

    >>> choose_groups(np.array([True, False, True]), lambda count: np.arange(count) == 1, 2).tolist()
    [0, 4, 2]
    """
    chosen, unfilled = np.arange(len(first)), np.flatnonzero(~first)
    drawn, varied = len(first), int(first.sum())
    for _ in range(max_rounds - 1):
        if not unfilled.size:
            break
        # As many as would fill the rest at the rate so far, since a small round takes nearly as long as a full one.
        count = min(math.ceil(unfilled.size * drawn / varied), len(first)) if varied else len(first)
        found = drawn + np.flatnonzero(draw(count))
        chosen[unfilled[: found.size]] = found[: unfilled.size]
        unfilled = unfilled[found.size :]
        drawn += count
        varied += found.size
    return chosen
