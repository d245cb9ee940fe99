"""The two kinds of RMS norm that decoders have."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.layers import RMSNorm, unit_rms


class CentredRMSNorm(nnx.Module):
    """Gemma's norm. Its scale, one plus its weight, is formed and applied in float32."""

    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = nnx.Param(jnp.zeros(width), axes=(None,), start="zeros")
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        # Rounded first, so that a float32 policy and its bfloat16 reference agree.
        scale = 1 + self.weight[...].astype(x.dtype).astype(jnp.float32)
        return (unit_rms(x, self.epsilon) * scale).astype(x.dtype)


def norm_of(spec: DecoderSpec, width: int | None = None) -> RMSNorm | CentredRMSNorm:
    """The family's norm, by default over the model's width."""
    return (CentredRMSNorm if spec.centred_norms else RMSNorm)(width or spec.width, spec.norm_epsilon)
