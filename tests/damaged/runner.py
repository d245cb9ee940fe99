"""Feeds a parser its inputs in a child process, which has a limit on its memory and on the time for each input.

A parser is a function from a scratch folder to two others: one makes an input from a `random.Random`, and one reads it.
"""

import json
import os
import random
import resource
import signal
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

from jaxrl import UserError

CPU_SECONDS = 1
MEMORY_BYTES = 2**30
"""Address space, beyond what the process has before the first input."""
LONGEST_MESSAGE = 4000
# For a parser that waits, and so uses no CPU.
_WALL_SECONDS = 60


class Outcome(NamedTuple):
    kind: str
    """`result`, `error` for a clear one, or `failure`."""
    cause: str = ""


def outcomes(name, parser, numbers, seed=0):
    """Yields the outcome of each input of a range. An input follows from the seed, the name and its number alone."""
    with tempfile.TemporaryDirectory() as folder:
        while numbers:
            reading, writing = os.pipe()
            if not (child := os.fork()):
                try:
                    _serve(name, parser, numbers, seed, Path(folder), open(writing, "w", buffering=1))  # noqa: SIM115
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            os.close(writing)
            with open(reading) as lines:
                finished = [Outcome(*json.loads(line)) for line in lines]
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if status > 0:
                raise RuntimeError(f"The inputs of {name} could not be made.")
            if status < 0:
                is_late = -status in (signal.SIGPROF, signal.SIGALRM)
                finished.append(Outcome("failure", "over the time limit" if is_late else signal.Signals(-status).name))
            yield from finished
            numbers = numbers[len(finished) :]


def _serve(name, parser, numbers, seed, folder, pipe):
    tempfile.tempdir = str(folder)
    make, read = parser(folder)
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in numbers:
        arguments = make(random.Random(f"{seed} {name} {number}"))
        # Neither signal has a handler, so each ends the process even inside C code.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        signal.alarm(_WALL_SECONDS)
        outcome = _outcome(read, arguments)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(outcome), file=pipe)


def _outcome(read, arguments):
    try:
        read(*arguments)
    except UserError as error:
        if len(str(error)) > LONGEST_MESSAGE:
            return Outcome("failure", f"a message too long to read: {str(error)!r:.100}")
        return Outcome("error")
    # A panic in a Rust library is no `Exception`.
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in frames[::-1] if "/jaxrl/" in frame.filename), frames[-1])
        return Outcome("failure", f"{type(error).__name__} in {Path(frame.filename).name}:{frame.name}: {error!s:.100}")
    return Outcome("result")
