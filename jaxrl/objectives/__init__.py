"""The objectives, by the name that a config gives."""

from typing import Any

from jaxrl.errors import UserError
from jaxrl.hub.pretrained import Pretrained
from jaxrl.objectives.base import AnyObjective, Objective
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.objectives.distill.config import DistillConfig
from jaxrl.objectives.distill.objective import Distill
from jaxrl.objectives.dpo.config import DPOConfig
from jaxrl.objectives.dpo.objective import DecoderDPO, EncoderDecoderDPO
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.objective import GRPO
from jaxrl.objectives.kto.config import KTOConfig
from jaxrl.objectives.kto.objective import KTO
from jaxrl.objectives.plm.config import PLMConfig
from jaxrl.objectives.plm.objective import PLM
from jaxrl.objectives.reward.config import RewardModelingConfig
from jaxrl.objectives.reward.objective import RewardModeling
from jaxrl.objectives.seq2seq.config import Seq2SeqConfig
from jaxrl.objectives.seq2seq.objective import Seq2Seq
from jaxrl.objectives.setup import Setup
from jaxrl.objectives.sft import SFT, SFTConfig

CONFIGS: dict[str, type[ObjectiveConfig]] = {
    "dpo": DPOConfig,
    "grpo": GRPOConfig,
    "kto": KTOConfig,
    "sft": SFTConfig,
    "seq2seq": Seq2SeqConfig,
    "plm": PLMConfig,
    "reward": RewardModelingConfig,
    "distill": DistillConfig,
}

# An objective has one class for each kind of model that it trains.
_CLASSES: list[tuple[str, type[Objective[Any, Any]]]] = [
    ("dpo", DecoderDPO),
    ("grpo", GRPO),
    ("kto", KTO),
    ("sft", SFT),
    ("seq2seq", Seq2Seq),
    ("plm", PLM),
    ("reward", RewardModeling),
    ("distill", Distill),
    ("dpo", EncoderDecoderDPO),
]


def objective_class(name: str, pretrained: Pretrained) -> type[AnyObjective]:
    """The class that trains this model with the objective of that name."""
    suited = {name: each for name, each in _CLASSES if issubclass(pretrained.model_class, each.model_class)}
    if name not in suited:
        raise UserError(
            f"objective.name is {name}, which cannot train a {pretrained.settings['model_type']} model. "
            f"Choose {' or '.join(suited)}, or another model."
        )
    return suited[name]


def make_objective(config: ObjectiveConfig, setup: Setup[Any]) -> AnyObjective:
    """Builds the objective that `config` describes, and refuses settings that it would not read."""
    chosen = objective_class(config.name, setup.pretrained)
    for name in ("reward_funcs", "tools", "environment_factory"):
        if getattr(setup, name) is not None and not isinstance(config, GRPOConfig):
            raise UserError(f"{name} has no effect on {config.name}. Leave it out, or use grpo.")
    return chosen(config, setup)
