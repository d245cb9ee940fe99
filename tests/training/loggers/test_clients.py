"""The real clients, with what they have stored read back."""

import json
import math
import subprocess
import sys

import pytest

from jaxrl.errors import Stopped
from tests.training.loggers import stores
from tests.training.loggers.driving import ALL, leave_checkpoint, started, warnings_in

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "Où?"}]
COMPLETIONS = [{"prompt": MESSAGES, "completion": "<b>Ici</b>\n", "reward": 0.5, "finished": True}]

TRACKIO_SERVER = """
import time
from trackio.launch import start_server
from trackio.server import build_starlette_app_only
app, token = build_starlette_app_only()
print(f"\\naddress {start_server(app, '127.0.0.1', 0)[3].servers[0].sockets[0].getsockname()[1]} {token}", flush=True)
time.sleep(300)
"""


def test_a_run_that_dies_and_goes_on_is_one_remote_run_with_each_step_once(configure, services, tmp_path, caplog):
    with pytest.raises(RuntimeError), started(configure(ALL, "train.steps=4")) as run:  # noqa: PT012
        run.evaluate()
        run.log(1, 2, 3, completions=COMPLETIONS)
        raise RuntimeError
    assert [services[name]()[0].status for name in ("wandb", "mlflow")] == [1, "FAILED"]

    # Step 2's evaluation is made up for, and step 3 is taken again.
    leave_checkpoint(tmp_path / "run", 2)
    with started(configure(ALL, "train.steps=6"), step=2) as run:
        run.evaluate(COMPLETIONS)
        run.log(3, 4)
        run.evaluate()
        run.loggers.on_log(type(run.run)(step=5), {"rewards/<lambda>": 1.0, "grad_norm": math.nan})
        run.end()

    for name, runs in services.items():
        (stored,) = runs()
        assert (stored.project, stored.name, stored.steps_setting) == ("jaxrl", "run", 6), name
        assert stored.points["train/loss"] == [(1, 0.25), (2, 0.5), (3, 0.75), (4, 1.0)], name
        assert stored.points["eval/loss"] == [(0, 0.0), (2, 0.25), (4, 0.5)], name
        assert stored.steps("eval/hard/loss") == [0, 2, 4], name
        assert stored.steps("train/rewards/_lambda_" if name == "mlflow" else "train/rewards/<lambda>") == [5], name
        assert stored.tables.keys() == {*(("train/completions", n) for n in (1, 2, 3)), ("eval/hard/completions", 2)}
        (row,) = stored.tables["train/completions", 3]
        assert row | {"prompt": json.loads(row["prompt"])} == {"step": 3} | COMPLETIONS[0], name
    assert [services[name]()[0].status for name in ("wandb", "mlflow")] == [0, "FINISHED"]
    # That one is the stand-in's doing.
    assert [text for text in warnings_in(caplog) if "already exists with the same content" not in text] == []


def test_a_trackio_server_is_resumed_by_id_and_gets_what_it_lacks(configure, tmp_path, monkeypatch, caplog):
    environment = {"TRACKIO_DIR": str(tmp_path / "server"), "HF_HUB_OFFLINE": "1", "HOME": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", TRACKIO_SERVER], env=environment, stdout=subprocess.PIPE) as server:
        try:
            _, port, token = next(line for line in server.stdout if line.startswith(b"address ")).decode().split()
            monkeypatch.setenv("TRACKIO_SERVER_URL", f"http://127.0.0.1:{port}?write_token={token}")
            caplog.set_level("INFO")
            for folder, steps in (("run", [1]), ("other/run", [7])):
                with started(configure("train.report_to=trackio", f"output_dir={tmp_path / folder}")) as run:
                    run.log(*steps)
            leave_checkpoint(tmp_path / "run", 3)
            with started(configure("train.report_to=trackio"), step=3) as run:
                run.log(4)
        finally:
            server.kill()
    stored = sorted((run.name, run.steps("train/loss")) for run in stores.trackio_runs(tmp_path / "server"))
    assert stored == [("run", [1, 2, 3, 4]), ("run", [7])]
    assert port in caplog.text
    assert token not in caplog.text


def test_wandb_offline_needs_no_key_and_repeats_no_earlier_step(configure, home, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "offline")
    with pytest.raises(Stopped), started(configure("train.report_to=wandb")) as run:  # noqa: PT012
        run.log(1)
        raise Stopped
    leave_checkpoint(tmp_path / "run", 1)
    with started(configure("train.report_to=wandb"), step=1) as run:
        run.log(3)
    files = sorted(home.glob("wandb/offline-run-*/*.wandb"))
    remote = json.loads((tmp_path / "run/loggers.json").read_text())["wandb"]
    assert {file.name for file in files} == {f"run-{remote['id']}.wandb"}
    assert b"0.75" in files[-1].read_bytes()
    assert b"0.25" not in files[-1].read_bytes()
    assert warnings_in(caplog) == []
