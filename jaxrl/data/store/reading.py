"""From a config's sources to datasets, through the cache."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.data.config import DataConfig
from jaxrl.data.records.columns import Renaming
from jaxrl.data.sources import implied_eval, open_rows, open_sources
from jaxrl.data.sources.base import Source
from jaxrl.data.sources.config import SourceConfig, check_set_name
from jaxrl.data.sources.digests import hashed_into
from jaxrl.data.sources.sides import Sides
from jaxrl.data.store.cache import cached, uncached
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.store.mixture import Component, combine
from jaxrl.data.store.preparation import Preparation
from jaxrl.data.store.store import Store, StoreWriter
from jaxrl.errors import UserError
from jaxrl.storage import cache_folder, is_remote

Records = Iterable[Mapping[str, Any]]
EvalRecords = Records | Mapping[str, Records]
"""One set of held-out records, or several by their names."""

# These apply after encoding, or reach the key through the preparation.
_NOT_IN_THE_KEY = {"train", "eval", "eval_fraction", "shuffle", "skip_bad_rows"}
_ENCODING_LIBRARIES = ("transformers", "tokenizers", "jinja2", "pyarrow")


class _Entry(NamedTuple):
    """One item of `data.train` or `data.eval`, opened. Rows from Python have no config."""

    config: SourceConfig | None
    sources: list[Source]


def read_datasets(
    config: DataConfig,
    preparation: Preparation,
    splits: Sequence[str],
    given: Mapping[str, EvalRecords | None],
    seed: int = 0,
    cache_dir: str | None = None,
) -> dict[str, Dataset]:
    """Encodes and checks those of `splits` that have data. Rows `given` from Python take the place of a file.

    Named evaluation sets have the keys `eval/NAME` in place of `eval`.
    """
    if config.eval_fraction and given.get("eval") is not None and "train" in splits:
        raise UserError("eval_data and data.eval_fraction are both set. Leave one of them out.")
    holds_out = config.eval_fraction and given.get("eval") is None
    reader = _Reader(config, preparation, cache_dir)
    # All are opened first, so that a wrong path is found before a long file is read.
    opened: dict[str, list[_Entry]] = {}
    for split in ["train"] if holds_out else splits:
        opened |= reader.open(split, given)

    datasets = {}
    for key, entries in opened.items():
        if entries:
            components = [reader.read(entry) for entry in entries]
            fraction = config.eval_fraction if key == "train" else None
            datasets[key], held_out = combine(components, fraction, seed, preparation.kind == "text")
            if held_out:
                datasets["eval"] = held_out
    return {key: dataset for split in splits for key, dataset in datasets.items() if key.partition("/")[0] == split}


def _rows_by_key(split: str, rows: EvalRecords) -> Mapping[str, Any]:
    if split != "eval" or not isinstance(rows, Mapping):
        return {split: rows}
    if not rows:
        raise UserError("eval_data is an empty dict. Give it a set, as in {'name': rows}, or leave it out.")
    try:
        for name in rows:
            check_set_name(name)
    except ValueError as error:
        raise UserError(f"eval_data: {error}") from None
    return {f"{split}/{name}": own for name, own in rows.items()}


class _Reader:
    def __init__(self, config: DataConfig, preparation: Preparation, cache_dir: str | None) -> None:
        self._config, self._preparation = config, preparation
        self._languages = Sides.of_languages(config.src_lang, config.tgt_lang)
        # Memory can be mapped only from a local disk.
        self._cache_dir = None if cache_dir and is_remote(cache_dir) else cache_dir

    def open(self, split: str, given: Mapping[str, EvalRecords | None]) -> dict[str, list[_Entry]]:
        """The entries of each of a split's datasets, by its key."""
        if (rows := given.get(split)) is not None:
            return {key: [_Entry(None, [open_rows(own, key)])] for key, own in _rows_by_key(split, rows).items()}
        configs = self._source_configs(split, has_train_rows=given.get("train") is not None)
        return {key: self._open_sources(key, own) for key, own in configs.items()}

    def _open_sources(self, key: str, configs: Sequence[SourceConfig]) -> list[_Entry]:
        entries = []
        first_paths: dict[str, str] = {}
        for config in configs:
            sources = open_sources(config, key.partition("/")[0], self._renaming(config).names, self._languages)
            name = sources[0].name
            first = first_paths.setdefault(name, config.path)
            if len(sources) == 1 and first == name and config.path != name:
                setting = f"data.{key.replace('/', '.')}"
                raise UserError(f"{setting}: {first} and {config.path} give the same records. Name only one.")
            entries.append(_Entry(config, sources))
        return entries

    def read(self, entry: _Entry) -> Component:
        config, sources = entry
        name = config.path if config and len(sources) > 1 else sources[0].name
        return Component(name, self._store(entry), config.weight if config else None, self._config.columns_of(config))

    def _source_configs(self, split: str, has_train_rows: bool) -> Mapping[str, Sequence[SourceConfig]]:
        if split == "train" or self._config.eval or self._config.eval_fraction or has_train_rows:
            return self._config.sources_of(split)
        return {split: implied_eval(self._config.train or (), self._languages)}

    def _store(self, entry: _Entry) -> Store:
        config, sources = entry

        def write(writer: StoreWriter) -> Store:
            hashed = [hashed_into(writer.source_digest, source) for source in sources]
            return self._preparation.write(hashed, self._renaming(config), writer)

        contents = [source.fingerprint() for source in sources]
        if config is None or None in contents:
            return uncached(write)
        origins = [(source.name, str(source.folder), source.remarks) for source in sources]
        key = _digest([self._settings, config.columns, origins, contents])
        return cached(Path(cache_folder(self._cache_dir), "data"), key, write)

    def _renaming(self, config: SourceConfig | None) -> Renaming:
        return Renaming(self._config.columns_of(config), keeps_originals=self._preparation.kind == "prompt")

    @functools.cached_property
    def _settings(self) -> str:
        """All that the examples follow from, beside the data."""
        encoder = self._preparation.encoder
        tokenizer = encoder.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        dates = re.findall(r"strftime_now\(([^)]*)\)", str(tokenizer.chat_template))
        return _digest(
            [
                _code_digest(Path(str(resources.files("jaxrl")))),
                [version(library) for library in _ENCODING_LIBRARIES],
                [self._preparation.key, self._preparation.skip_bad_rows],
                self._config.model_dump(mode="json", exclude=_NOT_IN_THE_KEY),
                [type(tokenizer).__name__, backend.to_str() if backend else sorted(tokenizer.get_vocab().items())],
                [tokenizer.special_tokens_map, tokenizer.all_special_ids, tokenizer.split_special_tokens],
                [tokenizer.chat_template, [encoder.now.strftime(form) for form in dates]],
            ]
        )


@functools.cache
def _code_digest(package: Path) -> str:
    """Identifies all of the package's code, so that a changed checkout reads no stale tokens, wherever the change."""
    return _digest([path.read_text("utf-8") for path in sorted(package.rglob("*.py"))])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()
