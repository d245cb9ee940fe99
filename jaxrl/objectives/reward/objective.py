"""A Bradley-Terry reward model, trained on pairs."""

from collections.abc import Sequence

import jax.numpy as jnp

from jaxrl.collate.rows import Packed, decoder_rows, sum_by_answer
from jaxrl.data.example import Example
from jaxrl.data.records.columns import MARGIN
from jaxrl.data.records.labels import read_margin
from jaxrl.data.records.pairs import read_pair
from jaxrl.data.records.record import Record
from jaxrl.data.text.drafts import Draft
from jaxrl.losses.reward import reward_loss
from jaxrl.losses.weighted import Largest, Smallest, Statistic, masked_sum
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.base import Objective
from jaxrl.objectives.batches import Context, Losses, Microbatch
from jaxrl.objectives.reward.config import RewardModelingConfig
from jaxrl.objectives.reward.format import RewardFormat, with_margin
from jaxrl.objectives.router import router_sums


class RewardModeling(Objective[RewardModelingConfig, RewardFormat]):
    model_class = LanguageModel
    record_kind = "preference"

    def make_format(self) -> RewardFormat:
        return RewardFormat(self.setup, scores_prompt=False)

    def encode(self, record: Record) -> Draft:
        margin, (prompt, answers) = read_margin(record), read_pair(record, needs_prompt=False)
        draft = self.format.encoder.sequences(record, prompt, answers, self.setup.pretrained.pad_id)
        return draft.then(lambda example: with_margin(example, margin))

    def term_weights(self, examples: Sequence[Example]) -> dict[str, float]:
        return {"pairs": len(examples)}

    def loss(self, params: Params, microbatch: Microbatch[Packed], context: Context) -> Losses:
        packed = microbatch.rows
        scores, routing = self.format.model.rewards_and_route(params, decoder_rows(packed, is_shifted=False))
        # Both span the whole batch, and are 0 for the pairs of other microbatches.
        rewards, counts = (sum_by_answer(x, packed, self.setup.batch_size, 2) for x in (scores, jnp.ones_like(scores)))
        (chosen, rejected), present = rewards.T, counts[:, 0] > 0
        losses = reward_loss(
            chosen,
            rejected,
            margin=jnp.asarray(microbatch.shared[MARGIN]),
            center_rewards_coefficient=self.config.center_rewards_coefficient or 0.0,
        )
        means = {"accuracy": chosen > rejected, "margin": chosen - rejected, "mean_reward": rewards.mean(1)}
        extremes: dict[str, Statistic] = {
            "min_reward": Smallest(rewards.min(where=present[:, None], initial=jnp.inf)),
            "max_reward": Largest(rewards.max(where=present[:, None], initial=-jnp.inf)),
        }
        metrics = {name: masked_sum(values, present) for name, values in means.items()} | extremes
        return Losses({"pairs": masked_sum(losses, present)}, metrics, routing=router_sums(routing))
