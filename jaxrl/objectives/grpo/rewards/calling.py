"""Calling users' reward functions, which may be asynchronous, raise, exit or hang."""

import asyncio
import functools
import inspect
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from jaxrl.errors import TransientError, UserError
from jaxrl.interrupts import within
from jaxrl.objectives.on_policy import RewardFunction

FAILURES = (Exception, SystemExit, asyncio.CancelledError)
"""All that a reward can raise, apart from an interruption of the run itself."""

_BUGS = (ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, NameError, SyntaxError, TypeError)
_MISTAKES = (*_BUGS, ValueError, FileNotFoundError, NotImplementedError, RecursionError, SystemExit)


class RewardUnavailable(TransientError, UserError):
    """A reward kept failing, as a service does. Callers that catch `UserError` for a failed reward get this too."""


def is_mistake(error: BaseException) -> bool:
    """Whether `error` is of a kind that code raises. Clients of services raise `OSError`, or kinds of their own."""
    return isinstance(error, _MISTAKES)


def describe(error: BaseException) -> str:
    """The error, with the line that raised it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    is_ours = frames[-1].filename in (__file__, within.__code__.co_filename)
    return f"{error!r:.300}" + ("" if is_ours else f" ({frames[-1].filename} line {frames[-1].lineno})")


class Call:
    """One call of a reward, which starts at once. An asynchronous one goes on in the background."""

    def __init__(self, function: RewardFunction, arguments: dict[str, Any], timeout: float | None) -> None:
        parameters = inspect.signature(function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {key: value for key, value in arguments.items() if key in parameters}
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
                raise TimeoutError(f"no result within {self._timeout:g} s")
            return self._future.result()
        finally:
            self._future.cancel()


def _whole(result: Any) -> Any:
    return list(result) if isinstance(result, Iterator) else result


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole run, since clients bind to theirs, and on its own thread, since notebooks have one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=_keep_running, args=[loop.run_forever], daemon=True).start()
    return loop


def _keep_running(run_loop: Callable[[], None]) -> None:
    # `exit()` in a task fails that task, and also ends the loop.
    while True:
        with suppress(SystemExit, KeyboardInterrupt):
            run_loop()
