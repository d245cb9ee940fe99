"""The run's side of the loggers."""

import importlib.util
import logging
import sys
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

from jaxrl.devices import stopping
from jaxrl.errors import Stopped, UserError
from jaxrl.harmless import harmless
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.history import Metrics
from jaxrl.runs.log import METRICS, read_lines
from jaxrl.training.callbacks.base import BuiltIn, Run
from jaxrl.training.config import Config
from jaxrl.training.loggers.clients.base import Outcome, RemoteRun
from jaxrl.training.loggers.remote_runs import choose_remote_runs
from jaxrl.training.loggers.spool import Spool, TableRows, entries_of
from jaxrl.training.loggers.supervisor import Supervisor

logger = logging.getLogger(__name__)

_SECONDS_TO_FINISH, _SECONDS_AFTER_A_SIGNAL, _SECONDS_IN_SILENCE = 120.0, 5.0, 10.0


def check_loggers(config: Config) -> None:
    """Refuses a logger whose client is not installed. It imports none of them."""
    missing = [service for service in dict.fromkeys(config.train.report_to) if not _is_installed(service)]
    if missing:
        raise UserError(
            f"train.report_to: there is no client for {' or '.join(missing)} here. "
            f"Run `pip install '.[{','.join(missing)}]'` in jaxrl's checkout, or take it out of train.report_to."
        )


def _is_installed(package: str) -> bool:
    # W&B leaves a folder named wandb in the working directory, which Python takes for a package with no origin.
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin)


class Loggers(BuiltIn):
    """Spools the log for the clients, and waits for them only at the end."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._spool: Spool | None = None
        self._supervisors: list[Supervisor] = []
        self._tables: dict[str, TableRows] = {}
        self._is_finished = False

    def on_start(self, run: Run) -> None:
        # The loop raises the stop again, on all hosts together.
        with harmless("Starting the loggers"), suppress(Stopped):
            self._spool = spool = Spool()
            for service, remote in stopping.anywhere(lambda: self._prepare(spool, run.step)).items():
                self._supervisors.append(Supervisor(service, remote, spool.file.fileno()))

    def with_completions(self, run: Run, split: str, completions: Sequence[dict[str, Any]]) -> None:
        if completions:
            self._tables[f"{split}/completions"] = [{"step": run.step} | line for line in completions]

    def on_log(self, run: Run, metrics: Metrics) -> None:
        tables, self._tables = self._tables, {}
        if self._spool and self._supervisors:
            with harmless("Passing the metrics to the loggers"):
                self._spool.append(entries_of(run.step, metrics, tables))

    on_evaluate = on_log

    def on_end(self, run: Run) -> None:
        self._is_finished = True

    def close(self) -> None:
        """Lets the clients send what is left, for a limited time that a signal cuts short."""
        supervisors, self._supervisors = self._supervisors, []
        error = sys.exception()
        outcome: Outcome = "stopped" if isinstance(error, Stopped | KeyboardInterrupt | SystemExit) else "failed"
        try:
            for supervisor in supervisors:
                supervisor.finish("finished" if self._is_finished else outcome)
            # This is the second Ctrl-C, which waits for nothing.
            if not isinstance(error, KeyboardInterrupt):
                _wait_for(supervisors, is_stopped=isinstance(error, Stopped))
        finally:
            for supervisor in supervisors:
                supervisor.close()
            if self._spool:
                self._spool.file.close()

    def _prepare(self, spool: Spool, resumed_step: int) -> dict[str, RemoteRun]:
        spool.append([self._config.model_dump(mode="json", exclude={"distributed"})])
        # A service may lack some of these: it was down, the machine died, or it has only now been named.
        for line in read_lines(self._folder.path / METRICS) if resumed_step else ():
            if isinstance(step := line.get("step"), int) and step <= resumed_step:
                spool.append(entries_of(step, line, is_earlier=True))
        return choose_remote_runs(self._config.train, self._folder)


def _wait_for(supervisors: Sequence[Supervisor], is_stopped: bool) -> None:
    def wait_in_peace() -> None:
        if late := wait(endings, _SECONDS_IN_SILENCE).not_done:
            names = " and ".join(supervisor.service for supervisor in supervisors if supervisor.ending in late)
            logger.info(f"Waiting for {names} to take the last of the log, for {_SECONDS_TO_FINISH:g} s at most.")
            wait(endings, _SECONDS_TO_FINISH)

    endings = [supervisor.ending for supervisor in supervisors]
    if not is_stopped:
        with suppress(Stopped):
            return stopping.anywhere(wait_in_peace)
    wait(endings, _SECONDS_AFTER_A_SIGNAL)
