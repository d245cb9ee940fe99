"""Weights laid out for a beam search, where each is used once for every token, and on few tokens at a time."""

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
    """Shards stacked `layers` along their heads or MLP width, once. `gathered` would fetch them for every token."""

    def move(param: nnx.Variable) -> nnx.Variable:
        before = param.get_metadata("axes")
        after = tuple("decode" if axis in ("heads", "mlp") else None for axis in before)
        return param.replace(moved(param[...], (None, *before), (None, *after)), axes=after)

    return map_params(move, layers)


def output_head_for_decode(unembedding: Float[Array, "vocab embed"]) -> OutputHead:
    """Shards the output head along the vocabulary, once, and gives the function that computes its logits."""
    unembedding = moved(unembedding, (None, "table"), ("decode", None))

    def head(hidden: Float[Array, "rows length embed"]) -> Float[Array, "rows length vocab"]:
        return columns_to_rows(all_logits(moved(hidden, ("batch", None, None), ("replica", None, None)), unembedding))

    return head


def split_layers(stacked: T) -> list[T]:
    """Splits stacked layers, or their caches, into the segments that decoding scans over.

    On a CPU each layer is its own segment. That compiles more slowly, but a scan would copy it for every token.
    """
    if not runs_on_cpu():
        return [stacked]
    layers = len(jax.tree.leaves(stacked)[0])
    return [jax.tree.map(itemgetter(slice(n, n + 1)), stacked) for n in range(layers)]
