"""The `objective` section for KTO."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.objectives.reference import ReferenceKeys
from jaxrl.objectives.router import RouterKeys


class KTOConfig(RouterKeys, ReferenceKeys, ObjectiveConfig):
    name: Literal["kto"]
    beta: float = Field(0.1, gt=0)
    """How tightly the policy is held to the reference."""
    loss_type: Literal["kto", "apo_zero_unpaired"] = "kto"
    """`apo_zero_unpaired` is `kto` without the KL estimate, and so without its two forward passes."""
    desirable_weight: NonNegativeFloat = 1.0
    """The weight of the good answers' losses."""
    undesirable_weight: NonNegativeFloat = 1.0
    """The weight of the bad answers' losses."""
    precompute_ref_log_probs: bool = False
    """For `apo_zero_unpaired`: scores the data with the reference once, so that no second model is held."""

    default_learning_rate = 1e-6
    long_name = "KTO"
    free_on_resume = ("precompute_ref_log_probs", "ref_model")

    @property
    def estimates_kl(self) -> bool:
        return self.loss_type == "kto"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.desirable_weight or self.undesirable_weight):
            raise ValueError("desirable_weight and undesirable_weight are both 0, so nothing is learnt. Raise one.")
        if self.precompute_ref_log_probs and self.estimates_kl:
            raise ValueError(
                "precompute_ref_log_probs cannot go with the loss kto, whose KL estimate matches prompts and answers "
                "anew in each batch. Leave it out, or set loss_type to apo_zero_unpaired. LoRA holds no second model."
            )
        return self
