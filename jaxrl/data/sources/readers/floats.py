"""Narrow floats as the numbers that were meant: Arrow gives float32's 0.1 as 0.10000000149011612."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa


def with_short_floats(rows: Iterable[Any], fields: Iterable[pa.Field]) -> Iterator[Any]:
    """`rows`, in which each narrow float is the shortest decimal that gives it. `fields` is their Arrow schema.

    Lists stay as they are: they never become text, and may be embeddings of thousands of numbers.
    """
    narrow = list(_narrow_fields(fields, ()))
    for row in rows:
        for (*parents, name), dtype in narrow:
            holder = row
            for parent in parents:
                holder = holder.get(parent) or {}
            if isinstance(holder.get(name), float):
                holder[name] = float(str(dtype(holder[name])))
        yield row


def _narrow_fields(fields: Iterable[pa.Field], parents: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], type]]:
    """The path and the NumPy type of each float of under 64 bits, also inside structs."""
    for field in fields:
        path = (*parents, field.name)
        if pa.types.is_float32(field.type):
            yield path, np.float32
        elif pa.types.is_float16(field.type):
            yield path, np.float16
        elif pa.types.is_struct(field.type):
            yield from _narrow_fields(field.type, path)
