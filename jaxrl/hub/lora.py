"""The LoRA that a config asks for: a new adapter, or one that exists."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxrl.errors import UserError
from jaxrl.hub.adapter import Adapter
from jaxrl.hub.config import LoraConfig, ModelConfig
from jaxrl.models.base import Model, Spec
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.lora import EMBEDDING, HEAD, Lora, unknown_targets
from jaxrl.models.vision.model import VisionLanguageModel


def new_lora(asked: LoraConfig, model: Model[Spec], new_tokens: range) -> Lora:
    """A new adapter for `model`. It also trains the rows of the `new_tokens`."""
    lora = Lora(asked.rank, asked.alpha, asked.use_rslora, asked.target_modules, (), asked.target_parameters or ())
    if not (ids := tuple(sorted({*(asked.trainable_token_indices or ()), *new_tokens}))):
        return lora
    if not isinstance(model, LanguageModel):
        raise UserError("model.lora.trainable_token_indices is implemented for decoders only. Leave it out.")
    if ids[-1] >= model.spec.vocabulary:
        raise UserError(
            f"model.lora.trainable_token_indices has {ids[-1]}, but the model has only {model.spec.vocabulary} "
            "tokens. For new ones, set model.resize_token_embeddings=true."
        )
    tables = [EMBEDDING] if model.spec.tied else [EMBEDDING, HEAD]
    return replace(lora, token_rows=tuple((table, ids) for table in tables))


def stored_lora(adapter: Adapter, config: ModelConfig, model: Model[Spec]) -> Lora:
    """The settings of `adapter`, if they suit `config` and its base `model`."""
    lora, asked = adapter.lora(model.naming), config.lora
    if asked and (asked.rank, asked.alpha, asked.use_rslora) != (lora.rank, lora.alpha, lora.use_rslora):
        raise UserError(
            f"model.lora differs from the adapter, which has rank {lora.rank} and alpha {lora.alpha}. Leave it out."
        )
    for key in ("target_modules", "target_parameters", "trainable_token_indices"):
        if asked and getattr(asked, key):
            raise UserError(f"model.lora.{key} has no effect on an adapter that exists. Leave it out.")
    if lora.token_rows and not isinstance(model, LanguageModel):
        raise UserError(
            f"The adapter {adapter.files.name} has trainable_token_indices, which jaxrl implements for decoders only. "
            "Merge it into its model with PEFT, and start from that."
        )
    if unknown := unknown_targets(lora.targets or (), model.linear_layers):
        # The layer's number would mislead, since the first stands for all.
        layer = unknown[0].partition(".0.")[2] or unknown[0]
        raise UserError(
            f"The adapter {adapter.files.name} adapts {layer}, which this model lacks or jaxrl cannot adapt. If this "
            "is its base, merge it into that with PEFT, and start from the result."
        )
    if (
        config.freeze_vision
        and isinstance(model, VisionLanguageModel)
        and not replace(model, lora=lora).tower_is_frozen
    ):
        raise UserError(
            "The adapter covers the vision tower, which would then be trained. Leave model.freeze_vision out."
        )
    return lora


def needs_tower(config: ModelConfig, adapter: Adapter | None, settings: Mapping[str, Any]) -> bool:
    """Whether an optional tower is frozen or adapted. `settings` are the contents of the model's `config.json`."""
    if config.freeze_vision or (adapter and adapter.adapts_images):
        return True
    if not (config.lora and (targets := config.lora.target_modules)):
        return False
    # A target that the tower lacks too is reported when the model is built.
    return bool(unknown_targets(targets, LanguageModel(LanguageModel.read_spec(settings)).linear_layers))
