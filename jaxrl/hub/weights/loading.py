"""A model's starting weights, read without ever holding a whole model on one host or device."""

from typing import Any, NamedTuple

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.shards import read_sharded
from jaxrl.hub.weights.stored import Stored
from jaxrl.models.base import Model, Params, Spec, at_layer, dotted, merge, select
from jaxrl.models.lora import is_factor, part_name


class Tensor(NamedTuple):
    """One tensor of a file: a weight of ours, or one layer of a stacked weight."""

    name: str
    leaf: Any
    layer: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leaf.shape if self.layer is None else self.leaf.shape[1:]


def tensors_of(model: Model[Spec], params: Params) -> dict[str, Tensor]:
    """The tensors that hold `params`, by their names in transformers or, for LoRA, in PEFT."""
    return {x.name: x for path, leaf in flatten_dict(params).items() for x in _layers_of(model, path, leaf)}


def _layers_of(model: Model[Spec], path: tuple[Any, ...], leaf: Any) -> list[Tensor]:
    def name(path: str) -> str:
        if not is_factor(path):
            return model.naming.of(path)
        layer, _, part = path.rpartition(".")
        return part_name(model.naming.of(f"{layer}.weight"), part)

    if "layers" not in path:
        return [Tensor(name(dotted(path)), leaf, None)]
    return [Tensor(name(at_layer(dotted(path), layer)), leaf, layer) for layer in range(leaf.shape[0])]


def factors_and_rest(params: Params) -> tuple[Params, Params]:
    """LoRA's weights, and the model's own."""
    return select(params, is_factor), select(params, lambda path: not is_factor(path))


def load_weights(pretrained: Pretrained, model: Model[Spec], abstract: Params, seed: int = 0) -> Params:
    """The starting values of the weights that `abstract` describes. `seed` draws those that no file holds.

    Every host of the mesh calls this.
    """
    factors, rest = factors_and_rest(abstract)
    all_factors, all_the_rest = factors_and_rest(model.shapes)
    parts = []
    if factors and pretrained.adapter:
        parts.append(_read(pretrained.adapter.open_weights(model.naming), model, factors, all_factors))
    elif factors:
        parts.append(model.random_params(jax.random.key(seed), factors, 0.0))
        if rows := select(factors, lambda path: path.endswith("token_rows")):
            parts.append(_starting_rows(pretrained.open_weights(model), model, rows, all_the_rest))
    if rest and pretrained.config.from_scratch:
        parts.append(model.random_params(jax.random.key(seed), rest, pretrained.starting_deviation))
    elif rest:
        parts.append(_read(pretrained.open_weights(model, seed=seed), model, rest, all_the_rest))
    return merge(*parts)


def require_tensors(stored: Stored, model: Model[Spec], params: Params) -> None:
    """Checks that the files hold the tensors of `params`, in their shapes."""
    stored.require({name: tensor.shape for name, tensor in tensors_of(model, params).items()}, model.naming)


def _read(stored: Stored, model: Model[Spec], wanted: Params, whole: Params) -> Params:
    """The `wanted` weights, from files that must hold the `whole`."""
    require_tensors(stored, model, whole)
    params = {}
    for path, leaf in flatten_dict(wanted).items():
        params[path] = read_sharded([stored.tensors[tensor.name] for tensor in _layers_of(model, path, leaf)], leaf)
    return unflatten_dict(params)


def _starting_rows(stored: Stored, model: Model[Spec], wanted: Params, whole: Params) -> Params:
    """Reads the model's own rows of the tokens that an adapter trains, which are their starting values."""
    assert model.lora
    require_tensors(stored, model, whole)
    params = {}
    for path, leaf in flatten_dict(wanted).items():
        name = model.naming.of(dotted((*path[:-1], "weight")))
        rows = stored.read_rows(name, model.lora.trained_ids(name)).astype(leaf.dtype)
        params[path] = jax.make_array_from_callback(leaf.shape, leaf.sharding, rows.__getitem__)
    return unflatten_dict(params)
