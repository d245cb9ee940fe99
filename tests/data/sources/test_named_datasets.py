"""TensorFlow Datasets and Hugging Face datasets, prepared on this machine."""

import json
import math
import shutil
import socket
import sys

import pytest
from array_record.python.array_record_module import ArrayRecordReader
from tensorboardX.record_writer import RecordWriter

import jaxrl
from jaxrl import UserError
from jaxrl.data.sources.config import SourceConfig
from jaxrl.data.sources.tfds import tfds_source
from tests import tiny, tiny_seq2seq
from tests.data.reading import fields_of
from tests.data.sources.tfds_builders import PAIRS, PNG, SENTENCES, TinyPairs, tfds

pytestmark = pytest.mark.shares_programs


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    """TFDS swallows a failed request, so attempts are counted. Its bucket is switched on, as it is when installed."""
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("This test has no network.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "exists", lambda path: attempts.append(path))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", False)
    yield
    assert attempts == []


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("tfds")


@pytest.fixture
def prepared(data_dir):
    assert fields_of("tfds:tiny_pairs", data_dir=data_dir) == PAIRS
    return data_dir / "tiny_pairs" / "all" / "1.0.0"


@pytest.fixture
def as_tfrecord(prepared, tmp_path):
    """TFDS needs TensorFlow to write its default format, so TensorBoard's writer of the same format does it."""
    folder = shutil.copytree(prepared, tmp_path / "tfrecord")
    for shard in folder.glob("*.array_record-*"):
        writer = RecordWriter(str(shard).replace(".array_record-", ".tfrecord-"))
        for record in ArrayRecordReader(str(shard)).read_all():
            writer.write(record)
        writer.close()
        shard.unlink()
    info = json.loads((folder / "dataset_info.json").read_text())
    (folder / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "tfrecord"}))
    return folder


def test_a_dataset_is_prepared_as_array_record_and_read_by_config_split_and_slice(prepared, data_dir, capsys):
    assert list(prepared.glob("*train.array_record-*"))
    assert fields_of("tfds:tiny_pairs", "eval", data_dir=data_dir) == fields_of(prepared, "eval") == PAIRS[:2]
    assert fields_of("tfds:tiny_pairs", config="backwards", data_dir=data_dir) == PAIRS[::-1]
    assert fields_of("tfds:tiny_pairs/backwards:1.0.0", split="train[:20%]", data_dir=data_dir) == PAIRS[:-3:-1]
    assert (capsys.readouterr().out, sys.modules.get("tensorflow")) == ("", None)


def test_every_format_gives_the_same_slices(prepared, as_tfrecord, tmp_path):
    builder = TinyPairs(data_dir=tmp_path, file_format="parquet")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=2, try_download_gcs=False))
    for folder in (prepared, as_tfrecord, builder.data_dir):
        assert fields_of(folder, split="train[2:9]+validation[1:]") == PAIRS[2:9] + PAIRS[1:2]


def test_features_come_back_as_json_would_give_them(data_dir):
    row = {"string": "é007", "score": 0.5, "label": 1, "list": ["a", "b"], "none": [], "image": PNG}
    assert fields_of("tfds:tiny_kinds", data_dir=data_dir) == [row | {"translation": {"en": "yes", "ro": "da"}}]


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data.replace(b"user", b"usex")])
def test_a_damaged_shard_is_refused(as_tfrecord, damage):
    (shard,) = as_tfrecord.glob("*train.tfrecord-*")
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(UserError, match="cut short or damaged"):
        fields_of(as_tfrecord)


def test_a_cut_array_record_is_refused(prepared, tmp_path):
    (shard,) = shutil.copytree(prepared, tmp_path / "cut").glob("*train.array_record-*")
    shard.write_bytes(shard.read_bytes()[:300])
    with pytest.raises(UserError, match="cut short or damaged"):
        fields_of(shard.parent)


@pytest.mark.usefixtures("prepared")
@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("tfds:tiny_pars", {}, "Did you mean.*tiny_pairs"),
        ("tfds:tiny_pairs", {"split": "dev"}, "Unknown split 'dev'"),
        ("tfds:tiny_pairs", {"config": "some"}, "some"),
        ("tfds:someone:pairs", {}, "community dataset"),
    ],
)
def test_a_wrong_name_is_explained(data_dir, name, keys, message):
    with pytest.raises(UserError, match=message):
        fields_of(name, data_dir=data_dir, **keys)


@pytest.mark.slow
def test_dpo_trains_from_tfds_as_from_the_same_pairs_in_memory(configure, read, tmp_path):
    source = {"path": "tfds:tiny_pairs", "data_dir": str(tmp_path / "tfds")}
    jaxrl.train(configure(f"data.train={json.dumps(source)}", "data.max_length=400", "train.steps=4"))
    first, *_, last = (line["loss"] for line in tiny.read_metrics(tmp_path / "run"))
    assert last < first == pytest.approx(math.log(2))
    assert read(source).digest == read(tuple(PAIRS)).digest


@pytest.mark.slow
def test_seq2seq_trains_from_tfds_as_from_the_same_sentences_in_memory(read, tmp_path):
    model = tiny_seq2seq.write_model(tmp_path / "t5", "t5")
    settings = tiny_seq2seq.settings(tmp_path, model)
    data = {"train": {"path": "tfds:tiny_sentences", "data_dir": tmp_path}, "src_lang": "en", "tgt_lang": "ro"}
    jaxrl.train(settings | {"data": settings["data"] | data, "train": {"steps": 3, "batch_size": len(SENTENCES)}})
    first, second, third = (line["loss"] for line in tiny.read_metrics(tmp_path / "run"))
    assert first > second > third
    rows = tuple({"source": row["en"], "target": row["ro"]} for row in SENTENCES)
    options = {"objective": "seq2seq", "model": {"name": model}}
    assert read(**data, **options).digest == read(rows, **options).digest


def test_hugging_face_datasets_are_read_by_name_or_from_disk_with_images_encoded(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (repository := tmp_path / "repository").mkdir()
    tiny.write_lines(repository / "train.jsonl", PAIRS), tiny.write_lines(repository / "test.jsonl", PAIRS[:2])
    assert fields_of(f"hf:{repository}", "eval") == PAIRS[:2]
    assert fields_of(f"hf:{repository}", split="train[3:5]") == PAIRS[3:5]
    with pytest.raises(UserError, match=r"cannot open hf:.*dev"):
        fields_of(f"hf:{repository}", split="dev")

    rows = [{"image": {"bytes": PNG, "path": None}, "images": [{"bytes": PNG, "path": None}]}]
    features = datasets.Features(image=datasets.Image(), images=datasets.List(datasets.Image()))
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows, features)).save_to_disk(tmp_path / "saved")
    assert fields_of(tmp_path / "saved") == fields_of(tmp_path / "saved" / "train") == rows


def test_without_the_datasets_package_the_remedy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match="needs the datasets package"):
        fields_of("hf:someone/pairs")


def test_a_python_without_tfds_is_told_which_has_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(UserError, match=r"up to Python 3\.14"):
        tfds_source(SourceConfig(path="tfds:tiny_pairs"), "train")
