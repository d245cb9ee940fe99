"""The attention mixer, and attention over the row format: key `k` is visible to the queries `k <= q < until[k]`."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from jaxrl.devices.sharding import constrain, partition
from jaxrl.models.decoder.context import Hidden, KeyValues, LayerContext, LayerInputs, Sinks
from jaxrl.models.decoder.norms import norm_of
from jaxrl.models.decoder.rope import rotate
from jaxrl.models.decoder.spec import AttentionSpec, DecoderSpec
from jaxrl.models.layers import Heads, Linear, unit_rms
from jaxrl.ops.attention.attention import Kernel, blockwise_attention
from jaxrl.ops.remat import save_for_backward


class SelfAttention(nnx.Module):
    """Grouped-query attention with rotary positions."""

    def __init__(self, spec: DecoderSpec, own: AttentionSpec) -> None:
        queries, keys = spec.heads * own.head_dim, own.kv_heads * own.head_dim

        def projection(outputs: int) -> Linear:
            return Linear(spec.width, outputs, ("heads", "embed"), bias=spec.qkv_bias)

        if spec.fused_projections:
            self.qkv_proj = projection(queries + 2 * keys)
        else:
            self.q_proj = projection(2 * queries if spec.gated_attention else queries)
            self.k_proj = projection(keys) if own.source is None else None
            self.v_proj = projection(keys) if own.source is None and not own.keys_are_values else None
        self.o_proj = Linear(queries, spec.width, ("embed", "heads"), bias=spec.output_bias)
        if spec.qk_norm:
            self.q_norm = norm_of(spec, own.head_dim if spec.qk_norm == "head" else queries)
        if spec.qk_norm and own.source is None:
            self.k_norm = norm_of(spec, own.head_dim if spec.qk_norm == "head" else keys)
        self.sinks = nnx.Param(jnp.zeros(spec.heads), axes=(None,)) if spec.sinks else None
        self.spec, self.own = spec, own

    def __call__(self, x: Hidden, inputs: LayerInputs, context: LayerContext) -> tuple[Hidden, KeyValues | None]:
        """The output, and its own keys and values."""
        assert inputs.rope
        spec, (q, *own) = self.spec, self._project(x)
        if spec.gated_attention:
            q, gate = jnp.split(q, 2, axis=-1)
        scale = spec.query_scale or self.own.head_dim**-0.5
        growth = 1.0 if inputs.rope.query_scale is None else inputs.rope.query_scale
        q = rotate(self._normalised(q, "q_norm"), inputs.rope, scale * growth)

        key_values = inputs.shared
        if key_values is None:
            k, v = own[0], own[-1]
            v = unit_rms(v, spec.norm_epsilon).astype(v.dtype) if spec.value_norm else v
            key_values = KeyValues(rotate(self._normalised(k, "k_norm"), inputs.rope), v)
        mixed = context.attend(q, key_values, inputs.window, None if self.sinks is None else self.sinks[...])
        if spec.gated_attention:
            mixed *= jax.nn.sigmoid(gate)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1)), None if inputs.shared else key_values

    def _project(self, x: Hidden) -> list[Heads]:
        """The queries, each with any gate, and then the keys and the values that have a projection."""
        heads, kv_heads, dim = self.spec.heads, self.own.kv_heads, self.own.head_dim
        if self.spec.fused_projections:
            parts = jnp.split(self.qkv_proj(x), [heads * dim, (heads + kv_heads) * dim], axis=-1)
        else:
            parts = [linear(x) for linear in (self.q_proj, self.k_proj, self.v_proj) if linear]
        return [
            save_for_backward(constrain(part.reshape(*x.shape[:2], count, -1), "batch", None, "heads", None))
            for part, count in zip(parts, (heads, kv_heads, kv_heads), strict=False)
        ]

    def _normalised(self, x: Heads, norm: str) -> Heads:
        if self.spec.qk_norm is None:
            return x
        whole = x if self.spec.qk_norm == "head" else x.reshape(*x.shape[:2], -1)
        return getattr(self, norm)(whole).reshape(x.shape)


def attend_rows(
    q: Heads,
    key_values: KeyValues,
    until: Int[Array, "rows length"],
    positions: Int[Array, "rows length"],
    kernel: Kernel,
    window: int | Int[Array, ""] | None = None,
    soft_cap: float | None = None,
    sinks: Sinks = None,
    since: Int[Array, "rows length"] | None = None,
) -> Heads:
    """Attention with scaled queries. With a `window`, a query sees only that many positions, its own included."""

    def attend(window: int | Int[Array, ""] | None, sinks: Sinks, since: Array | None, *arrays: Array) -> Heads:
        return blockwise_attention(*arrays, window=window, soft_cap=soft_cap, sinks=sinks, since=since, kernel=kernel)

    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return attend(window, sinks, since, q, *key_values, until, positions)
    # The compiler cannot partition a kernel. Splitting by key heads keeps each with its own queries.
    heads = partition(mesh, key_values.keys.shape, ("batch", None, "heads", None))
    rows = partition(mesh, until.shape, ("batch", None))
    inputs = PartitionSpec(), PartitionSpec(heads[2]), rows, heads, heads, heads, rows, rows
    attend_shards = jax.shard_map(attend, in_specs=inputs, out_specs=heads, check_vma=False)
    return attend_shards(window, sinks, since, q, *key_values, until, positions)
