"""How long the examples are before any cut, and the limits that would suit them."""

from typing import Any

import numpy as np
from jaxtyping import Int

from jaxrl.data.batching.packing import round_up
from jaxrl.data.config import DataConfig
from jaxrl.data.example import Example
from jaxrl.data.store.dataset import Dataset
from jaxrl.objectives.base import Objective
from jaxrl.objectives.display.masks import evenly
from jaxrl.objectives.display.shown import Histogram, Limit
from jaxrl.objectives.formats.encoder_decoder import EncoderDecoderObjective
from jaxrl.objectives.grpo.objective import GRPO

_BINS = 32
_MULTIPLE = 16
# A limit this much above the 99th percentile is worth having if it cuts nothing.
_SLACK = 1.25

Lengths = Int[np.ndarray, " examples"]


class Measured:
    """The lengths of up to `most` examples, taken evenly from the dataset."""

    def __init__(self, objective: Objective[Any], data: DataConfig, dataset: Dataset, most: int) -> None:
        """`data` has the limits as the user wrote them."""
        self._objective, self._data = objective, data
        indices = evenly(len(dataset.examples), most)
        table = np.array([(len(x), *self._uncut(x)) for x in map(dataset.examples.__getitem__, indices.tolist())])
        self.largest = int(indices[table[:, 0].argmax()])
        """The example that keeps the most tokens."""
        self._prompts, self._answers = table[:, 1], table[:, 2:]

    def histograms(self) -> list[Histogram]:
        objective, prompts, positions = self._objective, self._prompts, self._objective.model.spec.max_positions
        if objective.record_kind == "text":
            return [_histogram("line", prompts)]
        if isinstance(objective, GRPO):
            room = positions - objective.config.max_completion_length
            return [self._limited("prompt", prompts, "max_prompt_length", room)]
        longest = self._answers.max(1)
        names = ["chosen", "rejected"] if objective.record_kind == "preference" else ["answer"]
        if isinstance(objective, EncoderDecoderObjective):
            return [
                self._limited("source", prompts, "max_source_length", positions),
                self._limited("longer answer" if names[1:] else "target", longest, "max_target_length", positions),
            ]
        key = "max_prompt_length" if self._data.max_prompt_length else None
        prompt = self._limited("prompt", prompts, key, positions - 1) if key else _histogram("prompt", prompts)
        # The config refuses a max_length that the prompt's own limit would fill.
        least = prompt.suggested.value + 1 if prompt.suggested else 1
        name = "prompt + longer answer" if names[1:] else "prompt + answer"
        whole = self._limited(name, prompts + longest, "max_length", positions, least)
        return [whole, prompt, *map(_histogram, names, self._answers.T)]

    def _uncut(self, example: Example) -> list[int]:
        """Each part's tokens as the limits count them."""
        parts = [example.prompt, *example.answers]
        lengths = [len(part) for part in parts]
        for cut in example.cuts:
            lengths[cut.part] += len(cut.tokens)
        if images := self._objective.images:
            ends = np.cumsum([(part == images.spec.image_token).sum() for part in parts])
            starts = np.cumsum([0, *(len(images.image_tokens(picture).sources) for picture in example.images)])
            for picture, part in zip(example.images, np.searchsorted(ends, starts, side="right"), strict=False):
                whole = 1 if self._data.image_length_mode == "text_only" else images.tiled(picture, 0).tokens
                lengths[part] += whole - picture.tokens
        return lengths

    def _limited(self, name: str, lengths: Lengths, key: str, most: int, least: int = 1) -> Histogram:
        usual, longest = _percentile(lengths, 99), int(lengths.max())
        value = getattr(self._data, key)
        needed, enough = (round_up(max(x, least), _MULTIPLE) for x in (usual, longest))
        # It never cuts more than the config's own limit does.
        suggested = min(enough if longest <= _SLACK * usual else max(needed, value), enough, most)
        limits = (Limit(f"data.{key}", x, int((lengths > x).sum())) for x in (value, suggested))
        return _histogram(name, lengths, *limits)


def _histogram(name: str, lengths: Lengths, limit: Limit | None = None, suggested: Limit | None = None) -> Histogram:
    """The last bin also takes a far tail, which would otherwise squeeze all the rest into the first."""
    usual, longest = _percentile(lengths, 99), int(lengths.max())
    end = min(longest, 2 * usual)
    width = 1 << (-(-end // _BINS) - 1).bit_length()
    counts = np.bincount((np.minimum(lengths, end) - 1) // width).tolist()
    return Histogram(name, len(lengths), _percentile(lengths, 50), usual, longest, width, counts, limit, suggested)


def _percentile(lengths: Lengths, percent: int) -> int:
    """The least length that this share of all do not exceed."""
    return int(np.percentile(lengths, percent, method="inverted_cdf"))
