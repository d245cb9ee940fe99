"""Finding lines in a log of generated text by bisection, since the file may be huge."""

import bisect
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

from jaxrl.runs.log import parse_lines

Line = dict[str, Any]


@dataclass(frozen=True)
class Span:
    """The whole JSON lines that begin between two offsets of a file."""

    file: BinaryIO
    start: int
    stop: int

    def __iter__(self) -> Iterator[Line]:
        offset = self.start
        if offset:
            self.file.seek(offset - 1)
            offset += len(self.file.readline()) - 1
        while offset < self.stop:
            # Another span may have moved the file's position in the meantime.
            self.file.seek(offset)
            if not (text := self.file.readline()):
                return
            offset += len(text)
            yield from parse_lines(text)

    @property
    def first(self) -> Line | None:
        return next(iter(self), None)

    @property
    def last(self) -> Line | None:
        end = self._offset_where(lambda _: False)
        return replace(self, start=max(end - 1, self.start)).first

    def groups(self, key: str) -> Iterator[tuple[Any, Self]]:
        """Each value of `key`, with its lines, which must stand together."""
        rest = self
        while (line := rest.first) is not None:
            end = rest._end_of(key, line.get(key))
            yield line.get(key), replace(rest, stop=end)
            rest = replace(rest, start=end)

    def at_step(self, step: int) -> Self:
        """The lines of that step, or of the next one that has any. The steps must rise."""
        rest = replace(self, start=self._offset_where(lambda line: line.get("step", 0) >= step))
        return next((span for _, span in rest.groups("step")), rest)

    def _end_of(self, key: str, value: Any) -> int:
        return self._offset_where(lambda line: line.get(key) != value)

    def _offset_where(self, holds: Callable[[Line], bool]) -> int:
        """The least offset after which `holds` is true of every line."""

        def is_past(offset: int) -> bool:
            line = replace(self, start=offset).first
            return line is None or holds(line)

        return self.start + bisect.bisect_left(range(self.start, self.stop), True, key=is_past)


@contextmanager
def whole_file(path: Path) -> Iterator[Span]:
    """A file that does not exist has no lines."""
    with path.open("rb") if path.is_file() else io.BytesIO() as file:
        yield Span(file, 0, file.seek(0, io.SEEK_END))
