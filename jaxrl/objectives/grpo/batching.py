"""From judged groups to the batch of an optimiser step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxrl.collate.rows import Packed
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.example import Example
from jaxrl.devices import stopping
from jaxrl.inference.completions import Completions
from jaxrl.inference.engine.programs import PromptRows
from jaxrl.objectives.batches import Batch, BatchStats, Microbatch
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.features import SharedFeatures
from jaxrl.objectives.grpo.format import IS_FRESH, GroupFormat
from jaxrl.objectives.grpo.update import term_weights
from jaxrl.objectives.rollout import RolloutSeconds


class Groups(NamedTuple):
    """All that the steps of one rollout train on."""

    prompts: Sequence[Sequence[Example]]
    """Each completion's own. Those of a group differ only by what an environment has added."""
    completions: Completions
    advantages: Float[np.ndarray, "prompts group"]


@dataclass(frozen=True)
class Batcher:
    config: GRPOConfig
    row_format: GroupFormat
    shape: MicrobatchShape
    features: SharedFeatures | None
    balances_experts: bool

    def batch(self, groups: Groups, own: slice, encoded: Sequence[PromptRows], *, has_rows: bool) -> Batch[Packed]:
        """The batch of the groups `own`. `encoded` has a frozen tower's features for the sampler's parts of those."""
        config, prompts, advantages = self.config, groups.prompts[own], groups.advantages[own]
        all_lengths = self._lengths(groups.completions)
        lengths, count = all_lengths[own], advantages.shape[1]
        scored = np.where(all_lengths, groups.completions.sampled.sum(-1), 0)
        # A built-in loss with no further term has no gradient in a group whose rewards are all equal. Single
        # completions never have one, and are scored for their metrics.
        has_further_terms = config.beta or config.entropy_coef or self.balances_experts
        is_scored = advantages.any(1) | bool(has_further_terms or config.custom_loss or count == 1)

        def collate(members: slice) -> tuple[list[Microbatch[Packed]], BatchStats]:
            examples, owners = [], []
            for number in np.flatnonzero(is_scored).tolist():
                drawn = Completions(*(array[own][number, members] for array in groups.completions))
                numbers = lengths[number, members], advantages[number, members]
                rows = list(self.row_format.groups(prompts[number][members], drawn, *numbers, self.shape.length))
                examples += rows
                owners += [number] * len(rows)
            microbatches, stats = self.row_format.collate(examples, self.shape)
            if self.features:
                stopping.check()
                microbatches = self.features.added_to(microbatches, encoded, examples, owners)
            return microbatches, stats

        # The loss has room for a training batch's completions in a row, so a larger group goes in slices of that size.
        starts = range(0, count, config.num_generations) if has_rows else ()
        slices = [collate(slice(start, start + config.num_generations)) for start in starts]
        microbatches = [microbatch for part, _ in slices for microbatch in part]
        stats = BatchStats(*map(sum, zip(*(part for _, part in slices), strict=True)))
        # What was skipped still counts in the denominator.
        share_of_tokens = int(scored.sum()) * len(prompts) / len(groups.prompts)
        return Batch(microbatches, term_weights(config, lengths.size, int(scored[own].sum()), share_of_tokens), stats)

    def _lengths(self, completions: Completions) -> Int[np.ndarray, "prompts group"]:
        """0 for a completion that is masked."""
        lengths = np.asarray(completions.lengths)
        return lengths * completions.finished if self.config.mask_truncated_completions else lengths


def stale(batch: Batch[Packed]) -> Batch[Packed]:
    """The batch for any step but a rollout's first: the weights have moved, and its tokens and time are counted."""
    microbatches = [Microbatch(rows, {IS_FRESH: np.array(False)}) for rows, _ in batch.microbatches]
    return batch._replace(microbatches=microbatches, stats=batch.stats._replace(tokens=0), seconds=RolloutSeconds())
