"""Weights laid out for decoding, where each is used once for every token, and on few tokens at a time."""

from operator import itemgetter
from typing import TypeVar

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.devices.platform import runs_on_cpu
from jaxrl.devices.sharding import columns_to_rows, moved
from jaxrl.models.decoder.model import OutputHead
from jaxrl.models.layers import M, all_logits, map_params

T = TypeVar("T")


def shard_for_decode(layers: M) -> M:
    """Stacked `layers` for decoding. They move once, where `gathered` would fetch them again for every token."""

    def move(param: nnx.Variable) -> nnx.Variable:
        before = param.get_metadata("axes")
        after = tuple("resting" if axis in ("heads", "mlp") else None for axis in before)
        return param.replace(moved(param[...], (None, *before), (None, *after)), axes=after)

    return map_params(move, layers)


def output_head_for_decode(unembedding: Float[Array, "vocab embed"]) -> OutputHead:
    """`all_logits` for decoding, as `shard_for_decode` is for the layers."""
    unembedding = moved(unembedding, (None, "table"), ("resting", None))

    def head(hidden: Float[Array, "rows length embed"]) -> Float[Array, "rows length vocab"]:
        return columns_to_rows(all_logits(moved(hidden, ("batch", None, None), ("replica", None, None)), unembedding))

    return head


def in_runs(stacked: T) -> list[T]:
    """Stacked layers or their caches, as the runs of layers that decoding scans over.

    On a CPU each layer is its own run. That compiles more slowly, but a scan would copy it for every token.
    """
    layers = len(jax.tree.leaves(stacked)[0])
    return [jax.tree.map(itemgetter(slice(n, n + 1)), stacked) for n in range(layers)] if runs_on_cpu() else [stacked]
