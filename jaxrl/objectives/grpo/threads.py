"""A pool of threads for users' code, which may never return."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_Tasks = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
"""None ends the threads."""


class DaemonPool:
    """Runs functions in order, on at most `size` threads. Unlike an executor's, they do not hold up an exit.

    They end when the pool is closed or collected.
    """

    def __init__(self, size: int) -> None:
        self._tasks: _Tasks = SimpleQueue()
        self._unstarted, self._closed = threading.Semaphore(size), threading.Event()
        self._end_threads = weakref.finalize(self, self._tasks.put, None)

    @property
    def is_open(self) -> bool:
        return not self._closed.is_set()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        outcome: Future[T] = Future()
        self._tasks.put((function, outcome))
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=_work, args=[self._tasks, self._closed], daemon=True).start()
        return outcome

    def close(self) -> None:
        """Cancels what has not started, and abandons what has."""
        self._closed.set()
        self._end_threads()


def _work(tasks: _Tasks, closed: threading.Event) -> None:
    for function, outcome in iter(tasks.get, None):
        if closed.is_set():
            outcome.cancel()
        else:
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)
        # These may hold the pool's owner, which an idle thread would then keep from being collected.
        del function, outcome
    tasks.put(None)
