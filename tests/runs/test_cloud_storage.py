"""Runs in `gs://` folders, with the real clients and a stand-in for the service."""

import gzip
import json
import logging
import time

import jax
import numpy as np
import pyarrow.parquet
import pytest

import jaxrl
from jaxrl import RunError, UserError
from jaxrl.devices.runtime import start_runtime
from jaxrl.runs import lock, log
from jaxrl.runs.folder import RunFolder
from jaxrl.storage import locate, publish, publish_text
from jaxrl.training import auxiliary, job
from tests import tiny
from tests.data.reading import fields_of
from tests.data.sources.tfds_builders import PAIRS
from tests.runs.cloud_storage import failure
from tests.training.runs import assert_same_run, interrupted

RUN = "gs://bucket/run"

pytestmark = [pytest.mark.usefixtures("bucket"), pytest.mark.shares_programs]


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(job, "load_weights", lambda *_: pytest.fail("weights were loaded"))


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_and_ends_as_a_local_one(bucket, configure, config_path, command, tmp_path, request):
    held_out = tiny.write_lines(tmp_path / "eval.jsonl", tiny.text_pairs(6, seed=1))
    local = jaxrl.train(configure(f"data.eval={held_out}"))
    for path in (config_path, tmp_path / "train.jsonl", held_out):
        bucket.put(path.name, path.read_bytes())
    remote = f"output_dir={RUN}", "data.train=gs://bucket/train.jsonl", "data.eval=gs://bucket/eval.jsonl"

    interrupted(configure(*remote), after=2)
    assert len(bucket.files("run/")["metrics.jsonl"].splitlines()) == 2
    # What a kill leaves: a save that was never committed, a log that is ahead, and the lease.
    bucket.put("run/checkpoints/3/params/manifest.ocdbt", b"half")
    bucket.put("run/metrics.jsonl", bucket.files("run/")["metrics.jsonl"] + b'{"step": 3}\n')
    bucket.put("run/.lock", b"killed")
    resumed = command("train", "gs://bucket/config.yaml", *remote, "train.save_every=2")
    assert "Resuming from step 2" in resumed.err
    assert_same_run(bucket.download("run/", tmp_path / "copy"), tmp_path / "run")
    assert bucket.children("run/") == sorted({path.name for path in (tmp_path / "run").iterdir()} - {".lock"})
    assert bucket.children("run/checkpoints/") == ["4", "5"]

    scores = json.loads(command("eval", f"{RUN}/config.yaml", "--run", RUN).out)
    assert scores["loss"] == pytest.approx(local.metrics["eval/loss"], rel=1e-5)

    assert command("export", RUN).out == f"{RUN}/model-5\n"
    exported = tiny.read_weights(bucket.download("run/model-5/", tmp_path / "exported"))
    jax.tree.map(np.testing.assert_array_equal, exported, tiny.read_weights(tmp_path / "run" / "model"))
    assert "already exists" in command("export", RUN, status=2).err

    request.getfixturevalue("no_weights")
    finished = bucket.files()
    assert jaxrl.train(configure(*remote)).model_dir == f"{RUN}/model"
    assert bucket.files() == finished


@pytest.mark.slow
def test_a_denied_save_is_explained_and_a_damaged_checkpoint_is_set_aside(bucket, configure, caplog):
    config = configure(f"output_dir={RUN}", "train.save_every=1")
    bucket.put("notes.txt", b"")
    # Only TensorStore writes these.
    bucket.deny_writes("checkpoints/[3-9]/.*ocdbt")
    with pytest.raises(RunError, match=r"Cannot save .* storage\.objects\.create access.\n.* resume from step 2"):
        jaxrl.train(config)
    bucket.deny_writes("nothing")

    for name, data in bucket.files("run/checkpoints/2/params/").items():
        if "d/" in name:
            bucket.put(f"run/checkpoints/2/params/{name}", data[: len(data) // 2])
    damaged = bucket.files("run/checkpoints/2/")
    with caplog.at_level(logging.INFO, "jaxrl"):
        jaxrl.train(config)
    assert "Resuming from step 1" in caplog.text
    (aside,) = bucket.children("run/damaged/")
    assert bucket.files(f"run/damaged/{aside}/") == damaged
    assert bucket.children("run/checkpoints/") == ["4", "5"]
    assert [line["step"] for line in log.read_lines(locate(RUN) / "metrics.jsonl")] == [1, 2, 3, 4, 5]


def test_a_run_can_start_in_an_empty_bucket(bucket):
    with RunFolder(RUN).held():
        assert list(bucket.files()) == ["run/.lock"]


@pytest.mark.usefixtures("unplaced_compilation_cache")
def test_compiled_programs_are_cached_in_a_bucket(bucket):
    bucket.put("notes.txt", b"")
    start_runtime(cache_dir="gs://bucket/cache")
    actions = []
    bucket.intercept = lambda action, name: actions.append(action)
    for expected in ("write", "read"):
        actions.clear()
        assert float(jax.jit(lambda x: 3 * x)(2.0)) == 6
        assert {"write", "read"} & set(actions) == {expected}
    assert len(bucket.files("cache/compiled/")) == 1


@pytest.mark.slow
def test_reference_scores_are_cached_in_a_bucket(bucket, configure, config_path, command, tmp_path, monkeypatch):
    # First, or the compiled programs of every later test would go to the bucket too.
    start_runtime()
    held_out = f"data.eval={tmp_path / 'train.jsonl'}"
    settings = held_out, "objective.precompute_ref_log_probs=true", "train.cache_dir=gs://bucket/cache"
    scored = command("eval", config_path, *settings).out
    assert len(bucket.files("cache/reference/")) == 1
    monkeypatch.setattr(auxiliary._Scorer, "_compute", lambda *_: pytest.fail("the reference ran again"))
    assert command("eval", config_path, *settings).out == scored


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("output_dir=gs://absent/run", "no bucket named absent"),
        ("data.train=gs://absent/train.jsonl", "no bucket named absent"),
        ("data.train=gs://bucket/absent.jsonl", "cannot read gs://bucket/absent.jsonl (not found)"),
        ("data.train=gs://bucket/**/*.jsonl", "Write * for each level"),
        ("output_dir=gs://", "names no bucket"),
        ("output_dir=s3://bucket/run", "a local path or a gs:// address"),
        (f"output_dir={RUN}", "does not have storage.objects.create access"),
    ],
)
def test_a_wrong_address_or_a_denied_write_is_explained(bucket, config_path, command, override, message):
    bucket.put("notes.txt", b"")
    bucket.deny_writes()
    error = command("train", config_path, override, status=2).err
    assert message in error
    assert len(error.splitlines()) == 1


def test_globs_folders_and_every_format_are_read_from_a_bucket(bucket, tmp_path):
    rows = tiny.text_pairs(4)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows[2:]), tmp_path / "rest")
    bucket.put("d/train-1.jsonl.gz", gzip.compress(tiny.write_lines(tmp_path / "first", rows[:2]).read_bytes()))
    bucket.put("d/train-2.parquet", (tmp_path / "rest").read_bytes())
    bucket.put("d/more/val.source", b"a\r\n"), bucket.put("d/more/val.target", b"b")
    assert fields_of("gs://bucket/d") == fields_of("gs://bucket/d/train-*") == rows
    assert fields_of("gs://bucket/d/", "eval") == [{"source": "a", "target": "b"}]

    fields_of("tfds:tiny_pairs", data_dir=tmp_path)
    for path in (tmp_path / "tiny_pairs/all/1.0.0").iterdir():
        bucket.put(f"tfds/tiny_pairs/all/1.0.0/{path.name}", path.read_bytes())
    assert fields_of("gs://bucket/tfds/tiny_pairs/all/1.0.0") == PAIRS
    assert fields_of("tfds:tiny_pairs/all", data_dir="gs://bucket/tfds") == PAIRS


def test_a_missing_config_or_run_is_explained(command):
    assert "Cannot read the config" in command("train", "gs://bucket/absent.yaml", status=2).err
    assert "is not a run folder" in command("export", RUN, status=2).err


@pytest.mark.parametrize("status", [401, 403])
def test_a_caller_who_may_not_read_is_told_so(bucket, config_path, command, status, caplog):
    bucket.intercept = lambda *_: failure(status, "The caller does not have storage.objects.get access.")
    error = command("train", config_path, "data.train=gs://bucket/train.jsonl", status=2).err
    assert "does not have storage.objects.get access" in error
    assert "gcloud auth application-default login" in error
    assert "Traceback" not in caplog.text


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("override", "failing", "named"),
    [
        ("data.train=gs://bucket/d/train.jsonl", "read", "gs://bucket/d/train.jsonl"),
        ("model.name=gs://bucket/d", "read", "gs://bucket/d/"),
        ("output_dir=gs://bucket/d", "read", "gs://bucket/d/run.json"),
        ("data.train=gs://bucket/d/*.jsonl", "list", "gs://bucket/d"),
    ],
)
def test_an_outage_during_a_read_is_a_message(bucket, configure, override, failing, named):
    bucket.put("d/train.jsonl", b"{}"), bucket.put("d/run.json", b"{}"), bucket.put("d/config.json", b"{}")
    # A status that gcsfs gives up on at once. After a 503 it raises the same error, half a minute later.
    outage = failure(410, "Not now.")
    bucket.intercept = lambda action, name: outage if action == failing and name.startswith("d/") else None
    with pytest.raises(RunError, match=f"Cannot open {named}.*: Not now"):
        jaxrl.train(configure(override))


@pytest.mark.parametrize("status", [401, 403])
def test_a_failed_upload_leaves_the_old_object(bucket, status):
    bucket.put("weights", b"old")
    # An upload this large takes several requests, of which only the second fails.
    replies = iter([None, failure(status, "Not now.")])
    bucket.intercept = lambda action, _: next(replies, None) if action == "write" else None
    path, data = locate("gs://bucket/weights"), bytes(6 << 20)
    with pytest.raises(RunError, match=r"Cannot write gs://bucket/weights: Not now\. "):
        publish(path, lambda local: local.write_bytes(data))
    assert bucket.files() == {"weights": b"old"}
    publish(path, lambda local: local.write_bytes(data))
    assert bucket.files() == {"weights": data}


def test_an_earlier_listing_does_not_hide_what_another_host_does(bucket):
    folder = locate(RUN)
    publish_text(folder / "run.json", "{}")
    assert [path.name for path in folder.iterdir()] == ["run.json"]
    assert not (folder / ".probe").exists()
    for token in ("short", "a longer token"):
        bucket.put("run/.probe", token.encode())
        assert (folder / ".probe").exists()
        assert (folder / ".probe").read_text() == token
        assert [path.name for path in folder.iterdir()] == [".probe", "run.json"]
    bucket.remove("run/.probe")
    assert not (folder / ".probe").exists()


def test_the_log_is_uploaded_between_checkpoints(bucket, monkeypatch):
    metrics = log.Log(locate(RUN), 0)
    metrics.write(1, {"loss": 0.5})
    assert bucket.files() == {}
    monkeypatch.setattr(log, "_SECONDS_BETWEEN_UPLOADS", 0)
    metrics.write(2, {"loss": 0.25})
    assert [line["loss"] for line in log.read_lines(locate(RUN) / "metrics.jsonl")] == [0.5, 0.25]
    assert len(bucket.files("run/tensorboard/")) == 1
    metrics.close()


@pytest.mark.usefixtures("no_weights")
def test_a_live_lease_keeps_a_second_run_out(bucket, configure, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.5)
    with lock.locked(locate(RUN)):
        with pytest.raises(UserError, match=f"Another run is using {RUN}"):
            jaxrl.train(configure(f"output_dir={RUN}"))
        assert bucket.children("run/") == [".lock"]
    assert bucket.files() == {}


def test_a_lease_that_is_renewed_while_it_is_read_is_live(bucket):
    bucket.put("run/.lock", b"other 0")
    renewals = iter(range(1, 100))
    bucket.intercept = lambda action, name: bucket.put(name, b"other %d" % next(renewals)) if action == "read" else None
    with pytest.raises(UserError, match="Another run"), lock.locked(locate(RUN)):
        pass
    assert bucket.files()["run/.lock"].startswith(b"other")


def test_an_abandoned_lease_is_taken_over_and_renewed_through_a_failure(bucket):
    bucket.put("run/.lock", b"killed")
    with lock.locked(locate(RUN)):
        assert bucket.files()["run/.lock"] != b"killed"
        replies = [failure(401, "Not now.")]
        bucket.intercept = lambda action, _: replies.pop() if action == "write" and replies else None
        wait_until(lambda: not replies)
        before = bucket.files()
        wait_until(lambda: bucket.files() != before)
    assert bucket.files() == {}


def test_a_run_that_has_lost_its_lease_says_so_and_leaves_it(bucket):
    with lock.locked(locate(RUN)) as lost:
        bucket.intercept = lambda action, name: bucket.put(name, b"other") if action == "read" else None
        wait_until(lost.is_set)
    assert bucket.files() == {"run/.lock": b"other"}


def test_failing_to_give_the_lease_back_does_not_fail_the_run(bucket):
    with lock.locked(locate(RUN)):
        bucket.deny_writes()
    assert bucket.children("run/") == [".lock"]
