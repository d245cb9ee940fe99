"""What a run takes of a TPU VM's disk and memory, from the shapes of its weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax

from jaxrl.devices.sharding import bytes_on_a_device
from jaxrl.devices.slices import BOOT_DISK_BYTES, gib
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.footprint import host_footprint
from jaxrl.storage import is_remote
from jaxrl.tools.plan.blueprint import Blueprint
from jaxrl.training.job import Job
from jaxrl.wording import counted

# An allowance for the system, the Python packages, and the caches of tokens and compiled programs.
_DISK_FOR_THE_REST = 20 * 2**30


@dataclass(frozen=True)
class HostPlan:
    """Estimates for process 0, which needs the most because it also exports."""

    fits: bool
    peak_disk_bytes: int
    disk_limit_bytes: int
    disk_bytes: dict[str, int]
    """The export is written once the last checkpoint is whole, so the peak is less than their sum."""
    peak_memory_bytes: int
    memory_limit_bytes: int
    memory_bytes: dict[str, int]
    """The peak of each stage. They follow each other."""
    checkpoint_bytes: int
    """One checkpoint, over all hosts."""


def plan_host(blueprint: Blueprint) -> HostPlan:
    """The needs of the run on one VM of its slice."""
    job, tpu, programs = blueprint.job, blueprint.tpu, blueprint.programs
    saved = programs.abstract_state, programs.abstract_accumulator.carry
    checkpoint = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(saved))
    disk_limit, to_bucket = BOOT_DISK_BYTES - _DISK_FOR_THE_REST, _writes_to_a_bucket(job)
    # A reference or a teacher may be an adapter on the same base.
    hub_bytes = map(_bytes_on_the_hub, {each.name: each for each in job.model_files}.values())
    footprint = partial(host_footprint, mesh=job.mesh, hosts=tpu.hosts, free_disk=disk_limit, to_bucket=to_bucket)
    weights = footprint(job.model, hub_bytes=hub_bytes)
    others = [footprint(each.plain_model(), hub_bytes=()) for each in job.model_files if each is not job.pretrained]
    # An old checkpoint goes only when the new one is whole.
    being_written = 0 if to_bucket else checkpoint
    kept = job.config.train.keep_checkpoints * being_written
    disk = {"download": weights.load_disk, "checkpoints": kept + being_written, "export": weights.export_disk}
    memory = {
        # The models load one after the other.
        "loading": max(each.load_memory for each in (weights, *others)),
        "saving": min(bytes_on_a_device(saved) * tpu.chips // tpu.hosts, checkpoint),
        "exporting": weights.export_memory,
    }
    peak_disk = weights.load_disk + kept + max(being_written, weights.export_disk)
    return HostPlan(
        fits=peak_disk <= disk_limit and max(memory.values()) <= tpu.host_memory_bytes,
        peak_disk_bytes=peak_disk,
        disk_limit_bytes=disk_limit,
        disk_bytes=disk,
        peak_memory_bytes=max(memory.values()),
        memory_limit_bytes=tpu.host_memory_bytes,
        memory_bytes=memory,
        checkpoint_bytes=checkpoint,
    )


def host_warnings(blueprint: Blueprint, host: HostPlan) -> Iterator[str]:
    """What will not work on the slice's VMs, each with its remedy."""
    tpu, keep = blueprint.tpu, blueprint.job.config.train.keep_checkpoints
    if tpu.hosts > 1 and not _writes_to_a_bucket(blueprint.job):
        yield f"The {tpu.hosts} hosts of {tpu.name} need an output_dir that they all see. Give a gs:// path."
    elif (excess := host.peak_disk_bytes - host.disk_limit_bytes) > 0:
        fewer = keep - math.ceil(excess / host.checkpoint_bytes)
        yield (
            f"Local checkpoints would not fit the VM's boot disk, which has about {gib(host.disk_limit_bytes)} free. "
            f"The run needs {gib(host.peak_disk_bytes)}, with {counted(keep, 'checkpoint')} of "
            f"{gib(host.checkpoint_bytes)} kept and one being written. "
            "Put output_dir in a gs:// bucket or on a disk of its own"
            + (f", or set train.keep_checkpoints={fewer}." if fewer > 0 else ".")
        )
    for stage, needed in host.memory_bytes.items():
        if needed > host.memory_limit_bytes:
            yield (
                f"{stage.capitalize()} takes {gib(needed)} of a host's {gib(host.memory_limit_bytes)} of memory. "
                "Split the weights over more hosts."
            )


def _writes_to_a_bucket(job: Job) -> bool:
    return is_remote(job.config.output_dir or "")


def _bytes_on_the_hub(pretrained: Pretrained) -> int:
    """The size of a model's weights, by the type that `config.json` names; 0 if they lie elsewhere."""
    name, settings = pretrained.name, pretrained.settings
    if pretrained.config.from_scratch or is_remote(name) or Path(name).expanduser().is_dir():
        return 0
    is_half = settings.get("dtype", settings.get("torch_dtype")) in ("bfloat16", "float16")
    return pretrained.plain_model().parameter_count * (2 if is_half else 4)
