"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.models.decoder.families.base import (
    EXPERT_NAMES,
    Config,
    Family,
    biases,
    describe,
    experts_spec,
    layer_kinds,
    positive,
)
from jaxrl.models.decoder.spec import DecoderSpec


@dataclass(frozen=True)
class ClampedSwiGLU:
    """The gate and the input alternate along the last axis."""

    alpha: float
    limit: float

    def __call__(self, both: Float[Array, "rows two_widths"]) -> Float[Array, "rows width"]:
        gate, up = jnp.unstack(both.reshape(len(both), -1, 2).astype(jnp.float32), axis=-1)
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)


def gpt_oss(config: Config) -> DecoderSpec:
    activation = ClampedSwiGLU(positive(config, "swiglu_alpha"), positive(config, "swiglu_limit"))
    keys = "num_local_experts", "num_experts_per_tok", "intermediate_size"
    experts = experts_spec(config, *keys, bias=True, inputs_first=True, activation=activation)
    return describe(config, layer_kinds(config, experts), sinks=True, naming=EXPERT_NAMES, **biases(config))


FAMILIES = {"gpt_oss": Family(gpt_oss)}
