"""Trackio: on this machine, on a server of the user's, or in a Space."""

import os
from collections.abc import Sequence
from typing import Any

from jaxrl.training.loggers.clients.base import PHASES, Client, Outcome, RemoteRun, as_table
from jaxrl.training.loggers.spool import Entry, Phase, step_key


class TrackioClient(Client):
    def __init__(self, remote: RemoteRun, config: dict[str, Any]) -> None:
        self._space, self._server = os.environ.get("TRACKIO_SPACE_ID"), os.environ.get("TRACKIO_SERVER_URL")
        # The provenance, and `_Command` below, would describe this process, and not the run.
        os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRACKIO_RECORD_PROVENANCE="0")
        if not self._space:
            # Otherwise it asks the hub for the user's name, even to write a local file.
            os.environ["HF_HUB_OFFLINE"] = "1"
        import trackio

        self._remote = remote
        self._run = trackio.init(
            remote.project,
            remote.name,
            config=config,
            private=True,
            embed=False,
            auto_log_gpu=False,
            auto_log_cpu=False,
            capture_console=False,
        )
        # `init` can resume only by name, which would join two run folders that are both called `dpo`.
        self._run.id = remote.id
        self._run.config.pop("_Command", None)
        self.where = self._space or self._server or f'see it with `trackio show --project "{remote.project}"`'

    def last_steps(self) -> dict[Phase, int]:
        return {phase: max((point["step"] for point in self._points(step_key(phase))), default=-1) for phase in PHASES}

    def send(self, entries: Sequence[Entry]) -> None:
        import trackio

        for entry in entries:
            tables = {name: trackio.Table(*as_table(rows)) for name, rows in entry.tables.items()}
            self._run.log(entry.metrics | tables, step=entry.step)

    def finish(self, outcome: Outcome) -> None:
        self._run.finish()

    def _points(self, metric: str) -> list[dict[str, Any]]:
        from huggingface_hub import get_token
        from trackio.remote_client import RemoteClient
        from trackio.sqlite_storage import SQLiteStorage

        query: dict[str, Any] = {"project": self._remote.project, "run": None, "run_id": self._remote.id}
        if address := self._run.url:
            client = RemoteClient(address, hf_token=get_token() if self._space else None)
            return client.predict(api_name="/get_metric_values", metric_name=metric, **query)
        return SQLiteStorage.get_metric_values(metric_name=metric, **query)
