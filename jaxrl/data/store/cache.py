"""Tokenised data between runs. A file appears whole or not at all, under the digest of all that it follows from."""

import logging
import os
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from jaxrl.data.store.store import Store, StoreWriter, is_intact
from jaxrl.storage import writing

logger = logging.getLogger(__name__)

_DAY = 24 * 3600
# A partial file that has stopped growing was left by a killed run.
_KEPT_UNUSED_FOR = {"*.examples": 30 * _DAY, "*.partial": _DAY}


def uncached(write: Callable[[StoreWriter], Store]) -> Store:
    """Has `write` make a store in a temporary file, which lasts as long as the process."""
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
        return write(StoreWriter(file))


def cached(folder: Path, key: str, write: Callable[[StoreWriter], Store]) -> Store:
    """Opens a cached store, or makes it if it is missing or damaged.

    Args:
        folder: The cache.
        key: The digest of all that the examples follow from.
        write: Fills a writer with the examples, and finishes it.

    Returns:
        The store.
    """
    path = folder / f"{key}.examples"
    with suppress(OSError), path.open("rb") as stored:
        if is_intact(stored):
            # Not every disk records reads, and a shared cache may be read-only.
            with suppress(OSError):
                os.utime(path)
            return Store(stored)
        logger.warning(f"The cached tokens in {path} are damaged, so the data is tokenised again.")
    partial = folder / f"{uuid.uuid4().hex}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _remove_unused(folder)
        partial.touch()
    except OSError as error:
        logger.warning(f"Cannot write {folder} ({error.strerror}), so tokens are not cached. Set train.cache_dir.")
        return uncached(write)
    try:
        with writing(folder), partial.open("w+b") as file:
            writer = StoreWriter(file)
            store = write(writer)
            if writer.is_reusable and len(store):
                os.fsync(file.fileno())
                partial.replace(path)
            return store
    finally:
        partial.unlink(missing_ok=True)


def _remove_unused(folder: Path) -> None:
    """Safe beside other runs: one that has opened a file keeps its contents, and one that has not makes it again."""
    for pattern, seconds in _KEPT_UNUSED_FOR.items():
        for path in folder.glob(pattern):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > seconds:
                    path.unlink()
