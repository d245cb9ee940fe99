"""Phi-3 and Phi-4: fused projections, and often LongRoPE on part of a head."""

from jaxrl.models.decoder.families.base import Config, Family, describe, layer_kinds
from jaxrl.models.decoder.spec import DecoderSpec


def phi3(config: Config) -> DecoderSpec:
    return describe(config, layer_kinds(config, partial_rope=True), fused_projections=True)


FAMILIES = {"phi3": Family(phi3, has_one_layer_type=True, reads=("partial_rotary_factor",))}
