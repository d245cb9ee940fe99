"""Attention over the row format: key `k` is visible to the queries `k <= q < until[k]`."""

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from jaxrl.devices.sharding import partition
from jaxrl.models.decoder.transformer import KeyValues
from jaxrl.models.layers import Heads
from jaxrl.ops.attention.attention import Kernel, blockwise_attention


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

    def attend(window: int | Int[Array, ""] | None, *arrays: Array) -> Heads:
        return blockwise_attention(*arrays, window=window, soft_cap=soft_cap, kernel=kernel)

    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return attend(window, q, *key_values, until, positions)
    # The compiler cannot partition a kernel. Splitting by key heads keeps each with its own queries.
    heads = partition(mesh, key_values.keys.shape, ("batch", None, "heads", None))
    rows = partition(mesh, until.shape, ("batch", None))
    inputs = PartitionSpec(), heads, heads, heads, rows, rows
    attend_shards = jax.shard_map(attend, in_specs=inputs, out_specs=heads, check_vma=False)
    return attend_shards(window, q, *key_values, until, positions)
