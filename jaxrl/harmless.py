"""Work beside a run, such as logging and uploading, which may fail or hang and must never end the run."""

import logging
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from etils import epath

from jaxrl.errors import RunError, UserError
from jaxrl.interrupts import in_background
from jaxrl.storage import copy_files

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_WARNINGS = 600
_A_MOMENT = 2.0
_LAST_TRIES = 3
_warned_at: dict[str, float] = {}


@contextmanager
def harmless(action: str) -> Iterator[None]:
    """Turns a failure into a warning. One that repeats is not shown at every step."""
    try:
        yield
    except Exception as error:
        if time.monotonic() - _warned_at.get(action, -float("inf")) > _SECONDS_BETWEEN_WARNINGS:
            _warned_at[action] = time.monotonic()
            # Our own errors end with a remedy, which is for a run that has stopped.
            cause = error.__cause__ if isinstance(error, RunError | UserError) and error.__cause__ else error
            logger.warning(f"{action} failed, which does the run no harm. {type(cause).__name__}: {cause}")
    else:
        _warned_at.pop(action, None)


class Uploader:
    """A local folder whose files are copied to a bucket, on a thread, since an outage holds each try for long."""

    def __init__(self, target: epath.Path) -> None:
        self._target, self._folder = target, TemporaryDirectory(ignore_cleanup_errors=True)
        self.local = Path(self._folder.name)
        self._upload: Future[bool] | None = None

    def start(self) -> None:
        """Does nothing while the last upload is under way."""
        if self._upload is None or self._upload.done():
            self._upload = in_background(self._copy)
            wait([self._upload], _A_MOMENT)

    def close(self, patience: float) -> None:
        """Uploads the files as they now are, and waits that many seconds at most."""
        deadline = time.monotonic() + patience

        def finish() -> bool:
            if self._upload:
                self._upload.result()
            # After the deadline the folder may be another run's, whose log is newer.
            return any(time.monotonic() < deadline and self._copy() for _ in range(_LAST_TRIES))

        last = in_background(finish)
        if not (wait([last], patience).done and last.result()):
            logger.warning(f"The newest lines of the log did not reach {self._target}. Checkpoints are not affected.")
        if last.done():
            self._folder.cleanup()

    def _copy(self) -> bool:
        with harmless(f"Uploading the log to {self._target}"), TemporaryDirectory() as scratch:
            # A snapshot, since the files go on changing.
            shutil.copytree(self.local, scratch, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
            copy_files(epath.Path(scratch), self._target)
            return True
        return False
