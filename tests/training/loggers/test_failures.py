"""Clients that are missing, fail, die or hang."""

import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import pytest

import jaxrl
from jaxrl.devices.stopping import Stop
from jaxrl.errors import Stopped
from jaxrl.training.loggers import callback, sender, supervisor
from tests.training.loggers.driving import ALL, processes_in, started, warnings_in
from tests.training.processes import wait_until


def test_a_missing_client_is_refused_before_anything_is_written(configure, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(jaxrl.UserError, match=r"no client for mlflow here. Run `pip install '\.\[mlflow\]'`"):
        jaxrl.train(configure(ALL))
    assert not (tmp_path / "run").exists()


def test_the_folder_that_wandb_leaves_is_not_taken_for_its_client(configure, home, monkeypatch):
    config = configure("train.report_to=wandb")
    (home / "wandb").mkdir()
    monkeypatch.setattr(sys, "path", [str(home)])
    with pytest.raises(jaxrl.UserError, match="no client for wandb"):
        callback.check_loggers(config)


def test_a_clients_process_loads_neither_jax_nor_a_client_too_early():
    code = f"import sys, {sender.__name__}; print(*{{'jax', 'wandb', 'trackio', 'mlflow'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


@pytest.mark.slow
def test_no_key_is_one_warning_however_often_it_is_tried(configure, monkeypatch, caplog, silent_server):
    monkeypatch.setenv("WANDB_BASE_URL", silent_server.url)
    with started(configure("train.report_to=wandb")) as run:
        wait_until(lambda: warnings_in(caplog), [])
        run.log(*range(1, 100))
        run.end()
    failure, summary = warnings_in(caplog)
    assert "Run `wandb login`, or set WANDB_API_KEY" in failure
    assert summary.startswith("wandb may lack some of the log")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_client_that_dies_is_started_again_and_loses_no_step(configure, services, home, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "_FIRST_WAIT_SECONDS", 0.0)
    with started(configure("train.report_to=trackio")) as run:
        run.log(1)
        wait_until(lambda: has_a_run(services["trackio"]), [])
        (process,) = processes_in(home)
        os.kill(process, signal.SIGKILL)
        run.log(2, 3)
        wait_until(lambda: warnings_in(caplog), [])
        run.end()
    (stored,) = services["trackio"]()
    assert stored.steps("train/loss") == [1, 2, 3]
    (warning,) = warnings_in(caplog)
    assert "status -9" in warning


def has_a_run(runs):
    """False while the database is being made, too."""
    try:
        return bool(runs())
    except sqlite3.OperationalError:
        return False


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(("service", "variable"), [("wandb", "WANDB_BASE_URL"), ("mlflow", "MLFLOW_TRACKING_URI")])
def test_a_silent_server_holds_up_neither_steps_nor_a_stop(
    configure, home, silent_server, monkeypatch, caplog, service, variable
):
    monkeypatch.setattr(callback, "_SECONDS_AFTER_A_SIGNAL", 0.2)
    monkeypatch.setenv(variable, silent_server.url)
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    with pytest.raises(Stopped), started(configure(f"train.report_to={service}")) as run:  # noqa: PT012
        assert silent_server.asked.wait(120)
        # Far more than a pipe holds.
        run.log(*range(1, 100), completions=[{"completion": "a" * 100_000}])
        stopped_at = time.monotonic()
        raise Stopped
    # The clients' own limits are 90 s and more.
    assert time.monotonic() - stopped_at < 30
    assert "It gets the missing metrics when the run resumes" in caplog.text
    wait_until(lambda: not processes_in(home), [])


@pytest.mark.slow
def test_a_signal_ends_the_wait_at_the_end_of_a_run(configure, silent_server, monkeypatch, caplog):
    monkeypatch.setattr(callback, "_SECONDS_AFTER_A_SIGNAL", 0.2)
    monkeypatch.setenv("WANDB_BASE_URL", silent_server.url)
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    with pytest.raises(SystemExit) as stop, Stop(), started(configure("train.report_to=wandb")) as run:  # noqa: PT012
        run.end()
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM]).start()
    assert stop.value.code == 143
    assert warnings_in(caplog) == ["wandb may lack some of the log. The run folder has all of it."]
