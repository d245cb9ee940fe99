"""A reward model's rows: a prompt once, and then both answers, each with the one token at which it is scored."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jaxrl.data.example import Example
from jaxrl.data.records.columns import MARGIN
from jaxrl.objectives.formats.base import Layout
from jaxrl.objectives.formats.decoder import DecoderFormat
from jaxrl.objectives.formats.pairs import SharedPromptFormat


class RewardFormat(SharedPromptFormat):
    is_shifted = False

    @property
    def encoding_key(self) -> str:
        return repr(self.setup.pretrained.pad_id)

    def largest_example(self, row_length: int) -> Example:
        return with_margin(super().largest_example(row_length), 0.0)

    def layouts(self, examples: Iterable[Example]) -> list[Layout]:
        """DPO's concatenated layout is not among them."""
        return DecoderFormat.layouts(self, examples)


def with_margin(example: Example, margin: float) -> Example:
    return replace(example, extras={MARGIN: np.array(margin, np.float32)})
