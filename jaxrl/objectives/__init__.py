"""The objectives, by the name that a config gives."""

from typing import Any

from jaxrl.errors import UserError
from jaxrl.hub.pretrained import Pretrained
from jaxrl.objectives.base import Objective
from jaxrl.objectives.dpo.encoder_decoder import EncoderDecoderDPO
from jaxrl.objectives.dpo.objective import DPO
from jaxrl.objectives.grpo.objective import GRPO
from jaxrl.objectives.plm.objective import PLM
from jaxrl.objectives.seq2seq.objective import Seq2Seq
from jaxrl.objectives.sft import SFT

OBJECTIVES: dict[str, type[Objective[Any]]] = {"dpo": DPO, "grpo": GRPO, "sft": SFT, "seq2seq": Seq2Seq, "plm": PLM}

# The forms that an objective takes for another kind of model. They share its config.
_OTHER_FORMS: list[tuple[str, type[Objective[Any]]]] = [("dpo", EncoderDecoderDPO)]


def objective_for(name: str, pretrained: Pretrained) -> type[Objective[Any]]:
    forms = [*OBJECTIVES.items(), *_OTHER_FORMS]
    suited = {name: form for name, form in forms if issubclass(pretrained.model_class, form.model_class)}
    if name not in suited:
        raise UserError(
            f"objective.name is {name}, which cannot train a {pretrained.settings['model_type']} model. "
            f"Choose {' or '.join(suited)}, or another model."
        )
    return suited[name]
