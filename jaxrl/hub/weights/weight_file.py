"""A file of weights that is read by ranges of bytes, wherever it lies."""

import base64
import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import google_crc32c
import numpy as np
from etils import epath

from jaxrl.errors import RunError, UserError
from jaxrl.storage import is_remote, publish_bytes, read_range

BLOCK_BYTES = 32 * 2**20
"""The most that one request asks for."""
CONCURRENT_READS = 16

_SHA256_KEY = "jaxrl-sha256"

T = TypeVar("T")
R = TypeVar("R")


def read_ahead(read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map(read, items)` in threads, with at most `CONCURRENT_READS` results under way or waiting."""
    pool = ThreadPoolExecutor(CONCURRENT_READS)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            if len(pending) == CONCURRENT_READS:
                yield pending.popleft().result()
            pending.append(pool.submit(read, item))
        while pending:
            yield pending.popleft().result()
    finally:
        # A failure or a stop signal does not wait for the other reads.
        pool.shutdown(wait=False, cancel_futures=True)


class WeightFile(ABC):
    """A file of weights that is read by byte ranges."""

    address: str
    size: int

    @abstractmethod
    def _read(self, start: int, stop: int) -> bytes: ...

    def read(self, start: int, stop: int) -> bytes:
        try:
            contents = self._read(start, stop)
        except FileNotFoundError:
            contents = b""
        if len(contents) != stop - start:
            raise RunError(f"{self.address} changed while it was read. Run the same command again once it is whole.")
        return contents

    @cached_property
    def sha256(self) -> str:
        return self.known_sha256() or self._hash()

    def known_sha256(self) -> str | None:
        """The SHA-256 of the file, if that can be had without reading it."""
        return None

    def _hash(self) -> str:
        def read_block(start: int) -> bytes:
            return self.read(start, min(start + BLOCK_BYTES, self.size))

        digest = hashlib.sha256()
        for block in read_ahead(read_block, range(0, self.size, BLOCK_BYTES)):
            digest.update(block)
        return digest.hexdigest()


class LocalFile(WeightFile):
    """A file of weights on the local disk."""

    def __init__(self, path: Path) -> None:
        self.path, self.address, self.size = path, os.fspath(path), path.stat().st_size

    def _read(self, start: int, stop: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                return file.read(stop - start)
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}. Check the file and its disk.") from error

    def known_sha256(self) -> str | None:
        # The hub's cache links each large file to `blobs/SHA256`. That may be a link in turn, into the store that
        # repositories share, where names are another hash.
        path = self.path
        while path.is_symlink():
            path = path.parent / path.readlink()
            if path.parent.name == "blobs" and is_sha256(path.name):
                return path.name
        return None


class BucketFile(WeightFile):
    """A file of weights in Cloud Storage."""

    def __init__(self, path: epath.Path, about: Mapping[str, Any]) -> None:
        """`about` is the object's entry in a listing. Every read is of that generation."""
        self.path, self.address, self.size, self._about = path, os.fspath(path), about["size"], about

    def _read(self, start: int, stop: int) -> bytes:
        return read_range(self.path, self._about["generation"], start, stop)

    def known_sha256(self) -> str | None:
        # Some tools keep an object's metadata when they change its contents, so the record names their checksum.
        checksum, _, sha256 = self._about.get("metadata", {}).get(_SHA256_KEY, "").partition(" ")
        return sha256 if checksum == self._about.get("crc32c") and is_sha256(sha256) else None

    @property
    def fingerprint(self) -> str:
        """Stands for the contents, from what the listing says alone."""
        checksums = [self._about.get("crc32c"), self._about.get("md5Hash")]
        facts = checksums if any(checksums) else [self.address, self._about["generation"]]
        return hashlib.sha256(repr([self.size, *facts]).encode()).hexdigest()


def is_sha256(text: str) -> bool:
    """Whether `text` is a SHA-256 in hexadecimal."""
    return re.fullmatch("[0-9a-f]{64}", text) is not None


def publish_weights(path: epath.Path, contents: np.ndarray) -> None:
    """Writes an array of bytes as a file. An object records its SHA-256, so that no later run reads it for that."""
    metadata = None
    if is_remote(path):
        checksum = google_crc32c.Checksum()
        for start in range(0, len(contents), BLOCK_BYTES):
            checksum.update(contents[start : start + BLOCK_BYTES].tobytes())
        crc32c = base64.b64encode(checksum.digest()).decode()
        metadata = {_SHA256_KEY: f"{crc32c} {hashlib.sha256(contents.data).hexdigest()}"}
    publish_bytes(path, contents.data, metadata)
