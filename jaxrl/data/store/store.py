"""Examples in one memory-mapped file: each in MessagePack, then an index, a description in JSON and a checksum."""

import dataclasses
import hashlib
import json
import mmap
import os
import struct
import zlib
from typing import IO, Any

import msgpack
import numpy as np
from etils import epath

from jaxrl.data.example import Cut, Example, ImageInfo
from jaxrl.data.records.record import Record
from jaxrl.data.sources.readers.json_text import Written
from jaxrl.data.store.report import FileReport

INDEX = np.dtype(
    [
        ("end", "<i8"),
        ("number", "<i8"),
        ("file", "<i4"),
        ("size", "<i4"),
        ("length", "<i4"),
        ("prompt_length", "<i4"),
        ("tiles", "<i4"),
        ("prompt_key", "<u8"),
        ("digest", "V16"),
    ]
)
"""All that is asked of every example before the first step, so that none has to be decoded."""
_ENTRY = struct.Struct("<qqiiiiiQ16s")
_FOOTER = struct.Struct("<qq")
_CHECKSUM_BYTES = 4
_BLOCK_BYTES = 2**20


def _digest(example: Example) -> bytes:
    """Identifies the tokens, and so the record, the tokenizer, its template and the limits together."""
    digest = hashlib.blake2b(digest_size=16)
    for array in (example.prompt, *example.answers, example.trained):
        digest.update(len(array).to_bytes(4, "little") + array.tobytes())
    for image in example.images:
        digest.update(f"{image.digest} {image.tiling}".encode())
    if example.record:
        digest.update(json.dumps(dict(example.record.fields), default=lambda x: type(x).__name__).encode())
    return digest.digest()


def _checksum(file: IO[bytes], length: int) -> bytes:
    """The CRC-32 of the first `length` bytes. They are read, since mapped pages would count as our memory."""
    file.seek(0)
    checksum = 0
    for start in range(0, length, _BLOCK_BYTES):
        checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, length - start)), checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")


def is_intact(file: IO[bytes]) -> bool:
    """Whether a store's file is still as it was written."""
    length = file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES
    return length > 0 and _checksum(file, length) == file.read()


class Store:
    def __init__(self, file: IO[bytes], held: dict[int, Example] | None = None) -> None:
        """The file may be closed, or even removed, afterwards."""
        self._map, self._held = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), held or {}
        footer = len(self._map) - _FOOTER.size - _CHECKSUM_BYTES
        start, count = _FOOTER.unpack_from(self._map, footer)
        self.index = np.frombuffer(self._map, INDEX, count, start)
        about = json.loads(self._map[start + self.index.nbytes : footer])
        self.files = [FileReport(**report) for report in about["files"]]
        self.columns: list[str] = about["columns"]
        self.source_digest: str = about["source_digest"]
        self._folders = [epath.Path(folder) if folder else None for folder in about["folders"]]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, at: int) -> Example:
        if at in self._held:
            return self._held[at]
        end, number, file, *_ = self.index[at].item()
        packed = self._map[self.index["end"][at - 1] if at else 0 : end]
        tokens, trained, images, cuts, fields = msgpack.unpackb(packed, strict_map_key=False)
        prompt, *answers = (np.frombuffer(part, np.int32) for part in tokens)
        place = self.files[file].place(number)
        return Example(
            prompt,
            tuple(answers),
            np.frombuffer(trained, bool),
            record=None if fields is None else Record(fields, number, place, self._folders[file]),
            images=tuple(ImageInfo(*image) for image in images),
            cuts=tuple(Cut(part, before, tuple(np.frombuffer(ids, np.int32).tolist())) for part, before, ids in cuts),
        )


class StoreWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._end, self._index = file, 0, bytearray()
        self._held: dict[int, Example] = {}
        self.is_reusable = True
        """Whether the file is all that a later run would need."""
        self.source_digest = hashlib.sha256()
        """The sources add their contents to it as they are read."""
        # Apart, since records are read ahead of the examples by an amount that may change.
        self._image_digest = hashlib.sha256()

    def add(self, example: Example, file: int, number: int, size: int, prompt_key: int) -> None:
        try:
            self._end += self._file.write(_packed(example))
        except (TypeError, ValueError, OverflowError):
            # A record from Python may hold any object, and nothing is ever pickled.
            self._held[len(self._index) // _ENTRY.size] = example
        self.is_reusable &= not (self._held or example.images)
        for image in example.images:
            self._image_digest.update(image.digest.encode())
        extent = len(example), len(example.prompt), example.tiles
        self._index += _ENTRY.pack(self._end, number, file, size, *extent, prompt_key, _digest(example))

    def finish(self, files: list[FileReport], folders: list[epath.Path | None], columns: list[str]) -> Store:
        reports, paths = [dataclasses.asdict(report) for report in files], [x and str(x) for x in folders]
        self._file.write(self._index)
        digest = hashlib.sha256(self.source_digest.digest() + self._image_digest.digest()).hexdigest()
        about = {"files": reports, "folders": paths, "columns": columns, "source_digest": digest}
        self._file.write(json.dumps(about).encode())
        self._file.write(_FOOTER.pack(self._end, len(self._index) // _ENTRY.size))
        self._file.write(_checksum(self._file, self._file.tell()))
        self._file.flush()
        return Store(self._file, self._held)


def _packed(example: Example) -> bytes:
    parts = [
        [np.asarray(ids, np.int32).tobytes() for ids in (example.prompt, *example.answers)],
        np.asarray(example.trained, bool).tobytes(),
        [list(image) for image in example.images],
        [[int(cut.part), int(cut.at), np.array(cut.tokens, np.int32).tobytes()] for cut in example.cuts],
        dict(example.record.fields) if example.record else None,
    ]
    # With strict types, whatever would come back as something else is refused.
    return msgpack.packb(parts, strict_types=True, default=_as_float)


def _as_float(value: Any) -> float:
    if not isinstance(value, Written):
        raise TypeError(type(value))
    return float(value)
