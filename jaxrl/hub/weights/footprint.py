"""What reading and exporting a model's weights takes on a host, beside what its devices hold."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.hub.repository import fits_the_cache
from jaxrl.hub.weights.loading import factors_and_rest, tensors_of
from jaxrl.hub.weights.saving import CONCURRENT_UPLOADS, GATHER_BYTES, group_into_files, needs_starting_weights
from jaxrl.hub.weights.weight_file import BLOCK_BYTES, CONCURRENT_READS
from jaxrl.models.base import Model, Spec


class Footprint(NamedTuple):
    """Estimates of the peaks, in bytes."""

    load_disk: int
    load_memory: int
    export_disk: int
    """Of the leader, as is `export_memory`. Other hosts hold nothing of an export."""
    export_memory: int


def host_footprint(
    model: Model[Spec], mesh: Mesh, hosts: int, *, hub_bytes: Iterable[int], free_disk: int, to_bucket: bool
) -> Footprint:
    """Estimates what a host needs to load and export float32 weights.

    `hub_bytes` has the size on the hub of each model that the run loads, or 0 for one that lies elsewhere.
    Tensors that an export only copies, such as an unused tower's, are not counted: only the files tell their sizes.
    """
    itemsize = np.dtype(np.float32).itemsize

    def held_by_a_host(weight: jax.ShapeDtypeStruct) -> int:
        on_its_devices = math.prod(weight.sharding.shard_shape(weight.shape)) * mesh.size // hosts
        return min(on_its_devices, weight.size) * itemsize

    shapes = {name: tensor.shape for name, tensor in tensors_of(model, factors_and_rest(model.shapes)[1]).items()}
    files = [sum(map(math.prod, group.values())) * itemsize for group in group_into_files(shapes, np.float32)]
    largest_tensor = max(map(math.prod, shapes.values())) * itemsize
    # An expert is read whole, however large, and is held twice while it is widened or fused.
    experts = [math.prod(shape[1:]) * itemsize for name, shape in shapes.items() if ".experts." in name]
    request = 2 * max(BLOCK_BYTES, *experts) if experts else BLOCK_BYTES
    in_flight = min(CONCURRENT_READS * request, sum(files))
    files_at_once = min(1 + CONCURRENT_UPLOADS if to_bucket else 1, len(files))
    # A merge holds a tensor as stored, in float32, and with its update.
    merging = 3 * largest_tensor * files_at_once
    working = merging if needs_starting_weights(model) else largest_tensor + min(largest_tensor, GATHER_BYTES)
    cached = 0
    for size in hub_bytes:
        cached += size if fits_the_cache(size, free_disk - cached) else 0
    return Footprint(
        load_disk=cached,
        load_memory=max(map(held_by_a_host, jax.tree.leaves(model.abstract_params(mesh)))) + in_flight,
        export_disk=0 if to_bucket else sum(files),
        export_memory=files_at_once * max(files) + working,
    )
