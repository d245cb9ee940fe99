"""Progress on stderr: a bar on a terminal, and an occasional line in a log file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from jaxrl.devices.hosts import is_leader, leader_logger

logger = leader_logger(__name__)

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `show(done, note="")`."""
    console = Console(stderr=True)
    drawn = is_leader() and (console.is_terminal or console.is_jupyter)
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"
    with Progress(*columns, console=console, disable=not drawn, redirect_stdout=False, refresh_per_second=2) as bar:
        task, last_line = bar.add_task("", total=total, completed=done), 0.0

        def show(done: int, note: str = "") -> None:
            nonlocal last_line
            bar.update(task, completed=done, description=note)
            if not drawn and (done == total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES):
                logger.info(f"{title} {done}/{total} {note}".strip())
                last_line = time.monotonic()

        yield show
