"""One run to a folder. Neither kind of lock outlives a killed process."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import filelock
from etils import epath

from jaxrl.devices.hosts import leader_logger
from jaxrl.errors import UserError
from jaxrl.storage import is_remote, read_object, remove_object, write_object

LOCK = ".lock"
HEARTBEAT_SECONDS = 10.0

logger = leader_logger(__name__)


def locked(folder: epath.Path) -> AbstractContextManager[threading.Event]:
    """Yields an event that is set if the lock is lost, as a lease can be during an outage."""
    return _lease(folder) if is_remote(folder) else _file_lock(folder)


def _in_use(folder: epath.Path) -> UserError:
    return UserError(f"Another run is using {folder}. Stop it, or choose another output_dir.")


@contextmanager
def _file_lock(folder: epath.Path) -> Iterator[threading.Event]:
    lock = filelock.FileLock(folder / LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise _in_use(folder) from None
    try:
        yield threading.Event()
    finally:
        lock.release()


@contextmanager
def _lease(folder: epath.Path) -> Iterator[threading.Event]:
    """Object stores have no locks, so the holder keeps changing a file. One that stands still is abandoned."""
    path, owner = folder / LOCK, os.urandom(8).hex().encode()
    released, lost = threading.Event(), threading.Event()

    def renew() -> None:
        write_object(path, b"%s %d" % (owner, time.monotonic_ns()))

    def held_by_another() -> bool:
        return not (read_object(path) or owner).startswith(owner)

    def keep_renewing() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                if held_by_another():
                    lost.set()
                    return
                renew()

    if (seen := read_object(path)) is not None:
        logger.info(f"Waiting {3 * HEARTBEAT_SECONDS:.0f} s to see whether another run still uses {folder}.")
        time.sleep(3 * HEARTBEAT_SECONDS)
        if read_object(path) not in (seen, None):
            raise _in_use(folder)
    renew()
    # Of two runs that start together, the later write wins.
    time.sleep(HEARTBEAT_SECONDS / 5)
    if held_by_another():
        raise _in_use(folder)
    (heart := threading.Thread(target=keep_renewing, daemon=True)).start()
    try:
        yield lost
    finally:
        released.set()
        heart.join()
        # A lease that is left behind only makes the next run wait.
        with suppress(OSError):
            if not held_by_another():
                remove_object(path)
