"""The program that runs math-verify. It reads `[answer, completion]` as a line of JSON, and writes its verdict.

It imports nothing of jaxrl. A child does the work, and the kernel ends it when a question has had its CPU time,
even inside one endless multiplication. This process then answers `null`, and forks the next.
"""

import json
import logging
import os
import resource
import signal
import sys
from contextlib import suppress
from typing import Any, TextIO

_MOST_BYTES = 2**32


def _verdict(math_verify: Any, answer: str, completion: str | None) -> bool:
    """Whether the two are equal; with no completion, whether the answer can be read."""
    expected = math_verify.parse(answer, parsing_timeout=None)
    if completion is None:
        return bool(expected)
    given = math_verify.parse(completion, parsing_timeout=None)
    return bool(math_verify.verify(expected, given, timeout_seconds=None))


def _serve(math_verify: Any, replies: TextIO, seconds: float) -> None:
    # macOS has no such limit.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = _verdict(math_verify, *json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=replies, flush=True)


def main(seconds: float) -> None:
    # A shutdown signals every process, and the run must be left to stop by itself. This one ends with its input.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    import math_verify

    # The parser is built at its first use, which each child then inherits.
    _verdict(math_verify, r"$\frac{x}{2}$", "$0.5x$")
    while True:
        if not (child := os.fork()):
            status = 1
            try:
                _serve(math_verify, replies, seconds)
                status = 0
            finally:
                os._exit(status)
        if not os.waitpid(child, 0)[1]:
            return
        print("null", file=replies, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
