"""The file through which a run hands its config and then its log to the clients' processes."""

import json
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

Phase = Literal["train", "eval"]
TableRows = list[dict[str, Any]]

_BLOCK_BYTES = 1 << 18


class Entry(NamedTuple):
    """A logged step or an evaluation, under the names that the services show."""

    phase: Phase
    step: int
    metrics: dict[str, float]
    tables: dict[str, TableRows]
    is_earlier: bool
    """Whether it was logged before the run resumed."""


def step_key(phase: Phase) -> str:
    """The metric whose value is the step. From it, a service can tell how far it has got."""
    return f"{phase}/global_step"


def entries_of(
    step: int, line: Mapping[str, Any], tables: Mapping[str, TableRows] | None = None, *, is_earlier: bool = False
) -> list[Entry]:
    """Splits a line of `metrics.jsonl` into its step's entry and its evaluation's, where it has them."""
    numbers = {
        key if key.startswith("eval/") else f"train/{key}": math.nan if value is None else value
        for key, value in line.items()
        if key != "step" and isinstance(value, int | float | None)
    }
    entries = []
    phase: Phase
    for phase in ("train", "eval"):
        if metrics := {key: value for key, value in numbers.items() if key.startswith(phase)}:
            own_tables = {key: rows for key, rows in (tables or {}).items() if key.startswith(phase)}
            entries.append(Entry(phase, step, metrics | {step_key(phase): step}, own_tables, is_earlier))
    return entries


class Spool:
    """JSON lines in a file with no name, which leaves nothing behind however the run ends."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self._size = 0

    def append(self, values: Sequence[object]) -> None:
        for value in values:
            line, written = (json.dumps(value) + "\n").encode(), 0
            # At an offset, so that the next line overwrites what a full disk left of this one.
            while written < len(line):
                written += os.pwrite(self.file.fileno(), line[written:], self._size + written)
            self._size += written


class SpoolReader:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._offset = descriptor, 0

    def read(self) -> list[Any]:
        """The next block of whole lines, which is empty if the run has added none."""
        size = _BLOCK_BYTES
        while b"\n" not in (block := os.pread(self._descriptor, size, self._offset)) and len(block) == size:
            size *= 2
        whole = block[: block.rfind(b"\n") + 1]
        self._offset += len(whole)
        return [json.loads(line) for line in whole.splitlines()]
