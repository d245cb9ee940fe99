"""The grouped product: each run of rows times a matrix of its own. Its work follows the rows, not the matrices."""

from functools import partial

import jax
from jaxtyping import Array, Float, Int

from jaxrl.ops.attention.attention import Kernel
from jaxrl.ops.experts import kernels, loops


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def grouped_product(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "groups first second"],
    sizes: Int[Array, " groups"],
    transpose: bool,
    kernel: Kernel,
) -> Float[Array, "rows outputs"]:
    """Multiplies the first `sizes[0]` rows by `weights[0]`, the next `sizes[1]` by `weights[1]`, and so on.

    With `transpose`, the matrices are `[outputs, inputs]`. Rows after the last group give 0.
    """
    if kernel == "xla":
        return loops.product(x, weights, sizes, transpose)
    return kernels.product(x, weights, sizes, transpose, interpret=kernel == "interpreted")


def _forward(x: Array, weights: Array, sizes: Array, transpose: bool, kernel: Kernel) -> tuple[Array, tuple]:
    return grouped_product(x, weights, sizes, transpose, kernel), (x, weights, sizes)


def _backward(transpose: bool, kernel: Kernel, residuals: tuple, d_out: Array) -> tuple[Array, Array, None]:
    x, weights, sizes = residuals
    outer = loops.outer if kernel == "xla" else partial(kernels.outer, interpret=kernel == "interpreted")
    d_weights = outer(d_out, x, sizes) if transpose else outer(x, d_out, sizes)
    return grouped_product(d_out, weights, sizes, not transpose, kernel), d_weights, None


grouped_product.defvjp(_forward, _backward)
