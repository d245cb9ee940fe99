"""Calling users' rewards and tools, which may be asynchronous, raise, exit or hang."""

import asyncio
import functools
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from jaxrl.interrupts import in_background, within
from jaxrl.objectives.setup import RewardFunction
from jaxrl.user_code import accepted_by

FAILURES = (Exception, SystemExit, asyncio.CancelledError)
"""All that a reward can raise, apart from an interruption of the run itself."""
_SECONDS_TO_ANSWER = 1.0
_LOOP_LOCK = threading.Lock()


class Call:
    """One call of a reward or a tool, which starts at once. An asynchronous one goes on in the background."""

    def __init__(self, function: RewardFunction, arguments: dict[str, Any], timeout: float | None) -> None:
        arguments = accepted_by(function, arguments)
        self._timeout, self._started = timeout, time.monotonic()
        self._value = self._error = self._future = None
        try:
            self._value = within(timeout, lambda: _whole(function(**arguments)))
        except FAILURES as error:
            self._error = error
        if inspect.isawaitable(self._value):
            self._future = asyncio.run_coroutine_threadsafe(_awaited(self._value), _event_loop())

    def result(self) -> Any:
        """What the function returned. Raises what it raised, or `TimeoutError`."""
        if self._error:
            raise self._error
        if not self._future:
            return self._value
        left = None if self._timeout is None else max(self._started + self._timeout - time.monotonic(), 0)
        try:
            with suppress(TimeoutError, CancelledError):
                self._future.exception(left)
            if not self._future.done():
                _abandon_a_blocked_loop()
                raise TimeoutError(f"no result within {self._timeout:g} s")
            return self._future.result()
        finally:
            self._future.cancel()


class _AbandonableThreads(ThreadPoolExecutor):
    """For `asyncio.to_thread`, whose usual threads hold up an exit for as long as they hang."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        outcome: Future[Any] = Future()
        # So that it cannot be cancelled, which a thread would not heed.
        outcome.set_running_or_notify_cancel()
        in_background(functools.partial(function, *arguments, **keywords)).add_done_callback(
            lambda done: outcome.set_exception(e) if (e := done.exception()) else outcome.set_result(done.result())
        )
        return outcome


def _whole(result: Any) -> Any:
    return list(result) if isinstance(result, Iterator) else result


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _event_loop() -> asyncio.AbstractEventLoop:
    with _LOOP_LOCK:
        return _running_loop()


@functools.cache
def _running_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole run, since clients bind to theirs, and on its own thread, since notebooks have one."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_AbandonableThreads())
    threading.Thread(target=_keep_running, args=[loop.run_forever], daemon=True).start()
    return loop


def _abandon_a_blocked_loop() -> None:
    """A coroutine that blocks holds up its loop, so later calls get a new one."""
    if not wait([asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _event_loop())], _SECONDS_TO_ANSWER).done:
        _running_loop.cache_clear()


def _keep_running(run_loop: Callable[[], None]) -> None:
    # `exit()` in a task fails that task, and also ends the loop.
    while True:
        with suppress(SystemExit, KeyboardInterrupt):
            run_loop()
