"""DPO for any kind of model: from the scores of a batch's pairs to its loss."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Array, Float

from jaxrl.data.example import Example
from jaxrl.losses.dpo import VARIANTS
from jaxrl.losses.weighted import WeightedSum
from jaxrl.models.base import Params
from jaxrl.objectives.base import Context, Losses, Microbatch, Objective
from jaxrl.objectives.dpo.config import DPOConfig
from jaxrl.objectives.dpo.terms import preference_losses
from jaxrl.ops.output_head import TokenScores


class PreferenceObjective(Objective[DPOConfig]):
    """A subclass lays the pairs into rows, and scores them."""

    config_class = DPOConfig
    default_learning_rate = 1e-6
    record_kind = "preference"

    @property
    def reference(self) -> Literal["held", "precomputed"] | None:
        if self.config.is_reference_free:
            return None
        return "precomputed" if self.config.precompute_ref_log_probs else "held"

    @property
    def needs_whole_batch(self) -> bool:
        return any(VARIANTS[name].sorts_batch for name in self.config.loss_type if name in VARIANTS)

    @property
    def _scores_prompt(self) -> bool:
        return False

    @abstractmethod
    def score(self, params: Params, rows: Any) -> tuple[TokenScores, Float[Array, "pairs parts"]]:
        """Each score summed over an answer, and the answers' lengths. All are 0 for pairs that `rows` lack.

        Where the prompt is scored too, it follows the two answers.
        """

    def about_pairs(self, examples: Sequence[Example]) -> tuple[dict[str, Any], dict[str, float]]:
        """A batch's shared arrays and its weights, which are the same in any layout."""
        shared = {}
        if self.reference == "precomputed":
            shared["ref_logps"] = np.zeros((self.batch_size, 2), np.float32)
            for number, example in enumerate(examples):
                shared["ref_logps"][number] = np.nan if example.reference_logps is None else example.reference_logps
        chosen_tokens = sum(int(example.trained[: len(example.answers[0])].sum()) for example in examples)
        return shared, {"pairs": len(examples), "chosen_tokens": chosen_tokens}

    def answer_logps(self, params: Params, microbatch: Microbatch) -> Float[Array, "pairs 2"]:
        return self.score(params, microbatch.rows)[0].logps[:, :2]

    def loss(self, params: Params, microbatch: Microbatch, context: Context) -> Losses:
        if context.reference is None:
            ref_logps = microbatch.shared.get("ref_logps")
        else:
            ref_logps = self.answer_logps(context.reference, microbatch)
        scores, lengths = self.score(params, microbatch.rows)
        prompt_nll = WeightedSum(-scores.logps[:, 2].sum(), lengths[:, 2].sum()) if self._scores_prompt else None
        answers = TokenScores(*(x[:, :2] for x in scores))
        return preference_losses(self.config, answers, lengths[:, :2], ref_logps, prompt_nll)
