"""Damaged shards of a TensorFlow dataset."""

import contextlib
import functools
import io
import json
import struct

import google_crc32c
from array_record.python.array_record_module import ArrayRecordReader
from tensorflow_datasets.proto import tf_example_pb2

from jaxrl.data.sources import open_sources
from jaxrl.data.sources.config import SourceConfig
from tests.damaged.files import read
from tests.damaged.mutations import damaged
from tests.data.sources.tfds_builders import TinyPairs, tfds


def with_checksum(contents):
    """As TFRecord stores a length or a record."""
    crc = google_crc32c.value(contents)
    return contents + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def as_tfrecord(records):
    return b"".join(with_checksum(struct.pack("<Q", len(record))) + with_checksum(record) for record in records)


def prepared(folder, file_format):
    """The sound shard of two records, those records, and a function that reads other contents in its place."""
    builder = TinyPairs(data_dir=folder / file_format, file_format="array_record")
    if not builder.is_prepared():
        tfds.disable_progress_bar()
        with contextlib.redirect_stdout(io.StringIO()):
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    (sound,) = builder.data_path.glob("*validation.array_record-*")
    # By default, the order of a record's features differs from process to process.
    examples = map(tf_example_pb2.Example.FromString, ArrayRecordReader(str(sound)).read_all())
    records = [example.SerializeToString(deterministic=True) for example in examples]
    (copy := folder / "copy").mkdir(exist_ok=True)
    (copy / "features.json").write_bytes((builder.data_path / "features.json").read_bytes())
    info = json.loads((builder.data_path / "dataset_info.json").read_text())
    (copy / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": file_format}))
    sources = open_sources(SourceConfig(path=copy), "eval")

    def read_shard(contents):
        (copy / sound.name.replace("array_record", file_format)).write_bytes(contents)
        return read(sources, "dpo")

    return as_tfrecord(records) if file_format == "tfrecord" else sound.read_bytes(), records, read_shard


def _shards(file_format, folder):
    sound, (first, second), read_shard = prepared(folder, file_format)

    def make(rng):
        if file_format != "tfrecord" or (chance := rng.random()) < 0.4:
            return (damaged(sound, rng),)
        # Damage from before the checksums were written passes them.
        if chance < 0.9:
            return (as_tfrecord([damaged(first, rng), second]),)
        return (with_checksum(struct.pack("<Q", rng.getrandbits(rng.randint(1, 64)))) + sound[12:],)

    return make, read_shard


PARSERS = {name: functools.partial(_shards, name) for name in ("tfrecord", "array_record")}
