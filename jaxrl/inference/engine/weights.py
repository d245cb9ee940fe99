"""A decoder's weights as decoding wants them: in the compute type, and split so that only the tokens travel."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxrl.devices import stopping
from jaxrl.devices.placement import replicated
from jaxrl.devices.platform import platform_of
from jaxrl.devices.sharding import abstract_array
from jaxrl.models.base import Params, abstract_param
from jaxrl.models.decoder.experts import Experts
from jaxrl.models.decoder.layer import DecoderLayer
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.decoder.spec import Stack
from jaxrl.models.decoder.transformer import Decoder
from jaxrl.models.layers import Linear, map_params

Leaves = list[Any]
"""The arrays of `DecodingWeights`. `jax.jit` takes a list far faster than modules."""


class DecodingWeights(NamedTuple):
    decoder: Decoder
    """Without its layers and its output head."""
    head: Float[Array, "vocab embed"]
    layers: dict[str, DecoderLayer]
    """By stack. A `Linear` may be a list of each layer's own."""

    def layer_at(self, stack: Stack, number: Int[Array, ""]) -> DecoderLayer:
        def pick(part: Any) -> Any:
            if isinstance(part, Experts):
                return part.at_layer(number)
            if not isinstance(part, list):
                return part[number]
            # Only the products are compiled for each layer, and they are calls into a library.
            return partial(jax.lax.switch, number, [linear.__call__ for linear in part])

        return jax.tree.map(pick, self.layers[stack.name], is_leaf=lambda part: isinstance(part, list | Experts))


class WeightLayout:
    """Lays a model's weights out on a decoding `mesh`. What already lies as it should is not copied."""

    def __init__(self, model: LanguageModel, mesh: Mesh) -> None:
        self._model = model
        # On a CPU, picking a matrix from its stack would copy it for every token.
        self._unstacks = platform_of(mesh) == "cpu" and mesh.size == 1

        def describe(param: nnx.Variable) -> nnx.Variable:
            return param.replace(abstract_param(param, mesh, model.dtype))

        decoder, head, layers = jax.eval_shape(self._pick, model.shapes)
        head = abstract_array(mesh, head.shape, model.dtype, ("vocabulary", None))
        self._wanted = DecodingWeights._make([map_params(describe, decoder), head, map_params(describe, layers)])
        unstacked = self._wanted._replace(layers=self._unstacked(self._wanted.layers))
        self.abstract, self._structure = jax.tree.flatten(unstacked)
        self._convert = jax.jit(self._converted)

    def lay_out(self, params: Params) -> Leaves:
        """Every host calls it."""
        stopping.check()
        weights, structure = jax.tree.flatten(self._pick(params))
        wanted = jax.tree.leaves(self._wanted)
        misfits = {
            index: x
            for index, (x, goal) in enumerate(zip(weights, wanted, strict=True))
            if not (isinstance(x, jax.Array) and x.dtype == goal.dtype and _lies_as(x, goal))
        }
        converted = stopping.launch(self._convert, misfits) if misfits else {}
        weights = [jax.device_put(converted.get(index, x), wanted[index].sharding) for index, x in enumerate(weights)]
        decoder, head, layers = jax.tree.unflatten(structure, weights)
        return jax.tree.leaves((decoder, head, self._unstacked(layers)))

    def traced(self, params: Params) -> jax.stages.Traced:
        """The work of `lay_out` for abstract `params`, if every weight has to be converted."""

        def convert_all(params: Params) -> dict[int, Array]:
            return self._converted(dict(enumerate(jax.tree.leaves(self._pick(params)))))

        return jax.jit(convert_all).trace(params)

    def modules(self, leaves: Leaves) -> DecodingWeights:
        return jax.tree.unflatten(self._structure, leaves)

    def _pick(self, params: Params) -> DecodingWeights:
        decoder = self._model.decoder(params)
        head, layers = decoder.unembedding, decoder.stacks
        del decoder.layers, decoder.lm_head
        return DecodingWeights(decoder, head, layers)

    def _converted(self, weights: dict[int, Array]) -> dict[int, Array]:
        wanted = jax.tree.leaves(self._wanted)
        return {
            index: jax.lax.with_sharding_constraint(x.astype(wanted[index].dtype), wanted[index].sharding)
            for index, x in weights.items()
        }

    def _unstacked(self, layers: dict[str, DecoderLayer]) -> dict[str, DecoderLayer]:
        def unstack(part: Any) -> Any:
            if not isinstance(part, Linear):
                return part
            stacks, structure = jax.tree.flatten(part)
            return [jax.tree.unflatten(structure, layer) for layer in zip(*map(_each_layer, stacks), strict=True)]

        return jax.tree.map(unstack, layers, is_leaf=lambda x: isinstance(x, Linear)) if self._unstacks else layers


def _lies_as(weight: Array, goal: jax.ShapeDtypeStruct) -> bool:
    return weight.sharding.is_equivalent_to(goal.sharding, weight.ndim)


def _each_layer(stack: Any) -> list[Any]:
    """Each layer of a stacked weight. NumPy's views share a CPU array's memory, where JAX's slices would copy it."""
    sharding = replicated(stack.sharding.mesh)
    if isinstance(stack, jax.ShapeDtypeStruct):
        return [jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype, sharding=sharding)] * stack.shape[0]
    return jax.device_put(list(np.asarray(stack)), sharding, may_alias=True)
