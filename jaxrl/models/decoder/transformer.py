"""The one decoder, of which every family is a variation."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, DTypeLike, Float, Int

from jaxrl.models.decoder.context import Hidden, LayerContext, LayerInputs, LayerOutputs, StackOutputs
from jaxrl.models.decoder.layer import DecoderLayer
from jaxrl.models.decoder.norms import norm_of
from jaxrl.models.decoder.rope import rotation
from jaxrl.models.decoder.score_head import ScoreHead
from jaxrl.models.decoder.segments import scan_segments
from jaxrl.models.decoder.spec import DecoderSpec, Stack
from jaxrl.models.layers import Embedding, gathered, scaled
from jaxrl.ops.remat import Remat, rematerialised

LayerEmbeddings = Float[Array, "layers rows length layer_embed"] | None
InputsAt = Callable[[StackOutputs, Stack, Int[Array, ""]], LayerInputs]

WIDEST = 2**31 - 1
"""The window of a layer that has none, in a stack in which others do."""


class Inserted(NamedTuple):
    """Embeddings that take the place of some tokens' own, as an image's do."""

    embeddings: Hidden
    where: Bool[Array, "rows length"]
    stand_in: int = 0
    """The id that those tokens have in any other table."""
    added: Float[Array, "first_layers rows length embed"] | None = None
    """What is added to the output of each of the first layers."""
    offsets: Int[Array, "rows length axes"] | None = None
    """Of every token's position, along each axis of the rope."""
    since: Int[Array, "rows length"] | None = None
    """The first query that sees each key."""


class Decoder(nnx.Module):
    """Token ids to final hidden states. The layers are stacked and scanned, so depth adds no compile time."""

    layer_class: ClassVar[type[DecoderLayer]] = DecoderLayer

    def __init__(self, spec: DecoderSpec) -> None:
        self.embed_tokens = Embedding(spec.vocabulary, spec.width)
        stacks = {
            name: jax.vmap(partial(self.layer_class, spec, block), axis_size=len(numbers))()
            for name, block, numbers in spec.stacks
        }
        self.layers = stacks.get("") or nnx.Dict(stacks)
        self.norm = norm_of(spec)
        self.lm_head = None if spec.tied else Embedding(spec.vocabulary, spec.width)
        self.score = ScoreHead(spec.width) if spec.has_score_head else None
        self.spec = spec

    @property
    def unembedding(self) -> Float[Array, "vocab embed"]:
        """The output head's matrix. A reward model's has one row."""
        return self.score.weight[...] if self.score else (self.lm_head or self.embed_tokens).table

    @property
    def stacks(self) -> dict[str, DecoderLayer]:
        """The stacked layers of each of `spec.stacks`, by its name."""
        return {"": self.layers} if isinstance(self.layers, DecoderLayer) else dict(self.layers)

    def __call__(
        self,
        input_ids: Int[Array, "rows length"],
        positions: Int[Array, "rows length"],
        context: LayerContext,
        *,
        dtype: DTypeLike,
        remat: Remat = "none",
        inserted: Inserted | None = None,
    ) -> tuple[Hidden, StackOutputs]:
        """The hidden states, and what else every layer gave."""
        x = self._embed(input_ids, dtype, inserted)
        inputs_at, stacks = self._layer_inputs(input_ids, positions, x, inserted), self.stacks

        def apply_layer(
            earlier: StackOutputs, stack: Stack, x: Hidden, index: Array, layer: DecoderLayer | None = None
        ) -> tuple[Hidden, LayerOutputs]:
            # Picked inside, or the backward pass would keep a copy of each layer's weights.
            def apply(x: Hidden, index: Array, layer: DecoderLayer | None) -> tuple[Hidden, LayerOutputs]:
                layer = layer or _layer_of(stacks[stack.name], index)
                return gathered(layer, dtype)(x, inputs_at(earlier, stack, index), context)

            x, outputs = rematerialised(apply, remat)(x, index, layer)
            return _with_added(x, inserted, stack, index), outputs

        if len(stacks) > 1:
            x, outputs = scan_segments(self.spec, apply_layer, x, stacks)
            return self._finish(x), outputs
        # One stack is the scan's own input, whose gradient is written a layer at a time under any transformation.
        scanned = jnp.arange(self.spec.layers), stacks[""]
        x, only = jax.lax.scan(lambda x, each: apply_layer({}, self.spec.stacks[0], x, *each), x, scanned)
        return self._finish(x), {"": only}

    def decode(
        self,
        input_ids: Int[Array, "rows length"],
        positions: Int[Array, "rows length"],
        layer_at: Callable[[Stack, Int[Array, ""]], tuple[DecoderLayer, LayerContext]],
        *,
        dtype: DTypeLike,
        inserted: Inserted | None = None,
    ) -> tuple[Hidden, StackOutputs]:
        """Runs a few tokens through the layers that `layer_at` gives, each with the context of its own cache."""
        x = self._embed(input_ids, dtype, inserted)
        inputs_at = self._layer_inputs(input_ids, positions, x, inserted)

        def apply_layer(earlier: StackOutputs, stack: Stack, x: Hidden, index: Array) -> tuple[Hidden, LayerOutputs]:
            layer, context = layer_at(stack, index)
            x, outputs = layer(x, inputs_at(earlier, stack, index), context)
            return _with_added(x, inserted, stack, index), outputs

        x, outputs = scan_segments(self.spec, apply_layer, x, {})
        return self._finish(x), outputs

    def layer_embeddings(
        self, input_ids: Int[Array, "rows length"], embedded: Hidden, inserted: Inserted | None
    ) -> LayerEmbeddings:
        """A further embedding of the tokens for each layer, in a family that has them."""
        return None

    def _embed(self, input_ids: Int[Array, "rows length"], dtype: DTypeLike, inserted: Inserted | None) -> Hidden:
        # The scale is rounded to `dtype`, as it was when Gemma was trained.
        x = self.embed_tokens(input_ids, dtype) * jnp.array(self.spec.embedding_scale, dtype)
        return x if inserted is None else jnp.where(inserted.where[..., None], inserted.embeddings, x)

    def _finish(self, x: Hidden) -> Hidden:
        return scaled(self.norm(x), self.spec.output_scale)

    def _layer_inputs(
        self,
        input_ids: Int[Array, "rows length"],
        positions: Int[Array, "rows length"],
        embedded: Hidden,
        inserted: Inserted | None,
    ) -> InputsAt:
        """Prepares what the layers share, and gives the function that picks one layer's inputs."""
        spec, embeddings = self.spec, self.layer_embeddings(input_ids, embedded, inserted)
        all_ropes = dict.fromkeys(kind.rope for kind in spec.layer_kinds if kind.rope)
        rotations = {rope: rotation(positions, rope, inserted.offsets if inserted else None) for rope in all_ropes}

        def inputs_at(earlier: StackOutputs, stack: Stack, index: Int[Array, ""]) -> LayerInputs:
            kinds = [spec.layer_kinds[number] for number in stack.numbers]
            rope = window = shared = None
            if ropes := list(dict.fromkeys(kind.rope for kind in kinds if kind.rope)):
                which = jnp.array([ropes.index(kind.rope) for kind in kinds if kind.rope])[index]
                rope = jax.tree.map(partial(jax.lax.select_n, which), *(rotations[each] for each in ropes))
            if any(kind.window for kind in kinds):
                window = jnp.array([min(kind.window or WIDEST, WIDEST) for kind in kinds], jnp.int32)[index]
            if stack.block.source is not None:
                source, at = spec.place_of(stack.block.source)
                shared = jax.tree.map(itemgetter(at), earlier[source.name].cached)
            own = None if embeddings is None else embeddings[jnp.array(stack.numbers)[index]]
            return LayerInputs(rope, window, shared, own)

        return inputs_at


def build_decoder(spec: DecoderSpec) -> Decoder:
    """The modules of the spec's family."""
    return (spec.modules or Decoder)(spec)


def _with_added(x: Hidden, inserted: Inserted | None, stack: Stack, index: Int[Array, ""]) -> Hidden:
    """A layer's output, with what is added to it."""
    if inserted is None or (added := inserted.added) is None:
        return x
    number = jnp.array(stack.numbers)[index]
    return x + jnp.where(number < len(added), jax.lax.dynamic_index_in_dim(added, number, keepdims=False), 0)


def _layer_of(stacked: DecoderLayer, index: Int[Array, ""]) -> DecoderLayer:
    """By a dynamic slice, whose gradient a training step adds in place."""
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), stacked)
