"""Which examples each step trains on: a function of the seed and the step, so there is no state to save."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TypeVar

import grain
import numpy as np
from jaxtyping import Int

T = TypeVar("T")


class Order:
    """Each epoch holds every example once, so its last batch may be short."""

    def __init__(self, examples: int, batch_size: int, seed: int | None) -> None:
        """With no seed, the order is the file's."""
        self.examples, self.batch_size = examples, batch_size
        self.steps_per_epoch = -(-examples // batch_size)
        self._seed = seed

    def __getitem__(self, step: int) -> list[int]:
        """The indices of the batch that follows `step` finished steps."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        places = range(self.examples)[batch * self.batch_size :][: self.batch_size]
        return list(places) if self._seed is None else _shuffled(self.examples, self._seed, epoch)[places].tolist()


@functools.lru_cache(maxsize=2)
def _shuffled(examples: int, seed: int, epoch: int) -> Int[np.ndarray, " examples"]:
    """From a standard hash, since a library's shuffle may change, and a resumed run would then repeat examples."""
    draws = hashlib.shake_128(f"{seed} {epoch}".encode()).digest(8 * examples)
    return np.frombuffer(draws, "<u8").argsort(kind="stable")


def in_batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """Slices of `items`, each taken only when it is asked for, since a dataset decodes the examples of a slice."""
    for start in range(0, len(items), size):
        yield items[start : start + size]


@contextmanager
def prefetched(build: Callable[[int], T], steps: range) -> Iterator[Iterator[T]]:
    """`build(step)` for each step, computed ahead on another thread while the devices work."""
    if not steps:
        yield iter(())
        return
    batches = grain.MapDataset.range(steps.start, steps.stop).map(build)
    with closing(iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)))) as iterator:
        yield iterator
