"""A client's process: follows the spool, and sends what its service lacks. It loads no jax."""

import json
import math
import os
import select
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from typing import NoReturn, cast

from jaxrl.training.loggers.clients.base import Client, Outcome, RemoteRun
from jaxrl.training.loggers.clients.mlflow_client import MLflowClient
from jaxrl.training.loggers.clients.trackio_client import TrackioClient
from jaxrl.training.loggers.clients.wandb_client import WandbClient
from jaxrl.training.loggers.spool import Entry, SpoolReader

MARK = "jaxrl-logger "
"""Sets this module's reports apart from what a client prints."""

_CLIENTS: dict[str, type[Client]] = {"wandb": WandbClient, "trackio": TrackioClient, "mlflow": MLflowClient}
_POLL_SECONDS = 0.2
_SECONDS_FOR_AN_ANSWER, _SECONDS_AS_AN_ORPHAN = 300, 4


def report(topic: str, text: str = "") -> None:
    with suppress(OSError):
        os.write(1, f"\n{MARK}{json.dumps([topic, text])}\n".encode())


def parse_report(line: str) -> tuple[str, str] | None:
    """The topic and the text of a line that `report` wrote."""
    with suppress(ValueError):
        if line.startswith(MARK):
            topic, text = json.loads(line.removeprefix(MARK))
            return topic, text
    return None


def _leave(topic: str, text: str = "") -> NoReturn:
    """Ends the process without the clients' exit handlers and threads, which may hang."""
    report(topic, text)
    os._exit(0)


class _Watchdog:
    """Hears how the run has ended, and ends this process if the client hangs or outlives the run."""

    def __init__(self, parent: int) -> None:
        self.outcome: Outcome | None = None
        self.alive_at = time.monotonic()
        threading.Thread(target=self._watch, args=[parent], daemon=True).start()

    def _watch(self, parent: int) -> None:
        orphaned_at = math.inf
        while True:
            time.sleep(_POLL_SECONDS)
            if not self.outcome and select.select([0], [], [], 0)[0]:
                self.outcome = cast(Outcome, os.read(0, 64).decode() or "stopped")
            # The pipe alone would not tell: the forked workers of a reward's pool hold it open.
            if os.getppid() != parent:
                self.outcome = self.outcome or "stopped"
                orphaned_at = min(orphaned_at, time.monotonic())
            if time.monotonic() - orphaned_at > _SECONDS_AS_AN_ORPHAN:
                _leave("failed")
            if time.monotonic() - self.alive_at > _SECONDS_FOR_AN_ANSWER:
                _leave("failed", f"It gave no answer in {_SECONDS_FOR_AN_ANSWER} s. Check its address and the network.")


def _follow(service: str, remote: RemoteRun, spool: SpoolReader, watchdog: _Watchdog) -> None:
    config, *lines = spool.read()
    client = _CLIENTS[service](remote, config)
    report("started", client.where)
    held = {} if remote.is_new else client.last_steps()
    last_steps = dict(held or {})
    while True:
        watchdog.alive_at = time.monotonic()
        entries = []
        for entry in (Entry(*line) for line in lines):
            # No service can take a step back, so one that is taken again after a kill stays as it was first sent.
            if entry.step > last_steps.get(entry.phase, -1):
                last_steps[entry.phase] = entry.step
                if held is not None or not entry.is_earlier:
                    entries.append(entry)
        if entries:
            client.send(entries)
        # Before the spool is read, so that no line which came before the outcome is missed.
        outcome = watchdog.outcome
        if not (lines := spool.read()):
            if outcome:
                return client.finish(outcome)
            time.sleep(_POLL_SECONDS)


def main() -> NoReturn:
    service, remote, descriptor, parent = json.loads(sys.argv.pop())
    # A VM that shuts down signals every process, and the run's last lines come after that.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin, sys.stdout = open(os.devnull), open(os.devnull, "w")  # noqa: SIM115

    def show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if category is UserWarning:
            report("warning", str(message))

    warnings.showwarning = show_warning
    try:
        _follow(service, RemoteRun(*remote), SpoolReader(descriptor), _Watchdog(parent))
    except Exception as error:
        _leave("failed", f"{type(error).__name__}: {error}")
    _leave("done")


if __name__ == "__main__":
    main()
