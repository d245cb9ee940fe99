"""The one answer to which platform a program is for."""

import jax
from jax.sharding import Mesh


def platform_of(mesh: Mesh) -> str:
    """cpu, gpu or tpu."""
    return mesh.devices.flat[0].platform


def runs_on_cpu() -> bool:
    """Whether the program that is being traced is for a mesh of CPUs."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.device_kind == "cpu"
