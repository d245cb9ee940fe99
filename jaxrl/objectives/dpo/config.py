"""The `objective` section for DPO."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, model_validator

from jaxrl.data.config import DataConfig
from jaxrl.errors import suggest
from jaxrl.losses.dpo import VARIANTS, check_dpo_options
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.objectives.reference import ReferenceKeys
from jaxrl.objectives.router import RouterKeys
from jaxrl.settings import listed
from jaxrl.user_code import UserCode, names_user_code

SFT_TERM = "sft"
REFERENCE_FREE = ("simpo", "orpo", "cpo")


class DPOConfig(RouterKeys, ReferenceKeys, ObjectiveConfig):
    name: Literal["dpo"]
    beta: float = Field(0.1, gt=0)
    """How tightly the policy is held to the reference; the rewards' scale in `simpo` and `cpo`; lambda in `orpo`."""
    loss_type: Annotated[tuple[str, ...], BeforeValidator(listed)] = Field(("sigmoid",), min_length=1)
    """One loss, or a list to add up. `sft` is a cross-entropy, and `simpo`, `orpo` and `cpo` need no reference.
    `file.py:function` is a loss of your own."""
    loss_weights: Annotated[tuple[NonNegativeFloat, ...] | None, BeforeValidator(listed)] = None
    """One weight for each loss; by default all are 1."""
    label_smoothing: float = 0.0
    """The share of labels that are taken to be wrong."""
    f_divergence_type: str = "reverse_kl"
    """`reverse_kl`, `forward_kl`, `js_divergence` or `alpha_divergence`."""
    f_alpha_divergence_coef: float = 0.5
    """The alpha of `alpha_divergence`."""
    discopop_tau: float = Field(0.05, gt=0)
    """The temperature of `discopop`."""
    simpo_gamma: NonNegativeFloat = 0.5
    """The margin by which `simpo` wants the chosen answer's reward to lead."""
    cpo_alpha: NonNegativeFloat = 1.0
    """The weight of the chosen answers' cross-entropy in `cpo`."""
    orpo_completion_only: bool = False
    """Leaves the prompt out of the cross-entropy in `orpo`. Every other loss always leaves it out."""
    layout: Literal["shared_prompt", "concatenated"] = "shared_prompt"
    """`concatenated` gives each answer its own row, with its own copy of the prompt."""
    precompute_ref_log_probs: bool = False
    """Scores the data with the reference once, and caches that, so that no second model is held."""

    default_learning_rate = 1e-6
    long_name = "DPO"
    free_on_resume = ("layout", "precompute_ref_log_probs", "ref_model")

    @property
    def needs_whole_batch(self) -> bool:
        return any(VARIANTS[name].sorts_batch for name in self.loss_type if name in VARIANTS)

    @property
    def pads_to_max_length(self) -> bool:
        return self.layout == "concatenated"

    @property
    def custom_losses(self) -> dict[str, UserCode]:
        return {name: UserCode.parse("objective.loss_type", name) for name in filter(names_user_code, self.loss_type)}

    @property
    def user_code(self) -> list[UserCode]:
        return list(self.custom_losses.values())

    @property
    def weights(self) -> dict[str, float]:
        return dict(zip(self.loss_type, self.loss_weights or [1.0] * len(self.loss_type), strict=True))

    @property
    def pair_losses(self) -> list[str]:
        return [name for name in self.loss_type if name != SFT_TERM]

    @property
    def is_reference_free(self) -> bool:
        """`sft` alone is not, since its rewards are still measured against the reference."""
        return bool(self.pair_losses) and all(name in REFERENCE_FREE for name in self.pair_losses)

    def options(self, loss_type: str) -> dict[str, Any]:
        """The options of `dpo_loss` for one loss of the mixture. Each gets only those that it reads."""
        is_read = {
            "beta": True,
            "f_divergence_type": True,
            "label_smoothing": VARIANTS[loss_type].uses_smoothing,
            "f_alpha_divergence_coef": self.f_divergence_type == "alpha_divergence",
            "discopop_tau": loss_type == "discopop",
        }
        return {"loss_type": loss_type} | {key: getattr(self, key) for key, read in is_read.items() if read}

    @model_validator(mode="after")
    def _check_losses(self) -> Self:
        for name in self.pair_losses:
            if name in VARIANTS:
                smoothing = self.options(name).get("label_smoothing", 0.0)
                check_dpo_options(name, self.beta, smoothing, self.f_divergence_type)
            elif name in REFERENCE_FREE:
                check_dpo_options("sigmoid", self.beta, self.label_smoothing, self.f_divergence_type)
            elif not names_user_code(name):
                known = [*VARIANTS, *REFERENCE_FREE, SFT_TERM, "file.py:function"]
                raise ValueError(f"loss_type {name!r} is unknown. {suggest(name, known)}")
        if len(set(self.loss_type)) < len(self.loss_type):
            raise ValueError("loss_type names a loss twice. Name it once, and set loss_weights.")
        weights = self.loss_weights
        if weights is not None and (len(weights) != len(self.loss_type) or not any(weights)):
            raise ValueError(f"loss_weights needs one weight for each of {list(self.loss_type)}, not all of them 0.")
        smoothed = {"simpo", "cpo", *(name for name, variant in VARIANTS.items() if variant.uses_smoothing)}
        is_read = {
            "label_smoothing": not smoothed.isdisjoint(self.loss_type),
            "f_divergence_type": not VARIANTS.keys().isdisjoint(self.loss_type),
            "f_alpha_divergence_coef": self.f_divergence_type == "alpha_divergence",
            "discopop_tau": "discopop" in self.loss_type,
            "simpo_gamma": "simpo" in self.loss_type,
            "cpo_alpha": "cpo" in self.loss_type,
            "orpo_completion_only": "orpo" in self.loss_type,
            "precompute_ref_log_probs": not self.is_reference_free,
            "ref_model": not self.is_reference_free,
        }
        own = "a loss of your own, which gets no option but beta"
        self.refuse_unread(is_read, own if self.custom_losses else "this loss_type and f_divergence_type")
        return self

    def resolve_defaults(self, data: DataConfig) -> DataConfig:
        if self.layout == "concatenated" and data.row_length:
            raise ValueError("the concatenated layout pads each row to data.max_length. Leave data.row_length out.")
        return super().resolve_defaults(data)
