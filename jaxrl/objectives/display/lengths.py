"""How long the examples are before any cut, and the limits that would suit them."""

import math

import numpy as np
from jaxtyping import Int

from jaxrl.data.batching.packing import round_up
from jaxrl.data.example import Example
from jaxrl.data.store.dataset import Dataset
from jaxrl.models.base import Model, Spec
from jaxrl.objectives.display.masks import evenly
from jaxrl.objectives.display.shown import Histogram, Limit
from jaxrl.objectives.setup import Setup

_BINS = 32
_MULTIPLE = 16
# A limit this much above the 99th percentile is worth having if it cuts nothing.
_SLACK = 1.25

Counts = Int[np.ndarray, " examples"]


class Lengths:
    """The lengths of up to `most` examples, taken evenly from the dataset."""

    def __init__(self, setup: Setup[Model[Spec]], dataset: Dataset, most: int) -> None:
        self._images, self._data = setup.images, setup.data
        indices = evenly(len(dataset.examples), most)
        table = np.array([(len(x), *self._uncut(x)) for x in map(dataset.examples.__getitem__, indices.tolist())])
        self.largest = int(indices[table[:, 0].argmax()])
        """The example that keeps the most tokens."""
        self.prompts: Counts = table[:, 1]
        self.answers: Int[np.ndarray, "examples answers"] = table[:, 2:]

    def _uncut(self, example: Example) -> list[int]:
        """Each part's tokens as the limits count them."""
        parts = [example.prompt, *example.answers]
        lengths = [len(part) for part in parts]
        for cut in example.cuts:
            lengths[cut.part] += len(cut.tokens)
        if images := self._images:
            ends = np.cumsum([(part == images.spec.image_token).sum() for part in parts])
            starts = np.cumsum([0, *(len(images.image_tokens(image).sources) for image in example.images)])
            for image, part in zip(example.images, np.searchsorted(ends, starts, side="right"), strict=False):
                whole = 1 if self._data.image_length_mode == "text_only" else images.tiled(image, 0).tokens
                lengths[part] += whole - image.tokens
        return lengths

    def against_limit(self, name: str, lengths: Counts, key: str, most: int, least: int = 1) -> Histogram:
        """A histogram with the limit `data.KEY`, and a value for it from `least` to `most` that suits `lengths`."""
        usual, longest = _percentile(lengths, 99), int(lengths.max())
        value = getattr(self._data, key)
        needed, enough = (round_up(max(x, least), _MULTIPLE) for x in (usual, longest))
        # It never cuts more than the config's own limit does.
        suggested = min(enough if longest <= _SLACK * usual else max(needed, value), enough, most)
        limits = (Limit(f"data.{key}", x, int((lengths > x).sum())) for x in (value, suggested))
        return histogram(name, lengths, *limits)


def histogram(name: str, lengths: Counts, limit: Limit | None = None, suggested: Limit | None = None) -> Histogram:
    """Counts `lengths` in bins. The last also takes a far tail, which would squeeze the rest into the first."""
    usual, longest = _percentile(lengths, 99), int(lengths.max())
    end = min(longest, 2 * usual)
    width = 1 << (math.ceil(end / _BINS) - 1).bit_length()
    counts = np.bincount((np.minimum(lengths, end) - 1) // width).tolist()
    return Histogram(name, len(lengths), _percentile(lengths, 50), usual, longest, width, counts, limit, suggested)


def _percentile(lengths: Counts, percent: int) -> int:
    """The least length that this share of all do not exceed."""
    return int(np.percentile(lengths, percent, method="inverted_cdf"))
