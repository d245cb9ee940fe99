"""Ending a run within seconds of a signal, on all hosts together, and never without its last finished step.

The devices of all hosts must run the same programs in the same order. So a run stops only at a `check`, which all
hosts pass together before they start a program, or inside `anywhere`, which starts none that a save would wait for.
"""

import ctypes
import itertools
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any, Self, TypeVar

import jax
import numpy as np

from jaxrl.devices.hosts import coordinator, exit_at_once, from_every_host, leader_logger, share_failure
from jaxrl.errors import Stopped
from jaxrl.interrupts import in_background, interruptibly, on_main_thread

T = TypeVar("T")

logger = leader_logger(__name__)

_ALWAYS = (signal.SIGTERM, signal.SIGINT)
# These end a process too, unless someone has given them another meaning, as nohup does.
_UNLESS_TAKEN = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 3.0
_RUNS = itertools.count()


class Stop:
    """While entered, a signal ends the run in good order. A second Ctrl-C ends it at once.

    On leaving, a stop becomes `SystemExit` or `KeyboardInterrupt`, so that no caller takes the run for finished.
    """

    def __init__(self) -> None:
        self._request: Stopped | None = None
        self._signal: int | None = None
        self._is_impatient = False
        self._may_exit = not hasattr(sys, "ps1")
        """Ctrl-C alone must not end a notebook's kernel or an interactive interpreter."""
        self._finish: Callable[[BaseException | None], None] | None = None
        self._is_away = False
        """Whether the main thread is inside `anywhere`, where the watcher may finish the run in its place."""
        self._lock = threading.Lock()
        self._mailbox: str | None = None
        self._handlers: dict[int, Any] = {}
        self.compiled: set[Any] = set()

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        # Python runs a handler only when the main thread is back from C, but it writes to this socket at once.
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        if on_main_thread():
            free = [number for number in _UNLESS_TAKEN if signal.getsignal(number) == signal.SIG_DFL]
            self._handlers = {number: signal.signal(number, self._receive) for number in (*_ALWAYS, *free)}
            self._outer_wakeup = signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.release_signals()
        # Closing would not wake the watcher while a forked worker of a reward's pool still holds the socket.
        self._wakeup.shutdown(socket.SHUT_WR)
        self._wakeup.close()
        self._watcher.join()
        self._signals.close()
        _current.reset(self._token)
        if isinstance(error, Stopped) or (error is None and self._signal):
            raise (KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(self._status)) from None

    def release_signals(self) -> None:
        if self._handlers:
            signal.set_wakeup_fd(self._outer_wakeup)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._handlers = {}

    def include_other_hosts(self) -> None:
        """From now on, a signal at any host reaches all of them."""
        if jax.process_count() > 1:
            self._mailbox = f"jaxrl/stop/{next(_RUNS)}/"

    def check(self) -> None:
        from_every_host(self._raise_if_requested)

    def anywhere(self, function: Callable[[], T]) -> T:
        if self._is_away:
            return function()
        self._raise_if_requested()
        try:
            self._is_away = True
            return interruptibly(function, lambda: self._request if self._is_away else None)
        finally:
            with self._lock:
                self._is_away = False
            self._raise_if_requested()

    def sheltered(self, function: Callable[[], T]) -> T:
        with self._lock:
            was_away, self._is_away = self._is_away, False
        try:
            return function()
        finally:
            self._is_away = was_away

    @contextmanager
    def finishing_with(self, finish: Callable[[BaseException | None], None]) -> Iterator[None]:
        self._finish = finish
        try:
            yield
        except BaseException as error:
            self._finish_once(error)
            raise
        self._finish_once(None)

    @property
    def _status(self) -> int:
        return 128 + (self._signal or signal.SIGTERM)

    def _finish_once(self, error: BaseException | None) -> None:
        finish, self._finish = self._finish, None
        if finish and not self._is_impatient:
            if error:
                share_failure(error)
            finish(error)

    def _raise_if_requested(self) -> None:
        if self._request and not self._is_impatient:
            raise self._request

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        """The watcher notes a signal too, but may not yet have when the main thread reaches its next check."""
        self._note(number)
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, self._give_up)

    def _give_up(self, _number: int, _frame: FrameType | None) -> None:
        self._is_impatient = True
        raise KeyboardInterrupt

    def _note(self, number: int | None) -> None:
        self._signal = self._signal or number
        self._may_exit |= number not in (None, signal.SIGINT)
        self._request = self._request or Stopped()

    def _watch(self) -> None:
        requested_at = None
        while self._listen():
            if self._request and requested_at is None:
                requested_at = time.monotonic()
            if requested_at and time.monotonic() - requested_at > _PATIENCE_SECONDS:
                self._finish_if_stuck()

    def _listen(self) -> bool:
        """Waits a moment for a signal, and trades news with the other hosts. False once the run is over."""
        if select.select([self._signals], [], [], _POLL_SECONDS)[0]:
            if not (numbers := self._signals.recv(64)):
                return False
            for number in numbers:
                if number in self._handlers:
                    self._note(number)
        # If the coordinator is gone, JAX ends the process.
        with suppress(jax.errors.JaxRuntimeError):
            if self._mailbox and self._request:
                coordinator().key_value_set(f"{self._mailbox}requested", "yes", allow_overwrite=True)
            elif self._mailbox and coordinator().key_value_dir_get(self._mailbox):
                self._note(None)
        return True

    def _finish_if_stuck(self) -> None:
        """For a main thread that takes no interruption, as in the compiler or in a reward's C code."""
        with self._lock:
            if not self._is_away:
                return
            try:
                self._finish_once(self._request)
            except Exception as error:
                logger.error(str(error))
            # Otherwise the main thread raises the stop when it comes back.
            if self._may_exit or self._signal is None:
                exit_at_once(self._status)


_current: ContextVar[Stop | None] = ContextVar("stop", default=None)


def _release_in_child() -> None:
    """A forked worker of a reward's pool must die of its pool's SIGTERM, and not pass it on as a stop."""
    if stop := _current.get():
        stop.release_signals()


os.register_at_fork(after_in_child=_release_in_child)


def check() -> None:
    """Raises on all hosts if one of them has had a signal or has failed. Every host must call it."""
    if stop := _current.get():
        stop.check()


def anywhere(function: Callable[[], T]) -> T:
    """Calls a function that a stop may break into, or abandon, at any point."""
    stop = _current.get()
    return stop.anywhere(function) if stop else function()


def sheltered(function: Callable[[], T]) -> T:
    """Calls a function that a stop must not break into, from inside `anywhere`."""
    stop = _current.get()
    return stop.sheltered(function) if stop else function()


def finishing_with(finish: Callable[[BaseException | None], None]) -> AbstractContextManager[None]:
    """Calls `finish` once on every host, however the block ends, with the error that ends it."""
    return (_current.get() or Stop()).finishing_with(finish)


def compile_once(program: Any, *arguments: Any) -> None:
    """Compiles a jitted program ahead of its first call, which a stop could not break into."""
    compile_each(program, [arguments])


def compile_each(program: Any, calls: Sequence[Sequence[Any]]) -> None:
    """Compiles a jitted program for the arguments of each call, side by side, unless it has been for their shapes."""
    if (stop := _current.get()) is None:
        return
    new = {(program, *map(np.shape, jax.tree.leaves(arguments))): arguments for arguments in calls}
    new = {key: arguments for key, arguments in new.items() if key not in stop.compiled}

    def compile_all() -> None:
        *others, last = new.values()
        # The compiler leaves the interpreter free to trace the next.
        compiling = [in_background(program.lower(*arguments).compile) for arguments in others]
        program.lower(*last).compile()
        for each in compiling:
            each.result()
        # glibc would keep what the compiler's threads have freed, which can be a GiB. Other C libraries lack the call.
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)

    if new:
        anywhere(compile_all)
        stop.compiled.update(new)


def launch(program: Any, *arguments: Any) -> Any:
    """Starts a jitted program, unless the run is to stop. Every host must call it."""
    compile_once(program, *arguments)
    check()
    return program(*arguments)


def fetch(arrays: T) -> T:
    """`jax.device_get`, except that a stop does not wait for the program that makes the arrays."""

    def wait_for_devices() -> None:
        for array in jax.tree.leaves(arrays):
            while not array.is_ready():
                time.sleep(0.001)

    anywhere(wait_for_devices)
    return jax.device_get(arrays)
