"""Time and memory, as all hosts agree on them."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax

from jaxrl.devices.hosts import from_every_host, from_leader

_MOST_CALLS = 20
_ENOUGH_SECONDS = 8


def median_seconds(call: Callable[[], Any]) -> float:
    """Calls once to warm up, and then for a few seconds. `call` returns the arrays to wait for."""

    def time_one() -> float:
        started = time.perf_counter()
        jax.block_until_ready(call())
        seconds = time.perf_counter() - started
        # One clock decides, so that every host makes the same number of calls.
        return from_leader(lambda: seconds)

    time_one()
    times: list[float] = []
    while len(times) < _MOST_CALLS and sum(times) < _ENOUGH_SECONDS:
        times.append(time_one())
    return statistics.median(times)


def peak_memory() -> int:
    """The most bytes that any device has held so far. For a CPU, that any host's process has."""
    return max(from_every_host(lambda: max(map(_peak_memory_of, jax.local_devices()))))


def _peak_memory_of(device: jax.Device) -> int:
    if stats := device.memory_stats():
        # A TPU counts a program's temporaries as reserved, apart from the arrays in use.
        return stats["peak_bytes_in_use"] + stats.get("peak_bytes_reserved", 0)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
