"""`metrics.jsonl`, `completions.jsonl` and TensorBoard."""

import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from etils import epath

from jaxrl.storage import copy_files, is_remote, publish_text, reading, writing
from jaxrl.training.metrics import Metrics

METRICS, COMPLETIONS, PREDICTIONS = "metrics.jsonl", "completions.jsonl", "predictions.jsonl"
_SECONDS_BETWEEN_UPLOADS = 60


def read_lines(path: epath.Path) -> Iterator[dict[str, Any]]:
    with reading(path):
        return parse_lines(path.read_bytes() if path.exists() else b"")


def parse_lines(contents: bytes) -> Iterator[dict[str, Any]]:
    """The whole lines. A kill or a full disk can leave half of one, and so does reading a part of a file."""
    for line in contents.splitlines():
        with suppress(ValueError):
            if isinstance(values := json.loads(line), dict):
                yield values


def write_lines(path: epath.Path, lines: Sequence[dict[str, Any]]) -> None:
    publish_text(path, "".join(as_json(line) + "\n" for line in lines))


def last_line(folder: epath.Path) -> dict[str, Any]:
    return [{}, *read_lines(folder / METRICS)][-1]


def as_json(values: dict[str, Any]) -> str:
    """One line. JSON has no NaN, so a non-finite number is null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()})


class Log:
    """Holds each step once: what was logged after the checkpoint that a run resumes from is forgotten.

    An object in Cloud Storage cannot be appended to, so there the files grow locally and are uploaded whole.
    """

    def __init__(self, folder: epath.Path, resumed_step: int) -> None:
        self._folder = folder
        self._staging = TemporaryDirectory() if is_remote(folder) else None
        self._local = Path(self._staging.name if self._staging else folder)
        self._uploaded = time.monotonic()
        for name in (METRICS, COMPLETIONS):
            if name == METRICS or (folder / name).exists():
                self._replace(name, [line for line in read_lines(folder / name) if line["step"] <= resumed_step])
        self._board = _Board(self._local / "tensorboard", resumed_step)

    def write(self, step: int, metrics: Metrics, samples: Sequence[dict[str, Any]] = ()) -> None:
        with writing(self._folder / METRICS):
            for file_name, lines in [(COMPLETIONS, samples), (METRICS, [metrics])]:
                if lines:
                    with (self._local / file_name).open("a") as file:
                        file.writelines(as_json({"step": step} | line) + "\n" for line in lines)
            self._board.plot(step, metrics)
        if time.monotonic() - self._uploaded > _SECONDS_BETWEEN_UPLOADS:
            self.upload()

    def amend(self, step: int, metrics: Metrics) -> None:
        """Adds to the line of a step that is already logged."""
        lines = read_lines(epath.Path(self._local / METRICS))
        self._replace(METRICS, [line | metrics if line["step"] == step else line for line in lines])
        with writing(self._folder):
            self._board.plot(step, metrics)

    def upload(self) -> None:
        """Brings a remote folder up to date. A checkpoint must never be ahead of the log."""
        if self._staging:
            copy_files(epath.Path(self._local), self._folder)
        self._uploaded = time.monotonic()

    def close(self) -> None:
        with writing(self._folder):
            self._board.close()
        self.upload()
        if self._staging:
            self._staging.cleanup()

    def _replace(self, name: str, lines: list[dict[str, Any]]) -> None:
        write_lines(epath.Path(self._local / name), lines)


class _Board:
    """TensorBoard's file, opened at the first plot: tensorboardX takes seconds to load where torch is installed."""

    def __init__(self, folder: Path, resumed_step: int) -> None:
        self._folder, self._resumed_step = folder, resumed_step
        self._events: Any = None

    def plot(self, step: int, metrics: Metrics) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.summary import scalar

        if self._events is None:
            self._folder.mkdir(exist_ok=True)
            self._events = EventsWriter(os.fspath(self._folder / "events"), f".{os.getpid()}")
            # This tells TensorBoard to forget the steps that are taken again.
            start = SessionLog(status=SessionLog.START)
            self._events.write_event(Event(wall_time=time.time(), step=self._resumed_step + 1, session_log=start))
        for name, value in metrics.items():
            summary = scalar(name if name.startswith("eval/") else f"train/{name}", value)
            self._events.write_event(Event(wall_time=time.time(), step=step, summary=summary))
        self._events.flush()

    def close(self) -> None:
        if self._events is not None:
            self._events.close()
