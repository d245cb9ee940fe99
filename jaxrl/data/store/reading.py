"""From a config's sources to datasets, through the cache."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from importlib import resources
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jaxrl.data.records.columns import Renaming
from jaxrl.data.sources import implied_eval, open_rows, open_sources
from jaxrl.data.sources.base import Source
from jaxrl.data.sources.config import SourceConfig
from jaxrl.data.sources.digests import hashed_into
from jaxrl.data.sources.sides import Sides
from jaxrl.data.store.cache import cached, uncached
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.store.mixture import Component, combine
from jaxrl.data.store.preparation import Preparation
from jaxrl.data.store.store import Store, StoreWriter
from jaxrl.errors import UserError
from jaxrl.objectives.base import Objective
from jaxrl.storage import cache_folder, is_remote
from jaxrl.training.config import Config

Records = Iterable[Mapping[str, Any]]

_APPLIED_AFTER_ENCODING = {"train", "eval", "eval_fraction", "shuffle"}
_ENCODING_LIBRARIES = ("transformers", "tokenizers", "jinja2", "pyarrow")


def read_datasets(
    config: Config, objective: Objective[Any], splits: Sequence[str], given: Mapping[str, Records | None], now: datetime
) -> dict[str, Dataset]:
    """Those of `splits` that have data, encoded and checked. Rows `given` from Python take the place of a file."""
    data, reader = config.data, _Reader(config, objective, now)
    fraction = data.eval_fraction
    if fraction and given.get("eval") is not None and "train" in splits:
        raise UserError("eval_data and data.eval_fraction are both set. Leave one of them out.")
    entries = {"train": data.train or (), "eval": data.eval or ()}
    if "eval" in splits and not (data.eval or fraction) and given.get("train") is None:
        entries["eval"] = tuple(implied_eval(entries["train"], reader.languages))
    needed = ["train"] if fraction and given.get("eval") is None else splits

    # All are opened first, so that a wrong path is found before a long file is read.
    opened = {split: reader.open(split, entries[split], given.get(split)) for split in needed}
    datasets, is_running_text = {}, objective.record_kind == "text"
    for split, sources in opened.items():
        if sources:
            parts, held_out = [reader.read(*source) for source in sources], fraction if split == "train" else None
            datasets[split], rest = combine(parts, held_out, objective.seed, is_running_text)
            datasets |= {"eval": rest} if rest else {}
    return {split: datasets[split] for split in splits if split in datasets}


class _Reader:
    def __init__(self, config: Config, objective: Objective[Any], now: datetime) -> None:
        self._config, self._objective, self._now = config, objective, now
        self.languages = Sides.of_languages(config.data.src_lang, config.data.tgt_lang)

    def open(
        self, split: str, entries: Sequence[SourceConfig], rows: Records | None
    ) -> list[tuple[SourceConfig | None, list[Source]]]:
        if rows is not None:
            return [(None, [open_rows(rows, split)])]
        opened: list[tuple[SourceConfig | None, list[Source]]] = []
        first_paths: dict[str, str] = {}
        for entry in entries:
            sources = open_sources(entry, split, self._renaming(entry).names, self.languages)
            first = first_paths.setdefault(sources[0].name, entry.path)
            if first == sources[0].name != entry.path and len(sources) == 1:
                raise UserError(f"data.{split}: {first} and {entry.path} give the same records. Name only one of them.")
            opened.append((entry, sources))
        return opened

    def read(self, entry: SourceConfig | None, sources: list[Source]) -> Component:
        name = entry.path if entry and len(sources) > 1 else sources[0].name
        weight = entry.weight if entry else None
        return Component(name, self._store(entry, sources), weight, self._config.data.columns_of(entry))

    def _store(self, entry: SourceConfig | None, sources: list[Source]) -> Store:
        def write(writer: StoreWriter) -> Store:
            hashed = [hashed_into(writer.source_digest, source) for source in sources]
            return self._preparation.write(hashed, self._renaming(entry), writer)

        contents = [source.fingerprint() for source in sources]
        if entry is None or None in contents:
            return uncached(write)
        origins = [(source.name, str(source.folder), source.remarks) for source in sources]
        key = _digest([self._settings, entry.columns, origins, contents])
        # Memory can be mapped only from a local disk.
        named = self._config.train.cache_dir
        folder = Path(cache_folder(None if named and is_remote(named) else named), "data")
        return cached(folder, key, write)

    def _renaming(self, entry: SourceConfig | None) -> Renaming:
        return Renaming(self._config.data.columns_of(entry), keeps_originals=self._objective.record_kind == "prompt")

    @functools.cached_property
    def _preparation(self) -> Preparation:
        objective, skips = self._objective, self._config.data.skip_bad_rows
        encoder = objective.encoder(self._now)
        return Preparation(objective.record_kind, encoder, objective.encode, objective.checked, objective.slots, skips)

    @functools.cached_property
    def _settings(self) -> str:
        """All that the examples follow from, beside the data."""
        objective, tokenizer = self._objective, self._preparation.encoder.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        dates = re.findall(r"strftime_now\(([^)]*)\)", str(tokenizer.chat_template))
        return _digest(
            [
                _code_digest(Path(str(resources.files("jaxrl")))),
                [version(library) for library in _ENCODING_LIBRARIES],
                [type(objective).__name__, objective.encoding_key, repr(objective.model.spec)],
                self._config.data.model_dump(mode="json", exclude=_APPLIED_AFTER_ENCODING),
                [type(tokenizer).__name__, backend.to_str() if backend else sorted(tokenizer.get_vocab().items())],
                [tokenizer.special_tokens_map, tokenizer.all_special_ids, tokenizer.split_special_tokens],
                [tokenizer.chat_template, [self._now.strftime(form) for form in dates]],
            ]
        )


@functools.cache
def _code_digest(package: Path) -> str:
    """Identifies all of the package's code, so that a changed checkout reads no stale tokens, wherever the change."""
    return _digest([path.read_text("utf-8") for path in sorted(package.rglob("*.py"))])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()
