"""Which examples each step trains on: a function of the seed and the step, so there is no state to save."""

import functools
import hashlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from jaxtyping import Int

T = TypeVar("T")

_STEPS_AHEAD = 2


class Order:
    """The examples of each step. Each epoch holds every example once, so its last batch may be short."""

    def __init__(
        self, examples: int, batch_size: int, seed: int | None, groups: Int[np.ndarray, " examples"] | None = None
    ) -> None:
        """Fixes the order of all epochs.

        Args:
            examples: How many there are.
            batch_size: How many a step takes.
            seed: What each epoch's shuffle follows from. With None, the order is the file's.
            groups: Each example's group, numbered from 0. The groups are then shuffled, each as a whole.
        """
        self.examples, self.batch_size = examples, batch_size
        self.steps_per_epoch = math.ceil(examples / batch_size)
        self.seed, self.groups = seed, groups
        self._of_epoch = functools.lru_cache(maxsize=2)(self._shuffle)

    def __getitem__(self, step: int) -> list[int]:
        """The indices of the batch that follows `step` finished steps."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        positions = range(self.examples)[batch * self.batch_size :][: self.batch_size]
        return list(positions) if self.seed is None else self._of_epoch(self.seed, epoch)[positions].tolist()

    def _shuffle(self, seed: int, epoch: int) -> Int[np.ndarray, " examples"]:
        if self.groups is None:
            return _shuffled(self.examples, seed, epoch)
        ranks = _shuffled(int(self.groups.max()) + 1, seed, epoch).argsort()
        return ranks[self.groups].argsort(kind="stable")


@functools.lru_cache(maxsize=2)
def _shuffled(examples: int, seed: int, epoch: int) -> Int[np.ndarray, " examples"]:
    """An epoch's order, from a standard hash.

    A library's shuffle may change with its version, and a resumed run would then repeat examples.
    """
    draws = hashlib.shake_128(f"{seed} {epoch}".encode()).digest(8 * examples)
    return np.frombuffer(draws, "<u8").argsort(kind="stable")


def spare_examples(examples: int, taken: Iterable[int], seed: int, number: int) -> Iterator[int]:
    """Draws endless further examples for a rollout. None comes again, or is one of `taken`, until all have come.

    Args:
        examples: How many there are.
        taken: The indices that the rollout has already.
        seed: The run's seed.
        number: The rollout's number. With the seed it decides the draws, whatever other rollouts have drawn.

    Yields:
        Indices of examples.
    """
    seen = set(taken)
    for draw in itertools.count():
        if len(seen) == examples:
            seen.clear()
        index = int.from_bytes(hashlib.shake_128(f"{seed} spare {number} {draw}".encode()).digest(8)) % examples
        if index not in seen:
            seen.add(index)
            yield index


def in_batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """Slices a sequence lazily, since a dataset decodes the examples of each slice that is taken.

    Args:
        items: A list, or the examples of a dataset.
        size: The length of each slice but the last.

    Returns:
        The slices, in order.
    """
    for start in range(0, len(items), size):
        yield items[start : start + size]


@contextmanager
def prefetched(build: Callable[[int], T], steps: range) -> Iterator[Iterator[T]]:
    """Builds each step's batch ahead of its use, on another thread, while the devices work.

    Args:
        build: Makes the batch of a step. It is called for one step at a time, in order.
        steps: The steps to build.

    Yields:
        An iterator over the batches. An error of `build` is raised when the batch that it spoilt is asked for.
    """
    pool = ThreadPoolExecutor(1, thread_name_prefix="jaxrl-prefetch")

    def batches() -> Iterator[T]:
        pending = deque(pool.submit(build, step) for step in steps[:_STEPS_AHEAD])
        for step in steps[_STEPS_AHEAD:]:
            pending.append(pool.submit(build, step))
            yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    try:
        yield batches()
    finally:
        # A run that is being preempted must save its steps, and not wait for a batch that it will never use.
        pool.shutdown(wait=False, cancel_futures=True)
