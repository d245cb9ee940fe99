"""What a case is, and how one side of it runs in a process of its own.

This module and the cases import their libraries only inside a side, so that no side pays for another's imports,
and so that a side can run under another interpreter.
"""

import os
import pickle
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
WARM_UP = 1
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Options:
    samples: int
    threads: Sequence[int]
    model: str
    data: Path | None
    tunix_python: str | None
    pairs: int
    baseline: Path | None
    """Another checkout of jaxrl, to time beside this one."""

    @property
    def steps(self) -> int:
        return WARM_UP + self.samples


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    flops: list[float] = field(default_factory=list)
    """What each sample cannot do without, if that is known."""
    note: str = ""
    peak_bytes: int = 0

    @property
    def mean(self) -> float:
        return statistics.fmean(self.seconds)

    @property
    def flops_a_second(self) -> float:
        return sum(self.flops) / sum(self.seconds)


@dataclass(frozen=True)
class Side:
    name: str
    run: Callable[[], Timing]
    """Must pickle. Its sample number n does the same work as that of the case's other sides."""
    settings: str = ""
    """Tells the sides of one name apart. The fastest of them stands for that peer."""
    python: str = sys.executable
    skip: str = ""
    """Why it cannot run, and the remedy."""


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    ours: Callable[[], Timing]
    peers: Sequence[Side] = ()
    also: Sequence[Side] = ()
    """More timings of jaxrl, which are compared with nothing."""
    warm_up: int = WARM_UP
    """The first samples of each side, which do not count."""
    skip: str = ""


class SideError(Exception):
    pass


def measure(side: Side, warm_up: int, scratch: str) -> Timing:
    """Runs `side` in a new process, whose temporary files go to `scratch`."""
    message = Path(scratch, "side.pickle")
    message.write_bytes(pickle.dumps(side.run))
    command = [side.python, "-c", "from benchmarks.harness import serve; serve()", message]
    environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": str(ROOT), "TMPDIR": scratch}
    try:
        process = subprocess.Popen(command, env=environment, stdout=sys.stderr)
    except OSError as error:
        raise SideError(f"cannot start {side.python}: {error.strerror}") from error
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode == -signal.SIGKILL:
        raise SideError("killed, most likely for lack of memory")
    if process.returncode:
        raise SideError(f"exit status {process.returncode}")
    timing = pickle.loads(message.read_bytes())
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return replace(timing, seconds=timing.seconds[warm_up:], flops=timing.flops[warm_up:], peak_bytes=peak)


def serve() -> None:
    """The other end of `measure`."""
    message = Path(sys.argv[1])
    message.write_bytes(pickle.dumps(pickle.loads(message.read_bytes())()))


def between(moments: Sequence[float]) -> Timing:
    return Timing([end - start for start, end in pairwise(moments)])


def time_calls(run: Callable[[int], object], samples: int, calls: int = 1) -> Timing:
    """Samples of that many calls each. `run` gets the number of its call."""
    moments = [time.perf_counter()]
    for sample in range(samples):
        for call in range(calls):
            run(sample * calls + call)
        moments.append(time.perf_counter())
    return between(moments)


def exact_text(tokens: int, rng: random.Random) -> str:
    """Text of exactly that many of SmolLM2's tokens: each of these words is one."""
    words = ["the", "river", "stone", "light", "old", "house", "near", "green", "field", "and", "small", "bird"]
    return "".join(f" {rng.choice(words)}" for _ in range(tokens))


def exact_pair(prompt: int, answer: int, rng: random.Random) -> dict[str, str]:
    """A pair of those lengths, once a trainer has ended each answer with EOS."""
    lengths = {"prompt": prompt, "chosen": answer - 1, "rejected": answer - 1}
    return {name: exact_text(tokens, rng) for name, tokens in lengths.items()}
