"""The safetensors format: the length of a header, the header in JSON, and then each tensor's rows.

The `safetensors` package reads only local files, and writes only from copies of all of a file's tensors.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from jaxtyping import DTypeLike

from jaxrl.errors import UserError
from jaxrl.hub.weights.weight_file import WeightFile

FLOATS = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000


@dataclass(frozen=True)
class StoredTensor:
    """One tensor in a safetensors file."""

    file: WeightFile
    offset: int
    shape: tuple[int, ...]
    kind: str
    """The format's name for the type of its numbers."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * FLOATS[self.kind].itemsize

    def read_rows(self, rows: range) -> np.ndarray:
        """Neighbouring rows, in one request."""
        start, stop = (self.offset + row * self.row_bytes for row in (rows.start, rows.stop))
        return np.frombuffer(self.file.read(start, stop), FLOATS[self.kind]).reshape(len(rows), *self.shape[1:])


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
            tensors[name] = tensor = StoredTensor(file, start, tuple(entry["shape"]), entry["dtype"])
            size = math.prod(tensor.shape) * FLOATS[tensor.kind].itemsize if tensor.kind in FLOATS else stop - start
            if (start, stop) != (position, position + size):
                raise ValueError(f"the bytes of {name} do not match its shape")
            position = stop
        if position != file.size:
            raise ValueError(f"it has {file.size} bytes, not {position}")
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file.address} is damaged ({error}). Copy or download the model again.") from error
    return tensors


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
