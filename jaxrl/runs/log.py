"""`metrics.jsonl`, the files of what the model wrote, and TensorBoard."""

import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from etils import epath

from jaxrl.harmless import Uploader, harmless
from jaxrl.runs.history import History, Metrics
from jaxrl.storage import is_remote, publish_bytes, reading

METRICS, COMPLETIONS, PREDICTIONS = "metrics.jsonl", "completions.jsonl", "predictions.jsonl"
EVAL_COMPLETIONS, ANSWERS, REPORT = "eval_completions.jsonl", "answers.jsonl", "report.html"
LOG_FILES = METRICS, COMPLETIONS, PREDICTIONS, EVAL_COMPLETIONS, ANSWERS, REPORT
_SECONDS_BETWEEN_UPLOADS = 60

Lines = Sequence[dict[str, Any]]


def read_lines(path: epath.Path) -> Iterator[dict[str, Any]]:
    with reading(path):
        return parse_lines(path.read_bytes() if path.exists() and not path.is_dir() else b"")


def parse_lines(contents: bytes) -> Iterator[dict[str, Any]]:
    """The whole lines. A kill or a full disk can leave half of one, and so does reading a part of a file."""
    for line in contents.splitlines():
        with suppress(ValueError):
            if isinstance(values := json.loads(line), dict):
                yield values


def write_lines(path: epath.Path, lines: Lines) -> None:
    publish_bytes(path, _encoded(lines))


def last_line(folder: epath.Path) -> dict[str, Any]:
    return [{}, *filter(_has_a_step, read_lines(folder / METRICS))][-1]


def lines_of(folder: epath.Path, *steps: int) -> list[dict[str, Any]]:
    """The metrics of each of those steps. Where they were lost or cannot be read, a line has the step alone."""
    found = {}
    with harmless(f"Reading {METRICS}"):
        found = {line["step"]: line for line in read_lines(folder / METRICS) if line.get("step") in steps}
    return [found.get(step, {"step": step}) for step in steps]


def _has_a_step(line: dict[str, Any]) -> bool:
    """False for a line that someone else has added."""
    return isinstance(line.get("step"), int)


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
        # A run that starts afresh also forgets the evaluation of step 0.
        first_new = resumed_step + 1 if resumed_step else 0
        kept = {
            name: [line for line in read_lines(folder / name) if not _has_a_step(line) or line["step"] < first_new]
            for name in (METRICS, COMPLETIONS, EVAL_COMPLETIONS, ANSWERS)
        }
        self._files = {name: _LineFile(self.local / name, lines) for name, lines in kept.items()}
        if self._uploader and (predictions := list(read_lines(folder / PREDICTIONS))):
            self._write_predictions(predictions)
        metrics = list(filter(_has_a_step, kept[METRICS]))
        self.last: dict[str, Any] = metrics[-1] if metrics else {}
        """The newest line of metrics."""
        self.history = History(metrics)
        self._board = _Board(self.local / "tensorboard", first_new)
        self._uploaded = time.monotonic()

    def write(self, step: int, metrics: Metrics) -> None:
        """Logs a step, or adds to the newest one."""
        is_newest = step == self.last.get("step")
        self.last = json.loads(as_json_line((self.last if is_newest else {"step": step}) | metrics))
        self.history.add({"step": step} | metrics)
        self.write_step(METRICS, step, [self.last])
        with harmless("Writing for TensorBoard"):
            self._board.plot(step, metrics)
        if time.monotonic() - self._uploaded > _SECONDS_BETWEEN_UPLOADS:
            self.upload()

    def write_step(self, name: str, step: int, lines: Lines) -> None:
        """Adds a step's lines to that file, in place of any that it has of the same step."""
        if lines:
            with harmless(f"Writing {name}"):
                self._files[name].append(step, [{"step": step} | line for line in lines])

    def write_evaluation(
        self, step: int, metrics: Metrics, predictions: Lines, completions: Lines, answers: Lines
    ) -> None:
        """Predictions cover whole sets, so only the latest are kept."""
        if predictions:
            self._write_predictions(predictions)
        self.write_step(EVAL_COMPLETIONS, step, completions)
        if metrics:
            self.write(step, metrics)
        self.write_step(ANSWERS, step, answers)

    def has_an_evaluation(self, step: int) -> bool:
        is_scored = self.last.get("step") == step and any(name.startswith("eval/") for name in self.last)
        return is_scored or self._files[ANSWERS].step == step

    def _write_predictions(self, lines: Lines) -> None:
        with harmless(f"Writing {PREDICTIONS}"):
            write_lines(epath.Path(self.local / PREDICTIONS), lines)

    def upload(self) -> None:
        """Brings a remote folder up to date, in the background if that takes more than a moment."""
        if self._uploader:
            self._uploader.start()
        self._uploaded = time.monotonic()

    def close(self, patience: float = 10.0) -> None:
        """Waits that many seconds at most for the last upload."""
        for name, file in self._files.items():
            with harmless(f"Writing {name}"):
                file.flush()
        with harmless("Writing for TensorBoard"):
            self._board.close()
        if self._uploader:
            self._uploader.close(patience)

    def abandon(self) -> None:
        """Leaves a remote folder, which another run has taken over, as it is."""
        self._uploader = None


class _LineFile:
    """A file of JSON lines. Lines that a full disk refuses wait in memory, and no half of one stays in the file."""

    def __init__(self, path: Path, lines: Lines) -> None:
        contents = _encoded(lines)
        if lines or path.exists():
            with harmless(f"Writing {path.name}"):
                publish_bytes(epath.Path(path), contents)
        self.step = lines[-1].get("step") if lines else None
        """That of the last lines."""
        last = takewhile(lambda line: line.get("step") == self.step, reversed(lines))
        self._path, self._size, self._last_size = path, len(contents), len(_encoded(last))
        self._waiting: list[bytes] = []

    def append(self, step: int, lines: Lines) -> None:
        if step == self.step and self._waiting:
            self._waiting.pop()
        elif step == self.step:
            self._size -= self._last_size
        self.step = step
        self._waiting.append(_encoded(lines))
        self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        with self._path.open("ab") as file:
            file.truncate(min(self._size, file.tell()))
            file.writelines(self._waiting)
        self._size += sum(map(len, self._waiting))
        self._last_size, self._waiting = len(self._waiting[-1]), []


def _encoded(lines: Iterable[dict[str, Any]]) -> bytes:
    return "".join(as_json_line(line) + "\n" for line in lines).encode()


class _Board:
    """TensorBoard's file, opened at the first plot: tensorboardX takes seconds to load where torch is installed."""

    def __init__(self, folder: Path, first_new_step: int) -> None:
        self._folder, self._first_new_step = folder, first_new_step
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
            self._events.write_event(Event(wall_time=time.time(), step=self._first_new_step, session_log=start))
        for name, value in metrics.items():
            summary = scalar(name if name.startswith("eval/") else f"train/{name}", value)
            self._events.write_event(Event(wall_time=time.time(), step=step, summary=summary))
        self._events.flush()

    def close(self) -> None:
        if self._events is not None:
            self._events.close()
