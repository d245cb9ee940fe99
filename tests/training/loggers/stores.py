"""Reads back what each service has stored, without its client and in one form."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class StoredRun:
    project: str
    name: str
    steps_setting: int
    """The latest `train.steps` in its config."""
    status: object = None
    points: dict = field(default_factory=lambda: defaultdict(list))
    """Each metric's steps and values, with any that came twice."""
    tables: dict = field(default_factory=dict)
    """The rows, by name and step."""

    def steps(self, metric):
        return [step for step, _ in self.points[metric]]


def select(path, query, *values):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(query, values).fetchall()


def rows_of(table):
    return [dict(zip(table["columns"], cells, strict=True)) for cells in table["data"]]


def wandb_runs(server):
    for run in list(server.runs.values()):
        steps = json.loads(run["config"]).get("train", {"value": {}})["value"].get("steps")
        stored = StoredRun(run["project"], run["displayName"], steps, run.get("exitcode"))
        for row in map(json.loads, list(run["history"].values())):
            for key, value in row.items():
                if isinstance(value, dict):
                    stored.tables[key, row["train/global_step"]] = rows_of(json.loads(run["files"][value["path"]]))
                else:
                    stored.points[key].append((row["train/global_step"], value))
        yield stored


def trackio_runs(folder):
    for path in sorted(folder.glob("*.db")):
        for run, name, config in select(path, "SELECT run_id, run_name, config FROM configs ORDER BY id"):
            stored = StoredRun(path.stem, name, json.loads(config)["train"]["steps"])
            for step, row in select(path, "SELECT step, metrics FROM metrics WHERE run_id = ? ORDER BY id", run):
                for key, value in json.loads(row).items():
                    if isinstance(value, dict):
                        stored.tables[key, step] = value["_value"]
                    else:
                        stored.points[key].append((step, value))
            yield stored


def mlflow_runs(path):
    query = "SELECT run_uuid, e.name, r.name, status, artifact_uri FROM runs r JOIN experiments e USING (experiment_id)"
    for run, project, name, status, artifacts in select(path, f"{query} ORDER BY start_time"):
        settings = {}
        for table in ("params", "tags"):
            settings |= select(path, f"SELECT key, value FROM {table} WHERE run_uuid = ?", run)
        stored = StoredRun(project, name, json.loads(settings["train.steps"]), status)
        for key, *point in select(path, "SELECT key, step, value FROM metrics WHERE run_uuid = ? ORDER BY step", run):
            stored.points[key].append(tuple(point))
        for file in Path(artifacts).rglob("*.json"):
            stored.tables[str(file.parent.relative_to(artifacts)), int(file.stem)] = rows_of(
                json.loads(file.read_text())
            )
        yield stored
