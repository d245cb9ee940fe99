"""An order of a TPU slice's chips in which each axis of the mesh runs around a ring of physical neighbours."""

import math
from collections.abc import Sequence

import jax
import numpy as np

_MOST_CHIPS = 32
"""Larger slices may have links that wrap around, and JAX gives each of their sides to an axis of the mesh."""


def in_rings(sizes: Sequence[int], devices: Sequence[jax.Device]) -> np.ndarray | None:
    """`devices` on the axes `data`, `fsdp` and `tensor`. None unless they are a whole, small block of TPU chips."""
    if devices[0].platform != "tpu" or len(devices) > _MOST_CHIPS or len(devices).bit_count() > 1:
        return None
    sides = [len(set(side)) for side in zip(*(device.coords for device in devices), strict=True)]
    if math.prod(sides) != len(devices):
        return None
    chips = np.reshape(sorted(devices, key=lambda device: tuple(device.coords)), sides)
    data, _, tensor = sizes
    # A host has a square of four chips, so a group either lies within one host or is made of whole hosts.
    groups = _cut(chips, _compact(chips.shape, tensor))
    replicas = _cut(groups, _compact(groups.shape, groups.size // data))
    return np.array([[_ring(group) for group in _ring(replica)] for replica in _ring(replicas)])


def longest_hops(mesh: np.ndarray) -> tuple[int, ...]:
    """The most links between two chips that follow each other, the last and the first too, for each axis."""
    coords = np.reshape([device.coords for device in mesh.flat], (*mesh.shape, -1))
    return tuple(int(np.abs(coords - np.roll(coords, 1, axis)).sum(-1).max()) for axis in range(mesh.ndim))


def _compact(sides: Sequence[int], size: int) -> list[int]:
    """The block of that size, a power of two, that is closest to a cube."""
    block = [1] * len(sides)
    while math.prod(block) < size:
        block[min((axis for axis, side in enumerate(sides) if block[axis] < side), key=block.__getitem__)] *= 2
    return block


def _cut(grid: np.ndarray, block: Sequence[int]) -> np.ndarray:
    """A coarser grid, each of whose elements is a block of `grid`."""
    blocks = np.empty(np.floor_divide(grid.shape, block), object)
    for index in np.ndindex(blocks.shape):
        blocks[index] = grid[tuple(slice(n * side, (n + 1) * side) for n, side in zip(index, block, strict=True))]
    return blocks


def _ring(grid: np.ndarray) -> np.ndarray:
    """Winds through all but the first column of `grid`, and comes back along that. A line has no ring."""
    grid = grid.squeeze()
    if grid.ndim < 2:
        return grid.ravel()
    if grid.ndim == 3:
        grid = np.stack([_wind(plane) for plane in grid])
    return np.concatenate([grid[:1, 0], _wind(grid[:, 1:]), grid[:0:-1, 0]])


def _wind(plane: np.ndarray) -> np.ndarray:
    """The rows end to end, with every other one reversed."""
    return np.concatenate([row[::-1] if number % 2 else row for number, row in enumerate(plane)])
