"""Rows with room for completions that are yet to be sampled."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from jaxrl.data.example import Example
from jaxrl.data.records.record import Content, Record
from jaxrl.errors import UserError
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.display.lengths import Lengths
from jaxrl.objectives.display.shown import Histogram
from jaxrl.objectives.formats.decoder import PackedFormat
from jaxrl.objectives.setup import Setup


class SampledFormat(PackedFormat):
    """The dataset's examples are prompts. What is collated are prompts with completions, as `stand_ins` makes them."""

    scored_kind = "sampled"
    # Completions end early, and groups whose rewards are equal are skipped.
    used_shares = (1.0, 0.75, 0.5, 0.25)
    has_turns = has_environment = False
    tool_image_length = 0
    """The most tokens of an image from a tool or an environment; 0 if there can be none."""

    def __init__(self, setup: Setup[LanguageModel], max_completion_length: int, group_size: int) -> None:
        super().__init__(setup)
        self._completion, self._group_size = max_completion_length, group_size

    @property
    def encoding_key(self) -> str:
        return repr([self._completion, self._group_size])

    @property
    def widest_row(self) -> int:
        # Under tight limits, twice the longest sequence would make most groups spill.
        return self.data.row_length or max(2 * self.setup.max_length, 1280)

    @property
    def length_keys(self) -> list[str]:
        return ["objective.max_completion_length", "data.max_prompt_length", "data.row_length"]

    def tool_tiles(self, tokens: int) -> int:
        """The most tiles that images from tools or an environment may have in so many tokens."""
        return 0

    def slots(self, example: Example) -> int:
        """Room for the whole group if a row can be that wide, and for one completion at least."""
        prompt = self._room_for_prompt(example)
        whole_group = prompt + self._group_size * self._completion
        return max(prompt + self._completion, min(whole_group, self.widest_row_for(prompt)))

    def checked(self, example: Example, record: Record) -> Example:
        if (length := self._room_for_prompt(example) + self._completion) > self.model.spec.max_positions:
            raise UserError(
                f"{record.place} and a completion take {length} tokens, but the model has "
                f"{self.model.spec.max_positions} positions. Lower objective.max_completion_length or data.max_length."
            )
        return super().checked(example, record)

    def largest_example(self, row_length: int) -> Example:
        prompt = min(self.setup.max_prompt_length or 1, max(row_length - self._completion, 1))
        if prompt + self._completion > row_length:
            raise UserError("data.row_length cannot hold a completion. Raise it, or leave it out.")
        return self.stand_ins(Example(np.zeros(prompt, np.int32)), row_length)[0]

    def histograms(self, lengths: Lengths) -> list[Histogram]:
        room = self.model.spec.max_positions - self._completion
        return [lengths.against_limit("prompt", lengths.prompts, "max_prompt_length", room)]

    def _room_for_prompt(self, example: Example) -> int:
        """An environment may add to a prompt, up to the limit."""
        return max(len(example.prompt), (self.setup.max_prompt_length or 0) if self.has_environment else 0)


def read_prompt(record: Record) -> Content:
    """The record's prompt, if it leaves the assistant's turn to be sampled."""
    prompt = record.content("prompt")
    if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        raise record.error("prompt", "it ends with the assistant's turn, which is to be sampled. Remove that turn.")
    return prompt


def by_prompt(prompts: Sequence[Example], members: Iterable[int]) -> list[tuple[Example, list[int]]]:
    """Each distinct prompt of those `members` of a group, with the members that have it."""
    found: dict[Hashable, tuple[Example, list[int]]] = {}
    for member in members:
        prompt = prompts[member]
        found.setdefault((prompt.prompt.tobytes(), prompt.images), (prompt, []))[1].append(member)
    return list(found.values())
