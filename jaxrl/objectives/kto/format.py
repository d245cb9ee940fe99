"""KTO's rows. In each of its three passes, the answers to one prompt follow one copy of it.

| pass | model | answers |
| --- | --- | --- |
| `MISMATCHED_LOGPS` | the policy | the mismatched ones |
| `REFERENCE_LOGPS` | the reference | the examples' own, and the mismatched ones |
| the loss | the policy, with gradients | the examples' own |
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Array, Shaped

from jaxrl.collate.rows import Packed, sum_by_answer
from jaxrl.data.batching.packing import MicrobatchShape, stack_extras
from jaxrl.data.example import Example
from jaxrl.data.store.dataset import Dataset, PerExample
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.batches import BatchStats, Microbatch
from jaxrl.objectives.display.shown import Row
from jaxrl.objectives.display.spelling import Member
from jaxrl.objectives.formats.base import blank_example
from jaxrl.objectives.formats.decoder import PackedFormat
from jaxrl.objectives.kto.sequences import LABEL, joined, partners, second_halves, sharing_prompts, with_answer_of
from jaxrl.objectives.setup import Setup

MISMATCHED_LOGPS, REFERENCE_LOGPS = "mismatched_logps", "reference_logps"
HAS_PARTNER = "has_partner"
OWN, MISMATCHED = 0, 1
"""The columns of a batch's scores."""

_CELL = "cell"
Cell = tuple[int, int]
"""Where a sequence's score goes: its example's number in the batch, and its column."""


class UnpairedFormat(PackedFormat):
    """An example is a prompt, one answer and its label."""

    def __init__(self, setup: Setup[LanguageModel], estimates_kl: bool) -> None:
        super().__init__(setup)
        self._estimates_kl = estimates_kl

    def arrange(self, dataset: Dataset) -> Dataset:
        """The widths are chosen from the sizes, so a pair that fits a row counts as one, at its first half."""
        second = np.flatnonzero(second_halves(dataset))
        sizes = dataset.sizes.copy()
        together = sizes[second - 1] + sizes[second] - dataset.prompt_lengths[second]
        fits = together <= self.widest_row
        sizes[second[fits] - 1], sizes[second[fits]] = together[fits], 0
        return replace(dataset, sizes=sizes)

    def shuffled_together(self, dataset: Dataset) -> PerExample:
        return np.cumsum(~second_halves(dataset)) - 1

    def most_slots(self, dataset: Dataset) -> PerExample:
        if not self._estimates_kl:
            return dataset.sizes
        longest_answer = (dataset.lengths - dataset.prompt_lengths).max()
        return np.maximum(dataset.sizes, np.minimum(dataset.prompt_lengths + longest_answer, self._max_length))

    def tiles_per_row(self, dataset: Dataset | None, row_length: int) -> int:
        if dataset is not None and self._estimates_kl:
            # With a shorter answer than their own, more prompts fit a row.
            shortest_answer = (dataset.lengths - dataset.prompt_lengths).min()
            lengths = np.minimum(dataset.prompt_lengths + shortest_answer, dataset.lengths)
            dataset = replace(dataset, lengths=lengths)
        return super().tiles_per_row(dataset, row_length)

    def largest_example(self, row_length: int) -> Example:
        example = blank_example(1, min(self.setup.max_length, row_length) - 1)
        return replace(example, extras={LABEL: np.array(True)})

    def collate(
        self, examples: Sequence[Example], shape: MicrobatchShape
    ) -> tuple[list[Microbatch[Packed]], BatchStats]:
        shared = stack_extras(examples, self.setup.batch_size)
        if self._estimates_kl:
            shared[HAS_PARTNER] = np.isin(np.arange(self.setup.batch_size), list(partners(examples)))
        microbatches, stats = self._lay_out(_own(examples), shape)
        return [Microbatch(rows, shared) for rows in microbatches], stats

    def collate_passes(
        self, examples: Sequence[Example], shape: MicrobatchShape
    ) -> tuple[dict[str, list[Packed]], BatchStats]:
        if not self._estimates_kl:
            return {}, BatchStats()
        mismatched = {
            (number, MISMATCHED): with_answer_of(examples[number], examples[other], self._room(examples[number]))
            for number, other in partners(examples).items()
        }
        for_policy, of_policy = self._lay_out(mismatched, shape)
        for_reference, of_reference = self._lay_out(_own(examples) | mismatched, shape)
        both = of_policy.plus(of_reference)
        # The reference's pass over the examples' own answers is counted as that of any model that is held.
        counted = self._stats(_joined_by_prompt(_own(examples), shape.length), slots=0).forward_flops
        flops = both.forward_flops + both.frozen_flops - counted
        stats = BatchStats(used_slots=both.used_slots, slots=both.slots, frozen_flops=flops)
        return {MISMATCHED_LOGPS: for_policy, REFERENCE_LOGPS: for_reference}, stats

    def sums(self, values: Shaped[Array, "rows length"], rows: Packed) -> Shaped[Array, "batch 2"]:
        """Adds up `values` over each answer's scored tokens. What lies in other rows is 0."""
        assert rows.extras
        cells = rows._replace(example=rows.extras[_CELL][..., 0], answer=rows.extras[_CELL][..., 1])
        return sum_by_answer(values, cells, self.setup.batch_size, 2)

    @property
    def _max_length(self) -> int:
        return min(self.setup.max_length, self.model.spec.max_positions)

    def _room(self, example: Example) -> int:
        """How long an answer to this prompt may be. Under `text_only`, several images take one past the limit."""
        return max(self._max_length - len(example.prompt), len(example.trained))

    def _lay_out(self, sequences: Mapping[Cell, Example], shape: MicrobatchShape) -> tuple[list[Packed], BatchStats]:
        examples = _joined_by_prompt(sequences, shape.length)
        parts = shape.lay_out([len(example) for example in examples], self.packs) if examples else []
        microbatches = [self._fill(examples, rows, width, shape.tiles) for width, rows in parts]
        return microbatches, self._stats(examples, slots=shape.rows * sum(width for width, _ in parts))

    def _show(self, members: Sequence[Member], shape: MicrobatchShape, count: int) -> Iterator[list[Row]]:
        shown = []
        for group in sharing_prompts([member.example for member in members], shape.length):
            examples, places, _ = zip(*(members[number] for number in group), strict=True)
            names = ["good" if example.extras[LABEL] else "bad" for example in examples]
            shown.append(Member(joined(examples), ", ".join(dict.fromkeys(places)), names))
        microbatches, _ = self._lay_out(_own([member.example for member in members]), shape)
        return self._read_back(microbatches, shown)


def _own(examples: Sequence[Example]) -> dict[Cell, Example]:
    return {(number, OWN): example for number, example in enumerate(examples)}


def _joined_by_prompt(sequences: Mapping[Cell, Example], row_length: int) -> list[Example]:
    """Examples of several answers, in which each token of an answer knows its cell."""
    cells, examples = list(sequences), []
    for group in sharing_prompts(list(sequences.values()), row_length):
        own = [cells[number] for number in group]
        example = joined([sequences[cell] for cell in own])
        lengths = [len(part) for part in (example.prompt, *example.answers)]
        by_token = np.repeat(np.array([own[0], *own], np.int32), lengths, axis=0)
        examples.append(replace(example, token_extras={_CELL: by_token}))
    return examples
