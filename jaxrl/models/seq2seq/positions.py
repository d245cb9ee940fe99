"""The two ways in which these models learn where a token stands."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int


class LearnedPositions(nnx.Module):
    """BART's table, which is added to the embeddings."""

    UNUSED_ROWS = 2

    def __init__(self, positions: int, width: int) -> None:
        self.weight = nnx.Param(jnp.zeros((positions + self.UNUSED_ROWS, width)), axes=(None, None), start="normal")

    def __call__(self, first: int | Int[Array, ""], count: int) -> Float[Array, "count embed"]:
        return jax.lax.dynamic_slice_in_dim(self.weight[...], first + self.UNUSED_ROWS, count)


class RelativeBias(nnx.Module):
    """T5's bias on attention scores, learnt for buckets of distances (Raffel et al. 2020). All layers share it."""

    def __init__(self, buckets: int, max_distance: int, heads: int, *, causal: bool) -> None:
        self.weight = nnx.Param(jnp.zeros((buckets, heads)), axes=(None, None), start="normal")
        self.max_distance, self.causal = max_distance, causal

    def __call__(
        self, queries: Int[Array, " queries"], keys: Int[Array, " keys"]
    ) -> Float[Array, "heads queries keys"]:
        count = self.weight.shape[0]
        buckets = relative_buckets(keys - queries[:, None], count, self.max_distance, causal=self.causal)
        # A product, since the gradient of a lookup is a scatter, which a TPU takes one element at a time.
        table = self.weight[...].astype(jnp.float32)
        return jnp.einsum("qkb,bh->hqk", jax.nn.one_hot(buckets, count), table, precision="highest")


def relative_buckets(offsets: Int[Array, "*shape"], count: int, max_distance: int, *, causal: bool) -> Array:
    """The bucket of a key that stands `offsets` after its query. Unless `causal`, later keys have the upper half."""
    count = count if causal else count // 2
    distances = jnp.maximum(-offsets, 0) if causal else jnp.abs(offsets)
    buckets = (distances[..., None] >= _bucket_starts(count, max_distance)).sum(-1)
    return buckets if causal else buckets + count * (offsets > 0)


def _bucket_starts(count: int, max_distance: int) -> Int[np.ndarray, " starts"]:
    """Half of the buckets hold one distance each, and the rest widen geometrically up to `max_distance`.

    Worked out on the host: a start can fall on a whole number, where a device's logarithm may round either way.
    """
    exact = count // 2
    wide = [exact * (max_distance / exact) ** (step / (count - exact)) for step in range(count - exact)]
    return np.array([*range(1, exact), *(math.ceil(start - 1e-9) for start in wide)])
