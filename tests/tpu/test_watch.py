"""watch.sh, against the programs in stand_ins/."""

import signal
import sys

import pytest

from tests.tpu.cloud import OPERANDS, finish, needs_linux

pytestmark = needs_linux


@pytest.mark.parametrize("options", [["--spot"], ["--spot", "--queued"]])
def test_watch_recreates_a_preempted_tpu_and_launches_the_same_command(cloud, options):
    cloud.write("plan", "1 preempt", "0")
    cloud.watch("a=two words", "--copy", "dpo.yaml", *options)
    first, second = cloud.calls(" create ")
    assert first == second
    assert first.endswith("--spot --zone=test-zone --project=default-project")
    assert cloud.starts() == [2, 2]
    assert cloud.arguments(0)[2:] == ["a=two words"]
    assert (cloud.home(0) / "jaxrl-tpu/work/dpo.yaml").exists()


def test_watch_relaunches_in_place_after_a_sigterm_and_deletes_at_the_end(pod):
    pod.write("plan", "143 train", "0")
    pod.watch("--delete")
    assert pod.starts() == [2, 2]
    assert (len(pod.calls(" create ")), len(pod.calls(" delete "))) == (0, 1)


@pytest.mark.parametrize(("plan", "status"), [("1 train", 1), ("2", 2)])
def test_watch_ends_with_the_log_when_the_run_fails(pod, plan, status):
    pod.write("plan", plan)
    assert "worker 1: step 1" in pod.watch("--delete", status=status)
    assert pod.starts() == [1, 1]
    assert "running" not in pod.run("status")


def test_watch_gives_up_after_its_retries(cloud):
    cloud.write("no-capacity")
    assert "giving up" in cloud.watch("--retries", "2", status=1)
    assert len(cloud.calls(" create ")) == 3


def test_watch_ends_when_the_user_stops_the_run(pod):
    pod.write("plan", "train")
    watch = pod.start("watch", *OPERANDS["watch"])
    pod.wait_for_starts()
    pod.run("stop")
    finish(watch, status=143)


def test_watch_takes_neither_an_outage_nor_a_deletion_for_a_preemption(pod):
    pod.launch("train")
    pod.write("vm", "READY", "READY", "OFFLINE", "OFFLINE", "READY", "READY", "DELETING", "ABSENT")
    assert "pod is ABSENT" in pod.watch(status=1)
    assert pod.calls(" create ") == pod.calls(" delete ") == []


def test_watch_waits_for_a_run_that_it_finds_and_then_launches_its_own(pod):
    pod.launch("train", "run=other")
    watch = pod.start("watch", *OPERANDS["watch"], "run=mine")
    assert any("already running" in line for line in watch.stdout)
    pod.write("finish")
    finish(watch)
    assert pod.arguments(0)[2:] == ["run=mine"]


@pytest.mark.parametrize("plan", ["75", "129 train", "137 134", "134 0", "143 1"])
def test_watch_starts_again_after_a_passing_failure_or_a_signal(pod, plan):
    pod.write("plan", plan, "0")
    pod.watch()
    assert pod.starts() == [2, 2]


def test_watch_gives_up_at_the_first_sight_of_a_mistake(pod):
    pod.write("plan", "2")
    assert "a mistake in the config or the data" in pod.watch(status=2)
    # One look may come before the run has ended. A failure would take four.
    assert len(pod.calls("worker.sh progress")) <= 2


def test_watch_never_takes_an_early_exit_for_a_success(pod):
    pod.write("plan", "exit-early")
    assert "before the run had finished" in pod.watch("--delete", status=1)
    assert pod.calls(" delete ") == []


@pytest.mark.parametrize(("saved", "status", "starts"), [([1, 2, 3], 0, 4), ([1, 1, 1], 1, 2)])
def test_only_retries_without_a_new_checkpoint_count(pod, saved, status, starts):
    pod.write("plan", *(f"143@{step}" for step in saved), "0")
    pod.watch("--retries", "1", status=status)
    assert pod.starts() == [starts, starts]


def test_a_new_tpu_gets_what_the_first_got_whatever_has_changed_since(cloud):
    files = {"data.jsonl": "first", "train.py": "print(1)", "more.txt": "sympy\n", "key": "s3cret\r\n"}
    for name, text in files.items():
        (cloud.cwd / name).write_text(text)
    cloud.write("plan", "train", "0")
    options = ["--copy=data.jsonl", "--pip=judge", "--requirements=more.txt", "--env=MODE=a b", "--secret=KEY=key"]
    watch = cloud.start("watch", "v5e-16", "train.py", *options, "--", "--steps", "3")
    cloud.wait_for_starts()

    for name in files:
        (cloud.cwd / name).write_text("changed")
    cloud.write("newest", "2.0")
    cloud.write("vm", "PREEMPTED")
    output = finish(watch)

    assert len(cloud.calls(" create ")) == 2
    root = cloud.home(1) / "jaxrl-tpu"
    assert [(root / "work" / name).read_text() for name in ("data.jsonl", "train.py")] == ["first", "print(1)"]
    assert (root / "packages.txt").read_text() == "judge==1.0\nsympy==1.0\n"
    assert cloud.arguments(1)[1:] == ["train.py", "--steps", "3"]
    assert cloud.environment(1).items() >= {"MODE": "a b", "KEY": "s3cret"}.items()
    assert "s3cret" not in output + "".join(cloud.calls())
    assert list((cloud.cwd / ".cache/jaxrl/watch").iterdir()) == []


def test_the_versions_of_extra_packages_outlast_a_watch_that_is_ended(pod):
    pod.write("plan", "train", "0")
    watch = pod.start("watch", *OPERANDS["watch"], "--pip=judge")
    pod.wait_for_starts()
    watch.terminate()
    finish(watch, status=-signal.SIGTERM)
    pod.write("newest", "2.0")
    pod.write("vm", "PREEMPTED")
    pod.watch("--pip=judge")
    assert (pod.home(0) / "jaxrl-tpu/packages.txt").read_text() == "judge==1.0\n"


@pytest.mark.parametrize(("fault", "status", "setups"), [("", 2, 1), ("index-is-down", 1, 2), ("install-fails", 1, 2)])
def test_watch_tells_requirements_that_cannot_be_met_from_an_outage(pod, fault, status, setups):
    if fault:
        pod.write(fault)
    pod.watch("--pip", "jax==0.4.1", "--retries", "1", status=status)
    assert (len(pod.calls("set_up")), pod.starts()) == (setups, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"), [("train.stepz=3", "Did you mean train.steps?"), ("mesh.tensor=3", "fit 16 devices")]
)
def test_a_mistake_in_the_config_is_refused_before_anything_is_created(cloud, tmp_path, override, message):
    """With the real check, in the checkout's Python."""
    (folder := tmp_path / "bin").mkdir()
    (folder / "python3").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (folder / "python3").chmod(0o755)
    cloud.env["PATH"] = f"{folder}:{cloud.env['PATH']}"
    assert message in cloud.watch("model.name=any", "objective.name=dpo", "data.train=any", override, status=2)
    assert cloud.calls() == []
