"""Keeps one client's process going, and turns its troubles into a few warnings."""

import json
import logging
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

from jaxrl.interrupts import in_background
from jaxrl.training.loggers import sender
from jaxrl.training.loggers.clients.base import Outcome, RemoteRun

logger = logging.getLogger(__name__)

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 30.0, 600.0
_SECONDS_BETWEEN_WARNINGS = 600
_TROUBLE = re.compile(r"warning|error|retrying", re.IGNORECASE)
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@|(?<=token=)[^&\s'\"]+")
_LONGEST_MESSAGE = 500


class Supervisor:
    """Starts the client at once, and again after each failure. A new process finds out what the service lacks."""

    def __init__(self, service: str, remote: RemoteRun, spool_descriptor: int) -> None:
        self.service, self._descriptor = service, spool_descriptor
        self._lock, self._is_ending = threading.Lock(), threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._outcome: Outcome | None = None
        self._is_closed = False
        self._shown: set[str] = set()
        self._warned_at: dict[str, float] = {}
        self.ending = in_background(lambda: self._supervise(remote))
        """Says in the end whether the client took all of the log."""

    def finish(self, outcome: Outcome) -> None:
        """Asks the client to send what is left and to end the remote run. It does not wait."""
        with self._lock:
            self._outcome = outcome
            self._tell_outcome()
        self._is_ending.set()

    def close(self) -> None:
        """Kills the client if it is still going."""
        is_complete = self.ending.done() and not self.ending.exception() and self.ending.result()
        with self._lock:
            self._is_closed = True
            self._kill()
        self._is_ending.set()
        if not is_complete:
            remedy = "" if self._outcome == "finished" else " It gets the missing metrics when the run resumes."
            logger.warning(f"{self.service} may lack some of the log. The run folder has all of it.{remedy}")

    def _supervise(self, remote: RemoteRun) -> bool:
        seconds = _FIRST_WAIT_SECONDS
        while True:
            try:
                failure = self._run_client(remote)
            except OSError as error:
                failure = f"Its process did not start: {error}."
            if self._is_closed or failure is None:
                return failure is None
            again = "" if self._is_ending.is_set() else " and is tried again"
            self._warn("failure", f"Logging to {self.service} failed, which does the run no harm{again}.", failure)
            if not again:
                return False
            # The run's end cuts this short, for one last try.
            self._is_ending.wait(seconds)
            seconds = min(2 * seconds, _LONGEST_WAIT_SECONDS)
            remote = remote._replace(is_new=False)

    def _run_client(self, remote: RemoteRun) -> str | None:
        """Runs one process to its end, and returns the reason if it failed."""
        arguments = json.dumps([self.service, remote, self._descriptor, os.getpid()])
        with self._lock:
            if self._is_closed:
                return "The run has ended."
            # In a session of its own it has no terminal to ask for a login on, and gets no Ctrl-C.
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", sender.__name__, arguments],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[self._descriptor],
                start_new_session=True,
            )
            self._tell_outcome()
        try:
            return self._listen(process)
        finally:
            with self._lock:
                self._kill()
                self._process = None
            with process:
                process.wait()

    def _listen(self, process: subprocess.Popen[bytes]) -> str | None:
        assert process.stdout
        last_words = ""
        for line in (raw.decode(errors="replace").strip() for raw in process.stdout):
            match sender.parse_report(line):
                case ("done", _):
                    return None
                case ("failed", reason):
                    return reason
                case ("started", where) if where not in self._shown:
                    self._shown.add(where)
                    logger.info(f"Logging to {self.service}: {_for_the_terminal(where)}")
                case ("warning", text):
                    self._warn("remark", f"{self.service} warns:", text)
                case None if _TROUBLE.search(line):
                    self._warn("remark", f"{self.service} warns:", line)
            last_words = line or last_words
        return f"Its process ended with status {process.wait()}. {last_words.partition(sender.MARK)[0]}"

    def _warn(self, topic: str, opening: str, cause: str) -> None:
        """Shows no cause twice, and on each topic one in ten minutes."""
        is_due = time.monotonic() - self._warned_at.get(topic, -math.inf) > _SECONDS_BETWEEN_WARNINGS
        if is_due and cause not in self._shown:
            self._shown.add(cause)
            self._warned_at[topic] = time.monotonic()
            logger.warning(f"{opening} {_for_the_terminal(cause)}")

    def _tell_outcome(self) -> None:
        if self._outcome and self._process and self._process.stdin:
            with suppress(OSError):
                os.write(self._process.stdin.fileno(), self._outcome.encode())

    def _kill(self) -> None:
        if self._process and self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)


def _for_the_terminal(text: str) -> str:
    """One short line, without the password or token that an address may hold."""
    text = " ".join(_CREDENTIALS.sub("", text).split())
    return "".join(filter(str.isprintable, text))[:_LONGEST_MESSAGE]
