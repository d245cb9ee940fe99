"""Gemma 3's larger checkpoints, tuned on text. Their vision tower is never loaded, and an export copies it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxrl.models.configs import implemented, parse_config
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.decoder.spec import DecoderSpec, read_spec
from jaxrl.models.naming import Naming

# Each module's name in transformers, which is what PEFT goes by, and its name in the files.
_SPELLINGS = (("model.language_model.", "language_model.model."), ("lm_head.", "language_model.lm_head."))


@dataclass(frozen=True)
class Gemma3Spec(DecoderSpec):
    """The decoder inside a multimodal Gemma 3 checkpoint."""

    image_token: int = field(kw_only=True)


class Gemma3Text(LanguageModel):
    """That decoder, under the names that its weights have in such a checkpoint."""

    spec: Gemma3Spec

    @classmethod
    def read_spec(cls, settings: Mapping[str, Any]) -> Gemma3Spec:
        config = parse_config(settings)
        # transformers applies this cap to a text checkpoint only.
        implemented("final_logit_softcapping", config.text_config.final_logit_softcapping, [None])
        decoder = replace(read_spec(config.text_config.to_dict()), tied=bool(config.tie_word_embeddings))
        return Gemma3Spec(**vars(decoder), image_token=config.image_token_id)

    @property
    def naming(self) -> Naming:
        return Naming(
            rules=((r"^(?!lm_head\.)", "model.language_model."),),
            older=tuple((f"^{stored}", name) for name, stored in _SPELLINGS),
            exported=tuple((f"^{name}", stored) for name, stored in _SPELLINGS),
            copies={"lm_head.weight": "model.language_model.embed_tokens.weight"} if self.spec.tied else {},
            unused=r"^(model\.)?(vision_tower|multi_modal_projector)\.",
        )

    @property
    def never_sampled(self) -> tuple[int, ...]:
        return (self.spec.image_token,)
