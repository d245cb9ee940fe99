"""A pool of threads for users' code, which may never return."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonPool:
    """Runs functions in order, on at most `size` threads. Unlike an executor's, they do not hold up an exit."""

    def __init__(self, size: int) -> None:
        self._size, self._threads = size, 0
        self._waiting: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self.is_open = True

    def submit(self, function: Callable[[], T]) -> Future[T]:
        outcome: Future[T] = Future()
        self._waiting.put((function, outcome))
        if self._threads < self._size:
            self._threads += 1
            threading.Thread(target=self._work, daemon=True).start()
        return outcome

    def close(self) -> None:
        """Cancels what has not started, and abandons what has."""
        self.is_open = False
        for _ in range(self._threads):
            self._waiting.put(None)

    def _work(self) -> None:
        for function, outcome in iter(self._waiting.get, None):
            if not self.is_open:
                outcome.cancel()
                continue
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)
