"""Stand-ins for the devices of a TPU slice, for machines without the TPU compiler."""

import itertools

import jax

from jaxrl.devices.slices import parse_slice

KINDS = {"v4": "TPU v4", "v5e": "TPU v5 lite", "v5p": "TPU v5", "v6e": "TPU v6 lite"}


class Chip:
    """What JAX reads of a TPU device to lay out a mesh."""

    platform, core_on_chip, num_cores = "tpu", 0, 1

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __getattr__(self, name):
        """Lowering also asks for a client and its kinds of memory."""
        return getattr(jax.devices()[0], name)


def chips_of(name, slices=1):
    """A host of a pod has a square of four chips."""
    tpu = parse_slice(name)
    shape = [int(side) for side in tpu.topology.split(":")[1].split("x")] + [1]
    chips, hosts = [], {}
    for index, z, y, x in itertools.product(range(slices), *map(range, shape[2::-1])):
        host = hosts.setdefault((index, x // 2, y // 2, z) if tpu.hosts > 1 else index, len(hosts))
        kind = KINDS[tpu.chip.generation]
        chips.append(Chip(id=len(chips), coords=(x, y, z), device_kind=kind, process_index=host, slice_index=index))
    return chips


def lower_for_tpu(traced):
    """As far as JAX goes without the compiler: StableHLO, with the Pallas kernels in Mosaic."""
    return traced.lower(lowering_platforms=("tpu",)).as_text()
