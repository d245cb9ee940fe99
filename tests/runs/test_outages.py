"""Logs, reports, uploads and caches fail, and the run goes on."""

import errno
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import jaxrl
from jaxrl import harmless
from jaxrl.devices import runtime
from jaxrl.errors import TransientError
from jaxrl.runs import log
from jaxrl.runs.checkpoints import saved_steps
from jaxrl.training.callbacks import report
from tests import tiny
from tests.runs.cloud_storage import failure
from tests.runs.test_cloud_storage import RUN
from tests.training.runs import assert_same_run, interrupted

pytestmark = [pytest.mark.usefixtures("bucket"), pytest.mark.shares_programs]

# A status that gcsfs gives up on at once. After a 503 it raises the same error, half a minute later.
OUTAGE = failure(410, "Not now.")


def test_a_failed_upload_of_the_log_is_a_warning_and_a_later_upload(bucket, configure, tmp_path, caplog):
    def refuse_until_step_4(action, name):
        is_log = action == "write" and name == "run/metrics.jsonl"
        return OUTAGE if is_log and "4" not in bucket.children("run/checkpoints/") else None

    bucket.put("notes.txt", b"")
    bucket.intercept = refuse_until_step_4
    jaxrl.train(configure(f"output_dir={RUN}", "train.save_every=2"))
    assert "Uploading the log to gs://bucket/run failed" in caplog.text
    assert [line["step"] for line in tiny.read_metrics(bucket.download("run/", tmp_path / "copy"))] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_an_upload_that_hangs_holds_up_neither_the_steps_nor_a_stop(bucket, configure, monkeypatch, caplog):
    released = threading.Event()
    monkeypatch.setattr(harmless, "copy_files", lambda *_: released.wait())
    monkeypatch.setattr("jaxrl.training.loop._SECONDS_FOR_THE_LOG_AFTER_A_SIGNAL", 0.1)
    bucket.put("notes.txt", b"")
    interrupted(configure(f"output_dir={RUN}", "train.save_every=2"), after=3)
    released.set()
    assert bucket.children("run/checkpoints/") == ["2", "3"]
    assert "did not reach gs://bucket/run" in caplog.text


def test_an_upload_that_was_given_up_is_not_tried_later(tmp_path, monkeypatch):
    released, copies, threads = threading.Event(), [], set(threading.enumerate())
    monkeypatch.setattr(harmless, "copy_files", lambda *_: copies.append(released.wait()))
    monkeypatch.setattr(harmless, "_A_MOMENT", 0)
    uploader = harmless.Uploader(tmp_path)
    uploader.start()
    uploader.close(patience=0)
    released.set()
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
    assert len(copies) == 1


def test_one_failed_checkpoint_is_made_up_for_and_two_are_a_passing_failure(bucket, configure, caplog):
    def refusing(*steps):
        folders = tuple(f"run/checkpoints/{step}/about" for step in steps)
        return lambda action, name: OUTAGE if action == "write" and name.startswith(folders) else None

    bucket.put("notes.txt", b"")
    bucket.intercept = refusing(1, 3, 4, 5)
    with pytest.raises(TransientError, match=r"(?s)Cannot save a checkpoint.*resume from step 2, which is intact"):
        jaxrl.train(configure(f"output_dir={RUN}", "train.save_every=1"))
    assert caplog.text.count("Trying again") == 2

    bucket.intercept = lambda action, name: OUTAGE if action == "read" and "/about/metadata" in name else None
    with pytest.raises(jaxrl.RunError, match="Not now"):
        jaxrl.train(configure(f"output_dir={RUN}"))
    assert bucket.children("run/damaged/") == []


def test_a_full_disk_or_a_broken_report_costs_no_step_and_no_line(configure, tmp_path, monkeypatch, caplog):
    jaxrl.train(configure(f"output_dir={tmp_path / 'unbroken'}"))
    original, appends = Path.open, iter(range(99))

    def open_on_a_full_disk(path, mode="r", *arguments, **options):
        if (path.name, mode) == ("metrics.jsonl", "ab") and next(appends) in (1, 2):
            with original(path, mode) as file:
                file.write(b'{"step": 2, "lo')
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_on_a_full_disk)
    monkeypatch.setattr(log._Board, "plot", lambda *_: 1 / 0)
    monkeypatch.setattr(report, "render", lambda *_, **__: 1 / 0)
    jaxrl.train(configure())
    assert caplog.text.count("No space left") == 1
    assert saved_steps(tmp_path / "run" / "checkpoints") == [5]
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.usefixtures("unplaced_compilation_cache")
@pytest.mark.traces_anew
def test_a_run_in_a_bucket_keeps_its_programs_and_reference_scores_there(bucket, configure):
    bucket.put("notes.txt", b"")
    jaxrl.train(configure(f"output_dir={RUN}", "objective.precompute_ref_log_probs=true", "train.steps=1"))
    assert bucket.children("run/cache/") == ["compiled", "reference"]
    assert any("_accumulate" in name for name in bucket.files("run/cache/compiled/"))
    assert not runtime._compiled_folder().startswith("gs://")


def test_a_log_that_someone_has_tampered_with_does_not_end_a_resumed_run(configure, tmp_path):
    interrupted(configure(), after=2)
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"note": 1}\n{"step": "two"}\n')
    (tmp_path / "run/completions.jsonl").mkdir()
    assert jaxrl.train(configure()).metrics["step"] == 5
    assert [line.get("step") for line in tiny.read_metrics(tmp_path / "run")] == [1, 2, None, "two", 3, 4, 5]


COMPILES = """
import jax
from jaxrl.devices.runtime import start_runtime
start_runtime()
for _ in range(2):
    assert float(jax.jit(lambda x: 3 * x)(2.0)) == 6
    (entry,) = folder.iterdir()
    print(entry.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:100])
"""


def test_a_cut_file_in_the_compile_cache_is_replaced_without_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    code = f"import pathlib; folder = pathlib.Path({str(tmp_path)!r})\n{COMPILES}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(int(size) > 100 for size in done.stdout.split())
