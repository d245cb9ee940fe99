"""`loggers.json`: which run at each service belongs to this run folder."""

import json
import logging
import os
import uuid

from etils import epath

from jaxrl.harmless import harmless
from jaxrl.runs.checkpoints import saved_steps
from jaxrl.runs.folder import RunFolder
from jaxrl.storage import publish_text, reading
from jaxrl.training.config import TrainConfig
from jaxrl.training.loggers.clients.base import RemoteRun

logger = logging.getLogger(__name__)

_PROJECT_VARIABLES = {"wandb": "WANDB_PROJECT", "mlflow": "MLFLOW_EXPERIMENT_NAME"}


def choose_remote_runs(settings: TrainConfig, folder: RunFolder) -> dict[str, RemoteRun]:
    """Each logger's remote run: the recorded one, unless the run starts afresh or asks for another project or name."""
    path = folder.loggers
    with reading(path):
        recorded = _read(path) if saved_steps(folder.checkpoints) else {}
    chosen: dict[str, RemoteRun] = {}
    for service in settings.report_to:
        project = settings.project or os.environ.get(_PROJECT_VARIABLES.get(service, ""))
        old = recorded.get(service)
        # A default gives way to the record: the folder may have moved, and a new shell may lack the variable.
        if old and project in (None, "", old.project) and settings.run_name in (None, old.name):
            chosen[service] = old
        else:
            name = settings.run_name or folder.path.name
            chosen[service] = RemoteRun(uuid.uuid4().hex, project or "jaxrl", name, is_new=True)
    if any(remote.is_new for remote in chosen.values()):
        fields = {key: {"id": r.id, "project": r.project, "name": r.name} for key, r in (recorded | chosen).items()}
        with harmless(f"Writing {path.name}"):
            publish_text(path, json.dumps(fields, indent=2) + "\n")
    return chosen


def _read(path: epath.Path) -> dict[str, RemoteRun]:
    try:
        return {service: RemoteRun(**fields) for service, fields in json.loads(path.read_bytes()).items()}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, AttributeError):
        logger.warning(f"{path} is damaged, so the loggers start new runs.")
        return {}
