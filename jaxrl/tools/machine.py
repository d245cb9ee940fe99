"""Devices and meshes, in the words of every command."""

from collections.abc import Mapping

import jax

from jaxrl.wording import counted


def describe_machine() -> str:
    """Such as `16 x TPU v5 lite on 4 hosts`."""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind} on {counted(jax.process_count(), 'host')}"


def describe_mesh(sizes: Mapping[str, int]) -> str:
    """Such as `data 1 x fsdp 16 x tensor 1`."""
    return " x ".join(f"{axis} {size}" for axis, size in sizes.items())
