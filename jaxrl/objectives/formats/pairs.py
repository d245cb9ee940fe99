"""A decoder's two layouts of a chosen and a rejected answer."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from jaxrl.collate.pairs import concatenated_inputs
from jaxrl.collate.rows import PADDING, PROMPT, ImageInputs, Packed
from jaxrl.data.batching.packing import MicrobatchShape, RowMembers, fill_rows, stack_extras
from jaxrl.data.example import Example
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.batches import BatchStats, Microbatch, R
from jaxrl.objectives.formats.base import Layout, blank_example
from jaxrl.objectives.formats.decoder import DecoderFormat, PackedFormat
from jaxrl.objectives.setup import Setup
from jaxrl.ops.masking import IGNORE

PAIR = ("chosen", "rejected")


class PairFormat(DecoderFormat[R]):
    answer_names = PAIR

    def __init__(self, setup: Setup[LanguageModel], scores_prompt: bool) -> None:
        super().__init__(setup)
        self._scores_prompt = scores_prompt

    def layouts(self, examples: Iterable[Example]) -> list[Layout]:
        return [
            Layout("shared prompt, packed", {"objective.layout": "shared_prompt", "data.packing": True}),
            Layout("shared prompt, a pair to a row", {"objective.layout": "shared_prompt", "data.packing": False}),
            Layout("concatenated", {"objective.layout": "concatenated", "data.row_length": None}),
        ]

    def _prompt_targets(self, packed: Packed) -> Bool[Array, "rows length"]:
        """The prompts' tokens, without their images' placeholders, which the model never predicts."""
        return (packed.answer == PROMPT) & ~jnp.isin(packed.tokens, jnp.array(self.model.never_sampled, int))


class SharedPromptFormat(PairFormat[Packed], PackedFormat):
    """Both answers follow one copy of the prompt."""

    def packed(self, rows: Packed) -> Packed:
        return rows._replace(trained=rows.trained | self._prompt_targets(rows)) if self._scores_prompt else rows

    def largest_example(self, row_length: int) -> Example:
        longest = min(self.setup.max_length, row_length - 1)
        answer = min(longest - 1, row_length - longest)
        return blank_example(longest - answer, answer, answer)


class PairRows(NamedTuple):
    batch: dict[str, ArrayLike]
    """What `concatenated_inputs` takes, with one pair a row, and as `pair` its number in the batch."""
    image_inputs: ImageInputs | None
    """Each pair's images, once."""


class ConcatenatedFormat(PairFormat[PairRows]):
    """TRL's layout: each answer has a row of its own, with its own copy of the prompt."""

    @property
    def packs(self) -> bool:
        return False

    @property
    def fixed_row_length(self) -> int:
        return self.setup.max_length

    def slots(self, example: Example) -> int:
        return self.positions(example)

    def largest_example(self, row_length: int) -> Example:
        longest = min(self.setup.max_length, row_length)
        return blank_example(longest - longest // 2, longest // 2, longest // 2)

    def collate(
        self, examples: Sequence[Example], shape: MicrobatchShape
    ) -> tuple[list[Microbatch[PairRows]], BatchStats]:
        sequences, shared = _split_pairs(examples), stack_extras(examples, self.setup.batch_size)
        parts = shape.deal([[number] for number in range(len(examples))])
        microbatches = [Microbatch(self._pair_rows(sequences, part, shape), shared) for part in parts]
        return microbatches, self._stats(sequences, slots=2 * len(parts) * shape.rows * shape.length)

    def packed(self, rows: PairRows) -> Packed:
        """All the chosen rows, and then all the rejected ones."""
        stacked, images = concatenated_inputs(jax.tree.map(jnp.asarray, rows.batch)), rows.image_inputs
        trained = stacked["concatenated_labels"] != IGNORE
        side = jnp.arange(2).repeat(len(trained) // 2)
        is_real = stacked["concatenated_attention_mask"] > 0
        # An answer goes on over the unscored turns inside it, such as a tool's result.
        in_answer = is_real & (trained.cumsum(axis=1) > 0)
        packed = Packed(
            tokens=stacked["concatenated_input_ids"],
            example=jnp.where(is_real, stacked["pair"][:, None], PADDING),
            answer=jnp.where(in_answer, side[:, None], PROMPT),
            trained=trained,
            image_inputs=images._replace(sources=jnp.concatenate([images.sources] * 2)) if images else None,
        )
        if not self._scores_prompt:
            return packed
        # Each prompt counts once, in its chosen row.
        return packed._replace(trained=trained | (self._prompt_targets(packed) & (side == 0)[:, None]))

    def _pair_rows(self, sequences: Sequence[Example], rows: list[RowMembers], shape: MicrobatchShape) -> PairRows:
        batch: dict[str, ArrayLike] = {"pair": np.array([row[0] if row else PADDING for row in rows], np.int32)}
        chosen = self._fill(sequences[::2], rows, shape.length, shape.tiles)
        rejected = fill_rows(sequences[1::2], rows, shape.length)
        for name, side in zip(PAIR, (chosen, rejected), strict=True):
            batch[f"{name}_input_ids"] = np.asarray(side.tokens)
            batch[f"{name}_attention_mask"] = np.asarray(side.example != PADDING)
            batch[f"{name}_labels"] = np.where(side.trained, side.tokens, IGNORE)
        return PairRows(batch, chosen.image_inputs)


def _split_pairs(pairs: Sequence[Example]) -> list[Example]:
    """Each answer with its own copy of the prompt: chosen, rejected, chosen, and so on."""
    return [
        Example(pair.prompt, (answer,), trained, images=pair.images)
        for pair in pairs
        for answer, trained in zip(pair.answers, pair.trained_by_answer, strict=True)
    ]
