"""Tokens that a model has not learnt: those whose rows are all zero, which LoRA alone can never move."""

from collections.abc import Iterator

import numpy as np

from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.tokenizer import template_markers
from jaxrl.hub.weights.loading import factors_and_rest, require_tensors, tensors_of
from jaxrl.models.base import Model, Spec
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.lora import table_of

# Weight decay leaves the rows of tokens that pretraining never saw next to 0, and not always at it.
_ZERO = 1e-16


def untrained_token_warnings(pretrained: Pretrained, model: Model[Spec]) -> Iterator[str]:
    """Names the tokens of the chat template whose rows are all zero and frozen. It reads just those rows."""
    if not model.lora or not isinstance(model, LanguageModel) or model.is_reward_model:
        return
    markers = [id for id in sorted(template_markers(pretrained.tokenizer)) if id < model.spec.vocabulary]
    own = factors_and_rest(model.shapes)[1]
    stored = pretrained.open_weights(model, may_cache=False)
    require_tensors(stored, model, own)
    blank: set[int] = set()
    for name in tensors_of(model, own):
        if table_of(name) and (frozen := [id for id in markers if id not in model.lora.trained_ids(name)]):
            sizes = np.abs(stored.read_rows(name, frozen).astype(np.float32)).max(axis=1)
            blank |= {id for id, size in zip(frozen, sizes, strict=True) if size < _ZERO}
    if not blank:
        return
    tokens = ", ".join(pretrained.tokenizer.convert_ids_to_tokens(sorted(blank)))
    harm = "learn to stop" if blank & set(pretrained.stop_ids) else "learn them"
    asked = pretrained.config.lora.trainable_token_indices if pretrained.config.lora else None
    setting = f"model.lora.trainable_token_indices=[{','.join(map(str, sorted({*blank, *(asked or ())})))}]"
    remedy = f"Start a new adapter from the merged model, with {setting}." if pretrained.adapter else f"Set {setting}."
    yield (
        f"{pretrained.name} has all-zero rows for the chat template's {tokens}, and LoRA leaves them frozen, so the "
        f"model cannot {harm}. {remedy}"
    )
