"""Where records come from: files, named datasets, or a sequence in memory."""

import copy
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from jaxrl.data.records.columns import FIELDS
from jaxrl.data.sources.base import BadRow, Source
from jaxrl.data.sources.config import SourceConfig
from jaxrl.data.sources.hub import dataset_rows, hub_source
from jaxrl.data.sources.paths import aligned_validation, file_sources
from jaxrl.data.sources.sides import Sides
from jaxrl.data.sources.tfds import tfds_source
from jaxrl.errors import UserError
from jaxrl.storage import list_folder, locate, reading

__all__ = ["BadRow", "Sides", "Source", "implied_eval", "open_rows", "open_sources"]


def open_sources(
    config: SourceConfig, role: str = "train", names: Collection[str] = FIELDS, languages: Sides | None = None
) -> list[Source]:
    """Opens one entry of `data.train` or `data.eval`, without reading its records.

    Args:
        config: The entry.
        role: `train` or `eval`, which chooses a split if the entry names none.
        names: The column names by which a table's header is recognised.
        languages: The endings of line-aligned files, such as `en` and `de`.

    Returns:
        A source for each file, or one for a named dataset.
    """
    if config.path.startswith("tfds:"):
        return [tfds_source(config, role)]
    if config.path.startswith("hf:") and not config.path.startswith("hf://"):
        return [hub_source(config, role)]
    with _listing(config.path, role):
        path = locate(config.path)
        held = set(list_folder(path)) if path.is_dir() else set()
        if {"dataset_info.json", "features.json"} <= held:
            return [tfds_source(config, role)]
        if "dataset_dict.json" in held or {"dataset_info.json", "state.json"} <= held:
            return [hub_source(config, role)]
        return file_sources(config.path, role, config.split, names, languages)


def open_rows(rows: Iterable[Mapping[str, Any]], key: str = "train", *, twice: bool = False) -> Source:
    """Wraps rows that are given from Python.

    Args:
        rows: Dicts, or a `datasets.Dataset`.
        key: `train`, `eval` or `eval/NAME`, for messages.
        twice: Whether the source may be read a second time. A stream's rows are then kept as they are read.

    Returns:
        Their source, which is never cached.
    """
    role, _, name = key.partition("/")
    argument = f"{role}_data[{name!r}]" if name else f"{role}_data"
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise UserError(f"{argument} must be a sequence of dicts. To read a file, set data.{role}.")
    if twice and not hasattr(rows, "__getitem__"):
        # Copied, since a generator may fill one dict again and again.
        readings = list(itertools.tee((number, copy.copy(row)) for number, row in dataset_rows(rows)))
        return Source(argument, "row", readings.pop)
    return Source(argument, "row", lambda: dataset_rows(rows))


def implied_eval(train: Iterable[SourceConfig], languages: Sides | None) -> list[SourceConfig]:
    """Finds the folders of line-aligned files that bring their own validation data, such as `val.source`.

    Args:
        train: The entries of `data.train`.
        languages: The endings of line-aligned files, beside `source` and `target`.

    Returns:
        An entry for `data.eval` for each such folder.
    """
    found = []
    for source in train:
        if not source.split and not source.path.startswith(("tfds:", "hf:")):
            with _listing(source.path, "train"):
                if split := aligned_validation(source.path, languages):
                    found.append(source.model_copy(update={"split": split, "weight": None}))
    return found


@contextmanager
def _listing(path: str, role: str) -> Iterator[None]:
    try:
        with reading(path):
            yield
    except OSError as error:
        cause = error.strerror or error
        raise UserError(f"data.{role}: cannot read {path} ({cause}). Check the path and its permissions.") from error
