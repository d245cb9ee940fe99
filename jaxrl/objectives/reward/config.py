"""The `objective` section for a reward model."""

from typing import Literal

from pydantic import NonNegativeFloat

from jaxrl.data.config import DataConfig
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.objectives.router import RouterKeys


class RewardModelingConfig(RouterKeys, ObjectiveConfig):
    name: Literal["reward"]
    center_rewards_coefficient: NonNegativeFloat | None = None
    """The weight of `(chosen + rejected) ** 2`, which keeps the scores around 0. 0.01 is usual."""
    router_aux_loss_coef: NonNegativeFloat | None = 0.0
    """The weight of the loss that balances the experts' load; null for the model's own."""

    default_learning_rate = 1e-4
    long_name = "reward modelling"
    head = "score"

    def resolve_defaults(self, data: DataConfig) -> DataConfig:
        # A label is about whole answers, and may not hold for what a cut leaves.
        if "if_too_long" not in data.model_fields_set:
            data = data.model_copy(update={"if_too_long": "drop"})
        return super().resolve_defaults(data)
