"""TensorFlow Datasets, without TensorFlow and without TFDS's bucket."""

import contextlib
import itertools
import os
import struct
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxrl.data.sources.base import Broken, NumberedRows, Source
from jaxrl.data.sources.config import SourceConfig
from jaxrl.data.sources.file import File
from jaxrl.data.sources.outages import raise_if_outage
from jaxrl.data.sources.readers.parquet import parquet_rows
from jaxrl.data.sources.splits import choose_split
from jaxrl.errors import RunError, UserError
from jaxrl.storage import is_remote, locate, reading

_RECORDS_AT_ONCE = 64
_BLOCK_BYTES = 2**24


def import_tfds() -> Any:
    """Imports TFDS, with its bucket switched off."""
    try:
        import tensorflow_datasets as tfds
    except ModuleNotFoundError as error:
        raise UserError(
            f"TensorFlow Datasets cannot be imported ({error}). jaxrl installs it only up to Python 3.14. "
            "Use such a Python, or save the data as Parquet."
        ) from error

    # Otherwise merely naming a dataset asks gs://tfds-data about it. There is no public switch.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds


def tfds_source(config: SourceConfig, role: str) -> Source:
    """A dataset by `tfds:NAME`, which is prepared if need be, or by its prepared folder."""
    try:
        with reading(config.path):
            info = _builder(config).info
        split = config.split or choose_split(config.path, role, list(info.splits))
        shards = info.splits[split].file_instructions
    except (UserError, RunError):
        raise
    except ImportError as error:
        raise UserError(
            f"data.{role}: preparing {config.path} needs a package that is missing ({_first_line(error)}). "
            "Install it, or prepare the dataset elsewhere and name its folder."
        ) from error
    except Exception as error:
        raise_if_outage(error, config.path)
        # A builder is other people's code, and TFDS reports even a misspelt split as an AssertionError.
        raise UserError(
            f"data.{role}: TFDS cannot open {config.path}: {_first_line(error)} "
            "Check its name, config, split and data_dir."
        ) from error

    def fingerprint() -> str:
        contents = [(_file(shard).fingerprint(), shard.skip, shard.take) for shard in shards]
        return repr((info.features, contents))

    name = config.path + (f"/{config.config}" if config.config else "")
    return Source(f"{name} {split}", "row", lambda: _rows(info, shards), fingerprint, locate(info.data_dir))


def _builder(config: SourceConfig) -> Any:
    tfds = import_tfds()
    if not config.path.startswith("tfds:"):
        return tfds.builder_from_directory(os.fspath(locate(config.path)))
    options = {"config": config.config, "data_dir": config.data_dir and os.fspath(locate(config.data_dir))}
    options = {key: value for key, value in options.items() if value}
    name = config.path.removeprefix("tfds:")
    if tfds.core.naming.parse_builder_name_kwargs(name)[0].namespace:
        raise UserError(
            f"{config.path} is a community dataset, whose code TFDS would download and run. "
            "Prepare it yourself and name its folder, or use hf:NAME."
        )
    with contextlib.suppress(tfds.core.registered.DatasetNotFoundError):
        return tfds.core.read_only_builder.builder_from_files(name, **options)
    builder = tfds.builder(name, file_format="array_record", **options)
    # TFDS prints its progress, and our standard output may be JSON.
    with contextlib.redirect_stdout(sys.stderr):
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder


def _first_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    hint = [line for line in lines[1:] if line.startswith("Did you mean")]
    return " ".join([f"{lines[0].rstrip('.')[:300]}.", *hint])


def _file(shard: Any) -> File:
    return File(locate(shard.filename), shard.filename)


def _rows(info: Any, shards: list[Any]) -> NumberedRows:
    tfds = import_tfds()
    parser = tfds.core.example_parser.ExampleParserNp(info.features.get_serialized_info())
    # In WMT and its like, the languages are the record's own fields.
    is_translation = isinstance(info.features, tfds.features.Translation | tfds.features.TranslationVariableLanguages)
    # Datasets from before TFDS had a second format name none.
    file_format = info.file_format.value if info.file_format else "tfrecord"
    if (read := _READERS.get(file_format)) is None:
        raise UserError(f"{info.data_dir} is in the {file_format} format. Prepare it again as array_record.")
    numbers = itertools.count()
    for shard in shards:
        count = 0
        for serialised in read(_file(shard), shard.skip, shard.skip + shard.take):
            count += 1
            try:
                row = _plain(info.features, parser.parse_example(serialised))
                row = {"translation": row} if is_translation else row
            except UnicodeDecodeError:
                row = Broken("a text feature is not UTF-8. Prepare the dataset again from UTF-8 text.")
            # The errors of protobuf, NumPy and each kind of feature share no type.
            except Exception as error:
                row = Broken(f"it does not match the dataset's features: {_first_line(error)} Prepare it again.")
            yield next(numbers), row
        if count < shard.take:
            raise _damaged(_file(shard))


def _plain(feature: Any, value: Any) -> Any:
    """A parsed feature as JSON would give it. Images stay encoded."""
    features = import_tfds().features
    if isinstance(feature, features.Sequence):
        items = [_plain(feature.feature, item) for item in _items(value)]
        is_translation = isinstance(feature, features.TranslationVariableLanguages)
        return {item["language"]: item["translation"] for item in items} if is_translation else items
    if isinstance(feature, features.FeaturesDict):
        return {name: _plain(feature[name], value[name]) for name in feature.keys()}  # noqa: SIM118
    if value is None or isinstance(feature, features.Image | features.Audio):
        return value
    return _native(feature.decode_example_np(value), is_text=isinstance(feature, features.Text))


def _items(sequence: Any) -> list[Any]:
    """TFDS stores a list of dicts as a dict of lists."""
    if not isinstance(sequence, Mapping):
        return [] if sequence is None else list(sequence)
    return [dict(zip(sequence, row, strict=True)) for row in zip(*map(_items, sequence.values()), strict=True)]


def _native(value: Any, is_text: bool) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.ndim == 0 and value.dtype.kind == "f":
            # float32's 0.1 is not 0.10000000149011612.
            return float(str(value))
        value = value.tolist()
    if isinstance(value, list):
        return [_native(item, is_text) for item in value]
    if isinstance(value, bytes):
        # A string tensor may hold any bytes.
        with contextlib.suppress(*(() if is_text else (UnicodeDecodeError,))):
            return value.decode()
    return value


def _damaged(file: File) -> UserError:
    return UserError(f"{file.name} is cut short or damaged. Copy or prepare the dataset again.")


def _array_records(file: File, start: int, stop: int) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    with tempfile.TemporaryDirectory() as scratch:
        # The reader opens only local files.
        with reading(file.name):
            local = file.path.copy(f"{scratch}/shard") if is_remote(file.path) else file.path
        try:
            with contextlib.closing(ArrayRecordReader(os.fspath(local))) as reader:
                for first in range(start, stop, _RECORDS_AT_ONCE):
                    yield from reader.read(first, min(first + _RECORDS_AT_ONCE, stop))
        except (RuntimeError, IndexError) as error:
            raise _damaged(file) from error


def _tfrecords(file: File, start: int, stop: int) -> Iterator[bytes]:
    """Each record is its length in 8 bytes and then its data, both followed by a masked CRC-32C."""
    import google_crc32c

    def checked(contents: Any, length: int) -> bytes:
        # In blocks, since `read` first allocates whatever length the file claims.
        blocks = (contents.read(min(_BLOCK_BYTES, length - done)) for done in range(0, length, _BLOCK_BYTES))
        data, stored = b"".join(itertools.takewhile(bool, blocks)), contents.read(4)
        crc = google_crc32c.value(data)
        if stored != struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32):
            raise _damaged(file)
        return data

    with file.open() as contents:
        for index in range(stop):
            data = checked(contents, int.from_bytes(checked(contents, 8), "little"))
            if index >= start:
                yield data


def _parquet_records(file: File, start: int, stop: int) -> Iterator[bytes]:
    # Not TFDS's own reader, which loads whole shards and ignores a split's slice.
    return (row["data"] for _, row in itertools.islice(parquet_rows(file), start, stop))


_READERS = {"array_record": _array_records, "tfrecord": _tfrecords, "parquet": _parquet_records}
