"""Examples in one memory-mapped file: an Arrow stream with a row for each, followed by its checksum."""

import dataclasses
import hashlib
import json
import mmap
import os
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa
from etils import epath
from jaxtyping import Shaped

from jaxrl.data.example import Cut, Example
from jaxrl.data.records.record import ImageInfo, JsonFloat, Record
from jaxrl.data.store.report import FileReport

Extras = Mapping[str, Shaped[np.ndarray, "..."]]

_IDS = pa.list_(pa.int32())
# As bytes, since Arrow lacks some dtypes, such as bfloat16.
_EXTRAS = pa.list_(
    pa.struct({"name": pa.string(), "dtype": pa.string(), "shape": pa.list_(pa.int64()), "data": pa.large_binary()})
)
_INDEX = {
    "number": "int64",
    **dict.fromkeys(["file", "size", "length", "prompt_length", "tiles"], "int32"),
    "prompt_key": "uint64",
    "digest": "V16",
}
"""What a run asks of every example before its first step, so that none has to be decoded."""
_ROW = pa.struct(
    {
        **{name: pa.binary(16) if name == "digest" else dtype for name, dtype in _INDEX.items()},
        "tokens": pa.list_(_IDS),
        "trained": pa.list_(pa.bool_()),
        "cuts": pa.list_(pa.struct({"part": pa.int32(), "at": pa.int32(), "tokens": _IDS})),
        "extras": _EXTRAS,
        "token_extras": _EXTRAS,
        # As JSON, since each record may have fields and types of its own.
        "images_and_fields": pa.binary(),
    }
)
_JSON = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_BATCH_BYTES = 2**23
_ROW_OVERHEAD_BYTES = 1024
_CHECKSUM_BYTES = 4
_BLOCK_BYTES = 2**20


class Store:
    """The examples in a file that `StoreWriter` wrote, each decoded when it is asked for."""

    def __init__(self, file: IO[bytes], in_memory: Mapping[int, Example] | None = None) -> None:
        """`in_memory` has the examples that the file cannot hold. The file may be closed or removed afterwards."""
        stream = pa.ipc.open_stream(pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        batches, metadata = zip(*stream.iter_batches_with_custom_metadata(), strict=True)
        self._table = pa.Table.from_batches(batches)
        self._rows = self._table.to_struct_array()
        self._in_memory = in_memory or {}
        summary = json.loads(metadata[-1]["summary"])
        self.files = [FileReport(**report) for report in summary["files"]]
        self.columns: list[str] = summary["columns"]
        self.source_digest: str = summary["source_digest"]
        self._folders = [epath.Path(folder) if folder else None for folder in summary["folders"]]

    def __len__(self) -> int:
        return len(self._table)

    def column(self, name: str) -> Shaped[np.ndarray, " examples"]:
        """One column of `_INDEX`, for all examples."""
        chunks, dtype = self._table[name].chunks, _INDEX[name]
        return np.concatenate([np.frombuffer(chunk.buffers()[1] or b"", dtype, len(chunk)) for chunk in chunks])

    def __getitem__(self, index: int) -> Example:
        if index in self._in_memory:
            return self._in_memory[index]
        row = self._rows[index]
        images, fields = json.loads(row["images_and_fields"].as_py(), object_hook=_untag)
        prompt, *answers = (part.values.to_numpy() for part in row["tokens"])
        record = None
        if fields is not None:
            file, number = row["file"].as_py(), row["number"].as_py()
            record = Record(fields, number, self.files[file].place(number), self._folders[file])
        return Example(
            prompt,
            tuple(answers),
            row["trained"].values.to_numpy(zero_copy_only=False),
            extras=_decode_extras(row["extras"]),
            token_extras=_decode_extras(row["token_extras"]),
            record=record,
            images=tuple(ImageInfo(*image) for image in images),
            cuts=tuple(Cut(cut["part"], cut["at"], tuple(cut["tokens"])) for cut in row["cuts"].as_py()),
        )


class StoreWriter:
    """Writes examples to an empty file, a batch of rows at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._stream = pa.ipc.new_stream(file, pa.schema(_ROW))
        self._rows: list[tuple[object, ...]] = []
        self._count = self._buffered_bytes = 0
        self._in_memory: dict[int, Example] = {}
        self.is_reusable = True
        """Whether the file is all that a later run would need."""
        self.source_digest = hashlib.sha256()
        """The sources add their contents to it as they are read."""
        # Apart, since records are read ahead of the examples by an amount that may change.
        self._image_digest = hashlib.sha256()

    def add(self, example: Example, file: int, number: int, size: int, prompt_key: int) -> None:
        """Appends an example from record `number` of the source `file`, which needs `size` tokens of a row."""
        try:
            encoded = _encode_extras(example.extras), _encode_extras(example.token_extras), _to_json(example)
        except (TypeError, ValueError):
            # A record from Python may hold any object, and nothing is ever pickled.
            self._in_memory[self._count] = example
            encoded = [], [], b""
        self.is_reusable &= not (self._in_memory or example.images)
        for image in example.images:
            self._image_digest.update(image.digest.encode())
        index = number, file, size, len(example), len(example.prompt), example.tiles, prompt_key, _digest(example)
        tokens = [np.asarray(ids, np.int32) for ids in (example.prompt, *example.answers)]
        self._rows.append((*index, tokens, np.asarray(example.trained, bool), list(example.cuts), *encoded))
        self._count += 1
        self._buffered_bytes += _approximate_bytes(example) + len(encoded[-1])
        if self._buffered_bytes > _BATCH_BYTES:
            self._write_batch()

    def finish(self, files: list[FileReport], folders: list[epath.Path | None], columns: list[str]) -> Store:
        """Ends the file with each source's report and folder and the names of the records' fields, and opens it."""
        summary = {
            "files": [dataclasses.asdict(report) for report in files],
            "folders": [folder and str(folder) for folder in folders],
            "columns": columns,
            "source_digest": hashlib.sha256(self.source_digest.digest() + self._image_digest.digest()).hexdigest(),
        }
        self._write_batch({"summary": json.dumps(summary)})
        self._stream.close()
        self._file.write(_checksum(self._file, self._file.tell()))
        self._file.flush()
        return Store(self._file, self._in_memory)

    def _write_batch(self, metadata: dict[str, str] | None = None) -> None:
        self._stream.write_batch(pa.RecordBatch.from_struct_array(pa.array(self._rows, _ROW)), metadata)
        self._rows, self._buffered_bytes = [], 0


def is_intact(file: IO[bytes]) -> bool:
    """Whether a store's file is still as it was written. Arrow itself has no checksums."""
    length = file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES
    return length > 0 and _checksum(file, length) == file.read()


def _checksum(file: IO[bytes], length: int) -> bytes:
    """The CRC-32 of the first `length` bytes. They are read, since mapped pages would count as our memory."""
    file.seek(0)
    checksum = 0
    for start in range(0, length, _BLOCK_BYTES):
        checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, length - start)), checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")


def _digest(example: Example) -> bytes:
    """Identifies the tokens, and so the record, the tokenizer, its template and the limits together.

    Stored runs resume by these, so their values must not change.
    """
    digest = hashlib.blake2b(digest_size=16)
    for array in (example.prompt, *example.answers, example.trained):
        digest.update(len(array).to_bytes(4, "little") + array.tobytes())
    for image in example.images:
        digest.update(f"{image.digest} {image.tiling}".encode())
    if example.record:
        digest.update(json.dumps(dict(example.record.fields), default=lambda x: type(x).__name__).encode())
    for kind, extras in enumerate([example.extras, example.token_extras]):
        for name, array in sorted(extras.items()):
            digest.update(f"{kind} {name!r} {array.dtype} {array.shape}".encode())
            # The bytes of an array of objects are their addresses.
            digest.update(b"" if array.dtype.hasobject else array.tobytes())
    return digest.digest()


def _approximate_bytes(example: Example) -> int:
    """The memory that an example's arrays take while its row waits to be written."""
    extras = sum(array.nbytes for array in (*example.extras.values(), *example.token_extras.values()))
    return _ROW_OVERHEAD_BYTES + 5 * len(example) + 40 * sum(len(cut.tokens) for cut in example.cuts) + extras


def _encode_extras(extras: Extras) -> list[tuple[bytes, str, tuple[int, ...], bytes]]:
    if any(array.dtype.hasobject or array.dtype.names for array in extras.values()):
        raise TypeError("such a dtype cannot be rebuilt from its name and its bytes")
    return [(name.encode(), str(array.dtype), array.shape, array.tobytes()) for name, array in extras.items()]


def _decode_extras(stored: pa.ListScalar) -> Extras:
    return {x["name"]: np.ndarray(x["shape"], x["dtype"], x["data"]) for x in stored.as_py()}


def _to_json(example: Example) -> bytes:
    fields = _tag(dict(example.record.fields)) if example.record else None
    # Not as ASCII, in which two halves of a surrogate pair would come back as one character.
    return _JSON.encode([example.images, fields]).encode()


def _tag(value: Any) -> Any:
    """`value` in a form from which JSON gives back the same types. Raises `TypeError` if there is none."""
    if value is None or type(value) in (str, int, float, bool, JsonFloat):
        return value
    if type(value) is list:
        return [_tag(item) for item in value]
    if type(value) is dict:
        return {"items": [[_tag(key), _tag(item)] for key, item in value.items()]}
    if type(value) is bytes:
        return {"bytes": value.hex()}
    raise TypeError(type(value))


def _untag(tagged: dict[str, Any]) -> dict[Any, Any] | bytes:
    return dict(tagged["items"]) if "items" in tagged else bytes.fromhex(tagged["bytes"])
