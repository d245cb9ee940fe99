"""Compiling for a TPU slice that is not there, and reading the result."""

import importlib.util
import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import topologies

from jaxrl.devices.slices import Slice
from jaxrl.errors import UserError

# With these, libtpu neither asks the metadata server where it runs nor takes the lock on the machine's chips.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
# These describe the slice that the machine belongs to, and the ports of a job that may be running on it.
_OF_THIS_MACHINE = (
    *("TPU_WORKER_ID", "TPU_TOPOLOGY", "TPU_HOST_BOUNDS", "TPU_CHIPS_PER_", "TPU_PROCESS_", "TPU_VISIBLE_"),
    *("TPU_RUNTIME_METRICS_PORTS", "CLOUD_TPU_TASK_ID", "MEGASCALE_"),
)
_COLLECTIVE = re.compile(
    r"= \(?(\w+)\[([\d,]*)\].*? (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


@dataclass(frozen=True)
class Compiled:
    peak_bytes: int
    """On one chip, arguments included. This is the figure that the compiler holds against the chip's memory."""
    text: str | None
    """The optimised program, or None if the compiler refused it for want of memory."""


def leave_the_chips_alone() -> None:
    """Makes this process see no TPU, so that it can run beside a job. Call it before anything starts JAX."""
    jax.config.update("jax_platforms", "cpu")
    for name in [name for name in os.environ if name.startswith(_OF_THIS_MACHINE)]:
        del os.environ[name]
    os.environ.update(_OFFLINE)
    os.environ.setdefault("TPU_LOG_DIR", "disabled")


def slice_devices(tpu: Slice) -> list[jax.Device]:
    """Devices that can be compiled for but not run on."""
    leave_the_chips_alone()
    if importlib.util.find_spec("libtpu") is None:
        raise UserError("Planning needs the TPU compiler, which runs on x86-64 Linux. Install jaxrl's tpu extra.")
    return list(topologies.get_topology_desc(tpu.topology, platform="tpu", **tpu.topology_kwargs).devices)


def compile_program(lowered: jax.stages.Lowered) -> Compiled:
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if (needed := _bytes_needed(str(error))) is None:
            raise
        return Compiled(needed, None)
    memory: Any = compiled.memory_analysis()
    return Compiled(memory.peak_memory_in_bytes, compiled.as_text())


def _bytes_needed(message: str) -> int | None:
    """The size that the compiler names when it runs out of HBM."""
    if "RESOURCE_EXHAUSTED" not in message or "hbm" not in message.lower():
        return None
    if size := re.search(r"([\d.]+)([MGT])\b", message):
        return int(float(size[1]) * 1024 ** ("MGT".index(size[2]) + 2))
    return int(size[1]) if (size := re.search(r"size=(\d+)", message)) else None


def collectives(text: str) -> dict[str, list[str]]:
    """The arrays that each kind of collective produces, largest first. One inside a loop is listed once."""
    found: dict[str, dict[str, int]] = defaultdict(dict)
    computation = ""
    for line in text.splitlines():
        computation = computation if line.startswith(" ") else line
        if match := _COLLECTIVE.search(line):
            dtype, shape, kind = match.groups()
            # The compiler writes a reduce-scatter as an all-reduce fused with a slice.
            kind = "reduce-scatter" if "all-reduce-scatter" in computation else kind
            found[kind][f"{dtype}[{shape}]"] = math.prod(int(size) for size in shape.split(",") if size)
    return {kind: sorted(sizes, key=lambda array: -sizes[array]) for kind, sizes in sorted(found.items())}
