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
from jaxrl.inference.search.sharding import output_head_for_decode, shard_for_decode, split_layers
from jaxrl.models.base import Params
from jaxrl.models.layers import dropout_keys, gathered
from jaxrl.models.seq2seq.model import EncoderDecoder
from jaxrl.models.seq2seq.transformer import AttentionMask, Hidden, KeyValues, Layer

Cache = list[KeyValues]
"""For each segment of layers, `[layers, rows, heads, steps * beams, dim]`."""

CACHE_AXES = (None, "batch", "heads", None, None)


def cache_shape(model: EncoderDecoder, rows: int, slots: int) -> tuple[int, ...]:
    """The shape of the decoder's cached keys, and of its values."""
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
        source = model.encode(params, input_ids, mask)
        layers = self._module.decoder.layers
        self._source_mask = source.mask
        sources = lax.map(lambda layer: gathered(layer, model.dtype).cross_key_values(source), layers)
        self._segments = list(zip(split_layers(shard_for_decode(layers)), split_layers(sources), strict=True))
        self._head = output_head_for_decode(self._module.unembedding)

    def empty_cache(self, slots: int) -> Cache:
        blank = constrain(jnp.zeros(cache_shape(self._model, self._rows, slots), self._model.dtype), *CACHE_AXES)
        return split_layers(KeyValues(blank, blank))

    def __call__(
        self,
        tokens: Int[Array, "rows beams"],
        time: Int[Array, ""],
        lineage: Int[Array, "rows beams steps"],
        cache: Cache,
    ) -> tuple[Float[Array, "rows beams vocab"], Cache]:
        """Decodes one token. `lineage[..., t]` is the beam that held a beam's token `t`, for `t` up to `time`."""
        decoder = self._module.decoder
        rows, beams, steps = lineage.shape
        visible = (lineage[..., None] == jnp.arange(beams)) & (jnp.arange(steps) <= time)[:, None]
        bias = None
        if decoder.relative_bias:
            bias = decoder.relative_bias(time[None], jnp.arange(steps)).repeat(beams, axis=-1)
        mask = AttentionMask(visible.reshape(rows, 1, beams, -1), bias)

        def apply_layer(carry: tuple[Hidden, KeyValues], inputs: tuple[Layer, KeyValues, Array]) -> tuple[tuple, None]:
            (x, stored), (layer, source, index) = carry, inputs

            def write(old: Array, new: Array) -> Array:
                return lax.dynamic_update_slice(old, new[None], (index, 0, 0, time * beams, 0))

            def attend_to_self(x: Hidden) -> Hidden:
                nonlocal stored
                stored = jax.tree.map(write, stored, layer.self_attn.key_values(x))
                return layer.self_attn(x, jax.tree.map(itemgetter(index), stored), mask)

            x = layer(x, attend_to_self, (source, self._source_mask), dropout_keys(None))
            return (x, stored), None

        x = decoder.add_positions(self._module.embed(tokens[..., None], self._model.dtype), time)
        written = []
        for (layers, source), stored in zip(self._segments, cache, strict=True):
            (x, stored), _ = lax.scan(apply_layer, (x, stored), (layers, source, jnp.arange(len(stored.keys))))
            written.append(stored)
        return self._head(decoder.final_norm(x)[:, :, 0] * self._model.spec.output_scale), written
