"""Whether a run's batches fill its devices, and what would."""

from dataclasses import replace

import numpy as np

from jaxrl.data.batching.order import Order
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices.slices import chip_of, slices_of
from jaxrl.training.geometry import Geometry
from jaxrl.training.job import Job

_MOSTLY_EMPTY, _WELL_FILLED = 0.5, 0.8


def emptiness_warnings(job: Job, train: Dataset, shape: MicrobatchShape) -> list[str]:
    """A warning if most slots would be empty, with the batch size or the smaller slice that would fill them."""
    if (geometry := job.geometry(train)) is None:
        # Where the config fixes the width, only a row with no example counts as empty.
        geometry = Geometry(np.ones_like(train.sizes), job.order(train), 1, 1, 1, shape.rows, False, 0.0, 1.0)
        shape = geometry.shape()
    if (share := geometry.filled_share(shape)) >= _MOSTLY_EMPTY:
        return []
    cures = [cure for cure in (_larger_batch(geometry), _fewer_devices(job, geometry)) if cure]
    if not cures:
        return []
    return [
        f"At most {share:.0%} of the slots hold a token: a batch of {geometry.order.batch_size} is too small for "
        f"{shape.rows} rows at once. To fill them, {', or '.join(cures)}."
    ]


def _larger_batch(geometry: Geometry) -> str | None:
    order = geometry.order
    for doublings in range(1, (order.examples // order.batch_size).bit_length()):
        size = order.batch_size << doublings
        if _is_well_filled(replace(geometry, order=Order(order.examples, size, order.seed))):
            return f"set train.batch_size={size}"
    return None


def _fewer_devices(job: Job, geometry: Geometry) -> str | None:
    devices = job.mesh.size
    if chip := chip_of(job.mesh.devices.flat[0].device_kind):
        names = {each.chips: each.name for each in slices_of(chip.generation)}
    else:
        names = {count: f"{count} of the {devices} devices" for count in range(1, devices)}
    for count in sorted(names, reverse=True):
        rows, rest = divmod(geometry.rows * count, devices)
        if count < devices and not (rest or devices % count) and _is_well_filled(replace(geometry, rows=rows)):
            return f"use {names[count]}, if the run fits there"
    return None


def _is_well_filled(geometry: Geometry) -> bool:
    return geometry.filled_share(geometry.shape()) >= _WELL_FILLED
