"""DPO for decoders, with both answers of a pair in one forward pass."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl.collate.pairs import concatenated_inputs
from jaxrl.collate.rows import PADDING, PROMPT, Packed, decoder_rows, sum_by_answer
from jaxrl.data.batching.packing import MicrobatchShape, RowMembers, fill_rows
from jaxrl.data.example import Example
from jaxrl.data.records.pairs import read_pair
from jaxrl.data.records.record import Record
from jaxrl.data.text.drafts import Draft
from jaxrl.data.text.encoding import Encoder
from jaxrl.models.base import Params
from jaxrl.objectives.base import Batch, Microbatch, blank_example
from jaxrl.objectives.dpo.base import PreferenceObjective
from jaxrl.objectives.dpo.config import DPOConfig
from jaxrl.objectives.formats.decoder import DecoderObjective
from jaxrl.ops.masking import IGNORE
from jaxrl.ops.output_head import TokenScores


class DPO(DecoderObjective[DPOConfig], PreferenceObjective):
    @property
    def encoding_key(self) -> str:
        return self.config.layout

    @property
    def _scores_prompt(self) -> bool:
        """ORPO's cross-entropy covers a decoder's prompt, as it does in TRL."""
        return "orpo" in self.config.loss_type and not self.config.orpo_completion_only

    @property
    def _concatenates(self) -> bool:
        return self.config.layout == "concatenated"

    @property
    def packs(self) -> bool:
        return self.data.packing and not self._concatenates

    @property
    def fixed_row_length(self) -> int | None:
        return self.data.max_length if self._concatenates else self.data.row_length

    def slots(self, example: Example) -> int:
        return max(map(len, _apart([example]))) if self._concatenates else len(example)

    def encode(self, record: Record, encoder: Encoder) -> Draft:
        return encoder.answers(record, *read_pair(record))

    def largest_example(self, row_length: int) -> Example:
        longest = min(self.data.max_length, row_length - (not self._concatenates))
        answer = longest // 2 if self._concatenates else min(longest - 1, row_length - longest)
        return blank_example(longest - answer, answer, answer)

    def collate(self, examples: Sequence[Example], grid: MicrobatchShape) -> Batch:
        shared, weights = self.about_pairs(examples)
        if not self._concatenates:
            return self.packed_batch(examples, grid, shared, weights)
        apart, parts = _apart(examples), grid.deal([[number] for number in range(len(examples))])
        microbatches = [Microbatch(self._side_by_side(apart, part, grid), shared) for part in parts]
        return Batch(microbatches, weights, self.measure(apart, slots=2 * len(parts) * grid.rows * grid.length))

    def about_pairs(self, examples: Sequence[Example]) -> tuple[dict[str, Any], dict[str, float]]:
        shared, weights = super().about_pairs(examples)
        if self._scores_prompt:
            prompts = sum(np.isin(x.prompt[1:], self.model.never_sampled, invert=True).sum() for x in examples)
            weights["prompt_and_chosen_tokens"] = prompts + weights["chosen_tokens"]
        return shared, weights

    def packed(self, rows: Any) -> Packed:
        packed = self._stacked(rows) if self._concatenates else rows
        return self._with_prompts_trained(packed) if self._scores_prompt else packed

    def score(self, params: Params, rows: Any) -> tuple[TokenScores, Float[Array, "pairs parts"]]:
        packed = self.packed(rows)
        inputs = decoder_rows(packed)
        part = jnp.where(packed.answer == PROMPT, 2, packed.answer)
        parts = packed._replace(answer=part, trained=inputs.targets != IGNORE)
        *sums, lengths = (
            sum_by_answer(x, parts, self.batch_size, 2 + self._scores_prompt)
            for x in (*self.model.score(params, inputs), jnp.ones(packed.tokens.shape))
        )
        return TokenScores(*sums), lengths

    def _with_prompts_trained(self, packed: Packed) -> Packed:
        """Each prompt counts once, and without its images' placeholders, which the model never predicts."""
        prompts = (packed.answer == PROMPT) & ~jnp.isin(packed.tokens, jnp.array(self.model.never_sampled, int))
        if self._concatenates:
            prompts = prompts.at[len(prompts) // 2 :].set(False)
        return packed._replace(trained=packed.trained | prompts)

    def _side_by_side(
        self, apart: Sequence[Example], rows: list[RowMembers], grid: MicrobatchShape
    ) -> tuple[dict[str, Any], Any]:
        """The batch that `concatenated_inputs` takes, with one pair a row, and each pair's pictures once."""
        batch = {"pair": np.array([row[0] if row else PADDING for row in rows], np.int32)}
        chosen = self.fill(apart[::2], rows, grid)
        for name, filled in [("chosen", chosen), ("rejected", fill_rows(apart[1::2], rows, grid.length))]:
            batch[f"{name}_input_ids"] = np.asarray(filled.tokens)
            batch[f"{name}_attention_mask"] = np.asarray(filled.example != PADDING)
            batch[f"{name}_labels"] = np.where(filled.trained, filled.tokens, IGNORE)
        return batch, chosen.image_inputs

    def _stacked(self, rows: Any) -> Packed:
        batch, image_inputs = rows
        stacked = concatenated_inputs(batch)
        trained = stacked["concatenated_labels"] != IGNORE
        side = jnp.arange(2).repeat(len(trained) // 2)
        is_real = stacked["concatenated_attention_mask"] > 0
        # An answer goes on over the unscored turns inside it, such as a tool's result.
        in_answer = is_real & (trained.cumsum(axis=1) > 0)
        return Packed(
            tokens=stacked["concatenated_input_ids"],
            example=jnp.where(is_real, stacked["pair"][:, None], PADDING),
            answer=jnp.where(in_answer, side[:, None], PROMPT),
            trained=trained,
            image_inputs=image_inputs and image_inputs._replace(sources=jnp.concatenate([image_inputs.sources] * 2)),
        )


def _apart(pairs: Sequence[Example]) -> list[Example]:
    """Each answer with its own copy of the prompt: chosen, rejected, chosen, and so on."""
    return [
        Example(pair.prompt, (answer,), trained, images=pair.images)
        for pair in pairs
        for answer, trained in zip(pair.answers, np.split(pair.trained, [len(pair.answers[0])]), strict=True)
    ]
