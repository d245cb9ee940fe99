"""Whether a run's batches fill its devices, and what would."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from jaxrl.data.batching.order import Order
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices.slices import chip_of, slices_of
from jaxrl.training.geometry import Geometry
from jaxrl.training.job import Job

_MOSTLY_EMPTY, _WELL_FILLED = 0.5, 0.8

Option = tuple[str, Geometry]
"""A change in words, and what it leads to."""


def emptiness_warnings(job: Job, train: Dataset, shape: MicrobatchShape) -> list[str]:
    """A warning if most slots would be empty, with the batch size or the smaller slice that would fill them."""
    if (geometry := job.geometry(train)) is None:
        # Where the config fixes the width, only a row with no example counts as empty.
        geometry = Geometry(np.ones_like(train.sizes), job.order(train), 1, 1, 1, shape.rows, False, 0.0, 1.0)
        shape = geometry.shape()
    if (share := geometry.filled_share(shape)) >= _MOSTLY_EMPTY:
        return []
    cures = [_first_to_fill(options) for options in (_larger_batches(geometry), _fewer_devices(job, geometry))]
    if not any(cures):
        return []
    return [
        f"At most {share:.0%} of the slots hold a token: a batch of {geometry.order.batch_size} is too small for "
        f"{shape.rows} rows at once. To fill them, {', or '.join(filter(None, cures))}."
    ]


def _larger_batches(geometry: Geometry) -> Iterator[Option]:
    order = geometry.order
    for doublings in range(1, (order.examples // order.batch_size).bit_length()):
        size = order.batch_size << doublings
        larger = Order(order.examples, size, order.seed, order.groups)
        yield f"set train.batch_size={size}", replace(geometry, order=larger)


def _fewer_devices(job: Job, geometry: Geometry) -> Iterator[Option]:
    devices = job.mesh.size
    if chip := chip_of(job.mesh.devices.flat[0].device_kind):
        names = {each.chips: each.name for each in slices_of(chip.generation)}
    else:
        names = {count: f"{count} of the {devices} devices" for count in range(1, devices)}
    for count in sorted(names, reverse=True):
        rows, rest = divmod(geometry.rows * count, devices)
        if count < devices and not (rest or devices % count):
            yield f"use {names[count]}, if the run fits there", replace(geometry, rows=rows)


def _first_to_fill(options: Iterable[Option]) -> str | None:
    """The first change that fills the rows well, or else the best that fills most of them."""
    best, best_share = None, _MOSTLY_EMPTY
    for words, geometry in options:
        if (share := geometry.filled_share(geometry.shape())) >= _WELL_FILLED:
            return words
        if share > best_share:
            best, best_share = words, share
    return best
