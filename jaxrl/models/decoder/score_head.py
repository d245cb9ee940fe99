"""The head that makes a decoder a reward model: transformers' sequence classifier with one label."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jaxrl.errors import UserError
from jaxrl.models.configs import parse_config

SCORE_HEAD = "score.weight"
"""Its tensor in transformers' files, and the end of its path among our weights."""

_SUFFIX = "ForSequenceClassification"


class ScoreHead(nnx.Module):
    """Every device holds it whole. LoRA trains it as it is, with no factors."""

    def __init__(self, width: int) -> None:
        self.weight = nnx.Param(jnp.zeros((1, width)), axes=(None, None))


def is_score_head(path: str) -> bool:
    return f".{path}".endswith(f".{SCORE_HEAD}")


def stored_classifier(settings: Mapping[str, Any]) -> str | None:
    """The class that a `config.json` names, if that is any kind of sequence classifier or reward model."""
    names = map(str, settings.get("architectures") or ())
    return next((name for name in names if _SUFFIX in name or "Reward" in name), None)


def check_classifier(settings: Mapping[str, Any], place: str, *, is_decoder: bool) -> None:
    """Refuses a `stored_classifier` that is more than one of our decoders with a `ScoreHead`."""
    name = str(stored_classifier(settings))
    has_own_code = f"AutoModel{_SUFFIX}" in (settings.get("auto_map") or ())
    if not is_decoder or has_own_code or not name.endswith(_SUFFIX):
        raise UserError(
            f"{place} is a {name}{' with code of its own' if has_own_code else ''}, which jaxrl does not implement. "
            f"Choose one of transformers' classifiers on a decoder, such as a Llama{_SUFFIX}."
        )
    if (labels := parse_config(settings).num_labels) != 1:
        raise UserError(
            f"{place} is a {name} with {labels} labels, but a reward is one number. Choose a classifier with one label."
        )


def classifier_settings(settings: Mapping[str, Any], pad_id: int | None) -> dict[str, Any]:
    """The contents of `config.json` for the same decoder with a `ScoreHead`."""
    changed = dict(settings)
    if not stored_classifier(settings):
        name = type(parse_config(settings)).__name__.removesuffix("Config") + _SUFFIX
        changed |= {"architectures": [name], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        changed.pop("num_labels", None)
    if "text_config" in settings:
        return changed | {"text_config": settings["text_config"] | {"pad_token_id": pad_id}}
    return changed | {"pad_token_id": pad_id}


def has_class_in_transformers(model_type: str) -> bool:
    """Whether `AutoModelForSequenceClassification` loads a model of that type."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    return model_type in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
