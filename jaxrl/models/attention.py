"""Attention over the row format: key `k` is visible to the queries `k <= q < until[k]`."""

from typing import Literal

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from jaxrl.models.blockwise import blockwise_attention
from jaxrl.models.decoder import KeyValues
from jaxrl.models.dense_attention import dense_attention
from jaxrl.models.layers import Heads
from jaxrl.models.sharding import partition

Kernel = Literal["xla", "pallas", "interpreted"]
"""`interpreted` runs the TPU's Pallas kernel on any backend, slowly, to test it."""


def attend_rows(
    q: Heads,
    key_values: KeyValues,
    until: Int[Array, "rows length"],
    positions: Int[Array, "rows length"],
    kernel: Kernel,
    window: int | Int[Array, ""] | None = None,
    soft_cap: float | None = None,
) -> Heads:
    """Attention with scaled queries. With a `window`, a query sees only that many positions, its own included."""
    if kernel == "xla":
        return dense_attention(q, *key_values, until, positions, window=window, soft_cap=soft_cap)

    def attend(window: int | Int[Array, ""] | None, *arrays: Array) -> Heads:
        return blockwise_attention(*arrays, window=window, soft_cap=soft_cap, interpret=kernel == "interpreted")

    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return attend(window, q, *key_values, until, positions)
    # The compiler cannot partition a kernel. Splitting by key heads keeps each with its own queries.
    heads = partition(mesh, key_values.keys.shape, ("batch", None, "heads", None))
    rows = partition(mesh, until.shape, ("batch", None))
    inputs = PartitionSpec(), heads, heads, heads, rows, rows
    attend_shards = jax.shard_map(attend, in_specs=inputs, out_specs=heads, check_vma=False)
    return attend_shards(window, q, *key_values, until, positions)
