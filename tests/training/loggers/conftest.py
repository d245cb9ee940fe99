import os
import socketserver
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.training.loggers import stores
from tests.training.loggers.wandb_server import WandbServer


@contextmanager
def serving(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    with server:
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A machine with no account at any service, whose requests to other hosts end at a proxy and fail the test."""
    astray = []

    class Proxy(socketserver.StreamRequestHandler):
        def handle(self):
            astray.append(self.rfile.readline())

    for name in list(os.environ):
        # MLflow sends no telemetry where it sees CI, which would hide a failure to switch it off.
        if name.upper().startswith(("WANDB_", "TRACKIO_", "MLFLOW_", "HF_", "XDG_CONFIG", "XDG_DATA", "NETRC")) or (
            name.upper().endswith("_PROXY") or name in ("CI", "GITHUB_ACTIONS", "DO_NOT_TRACK")
        ):
            monkeypatch.delenv(name)
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    with serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy)) as proxy:
        address = f"http://127.0.0.1:{proxy.server_address[1]}"
        variables = {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1,localhost"}
        # With a token, Trackio would ask the hub whose it is.
        for name, value in (variables | {"HOME": str(home), "HF_TOKEN": "hf_none"}).items():
            monkeypatch.setenv(name, value)
        yield home
    assert astray == []


@pytest.fixture
def services(home, monkeypatch):
    """For each logger, a function that lists its runs: on a stand-in server, and in the other two's default stores."""
    with serving(WandbServer()) as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("TRACKIO_DIR", str(home / "trackio"))
        yield {
            "wandb": lambda: list(stores.wandb_runs(server)),
            "trackio": lambda: list(stores.trackio_runs(home / "trackio")),
            "mlflow": lambda: list(stores.mlflow_runs(home / "mlflow.db")),
        }
        # W&B's client sends its usage statistics to the same host, under other paths.
        assert {path.split("/")[1] for path in server.paths} <= {"graphql", "files", "upload"}


@pytest.fixture
def silent_server():
    """The address of a server that takes requests and never answers, and an event that tells of the first."""
    asked, over = threading.Event(), threading.Event()

    class Silent(socketserver.BaseRequestHandler):
        def handle(self):
            asked.set()
            over.wait()

    with serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Silent)) as server:
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_address[1]}", asked=asked)
        over.set()
