"""Weights as the files of a folder that transformers or PEFT loads, one file at a time.

Every host must exhaust these iterators, since the devices gather each tensor together. Only a host that writes
holds any of the data.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import DTypeLike

from jaxrl.hub.adapter import PREFIX
from jaxrl.hub.folder import ADAPTER_WEIGHTS, WEIGHTS, WEIGHTS_INDEX
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.expert_adapters import peft_name, peft_shape, peft_values
from jaxrl.hub.weights.loading import Tensor, factors_and_rest, require_tensors, tensors_of
from jaxrl.hub.weights.stored import Stored
from jaxrl.hub.weights.tensor_format import FLOATS, blank_file
from jaxrl.hub.weights.weight_file import publish_weights
from jaxrl.models.base import Model, Params, Spec
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.lora import PARTS, part_name
from jaxrl.models.naming import Naming
from jaxrl.storage import publish_text

FILE_BYTES = 4 * 10**9
GATHER_BYTES = 2**29
"""Every device holds this much of a tensor at once. A layer's experts, whole, could fill it."""
CONCURRENT_UPLOADS = 3
"""Files that are on their way to a bucket while the next is gathered."""

OutputFile = tuple[str, Callable[[os.PathLike[str]], object]]
"""A file's name, and a function that writes it to a path, local or `gs://`. That function uses no device."""

Shapes = Mapping[str, tuple[int, ...]]


def needs_starting_weights(model: Model[Spec]) -> bool:
    """Whether an export holds more than the trained weights."""
    return bool(model.split(model.shapes)[1]) or model.naming.unused != Naming.unused


def starting_tensors(model: Model[Spec], start: Pretrained | None) -> Stored | None:
    """The tensors of `start`, if an export needs them."""
    if start is None or start.config.from_scratch or not needs_starting_weights(model):
        return None
    stored = start.open_weights(model)
    require_tensors(stored, model, factors_and_rest(model.shapes)[1])
    return stored


def weight_files(
    model: Model[Spec], params: Params, dtype: DTypeLike, stored: Stored | None, *, writes: bool = True
) -> Iterator[OutputFile]:
    """The whole model, with LoRA merged in. What `params` lacks comes from `stored`, unrounded."""
    held = tensors_of(model, params)
    shapes = {name: tensor.shape for name, tensor in tensors_of(model, factors_and_rest(model.shapes)[1]).items()}
    if stored:
        unused = {name: x for name, x in stored.tensors.items() if re.search(model.naming.unused, name)}
        shapes |= {name: tensor.shape for name, tensor in unused.items() if tensor.kind in FLOATS}

    groups = group_into_files(shapes, dtype)
    count = len(groups)
    files = [WEIGHTS] if count == 1 else [f"model-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)]
    for file, group in zip(files, groups, strict=True):
        yield file, _gather_file(model, held, stored, group, dtype, writes)
    if count > 1:
        places = {x: file for file, group in zip(files, groups, strict=True) for x in _exported_shapes(model, group)}
        total = sum(map(math.prod, shapes.values())) * np.dtype(dtype).itemsize
        index = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
        yield WEIGHTS_INDEX, lambda path: publish_text(epath.Path(path), index)


def adapter_file(model: Model[Spec], params: Params, dtype: DTypeLike, *, writes: bool = True) -> OutputFile:
    """The LoRA adapter alone, with a reward model's head."""
    tensors = tensors_of(model, model.split(params)[0])
    names = {name: PREFIX + peft_name(name, tensors) for name in tensors}
    shapes = {names[name]: peft_shape(name, tensor.shape) for name, tensor in tensors.items()}
    contents, views = blank_file(shapes if writes else {}, dtype)
    for name, tensor in tensors.items():
        gathered = _gather(tensor, writes)
        if writes:
            views[names[name]][...] = peft_values(name, gathered)
    return ADAPTER_WEIGHTS, lambda path: publish_weights(epath.Path(path), contents)


def group_into_files(shapes: Shapes, dtype: DTypeLike) -> list[Shapes]:
    """The tensors in order, in groups of at most `FILE_BYTES`. A larger tensor is alone in its group."""
    groups: list[dict[str, tuple[int, ...]]] = [{}]
    filled = 0
    for name, shape in shapes.items():
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if filled and filled + size > FILE_BYTES:
            groups.append({})
            filled = 0
        groups[-1][name] = shape
        filled += size
    return list(groups)


def _exported_shapes(model: Model[Spec], shapes: Shapes) -> Shapes:
    """The names and shapes that these tensors have in an export."""
    blanks = {name: np.broadcast_to(0, shape) for name, shape in shapes.items()}
    return {x: part.shape for name in shapes for x, part in model.naming.exported_tensors(name, blanks[name]).items()}


def _gather_file(
    model: Model[Spec],
    held: Mapping[str, Tensor],
    stored: Stored | None,
    shapes: Shapes,
    dtype: DTypeLike,
    writes: bool,
) -> Callable[[os.PathLike[str]], None]:
    """Fetches what the devices hold of one file. Reading `stored` may fail, so it waits until the file is written."""
    contents, views = blank_file(_exported_shapes(model, shapes) if writes else {}, dtype)
    experts = model.spec.experts if isinstance(model.spec, DecoderSpec) else None

    def fill(name: str, weight: np.ndarray, parts: Mapping[str, np.ndarray]) -> None:
        if model.lora and parts:
            weight = model.lora.merge(name, weight, parts, inputs_first=bool(experts and experts.inputs_first))
        for exported, values in model.naming.exported_tensors(name, weight).items():
            views[exported][...] = values

    waiting = {}
    for name in shapes:
        weight = _gather(held[name], writes) if name in held else None
        parts = {x: _gather(held[part_name(name, x)], writes) for x in PARTS if part_name(name, x) in held}
        if not writes:
            continue
        if weight is None:
            waiting[name] = parts
        else:
            fill(name, weight, parts)

    def write(path: os.PathLike[str]) -> None:
        for name, parts in waiting.items():
            assert stored
            fill(name, stored.read(name), parts)
        publish_weights(epath.Path(path), contents)

    return write


def _gather(tensor: Tensor, writes: bool) -> np.ndarray:
    """The whole tensor, in the memory of a host that `writes`. Any other gets an empty array."""
    sharding = getattr(tensor.leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return np.asarray(tensor.leaf if tensor.layer is None else tensor.leaf[tensor.layer])
    if not tensor.shape:
        return np.asarray(tensor.leaf)[... if tensor.layer is None else tensor.layer]
    axis, length = _pieces(tensor, sharding)
    select = jax.jit(_select, static_argnums=(3, 4), out_shardings=NamedSharding(sharding.mesh, PartitionSpec()))
    whole = np.empty(tensor.shape if writes else 0, tensor.leaf.dtype)
    for start in range(0, tensor.shape[axis], length):
        # The last piece overlaps the one before, so that all have one shape.
        start = min(start, tensor.shape[axis] - length)
        # A host that copies nothing would run ahead, and fill its devices with pieces.
        piece = select(tensor.leaf, tensor.layer, start, length, axis).block_until_ready()
        if writes:
            whole[*[slice(None)] * axis, start : start + length] = piece.addressable_data(0)
    return whole


def _pieces(tensor: Tensor, sharding: NamedSharding) -> tuple[int, int]:
    """The axis along which to gather a tensor, and how much of it at a time. Only one that is not split is cut."""
    on_a_device = sharding.shard_shape(tensor.leaf.shape)[-len(tensor.shape) :]
    count = math.ceil(math.prod(tensor.shape) * tensor.leaf.dtype.itemsize / GATHER_BYTES)
    for axis, size in enumerate(tensor.shape):
        if on_a_device[axis] == size:
            return axis, math.ceil(size / count)
    return 0, tensor.shape[0]


def _select(weight: jax.Array, layer: int | None, start: int, length: int, axis: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(weight if layer is None else weight[layer], start, length, axis)
