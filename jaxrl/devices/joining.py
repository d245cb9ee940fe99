"""Claiming this machine's TPU, and joining the other hosts of a run."""

import fcntl
import functools
import os
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import jax
from jax._src.clusters import GceTpuCluster, GkeTpuCluster
from pydantic import Field, model_validator

from jaxrl.errors import TransientError, UserError
from jaxrl.interrupts import in_background
from jaxrl.settings import Section

PCI_DEVICES = Path("/sys/bus/pci/devices")
# Not the user's own temporary folder: a second command may come from another account.
LOCKS = Path("/tmp")
_GOOGLE = "0x1ae0"
_TPU_V2_TO_7X = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
# Not JAX's 8482. Any other program that joined there would be taken for a restarted host, and abort the run.
_PORT = "8483"
_A_WEEK = 7 * 24 * 3600


class DistributedConfig(Section):
    coordinator_address: str | None = Field(None, pattern=r"^.+:\d+$")
    """`host:port` of process 0. TPU VMs find each other without this section."""
    num_processes: int | None = Field(None, ge=1)
    """How many processes take part."""
    process_id: int | None = Field(None, ge=0)
    """This process's number, from 0."""
    initialization_timeout: float = Field(300, gt=0, le=24 * 3600)
    """The seconds to wait for the other hosts at the start."""

    @model_validator(mode="after")
    def _all_or_none(self) -> Self:
        if 0 < len(self.changed("coordinator_address", "num_processes", "process_id")) < 3:
            raise ValueError("set coordinator_address, num_processes and process_id together.")
        if self.num_processes and (self.process_id or 0) >= self.num_processes:
            raise ValueError("process_id counts from 0, so it must be below num_processes.")
        return self


def join_hosts(config: DistributedConfig) -> None:
    """Starts `jax.distributed` where the config asks for it or on a slice of several hosts, unless the caller has."""
    if jax.distributed.is_initialized():
        return
    if on_tpu := _is_tpu_vm():
        _claim("tpu", "this machine's TPU", "start this command with JAX_PLATFORMS=cpu")
    address, count, number = config.coordinator_address, config.num_processes, config.process_id
    if address is None and on_tpu:
        address, count, number = _tpu_cluster(config.initialization_timeout)
    if address is None or count == 1:
        return
    host, port = address.rsplit(":", 1)
    _claim(f"{port}-{number}", f"process {number}'s place at {address}", "give this command another `distributed`")
    options = {
        "cluster_detection_method": "deactivate",
        # By default JAX listens on every interface, even for a run that stays on this machine.
        "coordinator_bind_address": f"127.0.0.1:{port}" if host in ("localhost", "127.0.0.1") else None,
        # At its own time limit JAX aborts the process, so ours comes first.
        "initialization_timeout": _A_WEEK,
    }
    # That service swallows SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    joined = in_background(lambda: jax.distributed.initialize(address, count, number, **options))  # type: ignore[arg-type]
    if not wait([joined], config.initialization_timeout).done:
        raise TransientError(
            f"Not all {count} hosts reached {address} within {config.initialization_timeout:g} s. Start the same "
            "command on all of them, check that the port is open, or raise distributed.initialization_timeout."
        )
    if isinstance(error := joined.exception(), RuntimeError):
        raise UserError(
            "distributed: cannot join the other hosts. Start the same command on all of them; from Python, "
            f"call jax.distributed.initialize() before any other JAX call.\n{error}"
        ) from error
    joined.result()


def _tpu_cluster(timeout: float) -> tuple[str | None, int | None, int | None]:
    """The coordinator's address, the count of hosts and this host's number. A lone host, as on Kaggle, has none."""
    cluster: Any = None
    for candidate in (GceTpuCluster, GkeTpuCluster):
        # Outside Google Cloud's own VMs, no metadata server answers.
        with suppress(OSError):
            cluster = cluster or (candidate if candidate.is_env_present() else None)
    if cluster is None or (count := cluster.get_process_count()) == 1:
        return None, None, None
    try:
        address = os.environ.get("JAX_COORDINATOR_ADDRESS") or cluster.get_coordinator_address(
            timeout, os.environ.get("JAX_COORDINATOR_PORT", _PORT)
        )
    except RuntimeError as error:
        raise TransientError(f"{error}. Check that the slice's first host is up, and try again.") from error
    return address, count, cluster.get_process_id()


@functools.cache
def _claim(name: str, what: str, alternative: str) -> IO[bytes]:
    """Takes a lock for as long as this process lives, before a second command could disturb the one that holds it."""
    path = LOCKS / f"jaxrl-{name}.lock"
    # Linux refuses O_CREAT on another account's file in /tmp, even for reading.
    with suppress(FileExistsError):
        path.touch(0o644, exist_ok=False)
    file = path.open("rb")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise UserError(f"Another jaxrl command has {what}. Wait for it to end, or {alternative}.") from None
    # A reward's forked workers may outlive the run.
    os.register_at_fork(after_in_child=file.close)
    return file


def _is_tpu_vm() -> bool:
    """Looks at the hardware, since asking JAX would start it, and asking the metadata server needs a network."""
    if "tpu" not in (jax.config.jax_platforms or "tpu"):  # type: ignore[attr-defined]
        return False
    return any(
        (device / "vendor").read_text().strip() == _GOOGLE and (device / "device").read_text().strip() in _TPU_V2_TO_7X
        for device in PCI_DEVICES.glob("*")
    )
