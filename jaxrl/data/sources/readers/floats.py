"""Narrow floats as the numbers that were meant: Arrow gives float32's 0.1 as 0.10000000149011612."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

_NARROW = {"float": np.float32, "halffloat": np.float16}


def with_short_floats(rows: Iterable[Any], fields: Iterable[Any]) -> Iterator[Any]:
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


def _narrow_fields(fields: Iterable[Any], parents: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for field in fields:
        path, kind = (*parents, field.name), str(field.type)
        if kind in _NARROW:
            yield path, _NARROW[kind]
        elif kind.startswith("struct<"):
            yield from _narrow_fields(field.type, path)
