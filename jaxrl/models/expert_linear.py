"""The linear layers of a mixture of experts."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.ops.attention.attention import Kernel
from jaxrl.ops.experts.dispatch import Dispatched
from jaxrl.ops.experts.grouped import grouped_product
from jaxrl.ops.remat import save_for_backward


class ExpertLinear(nnx.Module):
    """A `Linear` for each expert, applied to rows that are sorted by expert."""

    lora_scale = 0.0

    def __init__(
        self,
        count: int,
        inputs: int,
        outputs: int,
        axes: tuple[str | None, str | None],
        *,
        bias: bool,
        inputs_first: bool,
    ) -> None:
        """`axes` are those of the outputs and the inputs, whichever the weight has first."""
        order = -1 if inputs_first else 1
        self.weight = nnx.Param(jnp.zeros((count, *(outputs, inputs)[::order])), axes=("experts", *axes[::order]))
        self.bias = nnx.Param(jnp.zeros((count, outputs)), axes=("experts", None), start="zeros") if bias else None
        self.inputs_first = inputs_first

    def adapt(self, rank: int, scale: float) -> None:
        """Adds LoRA's factors for each expert."""
        *stack, outputs, inputs = self.weight.shape
        if self.inputs_first:
            outputs, inputs = inputs, outputs
        self.lora_A = nnx.Param(jnp.zeros((*stack, rank, inputs)), axes=("experts", None, None), start="fan_in")
        self.lora_B = nnx.Param(jnp.zeros((*stack, outputs, rank)), axes=("experts", None, None), start="zeros")
        self.lora_scale = scale

    def __call__(
        self,
        x: Float[Array, "rows inputs"],
        rows: Dispatched,
        kernel: Kernel,
        layer: Int[Array, ""] | None = None,
        bias_scale: Float[Array, "rows 1"] | float = 1.0,
    ) -> Float[Array, "rows outputs"]:
        """With a `layer`, the weights are those of a stack of layers."""
        sizes = rows.sizes
        if layer is not None:
            sizes = jnp.where(jnp.arange(len(self.weight))[:, None] == layer, sizes, 0).ravel()

        def product(x: Array, weights: nnx.Param, transpose: bool = True) -> Array:
            return grouped_product(x, jax.lax.collapse(weights[...], 0, -2).astype(x.dtype), sizes, transpose, kernel)

        y = product(x, self.weight, transpose=not self.inputs_first)
        if self.lora_scale:
            y += product(save_for_backward(product(x, self.lora_A) * self.lora_scale), self.lora_B)
        if self.bias is None:
            return y
        # A product, since the gradient of a gather is a scatter.
        shares = jax.nn.one_hot(rows.experts, len(rows.sizes)) * bias_scale
        return y + shares.astype(x.dtype) @ self.bias[... if layer is None else layer].astype(x.dtype)
