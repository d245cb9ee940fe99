import pytest

from jaxrl.runs.folder import RunFolder
from jaxrl.training.loggers.remote_runs import choose_remote_runs
from tests.training.loggers.driving import ALL, leave_checkpoint


@pytest.fixture
def choose(configure, tmp_path):
    return lambda *overrides, at="run": choose_remote_runs(configure(ALL, *overrides).train, RunFolder(tmp_path / at))


def test_the_project_comes_from_the_config_or_else_the_clients_own_variable(choose, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "w")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "m")
    assert [(remote.project, remote.name) for remote in choose().values()] == [(p, "run") for p in ("w", "jaxrl", "m")]
    assert {(each.project, each.name) for each in choose("train.project=p", "train.run_name=n").values()} == {
        ("p", "n")
    }


def test_a_run_with_no_checkpoint_starts_a_new_remote_run(choose):
    assert choose()["wandb"].id != choose()["wandb"].id


def test_the_remote_run_outlasts_a_move_and_a_start_without_that_logger(choose, tmp_path):
    first = choose("train.project=p")["wandb"]
    leave_checkpoint(tmp_path / "run", 1)
    (tmp_path / "run").rename(tmp_path / "moved")
    choose("train.report_to=mlflow", "train.project=other", at="moved")
    assert choose(at="moved")["wandb"] == (first.id, "p", "run", False)


@pytest.mark.parametrize("override", ["train.project=other", "train.run_name=other"])
def test_another_project_or_name_is_another_remote_run(choose, tmp_path, override):
    first = choose()["wandb"]
    leave_checkpoint(tmp_path / "run", 1)
    assert first.id != choose(override)["wandb"].id == choose(override)["wandb"].id


@pytest.mark.parametrize("contents", ["{", "[]", '{"wandb": {"id": "a"}}'])
def test_a_damaged_record_is_a_warning(choose, tmp_path, caplog, contents):
    leave_checkpoint(tmp_path / "run", 1)
    (tmp_path / "run/loggers.json").write_text(contents)
    assert choose()["wandb"].is_new
    assert "loggers.json is damaged" in caplog.text
