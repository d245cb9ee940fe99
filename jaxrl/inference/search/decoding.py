"""The decoder, one token at a time, with a KV cache that is written once and never moved.

Beams change parents at every step. Rather than copy the cache to follow them, each step's keys stay in the slots
where they were written, and a beam carries the list of slots that it descends from. All beams of a source attend
to all of its slots in one product, masked by that lineage, which reads each key once.
"""

from operator import itemgetter

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrl.devices.sharding import constrain
from jaxrl.inference.decode_sharding import in_runs, output_head_for_decode, shard_for_decode
from jaxrl.models.base import Params
from jaxrl.models.layers import dropout_keys, gathered
from jaxrl.models.seq2seq.model import EncoderDecoder
from jaxrl.models.seq2seq.transformer import Hidden, Layer, Memory, Sight

Cache = list[Memory]
"""For each run of layers, `[layers, rows, heads, steps * beams, dim]`."""

CACHE_AXES = (None, "batch", "heads", None, None)


def cache_shape(model: EncoderDecoder, rows: int, slots: int) -> tuple[int, ...]:
    decoder = model.spec.decoder
    return decoder.layers, rows, decoder.heads, slots, decoder.head_dim


class Stepper:
    """Encodes the sources once. Each call then gives the logits that follow one more token of every beam."""

    def __init__(
        self,
        model: EncoderDecoder,
        params: Params,
        input_ids: Int[Array, "rows source"],
        mask: Bool[Array, "rows source"],
    ) -> None:
        # Once, so that no token has to read the float32 weights.
        params = jax.tree.map(lambda weight: weight.astype(model.dtype), params)
        self._model, self._module, self._rows = model, model.bind(params), len(input_ids)
        source, layers = model.encode(params, input_ids, mask), self._module.decoder.layers
        self._source_sight = source.sight
        _, sources = lax.scan(lambda _, layer: (None, gathered(layer, model.dtype).remember(source)), None, layers)
        self._runs = list(zip(in_runs(shard_for_decode(layers)), in_runs(sources), strict=True))
        self._head = output_head_for_decode(self._module.unembedding)

    def empty_cache(self, slots: int) -> Cache:
        blank = constrain(jnp.zeros(cache_shape(self._model, self._rows, slots), self._model.dtype), *CACHE_AXES)
        return in_runs(Memory(blank, blank))

    def __call__(
        self,
        tokens: Int[Array, "rows beams"],
        time: Int[Array, ""],
        lineage: Int[Array, "rows beams steps"],
        cache: Cache,
    ) -> tuple[Float[Array, "rows beams vocab"], Cache]:
        """`lineage[..., t]` is the beam that held a beam's token `t`, for `t` up to `time`."""
        decoder, (rows, beams, steps) = self._module.decoder, lineage.shape
        visible = (lineage[..., None] == jnp.arange(beams)) & (jnp.arange(steps) <= time)[:, None]
        bias = decoder.relative_bias and decoder.relative_bias(time[None], jnp.arange(steps)).repeat(beams, axis=-1)
        sight = Sight(visible.reshape(rows, 1, beams, -1), bias)

        def apply_layer(carry: tuple[Hidden, Memory], inputs: tuple[Layer, Memory, Array]) -> tuple[tuple, None]:
            (x, stored), (layer, source, index) = carry, inputs

            def write(old: Array, new: Array) -> Array:
                return lax.dynamic_update_slice(old, new[None], (index, 0, 0, time * beams, 0))

            def attend_to_self(x: Hidden) -> Hidden:
                nonlocal stored
                stored = jax.tree.map(write, stored, layer.self_attn.memory(x))
                return layer.self_attn(x, jax.tree.map(itemgetter(index), stored), sight)

            x = layer(x, attend_to_self, (source, self._source_sight), dropout_keys(None))
            return (x, stored), None

        x, written = decoder.open(self._module.embed(tokens[..., None], self._model.dtype), time), []
        for (layers, source), stored in zip(self._runs, cache, strict=True):
            (x, stored), _ = lax.scan(apply_layer, (x, stored), (layers, source, jnp.arange(len(stored.keys))))
            written.append(stored)
        return self._head(decoder.close(x)[:, :, 0] * self._model.spec.output_scale), written
