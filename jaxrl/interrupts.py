"""Breaking into code that may not come back by itself, such as a user's reward or a download."""

import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

# Not SIGALRM, which users' code takes for time limits of its own. This one is unused, and harmless when late.
_NUDGE = signal.SIGURG
_POLL_SECONDS = 0.1
_SECONDS_TO_CLEAN_UP = 1.0


class _Overdue(BaseException):
    """Not an `Exception`, which the code that it breaks into would often catch."""


def on_main_thread() -> bool:
    """Whether this thread is the one that can handle signals."""
    return threading.current_thread() is threading.main_thread()


def interruptibly(function: Callable[[], T], reason: Callable[[], BaseException | None]) -> T:
    """Calls `function`, and raises inside it any exception that `reason` comes to return, as Ctrl-C would.

    It is raised again every second, since clean-up can hang too, as when a thread pool waits for its workers.
    Only the main thread can be broken into: on another, this is a plain call.
    """
    if not on_main_thread():
        return function()
    raised: list[BaseException] = []
    done, is_inside = threading.Event(), False

    def nudge() -> None:
        while not done.wait(_POLL_SECONDS):
            if reason():
                signal.pthread_kill(threading.main_thread().ident or 0, _NUDGE)
                done.wait(_SECONDS_TO_CLEAN_UP)

    def break_in(number: int, frame: FrameType | None) -> None:
        if is_inside and (error := reason()):
            raised.append(error)
            raise error
        if callable(outer):
            outer(number, frame)

    outer = signal.getsignal(_NUDGE)
    signal.signal(_NUDGE, break_in)
    try:
        threading.Thread(target=nudge, daemon=True).start()
        is_inside = True
        result = function()
    except Exception:
        # A library may wrap the exception in one of its own.
        if not raised:
            raise
    finally:
        is_inside = False
        done.set()
        signal.signal(_NUDGE, outer or signal.SIG_DFL)
    # What a function returns after it has swallowed the exception is not its true result.
    if raised:
        raise raised[0]
    return result


def within(seconds: float | None, function: Callable[[], T]) -> T:
    """Calls `function`, and raises `TimeoutError` if it takes longer than `seconds`."""
    if seconds is None:
        return function()
    deadline = time.monotonic() + seconds
    try:
        if on_main_thread():
            return interruptibly(function, lambda: _Overdue() if time.monotonic() > deadline else None)
        outcome = in_background(function)
        if not wait([outcome], seconds).done:
            raise _Overdue
        return outcome.result()
    except _Overdue:
        raise TimeoutError(f"no result within {seconds:g} s") from None


def in_background(function: Callable[[], T]) -> Future[T]:
    """Starts `function` on a thread that can be abandoned: unlike an executor's, it does not hold up an exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome
