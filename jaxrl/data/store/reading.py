"""From a config's sources to datasets, through the cache."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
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
from jaxrl.storage import cache_folder, is_remote, locate, reading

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


class Splits:
    """Those of the splits `train` and `eval` that have data. Each source is opened once, since it may be a pipe."""

    def __init__(
        self,
        config: DataConfig,
        names: Sequence[str],
        given: Mapping[str, EvalRecords | None],
        seed: int = 0,
        cache_dir: str | None = None,
    ) -> None:
        """Rows `given` from Python take the place of a file."""
        self._config, self._names, self._given, self._seed, self._cache_dir = config, names, given, seed, cache_dir
        self._languages = Sides.of_languages(config.src_lang, config.tgt_lang)
        self._opened: dict[str, list[_Entry]] | None = None

    def read(self, preparation: Preparation) -> dict[str, Dataset]:
        """Encodes and checks the records. Streams from Python can be read again only after `NeedsTower`.

        Named evaluation sets have the keys `eval/NAME` in place of `eval`.
        """
        # All are opened first, so that a wrong path is found before a long file is read.
        if self._opened is None:
            self._opened = self._open(may_start_again=preparation.has_tower is None)
        reader = _Reader(self._config, preparation, self._cache_dir)
        datasets = {}
        for key, entries in self._opened.items():
            if entries:
                components = [reader.read(entry) for entry in entries]
                fraction = self._config.eval_fraction if key == "train" else None
                datasets[key], held_out = combine(components, fraction, self._seed, preparation.kind == "text")
                if held_out:
                    datasets["eval"] = held_out
        return {key: x for split in self._names for key, x in datasets.items() if key.partition("/")[0] == split}

    def _open(self, may_start_again: bool) -> dict[str, list[_Entry]]:
        """The entries of each dataset, by its key."""
        has_eval_rows = self._given.get("eval") is not None
        if self._config.eval_fraction and has_eval_rows and "train" in self._names:
            raise UserError("eval_data and data.eval_fraction are both set. Leave one of them out.")
        opened: dict[str, list[_Entry]] = {}
        for split in ["train"] if self._config.eval_fraction and not has_eval_rows else self._names:
            if (rows := self._given.get(split)) is None:
                opened |= {key: self._open_sources(key, own) for key, own in self._source_configs(split).items()}
                continue
            for key, own in _rows_by_key(split, rows).items():
                opened[key] = [_Entry(None, self._rooted([open_rows(own, key, twice=may_start_again)], None))]
        return opened

    def _open_sources(self, key: str, configs: Sequence[SourceConfig]) -> list[_Entry]:
        entries = []
        first_paths: dict[str, str] = {}
        for config in configs:
            names = Renaming(self._config.columns_of(config), keeps_originals=False).names
            sources = open_sources(config, key.partition("/")[0], names, self._languages)
            name = sources[0].name
            first = first_paths.setdefault(name, config.path)
            if len(sources) == 1 and first == name and config.path != name:
                setting = f"data.{key.replace('/', '.')}"
                raise UserError(f"{setting}: {first} and {config.path} give the same records. Name only one.")
            entries.append(_Entry(config, self._rooted(sources, config.image_root)))
        return entries

    def _source_configs(self, split: str) -> Mapping[str, Sequence[SourceConfig]]:
        if split == "train" or self._config.eval or self._config.eval_fraction or self._given.get("train") is not None:
            return self._config.sources_of(split)
        return {split: implied_eval(self._config.train or (), self._languages)}

    def _rooted(self, sources: list[Source], own_root: str | None) -> list[Source]:
        """`sources`, with the folder in which the config has their images' paths start."""
        if (root := own_root or self._config.image_root) is None:
            return sources
        with reading(root):
            if not (folder := locate(root)).is_dir():
                raise UserError(f"image_root: {folder} is not a folder. Name the one in which the images' paths start.")
        return [replace(source, folder=folder) for source in sources]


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
    """Encodes entries, or finds them in the cache."""

    def __init__(self, config: DataConfig, preparation: Preparation, cache_dir: str | None) -> None:
        self._config, self._preparation = config, preparation
        # Memory can be mapped only from a local disk.
        self._cache_dir = None if cache_dir and is_remote(cache_dir) else cache_dir

    def read(self, entry: _Entry) -> Component:
        config, sources = entry
        name = config.path if config and len(sources) > 1 else sources[0].name
        return Component(name, self._store(entry), config.weight if config else None, self._config.columns_of(config))

    def _store(self, entry: _Entry) -> Store:
        config, sources = entry

        def write(writer: StoreWriter) -> Store:
            hashed = [hashed_into(writer.source_digest, source) for source in sources]
            renaming = Renaming(self._config.columns_of(config), keeps_originals=self._preparation.kind == "prompt")
            return self._preparation.write(hashed, renaming, writer)

        contents = [source.fingerprint() for source in sources]
        if config is None or None in contents:
            return uncached(write)
        origins = [(source.name, str(source.folder), source.remarks) for source in sources]
        key = _digest([self._settings, config.columns, origins, contents])
        return cached(Path(cache_folder(self._cache_dir), "data"), key, write)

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
