"""Writing to the terminal. Text from data or from a model stays text."""

import inspect
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from jaxrl.wording import plain


class Forgiving:
    """A stream whose failures are ignored: a run must still save when its terminal or its pipe has gone."""

    def __init__(self, stream: TextIO, ignored: type[OSError] = OSError) -> None:
        self._stream, self._ignored = stream, ignored

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(self._ignored):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(self._ignored):
            self._stream.flush()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time: a progress bar replaces it, to keep lines above itself.
        print(prefix + plain(record.getMessage()), file=sys.stderr, flush=True)


def show_messages() -> None:
    logger = logging.getLogger("jaxrl")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
    # Orbax logs a traceback for each failure that it then raises, and that we explain.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unless_left_by_orbax
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")


@contextmanager
def warnings_only() -> Iterator[None]:
    """Hides jaxrl's other messages."""
    logger = logging.getLogger("jaxrl")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def _report_unless_left_by_orbax(failure: "sys.UnraisableHookArgs") -> None:
    """After a failed save or restore, each pending read or write complains of the event loop that Orbax has closed."""
    if str(failure.exc_value) != "Event loop is closed" and not inspect.iscoroutine(failure.object):
        sys.__unraisablehook__(failure)
