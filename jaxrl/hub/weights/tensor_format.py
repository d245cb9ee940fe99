"""The safetensors format: the length of a header, the header in JSON, and then each tensor's rows.

The `safetensors` package reads only local files, and writes only from copies of all of a file's tensors.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from jaxtyping import DTypeLike

from jaxrl.errors import UserError
from jaxrl.hub.weights.weight_file import WeightFile, read_ahead

FLOATS = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
FP8 = {"F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn), "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2)}
_DTYPES = FLOATS | FP8 | {"U8": np.dtype(np.uint8)}

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000
_GAP_BYTES = 2**14
"""So few unwanted bytes cost less than another request."""


@dataclass(frozen=True)
class Readable(ABC):
    """A tensor that is read by rows, which are the slices along its first axis."""

    shape: tuple[int, ...]
    kind: str
    """The format's name for the type of its numbers."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * _DTYPES[self.kind].itemsize

    @abstractmethod
    def read_rows(self, rows: range) -> np.ndarray:
        """Neighbouring rows."""

    def read_whole(self) -> np.ndarray:
        """All the rows at once. A scalar is one row."""
        return self.read_rows(range(self.shape[0] if self.shape else 1)).reshape(self.shape)

    @property
    def parts(self) -> tuple["StoredTensor", ...]:
        """The tensors that `assemble` takes, so that those of many can be read together."""
        return ()

    def assemble(self, arrays: Mapping["StoredTensor", np.ndarray]) -> np.ndarray:
        """The whole tensor, given the values of its `parts`."""
        return self.read_whole()


@dataclass(frozen=True)
class StoredTensor(Readable):
    """One tensor in a safetensors file."""

    file: WeightFile
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * _DTYPES[self.kind].itemsize

    @property
    def parts(self) -> tuple["StoredTensor", ...]:
        return (self,)

    def assemble(self, arrays: Mapping["StoredTensor", np.ndarray]) -> np.ndarray:
        return arrays[self]

    def read_rows(self, rows: range) -> np.ndarray:
        start, stop = (self.offset + row * self.row_bytes for row in (rows.start, rows.stop))
        return np.frombuffer(self.file.read(start, stop), _DTYPES[self.kind]).reshape(len(rows), *self.shape[1:])


def read_together(tensors: Iterable[StoredTensor]) -> dict[StoredTensor, np.ndarray]:
    """Whole tensors, with one request for those that are neighbours in a file."""
    runs: list[list[StoredTensor]] = []
    for tensor in sorted(tensors, key=lambda tensor: (tensor.file.address, tensor.offset)):
        if runs and tensor.file is runs[-1][-1].file and tensor.offset - runs[-1][-1].end <= _GAP_BYTES:
            runs[-1].append(tensor)
        else:
            runs.append([tensor])
    arrays = {}
    for run in runs:
        start = run[0].offset
        contents = run[0].file.read(start, run[-1].end)
        for tensor in run:
            flat = np.frombuffer(contents, _DTYPES[tensor.kind], math.prod(tensor.shape), tensor.offset - start)
            arrays[tensor] = flat.reshape(tensor.shape)
    return arrays


def read_header(file: WeightFile) -> dict[str, StoredTensor]:
    """The tensors of a file, by name."""
    try:
        length = int.from_bytes(file.read(0, min(_LENGTH_BYTES, file.size)), "little")
        if length > min(file.size - _LENGTH_BYTES, _LONGEST_HEADER):
            raise ValueError("it has no safetensors header")
        header = json.loads(file.read(_LENGTH_BYTES, _LENGTH_BYTES + length))
        header.pop("__metadata__", None)
        tensors, position = {}, _LENGTH_BYTES + length
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = (_LENGTH_BYTES + length + offset for offset in entry["data_offsets"])
            tensors[name] = tensor = StoredTensor(tuple(entry["shape"]), entry["dtype"], file, start)
            if start != position or (tensor.kind in _DTYPES and stop != tensor.end):
                raise ValueError(f"the bytes of {name} do not match its shape")
            position = stop
        if position != file.size:
            raise ValueError(f"it has {file.size} bytes, not {position}")
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file.address} is damaged ({error}). Copy or download the model again.") from error
    return tensors


def read_headers(files: Iterable[WeightFile]) -> dict[str, StoredTensor]:
    """The tensors of all the files, by name."""
    return {name: tensor for header in read_ahead(read_header, files) for name, tensor in header.items()}


def blank_file(shapes: Mapping[str, tuple[int, ...]], dtype: DTypeLike) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The bytes of a file for tensors of these shapes, and a view into them through which to fill each tensor."""
    kind = next(kind for kind, candidate in FLOATS.items() if candidate == dtype)
    entries: dict[str, dict] = {}
    size = 0
    for name, shape in sorted(shapes.items()):
        stop = size + math.prod(shape) * FLOATS[kind].itemsize
        entries[name] = {"dtype": kind, "shape": shape, "data_offsets": (size, stop)}
        size = stop
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
    # Spaces, so that the tensors are aligned.
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(_LENGTH_BYTES, "little") + header

    contents = np.zeros(len(header) + size, np.uint8)
    contents[: len(header)] = np.frombuffer(header, np.uint8)
    body = contents[len(header) :]
    views = {
        name: body[slice(*entry["data_offsets"])].view(FLOATS[kind]).reshape(entry["shape"])
        for name, entry in entries.items()
    }
    return contents, views
