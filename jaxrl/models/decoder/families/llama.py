"""Llama, and SmolLM3, which leaves the positions out of some layers."""

from jaxrl.errors import UserError
from jaxrl.models.decoder.families.base import Config, Family, biases, describe, layer_kinds
from jaxrl.models.decoder.rope import Rope
from jaxrl.models.decoder.spec import DecoderSpec, LayerKind


def llama(config: Config) -> DecoderSpec:
    return describe(config, mlp_bias=config.mlp_bias, **biases(config))


def smollm3(config: Config) -> DecoderSpec:
    kinds = layer_kinds(config)
    if len(config.no_rope_layers) < len(kinds):
        raise UserError(f"The model's config.json needs {len(kinds)} entries in no_rope_layers. Correct it.")
    if not config.use_sliding_window and any(kind.window for kind in kinds):
        raise UserError("The model's config.json has sliding layer_types without use_sliding_window. Correct either.")
    # Despite its name, the list has 1 for the layers that have a rope.
    kinds = [kind if rotates else _unrotated(kind) for kind, rotates in zip(kinds, config.no_rope_layers, strict=False)]
    return describe(config, kinds, mlp_bias=config.mlp_bias, **biases(config))


def _unrotated(kind: LayerKind) -> LayerKind:
    assert kind.rope
    return kind._replace(rope=Rope((0.0,) * len(kind.rope.frequencies)))


FAMILIES = {"llama": Family(llama, unset=("sliding_window",)), "smollm3": Family(smollm3)}
