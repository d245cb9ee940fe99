"""Cloud TPU chips and slices, by the names that gcloud uses."""

import math
import re
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

from jaxrl.errors import UserError, suggest

_MIB, _GIB = 2**20, 2**30

BOOT_DISK_BYTES = 100 * _GIB
"""Of every TPU VM."""


@dataclass(frozen=True)
class Chip:
    """One chip of a TPU generation."""

    generation: str
    hbm_bytes: int
    """As Google documents it. Its "GB" are binary: the compiler allows more than 16e9 bytes on a "16 GB" chip."""
    usable_hbm_bytes: int
    """The largest program that the TPU compiler accepts, to the MiB. On v5p that is above the documented size."""
    peak_flops: float
    """Operations a second in bfloat16."""
    link_bytes_per_second: float
    """Of one link to a neighbour, one way. It only weighs the choice of row widths, and is unconfirmed."""


@dataclass(frozen=True)
class Slice:
    """The chips that one `gcloud compute tpus tpu-vm create` provides."""

    name: str
    chip: Chip
    chips: int
    hosts: int
    """The number of VMs, which is the number of JAX processes."""
    topology: str

    @property
    def host_memory_bytes(self) -> int:
        """The RAM of one VM."""
        return _GENERATIONS[self.chip.generation].host_gib[self.chips // self.hosts] * _GIB

    @property
    def topology_kwargs(self) -> dict[str, Any]:
        """What `get_topology_desc(self.topology, platform="tpu", **kwargs)` needs to give a real slice's devices."""
        if _GENERATIONS[self.chip.generation].cores == 2:
            # A VM joins a chip's two cores into one device. Without this, v4 has two with half the memory each.
            return {"chip_config_name": "megacore"}
        return {"chips_per_host_bounds": {1: (1, 1, 1), 4: (2, 2, 1), 8: (2, 4, 1)}[self.chips // self.hosts]}


@dataclass(frozen=True)
class _Generation:
    chip: Chip
    prefix: str
    device_kinds: tuple[str, ...]
    cores: int  # A slice's name counts cores, not chips.
    largest_vm: int  # Larger slices are made of VMs with four chips.
    host_gib: dict[int, int]  # A VM's RAM, by its number of chips.
    shapes: tuple[tuple[int, ...], ...]

    def slices(self) -> list[Slice]:
        """Every size, smallest first."""
        return [
            Slice(
                name=f"{self.prefix}-{chips * self.cores}",
                chip=self.chip,
                chips=chips,
                hosts=1 if chips <= self.largest_vm else chips // 4,
                topology=f"{self.chip.generation}:{'x'.join(map(str, shape))}",
            )
            for chips, shape in zip(map(math.prod, self.shapes), self.shapes, strict=True)
        ]


def _3d_shapes(max_chips: int) -> tuple[tuple[int, ...], ...]:
    """Four parts of a 4x4x4 cube, then each whole number of cubes in its most compact arrangement."""
    shapes = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)]
    for cubes in range(1, max_chips // 64 + 1):
        short_sides = combinations_with_replacement(range(1, math.isqrt(cubes) + 1), 2)
        x, y, z = sorted(min(((x, y, cubes // (x * y)) for x, y in short_sides if cubes % (x * y) == 0), key=sum))
        shapes.append((4 * x, 4 * y, 4 * z))
    return tuple(shapes)


_2D_SHAPES = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))

_GENERATIONS = {
    "v4": _Generation(
        Chip("v4", hbm_bytes=32 * _GIB, usable_hbm_bytes=31_484 * _MIB, peak_flops=275e12, link_bytes_per_second=45e9),
        prefix="v4",
        device_kinds=("TPU v4",),
        cores=2,
        largest_vm=4,
        host_gib={4: 407},
        shapes=_3d_shapes(max_chips=4096),
    ),
    "v5e": _Generation(
        Chip("v5e", hbm_bytes=16 * _GIB, usable_hbm_bytes=16_125 * _MIB, peak_flops=197e12, link_bytes_per_second=45e9),
        prefix="v5litepod",
        device_kinds=("TPU v5 lite", "TPU v5e"),
        cores=1,
        largest_vm=8,
        host_gib={1: 48, 4: 192, 8: 384},
        shapes=_2D_SHAPES,
    ),
    "v5p": _Generation(
        Chip("v5p", hbm_bytes=95 * _GIB, usable_hbm_bytes=98_040 * _MIB, peak_flops=459e12, link_bytes_per_second=90e9),
        prefix="v5p",
        device_kinds=("TPU v5", "TPU v5p"),
        cores=2,
        largest_vm=4,
        host_gib={4: 448},
        shapes=_3d_shapes(max_chips=6144),
    ),
    "v6e": _Generation(
        Chip("v6e", hbm_bytes=32 * _GIB, usable_hbm_bytes=31_995 * _MIB, peak_flops=918e12, link_bytes_per_second=90e9),
        prefix="v6e",
        device_kinds=("TPU v6 lite", "TPU v6e"),
        cores=1,
        largest_vm=8,
        host_gib={1: 176, 4: 720, 8: 1440},
        shapes=_2D_SHAPES,
    ),
}
_BY_PREFIX = _GENERATIONS | {generation.prefix: generation for generation in _GENERATIONS.values()}


def parse_slice(name: str) -> Slice:
    """The slice that gcloud calls `name`. `v5e-N` stands for `v5litepod-N`.

    >>> parse_slice("v4-32").chips, parse_slice("v5e-32").chips
    (16, 32)
    """
    match = re.fullmatch(r"(\w+)-(\d+)", name.strip().lower())
    if not match:
        raise UserError(f"{name!r} does not name a TPU slice. Give a generation and a size, such as v5e-16 or v4-32.")
    prefix, size = match[1], int(match[2])
    if prefix not in _BY_PREFIX:
        raise UserError(f"{name!r}: jaxrl knows no TPU generation {prefix!r}. {suggest(prefix, _BY_PREFIX)}")

    generation = _BY_PREFIX[prefix]
    by_size = {tpu.chips * generation.cores: tpu for tpu in generation.slices()}
    if size not in by_size:
        nearest = [n for n in by_size if n < size][-1:] + [n for n in by_size if n > size][:1]
        counted = "chips" if generation.cores == 1 else "cores, two a chip"
        raise UserError(
            f"There is no TPU slice {name!r} (the number counts {counted}). "
            f"Did you mean {' or '.join(f'{prefix}-{n}' for n in nearest)}?"
        )
    return by_size[size]


def slices_of(generation: str) -> list[Slice]:
    """The sizes of a generation such as `v5e`, smallest first. Any other name has none.

    Only powers of two are offered: a size such as v5p-384 exists, but few models' dimensions divide by it.
    """
    known = _BY_PREFIX.get(generation.strip().lower())
    return [tpu for tpu in known.slices() if tpu.chips.bit_count() == 1] if known else []


def larger_slices(tpu: Slice) -> list[Slice]:
    """The larger sizes of the same generation, smallest first."""
    return [other for other in slices_of(tpu.chip.generation) if other.chips > tpu.chips]


def chip_of(device_kind: str) -> Chip | None:
    """The chip behind a JAX device's `device_kind`, or None for any other hardware."""
    return next((g.chip for g in _GENERATIONS.values() if device_kind in g.device_kinds), None)


def gib(count: int) -> str:
    """A number of bytes, for people."""
    return f"{count / _GIB:.2f} GiB"
