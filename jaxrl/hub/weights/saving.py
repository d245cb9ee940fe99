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
from jaxrl.hub.weights.loading import Tensor, factors_and_rest, require_tensors, tensors_of
from jaxrl.hub.weights.stored import Stored
from jaxrl.hub.weights.tensor_format import FLOATS, blank_file
from jaxrl.hub.weights.weight_file import publish_weights
from jaxrl.models.base import Model, Params, Spec
from jaxrl.models.lora import PARTS, part_name
from jaxrl.models.naming import Naming
from jaxrl.storage import publish_text

FILE_BYTES = 4 * 10**9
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
        places = {model.naming.for_export(x): file for file, group in zip(files, groups, strict=True) for x in group}
        total = sum(map(math.prod, shapes.values())) * np.dtype(dtype).itemsize
        index = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
        yield WEIGHTS_INDEX, lambda path: publish_text(epath.Path(path), index)


def adapter_file(model: Model[Spec], params: Params, dtype: DTypeLike, *, writes: bool = True) -> OutputFile:
    """The LoRA adapter alone."""
    tensors = {PREFIX + name: tensor for name, tensor in tensors_of(model, factors_and_rest(params)[0]).items()}
    contents, views = blank_file({name: x.shape for name, x in tensors.items()} if writes else {}, dtype)
    for name, tensor in tensors.items():
        gathered = _gather(tensor)
        if writes:
            views[name][...] = gathered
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


def _gather_file(
    model: Model[Spec],
    held: Mapping[str, Tensor],
    stored: Stored | None,
    shapes: Shapes,
    dtype: DTypeLike,
    writes: bool,
) -> Callable[[os.PathLike[str]], None]:
    """Fetches what the devices hold of one file. Reading `stored` may fail, so it waits until the file is written."""
    exported = model.naming.for_export
    contents, views = blank_file({exported(name): shape for name, shape in shapes.items()} if writes else {}, dtype)

    def fill(name: str, weight: np.ndarray, parts: Mapping[str, np.ndarray]) -> None:
        views[exported(name)][...] = model.lora.merge(name, weight, parts) if model.lora and parts else weight

    waiting = {}
    for name in shapes:
        weight = _gather(held[name]) if name in held else None
        parts = {part: _gather(held[part_name(name, part)]) for part in PARTS if part_name(name, part) in held}
        if writes and weight is None:
            waiting[name] = jax.device_get(parts)
        elif writes:
            fill(name, np.asarray(weight), jax.device_get(parts))

    def write(path: os.PathLike[str]) -> None:
        for name, parts in waiting.items():
            assert stored
            fill(name, stored.read(name), parts)
        publish_weights(epath.Path(path), contents)

    return write


def _gather(tensor: Tensor) -> jax.Array:
    """The whole tensor, on one of this host's devices."""
    sharding = getattr(tensor.leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return _select(tensor.leaf, tensor.layer)
    everywhere = NamedSharding(sharding.mesh, PartitionSpec())
    whole = jax.jit(_select, out_shardings=everywhere)(tensor.leaf, tensor.layer)
    # A host that copies nothing would run ahead, and fill its devices with tensors.
    return whole.block_until_ready().addressable_data(0)


def _select(weight: jax.Array, layer: int | None) -> jax.Array:
    return weight if layer is None else weight[layer]
