"""The reference that a loss holds the policy to: the policy as it started, or a model that the config names."""

from dataclasses import replace
from typing import TypeVar

from pydantic import Field

from jaxrl.errors import UserError
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.pretrained import Pretrained
from jaxrl.models.base import Model, Spec
from jaxrl.objectives.setup import Setup
from jaxrl.settings import Section

M = TypeVar("M", bound=Model[Spec])

KEY = "objective.ref_model"


class ReferenceKeys(Section):
    ref_model: str | None = Field(None, min_length=1)
    """The reference, as a hub id or a folder with the same tokenizer; by default the starting model."""


def open_reference(name: str | None, setup: Setup[M]) -> tuple[Pretrained, M]:
    """The reference's files and its model, which runs as the policy does. No weights are read."""
    if name is None:
        return setup.pretrained, setup.model
    policy = setup.model
    reference = Pretrained(ModelConfig(name=name), key=KEY, tower=setup.pretrained.has_vision)
    _require_the_same_inputs(reference, setup.pretrained)
    if (positions := reference.spec.max_positions) < min(policy.spec.max_positions, setup.max_length):
        raise UserError(f"{KEY}: {name} has only {positions} positions. Set data.max_length to that or less.")
    lora = reference.adapter.lora(reference.plain_model().naming) if reference.adapter else None
    return reference, replace(policy, spec=reference.spec, lora=lora, frozen_parts=()).for_length(setup.data.max_length)


def _require_the_same_inputs(reference: Pretrained, policy: Pretrained) -> None:
    """The reference scores the policy's rows as they are."""
    problem = None
    if reference.model_class is not policy.model_class:
        problem = f"is a {reference.settings['model_type']} model, which cannot read the inputs of"
    elif reference.has_vision and reference.vision_spec != policy.vision_spec:
        problem = "has another kind of vision tower than"
    elif reference.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
        problem = "has another vocabulary than"
    elif reference.spec.vocabulary < policy.spec.vocabulary:
        problem = f"has rows for {reference.spec.vocabulary} tokens, fewer than the {policy.spec.vocabulary} of"
    if problem:
        raise UserError(f"{KEY}: {reference.name} {problem} {policy.name}. Name a model of the same family.")
