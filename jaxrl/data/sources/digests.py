"""Hashing a source as the user gave it. Stored runs hold these digests, so their values must not change."""

import datetime
import numbers
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import msgpack
import numpy as np

from jaxrl.data.records.limits import beyond_limits
from jaxrl.data.sources.base import NumberedRows, Source


@runtime_checkable
class Hasher(Protocol):
    """One of hashlib's objects."""

    def update(self, contents: bytes, /) -> None:
        """Adds `contents` to what is hashed."""


def hashed_into(digest: Hasher, source: Source) -> Source:
    """`source`, which adds its contents to hashlib's `digest` when it is read.

    Files count by their bytes. Rows from Python and named datasets count by their values, since the files in
    which a library keeps them change with its version.
    """

    def rows() -> NumberedRows:
        if source.file_digests:
            digest.update("".join(source.file_digests()).encode())
            yield from source.rows()
            return
        packer = msgpack.Packer(default=_plain, unicode_errors="surrogatepass")
        for number, row in source.rows():
            is_record = isinstance(row, Mapping) and not beyond_limits(row)
            digest.update(packer.pack(sorted(row.items(), key=lambda item: str(item[0])) if is_record else None))
            yield number, row

    return replace(source, rows=rows)


def _plain(value: Any) -> Any:
    """A stand-in for a value that MessagePack lacks, which is the same in every process."""
    if isinstance(value, np.ndarray | np.generic):
        return [value.tolist()] if value.dtype.kind in "biuUSO" else str(value.tolist())
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(str(item if isinstance(item, str) else _plain(item)) for item in value)
    if isinstance(value, numbers.Number | datetime.date | datetime.time | datetime.timedelta | os.PathLike):
        return str(value)
    # Its `repr` may hold its address. An image counts later, once it is read.
    return type(value).__name__
