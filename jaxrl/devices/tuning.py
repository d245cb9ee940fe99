"""The TPU compiler's options for a training step, by generation."""

import os
from importlib import metadata

from jax.sharding import Mesh

from jaxrl.devices.slices import chip_of

TRIED_LIBTPU = "0.0.42.1"
"""The compiler refuses an option that it does not know, so another release gets none."""

_OPTIONS = {
    # Without these, each gather of a layer's weights blocks. On v5e the gathers overlap by default.
    "v6e": {
        "xla_enable_async_all_gather": "true",
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
        "xla_tpu_scoped_vmem_limit_kib": "98304",
    },
}


def step_options(mesh: Mesh) -> dict[str, str]:
    """The options for this mesh's chips, less any that the user has set in `LIBTPU_INIT_ARGS`.

    JAX takes options only for an outermost `jit`, so they suit no function that a user may call inside their own.
    """
    chip = chip_of(mesh.devices.flat[0].device_kind)
    if chip is None or _installed_libtpu() != TRIED_LIBTPU:
        return {}
    given = {flag.lstrip("-").partition("=")[0] for flag in os.environ.get("LIBTPU_INIT_ARGS", "").split()}
    return {name: value for name, value in _OPTIONS.get(chip.generation, {}).items() if name not in given}


def _installed_libtpu() -> str | None:
    try:
        return metadata.version("libtpu")
    except metadata.PackageNotFoundError:
        return None
