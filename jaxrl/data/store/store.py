"""Examples in one memory-mapped file: an Arrow file of their contents, one of their index, and a checksum.

The index is apart so that reading it maps none of the contents into memory.
"""

import bisect
import dataclasses
import hashlib
import itertools
import json
import mmap
import os
import struct
import zlib
from collections.abc import Iterable, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from etils import epath
from jaxtyping import Shaped

from jaxrl.data.example import Cut, Example
from jaxrl.data.records.record import ImageInfo, JsonFloat, Record
from jaxrl.data.store.report import FileReport

_INDEX = np.dtype(
    [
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
"""The columns that a run reads for every example before its first step, so that none has to be decoded."""
_JSON = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_BATCH_BYTES = 2**22
_ROW_OVERHEAD_BYTES = 512
_TRAILER = struct.Struct("<qq")
"""Where the contents end and the index starts."""
_ALIGNMENT = 8
_CHECKSUM_BYTES = 4
_BLOCK_BYTES = 2**20


class _Row(NamedTuple):
    """An example that waits to be written."""

    entry: tuple[int | bytes, ...]
    """Its value for each column of `_INDEX`."""
    tokens: list[bytes]
    """The prompt and then each answer, as int32."""
    trained: bytes
    extras: list[bytes]
    """Untyped, since Arrow lacks some dtypes, such as bfloat16."""
    details: bytes
    """The cuts, images, record and the extras' types. As JSON, since each record may have fields of its own."""


class Store:
    """The examples in a file that `StoreWriter` wrote, each decoded when it is asked for."""

    def __init__(self, file: IO[bytes], in_memory: Mapping[int, Example] | None = None) -> None:
        """`in_memory` has the examples that the file cannot hold. The file may be closed or removed afterwards."""
        mapped = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        trailer = mapped.size - _TRAILER.size - _CHECKSUM_BYTES
        contents_end, index_start = _TRAILER.unpack_from(mapped, trailer)
        self._contents = pa.ipc.open_file(mapped[:contents_end])
        index = pa.ipc.open_file(mapped[index_start:trailer])
        summary = json.loads(index.schema.metadata[b"summary"])
        self._index = [index.get_batch(number) for number in range(index.num_record_batches)]
        self._starts = [0, *itertools.accumulate(map(len, self._index))]
        self._in_memory = in_memory or {}
        self.files = [FileReport(**report) for report in summary["files"]]
        self.columns: list[str] = summary["columns"]
        self.source_digest: str = summary["source_digest"]
        self._folders = [epath.Path(folder) if folder else None for folder in summary["folders"]]

    def __len__(self) -> int:
        return self._starts[-1]

    def column(self, name: str) -> Shaped[np.ndarray, " examples"]:
        """One column of `_INDEX`, for all examples."""
        chunks = (batch[name] for batch in self._index)
        return np.concatenate([np.frombuffer(chunk.buffers()[1] or b"", _INDEX[name], len(chunk)) for chunk in chunks])

    def __getitem__(self, index: int) -> Example:
        if index in self._in_memory:
            return self._in_memory[index]
        batch = bisect.bisect_right(self._starts, index) - 1
        offset = index - self._starts[batch]
        row = self._contents.get_batch(batch).to_struct_array()[offset]
        prompt, *answers = (np.frombuffer(part, np.int32) for part in row["tokens"].as_py())
        example = Example(prompt, tuple(answers), np.frombuffer(row["trained"].as_py(), bool))
        if not (details := row["details"].as_py()):
            return example

        cuts, images, fields, *extra_types = json.loads(details, object_hook=_untag)
        contents = iter(row["extras"].as_py())
        extras, token_extras = (
            {name: np.ndarray(shape, dtype, next(contents)) for name, dtype, shape in types} for types in extra_types
        )
        record = None
        if fields is not None:
            file, number = (self._index[batch][name][offset].as_py() for name in ("file", "number"))
            record = Record(fields, number, self.files[file].place(number), self._folders[file])
        return dataclasses.replace(
            example,
            extras=extras,
            token_extras=token_extras,
            record=record,
            images=tuple(ImageInfo(*image) for image in images),
            cuts=tuple(Cut(part, at, tuple(tokens)) for part, at, tokens in cuts),
        )


class StoreWriter:
    """Writes examples to an empty file, a batch of rows at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._contents = pa.ipc.new_file(file, _contents_of([]).schema)
        self._index: list[pa.RecordBatch] = []
        self._rows: list[_Row] = []
        self._count = self._buffered_bytes = 0
        self._in_memory: dict[int, Example] = {}
        self.is_reusable = True
        """Whether the file is all that a later run would need."""
        self.source_digest = hashlib.sha256()
        """The sources add their contents to it as they are read."""
        # Apart, since records are read ahead of the examples by an amount that may change.
        self._image_digest = hashlib.sha256()

    def add(self, example: Example, file: int, number: int, size: int, prompt_key: int) -> None:
        """Appends an example.

        Args:
            example: The example.
            file: Which source it comes from.
            number: Its record's line or row there.
            size: The tokens that it takes up in a packed row.
            prompt_key: Equal for examples that must be held out together.
        """
        try:
            extras, details = _encode_details(example)
        except (TypeError, ValueError):
            # A record from Python may hold any object, and nothing is ever pickled.
            self._in_memory[self._count] = example
            extras, details = [], b""
        if self._in_memory or example.images:
            self.forbid_reuse()
        for image in example.images:
            self._image_digest.update(image.digest.encode())
        length = len(example)
        entry = number, file, size, length, len(example.prompt), example.tiles, prompt_key, _digest(example)
        tokens = [np.asarray(ids, np.int32).tobytes() for ids in (example.prompt, *example.answers)]
        self._rows.append(_Row(entry, tokens, np.asarray(example.trained, bool).tobytes(), extras, details))
        self._count += 1
        self._buffered_bytes += _ROW_OVERHEAD_BYTES + 5 * length + sum(map(len, extras)) + len(details)
        if self._buffered_bytes > _BATCH_BYTES:
            self._write_batch()

    def forbid_reuse(self) -> None:
        """Keeps the file out of the cache, because its examples depend on more than the cache's key covers."""
        self.is_reusable = False

    def finish(self, files: list[FileReport], folders: list[epath.Path | None], columns: list[str]) -> Store:
        """Ends the file, and opens it.

        Args:
            files: The report on each source.
            folders: The folder of each source.
            columns: The name of every field that any record has.

        Returns:
            The store of all that was added.
        """
        self._write_batch()
        self._contents.close()
        contents_end = self._file.tell()
        index_start = contents_end + self._file.write(bytes(-contents_end % _ALIGNMENT))
        summary = {
            "files": [dataclasses.asdict(report) for report in files],
            "folders": [str(folder) if folder else None for folder in folders],
            "columns": columns,
            "source_digest": hashlib.sha256(self.source_digest.digest() + self._image_digest.digest()).hexdigest(),
        }
        schema = self._index[0].schema.with_metadata({"summary": json.dumps(summary)})
        with pa.ipc.new_file(self._file, schema) as index:
            for batch in self._index:
                index.write_batch(batch)
        self._index.clear()
        self._file.write(_TRAILER.pack(contents_end, index_start))
        self._file.write(_checksum(self._file, self._file.tell()))
        self._file.flush()
        return Store(self._file, self._in_memory)

    def _write_batch(self) -> None:
        self._contents.write_batch(_contents_of(self._rows))
        self._index.append(_index_of(self._rows))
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


def _encode_details(example: Example) -> tuple[list[bytes], bytes]:
    """The `extras` and `details` of an example's row. Raises `TypeError` or `ValueError` for what cannot be stored."""
    if not (example.cuts or example.images or example.record or example.extras or example.token_extras):
        return [], b""
    arrays = [*example.extras.values(), *example.token_extras.values()]
    if any(array.dtype.hasobject or array.dtype.names for array in arrays):
        raise TypeError("such a dtype cannot be rebuilt from its name and its bytes")
    extra_types = [
        [(name, str(array.dtype), array.shape) for name, array in extras.items()]
        for extras in (example.extras, example.token_extras)
    ]
    cuts = [(int(cut.part), int(cut.at), list(map(int, cut.tokens))) for cut in example.cuts]
    fields = _tag(dict(example.record.fields)) if example.record else None
    # Not as ASCII, in which two halves of a surrogate pair would come back as one character.
    return [array.tobytes() for array in arrays], _JSON.encode([cuts, example.images, fields, *extra_types]).encode()


def _index_of(rows: list[_Row]) -> pa.RecordBatch:
    entries = np.array([row.entry for row in rows], _INDEX)
    names = list(_INDEX.names or ())
    return pa.RecordBatch.from_arrays([_fixed_width(entries[name]) for name in names], names)


def _contents_of(rows: list[_Row]) -> pa.RecordBatch:
    columns = {
        "tokens": _binary_lists([row.tokens for row in rows]),
        "trained": _binary([row.trained for row in rows]),
        "extras": _binary_lists([row.extras for row in rows]),
        "details": _binary([row.details for row in rows]),
    }
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


# Columns are made from buffers, since `pa.array` imports pandas where that is installed, which takes 60 MB.
def _fixed_width(values: Shaped[np.ndarray, " rows"]) -> pa.Array:
    kind = pa.binary(values.itemsize) if values.dtype.kind == "V" else pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values.tobytes())])


def _binary(values: list[bytes]) -> pa.Array:
    buffers = [None, _offsets(map(len, values)), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers)


def _binary_lists(lists: list[list[bytes]]) -> pa.Array:
    items = _binary(list(itertools.chain.from_iterable(lists)))
    buffers = [None, _offsets(map(len, lists))]
    return pa.Array.from_buffers(pa.large_list(items.type), len(lists), buffers, children=[items])


def _offsets(lengths: Iterable[int]) -> pa.Buffer:
    return pa.py_buffer(np.cumsum([0, *lengths], dtype=np.int64))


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
