import json
import random
import shutil
import time

import numpy as np
import pytest

import jaxrl
from jaxrl import RunError
from jaxrl.cli.main import main
from jaxrl.runs import export
from jaxrl.runs.checkpoints import Checkpoint
from tests.training.processes import finish, hosts, logged_steps, wait_until
from tests.training.runs import assert_same_run, interrupted

pytestmark = pytest.mark.shares_programs

SAVING = "train.save_every=2"


@pytest.mark.slow
@pytest.mark.long
def test_after_sigterm_and_ten_kills_the_run_ends_as_an_unbroken_one(config_path, tmp_path):
    run, settings, rng, torn = tmp_path / "run", ("train.steps=100", SAVING), random.Random(0), 0

    def saving():
        return set(run.glob("checkpoints/*tmp*"))

    with hosts(config_path, *settings, f"output_dir={tmp_path / 'unbroken'}") as processes:
        finish(processes, 0)
    with hosts(config_path, *settings) as processes:
        wait_until(lambda: logged_steps(run) >= 1, processes)
        processes[0].terminate()
        finish(processes, 143)
    for kill in range(10):
        start, stale = logged_steps(run), saving()
        with hosts(config_path, *settings) as processes:
            wait_until(lambda start=start: logged_steps(run) > start, processes)
            time.sleep(rng.uniform(0, 0.1))
            if kill % 2:
                wait_until(lambda stale=stale: saving() - stale, processes)
        torn += bool(saving())
    with hosts(config_path, *settings) as processes:
        finish(processes, 0)
    assert torn >= 3
    assert_same_run(run, tmp_path / "unbroken")


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_a_bit(checkpoint):
    contents = bytearray((path := largest_file(checkpoint / "params")).read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "a short file": lambda checkpoint: largest_file(checkpoint / "optimizer").write_bytes(b"short"),
    "a missing part": lambda checkpoint: shutil.rmtree(checkpoint / "params"),
    "empty metadata": lambda checkpoint: [
        path.write_bytes(b"") for path in checkpoint.glob("[_a]*/*") if path.is_file()
    ],
}


@pytest.mark.slow
def test_a_damaged_newest_checkpoint_is_set_aside_for_the_one_before(configure, tmp_path, caplog):
    jaxrl.train(configure(SAVING, f"output_dir={tmp_path / 'unbroken'}"))
    interrupted(configure(SAVING, f"output_dir={tmp_path / 'stopped'}"), after=4)
    for name, damage in DAMAGE.items():
        damage(shutil.copytree(tmp_path / "stopped", run := tmp_path / name) / "checkpoints" / "4")
        jaxrl.train(configure(SAVING, f"output_dir={run}"))
        assert f"{name}/checkpoints/4 is damaged" in caplog.text
        assert len(list((run / "damaged").iterdir())) == 1
        assert_same_run(run, tmp_path / "unbroken")

    for checkpoint in (tmp_path / "stopped" / "checkpoints").iterdir():
        flip_a_bit(checkpoint)
    with pytest.raises(RunError, match=r"No checkpoint .* can be read"):
        jaxrl.train(configure(f"output_dir={tmp_path / 'stopped'}"))
    assert len(list((tmp_path / "stopped" / "checkpoints").iterdir())) == 2


@pytest.mark.slow
def test_a_failed_write_gives_a_message_and_leaves_the_last_checkpoint_usable(config_path, configure, tmp_path):
    settings = SAVING, "train.keep_checkpoints=1"
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'unbroken'}"))
    interrupted(configure(*settings), after=2)
    # A limit on the size of files fails a write as a full disk does, and needs no privileges.
    limited = (
        "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (20_000,) * 2); from jaxrl.cli.main import main; main()"
    )
    with hosts(config_path, *settings, command=("-c", limited, "train")) as processes:
        (error,) = finish(processes, 1)
    assert "Cannot save a checkpoint" in error
    assert "resume from step 2, which is intact" in error
    jaxrl.train(configure(*settings))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_checkpoint_records_its_format_and_is_not_read_for_an_export_that_has_no_place(
    configure, tmp_path, command, monkeypatch
):
    jaxrl.train(configure())
    assert json.loads((tmp_path / "run/checkpoints/5/about/metadata").read_text())["format_version"] == 2
    monkeypatch.setattr(export, "restore_weights", None)
    assert "already exists" in command("export", tmp_path / "run", "--output-dir", tmp_path, status=2).err


def test_no_array_is_lost_to_another_of_the_same_name():
    with pytest.raises(AssertionError, match="would not be saved"):
        Checkpoint(1, {"optimizer": ({"count": np.int32(1)}, {"count": np.int32(2)})}, tokens=0)


@pytest.mark.slow
@pytest.mark.traces_anew
def test_the_selfcheck_passes_and_leaves_nothing_behind(tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["selfcheck", "--output-dir", str(tmp_path)])
    assert [line[:3] for line in capsys.readouterr().out.splitlines()] == ["ok:"] * 7
    assert not list(tmp_path.iterdir())
