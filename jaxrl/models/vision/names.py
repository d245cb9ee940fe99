"""The names of vision-language models' weights in transformers."""

from jaxrl.models.naming import Naming
from jaxrl.models.vision.spec import VisionLanguageSpec

_INSIDE = (
    (r"^text\.lm_head\.", "lm_head."),
    (r"^vision\.layers\.", "vision.encoder.layers."),
    (r"\.patch_(weight|bias)$", r".patch_embedding.\1"),
    (r"\.positions$", ".position_embedding.weight"),
    (r"\.pre_layernorm\.", ".pre_layrnorm."),
)
_DERIVED = r"rotary_emb\.inv_freq$|embeddings\.position_ids$"

# LLaVA's files keep the spelling of its first release, which every reader knows.
_LLAVA_FILES = (
    ("lm_head.", "language_model.lm_head."),
    ("model.language_model.", "language_model.model."),
    ("model.vision_tower.", "vision_tower.vision_model."),
    ("model.multi_modal_projector.", "multi_modal_projector."),
    ("model.image_newline", "image_newline"),
)


def naming_of(spec: VisionLanguageSpec) -> Naming:
    """The names of the tensors of this spec's family."""
    text = "model.text_model." if spec.vision.family == "idefics3" else "model.language_model."
    copies = {"lm_head.weight": f"{text}embed_tokens.weight"} if spec.tied else {}
    if spec.vision.family == "idefics3":
        parts = (r"^vision\.", "model.vision_model."), (r"^connector\.", "model.connector.modality_projection.")
        return Naming((*_INSIDE, *parts, (r"^text\.", text)), copies=copies, ignored=_DERIVED)

    spare_layers = (rf"encoder\.layers\.{n}" for n in range(spec.vision.tower.layers, spec.vision.stored_layers))
    return Naming(
        rules=(
            *_INSIDE,
            (r"^vision\.", "model.vision_tower."),
            (r"^connector\.", "model.multi_modal_projector."),
            (r"^image_newline", "model.image_newline"),
            (r"^text\.", text),
        ),
        older=(
            *((f"^{stored}", name) for name, stored in _LLAVA_FILES),
            (r"^(model\.)?vision_tower\.(vision_model\.)?", "model.vision_tower."),
        ),
        exported=tuple((f"^{name}", stored) for name, stored in _LLAVA_FILES),
        copies=copies,
        ignored=_DERIVED,
        unused=rf"^model\.vision_tower\.({'|'.join(['post_layernorm', 'head', *spare_layers])})\.",
    )
