"""Models that are read from a bucket and exported to one."""

import asyncio
from types import SimpleNamespace

import gcsfs.retry
import jax
import numpy as np
import pytest
from etils import epath

import jaxrl
from jaxrl.errors import RunError, TransientError, UserError
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.export import write_model
from jaxrl.hub.folder import is_whole
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.digests import identify_weights
from jaxrl.storage import copy_files, locate
from tests import tiny
from tests.hub.large import QUOTA, Disk, write_sharded_model
from tests.runs.cloud_storage import failure

pytestmark = pytest.mark.usefixtures("bucket")

MODEL = "gs://bucket/model"


def upload(bucket, folder, prefix="model/"):
    # What the console's "Create folder" leaves.
    bucket.put(prefix, b"")
    for path in folder.iterdir():
        bucket.put(prefix + path.name, path.read_bytes())


def record_reads(bucket):
    reads = []
    bucket.intercept = lambda action, name: reads.append(name) if action == "read" else None
    return reads


def digest(name, cache):
    pretrained = Pretrained(ModelConfig(name=name))
    identify_weights(pretrained, str(cache))
    return pretrained.digest


def test_a_model_of_ten_times_the_disk_is_loaded_merged_and_exported(bucket, tmp_path, monkeypatch):
    weights = write_sharded_model(tmp_path / "large")
    assert sum(weight.nbytes for weight in weights.values()) > 10 * QUOTA
    upload(bucket, tmp_path / "large")
    bucket.put("out/", b"")
    disk = Disk(tmp_path / "disk", monkeypatch)
    bucket.intercept = disk.measure
    loaded = jaxrl.load_model(MODEL, mesh={"fsdp": 4, "tensor": 2})
    jaxrl.save_model(loaded, "gs://bucket/out")

    start = Pretrained(ModelConfig(name=MODEL, lora={"rank": 2, "alpha": 6, "target_modules": ["up_proj"]}))
    model = start.model("cpu")
    factors = jax.tree.map(lambda x: np.full(x.shape, 0.5, "float32"), model.split(model.shapes)[0])
    write_model(locate("gs://bucket/merged"), start, model, factors, start=start)
    assert 0 < disk.peak < QUOTA

    bucket.remove("out/")
    for folder, update in [("out", 0), ("merged", 1.5)]:
        assert is_whole(locate(f"gs://bucket/{folder}"))
        exported = tiny.read_weights(bucket.download(f"{folder}/", tmp_path / folder))
        expected = {name: weight + update * ("up_proj" in name) for name, weight in weights.items()}
        jax.tree.map(np.testing.assert_array_equal, exported, expected)


def test_inspect_and_a_run_folder_named_as_a_model_read_only_small_files(bucket, model_dir, config_path, command):
    upload(bucket, model_dir, "run/model/")
    for name in ("run/model/original.pth", "run/checkpoints/1/params", "run/metrics.jsonl"):
        bucket.put(name, b"large")
    reads = record_reads(bucket)
    assert "Name gs://bucket/run/model." in command("inspect", config_path, "model.name=gs://bucket/run", status=2).err
    assert reads == []
    command("inspect", config_path, "model.name=gs://bucket/run/model")
    assert set(reads) == {f"run/model/{name}.json" for name in ("config", "tokenizer", "tokenizer_config")}


def test_weights_are_hashed_once_and_have_the_digest_of_their_local_copy(bucket, model_dir, tmp_path):
    upload(bucket, model_dir), upload(bucket, model_dir, "copy/")
    assert digest(MODEL, tmp_path / "cache") == digest(model_dir, tmp_path / "unused")
    reads = record_reads(bucket)
    assert digest("gs://bucket/copy", tmp_path / "cache") == digest(model_dir, tmp_path / "unused")
    assert "copy/model.safetensors" not in reads
    upload(bucket, other := tiny.write_model(tmp_path / "other", seed=1))
    assert digest(MODEL, tmp_path / "cache") == digest(other, tmp_path / "unused")


def test_an_export_records_its_hash_for_as_long_as_its_contents_last(bucket, model_dir, tmp_path):
    bucket.put("notes.txt", b"")
    jaxrl.save_model(jaxrl.load_model(model_dir), MODEL)
    reads, name = record_reads(bucket), "model/model.safetensors"
    assert digest(MODEL, tmp_path) == digest(bucket.download("model/", tmp_path / "first"), tmp_path)
    assert name not in reads
    bucket.put(name, bucket.files()[name][:-1] + b"x", bucket.metadata(name))
    assert digest(MODEL, tmp_path) == digest(bucket.download("model/", tmp_path / "second"), tmp_path)


def test_weights_that_are_replaced_while_they_are_read_are_not_mixed(bucket, model_dir):
    upload(bucket, model_dir)
    (file,) = Pretrained(ModelConfig(name=MODEL)).weight_files
    upload(bucket, model_dir)
    with pytest.raises(RunError, match="changed while it was read"):
        file.read(0, 8)


def test_a_copy_ignores_the_objects_that_mark_folders(bucket, tmp_path):
    for name in ("d/", "d/a", "d/inner/", "d/inner/b", "d/empty/"):
        bucket.put(name, b"" if name.endswith("/") else b"x")
    copy_files(locate("gs://bucket/d"), epath.Path(tmp_path))
    assert sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")) == ["a", "inner", "inner/b"]


@pytest.mark.parametrize(
    ("failing", "status", "kind"),
    [
        ("list", 503, TransientError),
        ("read", 429, TransientError),
        ("read", 502, TransientError),
        ("write", 503, TransientError),
        ("read", 403, UserError),
        ("write", 403, RunError),
    ],
)
def test_only_an_outage_is_a_passing_failure_and_the_retry_works(bucket, model_dir, monkeypatch, failing, status, kind):
    monkeypatch.setattr(gcsfs.retry, "asyncio", SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
    upload(bucket, model_dir)

    def fail(action, name):
        if action == failing and (action == "list" or name.endswith("safetensors")):
            return failure(status, "Not now.")

    bucket.intercept = fail
    with pytest.raises(kind) as raised:
        jaxrl.save_model(jaxrl.load_model(MODEL), "gs://bucket/out")
    assert raised.type is kind
    bucket.intercept = lambda *_: None
    jaxrl.save_model(jaxrl.load_model(MODEL), "gs://bucket/out")
    assert is_whole(locate("gs://bucket/out"))
