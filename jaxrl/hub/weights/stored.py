"""The tensors in a model's files, read in blocks of rows."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxrl.errors import UserError
from jaxrl.hub.weights import weight_file
from jaxrl.hub.weights.tensor_format import FLOATS, Readable
from jaxrl.hub.weights.weight_file import read_ahead
from jaxrl.models.lora import table_of
from jaxrl.models.naming import Naming


@dataclass(frozen=True)
class GrownTable(Readable):
    """A table with more rows than its file has. Each new one is the mean of the old.

    A new token's logit then starts as the mean of the others, so it takes next to no probability from them.
    """

    original: Readable

    @cached_property
    def _mean(self) -> np.ndarray:
        total = sum(block.sum(axis=0, dtype=np.float64) for block in read_blocks(self.original))
        return np.asarray(total / self.original.shape[0], FLOATS[self.kind])

    def read_rows(self, rows: range) -> np.ndarray:
        old = range(self.original.shape[0])[rows.start : rows.stop]
        blocks = [self.original.read_rows(old)] if old else []
        if len(old) < len(rows):
            blocks.append(np.tile(self._mean, (len(rows) - len(old), 1)))
        return np.concatenate(blocks)


@dataclass(frozen=True)
class Transposed(Readable):
    """A stack of matrices, each transposed."""

    original: Readable

    def read_rows(self, rows: range) -> np.ndarray:
        return self.original.read_rows(rows).swapaxes(1, 2)


class Stored:
    """The tensors in a model's files, by their names in transformers."""

    def __init__(self, tensors: Mapping[str, Readable], place: str) -> None:
        """`place` is where the files are, for messages."""
        self.tensors, self._place = dict(tensors), place

    def read(self, name: str) -> np.ndarray:
        """A whole tensor."""
        tensor = self.tensors[name]
        return np.concatenate(list(read_blocks(tensor))).reshape(tensor.shape)

    def read_rows(self, name: str, ids: Sequence[int]) -> np.ndarray:
        """Some rows of a table, in the order of `ids`."""
        tensor = self.tensors[name]
        blocks = blocks_of(tensor, [range(id, id + 1) for id in ids])
        rows = np.concatenate(list(read_ahead(tensor.read_rows, blocks)))
        return rows[np.searchsorted(np.unique(ids), ids)]

    def grow_tables(self, rows: int, new_rows: int) -> None:
        """Gives the embedding and the output head `new_rows` rows, if they have `rows` as they should."""
        for name, old in self.tensors.items():
            if table_of(name) and old.shape[0] == rows:
                self.tensors[name] = GrownTable((new_rows, *old.shape[1:]), old.kind, old)

    def drop_copies(self, naming: Naming) -> None:
        """Takes out each tied copy, such as a reward model's unused `lm_head`, unless it stands in for its original."""
        for copy, original in naming.copies.items():
            if original in self.tensors:
                self.tensors.pop(copy, None)

    def require(self, shapes: Mapping[str, tuple[int, ...]], naming: Naming) -> None:
        """Checks that the files hold these tensors and no others, and lets a tied copy stand in for its original."""
        tensors = self.tensors

        def refuse(problem: str) -> UserError:
            return UserError(f"The weights in {self._place} do not match its config.json: {problem}.")

        for name in shapes.keys() & tensors.keys():
            if tensors[name].kind not in FLOATS:
                raise refuse(f"{name} is quantised ({tensors[name].kind}). Use the unquantised model")
        for copy, original in naming.copies.items():
            if copy not in tensors or original not in tensors:
                if (either := tensors.get(copy, tensors.get(original))) is not None:
                    tensors[copy] = tensors[original] = either
            elif copy not in shapes and not _are_equal(tensors[copy], tensors[original]):
                raise refuse(f"{copy} differs from the embedding. Set tie_word_embeddings to false")
        for name, shape in shapes.items():
            if name not in tensors:
                raise refuse(f"{name} is missing")
            if re.search(naming.transposed, name) and tensors[name].shape == (shape[0], *shape[:0:-1]) != shape:
                tensors[name] = Transposed(shape, tensors[name].kind, tensors[name])
            if tensors[name].shape != shape:
                raise refuse(f"{name} has shape {tensors[name].shape}, not {shape}")
        for name in sorted(tensors.keys() - shapes.keys() - naming.copies.keys()):
            is_blank = re.search(naming.zeros, name) and not self.read(name).any()
            if not is_blank and not re.search(f"{naming.ignored}|{naming.unused}", name):
                raise refuse(f"the model has no place for {name}")


def blocks_of(tensor: Readable, wanted: Iterable[range]) -> Iterator[range]:
    """The `wanted` rows as requests: ranges that touch are joined, and long ones are cut to `BLOCK_BYTES`."""
    runs: list[range] = []
    for rows in sorted(wanted, key=lambda rows: rows.start):
        if runs and rows.start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, rows.stop))
        else:
            runs.append(rows)
    length = max(weight_file.BLOCK_BYTES // tensor.row_bytes, 1)
    for run in runs:
        for start in run[::length]:
            yield range(start, min(start + length, run.stop))


def read_blocks(tensor: Readable) -> Iterator[np.ndarray]:
    """All the rows of a tensor, in order. A scalar is one row."""
    rows = range(tensor.shape[0] if tensor.shape else 1)
    return read_ahead(tensor.read_rows, blocks_of(tensor, [rows]))


def _are_equal(first: Readable, second: Readable) -> bool:
    if first is second or first.shape != second.shape:
        return first is second

    def block_is_equal(rows: range) -> bool:
        return np.array_equal(first.read_rows(rows), second.read_rows(rows))

    return all(read_ahead(block_is_equal, blocks_of(first, [range(first.shape[0])])))
