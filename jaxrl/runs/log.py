"""`metrics.jsonl`, `completions.jsonl` and TensorBoard."""

import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from etils import epath

from jaxrl.harmless import Uploader, harmless
from jaxrl.runs.history import History, Metrics
from jaxrl.storage import is_remote, publish_text, reading

METRICS, COMPLETIONS, PREDICTIONS = "metrics.jsonl", "completions.jsonl", "predictions.jsonl"
REPORT = "report.html"
_SECONDS_BETWEEN_UPLOADS = 60


def read_lines(path: epath.Path) -> Iterator[dict[str, Any]]:
    with reading(path):
        return parse_lines(path.read_bytes() if path.exists() and not path.is_dir() else b"")


def parse_lines(contents: bytes) -> Iterator[dict[str, Any]]:
    """The whole lines. A kill or a full disk can leave half of one, and so does reading a part of a file."""
    for line in contents.splitlines():
        with suppress(ValueError):
            if isinstance(values := json.loads(line), dict):
                yield values


def write_lines(path: epath.Path, lines: Sequence[dict[str, Any]]) -> None:
    publish_text(path, "".join(as_json_line(line) + "\n" for line in lines))


def last_line(folder: epath.Path) -> dict[str, Any]:
    return [{}, *filter(_step_of, read_lines(folder / METRICS))][-1]


def _step_of(line: dict[str, Any]) -> int:
    """0 for a line that someone else has added."""
    return step if isinstance(step := line.get("step"), int) else 0


def as_json_line(values: dict[str, Any]) -> str:
    """One line. JSON has no NaN, so a non-finite number is null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()})


class Log:
    """Holds each step once: what was logged after the checkpoint that a run resumes from is forgotten.

    Once it is open, a failure is a warning, and what could not be written is tried again with the next line.
    An object in Cloud Storage cannot be appended to, so there the files grow locally and are uploaded whole.
    """

    def __init__(self, folder: epath.Path, resumed_step: int) -> None:
        self._uploader = Uploader(folder) if is_remote(folder) else None
        self.local = self._uploader.local if self._uploader else Path(folder)
        """Where the run writes its other reports too."""
        metrics, completions = (
            [line for line in read_lines(folder / name) if _step_of(line) <= resumed_step]
            for name in (METRICS, COMPLETIONS)
        )
        self._metrics = _Lines(self.local / METRICS, metrics)
        self._completions = _Lines(self.local / COMPLETIONS, completions)
        if self._uploader and (predictions := list(read_lines(folder / PREDICTIONS))):
            self.write_predictions(predictions)
        metrics = list(filter(_step_of, metrics))
        self.last: dict[str, Any] = metrics[-1] if metrics else {}
        """The newest line of metrics."""
        self.history = History(metrics)
        self._board = _Board(self.local / "tensorboard", resumed_step)
        self._uploaded = time.monotonic()

    def write(self, step: int, metrics: Metrics, samples: Sequence[dict[str, Any]] = ()) -> None:
        """Logs a step, or adds to the newest one."""
        is_newest = step == self.last.get("step")
        self.last = json.loads(as_json_line((self.last if is_newest else {"step": step}) | metrics))
        self.history.add({"step": step} | metrics)
        with harmless(f"Writing {COMPLETIONS}"):
            self._completions.append([{"step": step} | sample for sample in samples])
        with harmless(f"Writing {METRICS}"):
            self._metrics.append([self.last], replacing_last=is_newest)
        with harmless("Writing for TensorBoard"):
            self._board.plot(step, metrics)
        if time.monotonic() - self._uploaded > _SECONDS_BETWEEN_UPLOADS:
            self.upload()

    def write_predictions(self, lines: Sequence[dict[str, Any]]) -> None:
        with harmless(f"Writing {PREDICTIONS}"):
            write_lines(epath.Path(self.local / PREDICTIONS), lines)

    def upload(self) -> None:
        """Brings a remote folder up to date, in the background if that takes more than a moment."""
        if self._uploader:
            self._uploader.start()
        self._uploaded = time.monotonic()

    def close(self, patience: float = 10.0) -> None:
        """Waits that many seconds at most for the last upload."""
        with harmless(f"Writing {METRICS}"):
            self._metrics.append([])
        with harmless("Writing for TensorBoard"):
            self._board.close()
        if self._uploader:
            self._uploader.close(patience)

    def abandon(self) -> None:
        """Leaves a remote folder, which another run has taken over, as it is."""
        self._uploader = None


class _Lines:
    """A file of JSON lines. Lines that a full disk refuses wait in memory, and no half of one stays in the file."""

    def __init__(self, path: Path, lines: Sequence[dict[str, Any]]) -> None:
        encoded = [_encoded(line) for line in lines]
        if lines or path.exists():
            with harmless(f"Writing {path.name}"):
                write_lines(epath.Path(path), lines)
        self._path, self._size, self._last_size = path, sum(map(len, encoded)), len(encoded[-1]) if encoded else 0
        self._waiting: list[bytes] = []

    def append(self, lines: Sequence[dict[str, Any]], *, replacing_last: bool = False) -> None:
        if replacing_last and self._waiting:
            self._waiting.pop()
        elif replacing_last:
            self._size -= self._last_size
        self._waiting += map(_encoded, lines)
        if not self._waiting:
            return
        with self._path.open("ab") as file:
            file.truncate(min(self._size, file.tell()))
            file.writelines(self._waiting)
        self._size += sum(map(len, self._waiting))
        self._last_size, self._waiting = len(self._waiting[-1]), []


def _encoded(line: dict[str, Any]) -> bytes:
    return (as_json_line(line) + "\n").encode()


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
