"""MLflow."""

import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

from jaxrl.training.loggers.clients.base import PHASES, Client, Outcome, RemoteRun, as_table, tables_may_fail
from jaxrl.training.loggers.spool import Entry, Phase, step_key

_ID_TAG = "jaxrl.id"
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_LONGEST_VALUE = 6000


class MLflowClient(Client):
    """MLflow chooses a run's id itself, so ours is a tag, by which the run is found again."""

    def __init__(self, remote: RemoteRun, config: dict[str, Any]) -> None:
        os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_DISABLE_AGENT_HINT="1")
        # By default it tries for four minutes before it says that the server is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        import mlflow

        self._client = client = mlflow.MlflowClient()
        experiment = self._experiment(remote.project)
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{remote.id}'")
        self._run = (
            found[0] if found else client.create_run(experiment, tags={_ID_TAG: remote.id}, run_name=remote.name)
        )
        self._id = self._run.info.run_id
        client.update_run(self._id, status="RUNNING")
        self._send_config(config)
        self.where = f"run {self._id} of the experiment {remote.project}, at {client.tracking_uri}"

    def last_steps(self) -> dict[Phase, int]:
        return {phase: int(self._run.data.metrics.get(step_key(phase), -1)) for phase in PHASES}

    def send(self, entries: Sequence[Entry]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(_legal(key), value, now, each.step) for each in entries for key, value in each.metrics.items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)
        with tables_may_fail():
            for entry in entries:
                for name, rows in entry.tables.items():
                    # A file for each step: `log_table` would download and upload all earlier rows each time.
                    columns, cells = as_table(rows)
                    # JSON has no NaN.
                    data = json.loads(json.dumps(cells), parse_constant=lambda _: None)
                    path = f"{_legal(name)}/{entry.step}.json"
                    self._client.log_dict(self._id, {"columns": columns, "data": data}, path)

    def finish(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._id, _STATUSES[outcome])

    def _experiment(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        if experiment := self._client.get_experiment_by_name(name):
            return experiment.experiment_id
        try:
            return self._client.create_experiment(name)
        except MlflowException:
            # Another run may have made it this moment.
            if experiment := self._client.get_experiment_by_name(name):
                return experiment.experiment_id
            raise

    def _send_config(self, config: dict[str, Any]) -> None:
        """A parameter cannot change, so a later value, such as a longer run's `train.steps`, is a tag of that name."""
        from mlflow.entities import Param, RunTag

        settings, held = dict(_dotted(config)), self._run.data
        params = [Param(key, value) for key, value in settings.items() if key not in held.params]
        current = held.params | held.tags
        tags = [RunTag(key, value) for key, value in settings.items() if current.get(key, value) != value]
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)


def _dotted(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield _legal(prefix + key), text[:_LONGEST_VALUE]


def _legal(name: str) -> str:
    """MLflow refuses a whole batch for one name such as `pass@4` or `rewards/<lambda>`."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
