"""Named datasets whose server fails. The server is a stand-in on 127.0.0.1."""

import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from jaxrl import UserError
from jaxrl.errors import TransientError
from tests.data.reading import fields_of
from tests.data.sources.tfds_builders import TinyPairs

datasets = pytest.importorskip("datasets")


class Failing(BaseHTTPRequestHandler):
    def do_GET(self):
        """With no status, the connection is dropped."""
        if self.server.status:
            self.send_response(self.server.status)
            self.send_header("Content-Length", "0")
            self.send_header("X-Error-Code", "RepoNotFound" if self.server.status == 404 else "")
            self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Failing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.address = f"http://127.0.0.1:{server.server_port}"
        strays, resolve = [], socket.getaddrinfo

        def only_the_stand_in(host, port, *rest, **options):
            if (host, port) != server.server_address:
                strays.append(host)
                raise OSError("This test has no network.")
            return resolve(host, port, *rest, **options)

        monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda _: None)
        for settings in (datasets.config, huggingface_hub.constants):
            monkeypatch.setattr(settings, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.address)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.address)
        template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        # Its client has read the proxy settings.
        huggingface_hub.close_session()
        yield server
        huggingface_hub.close_session()
        server.shutdown()
    assert strays == []


FAILURES = [(503, TransientError), (429, TransientError), (None, TransientError), (404, UserError), (403, UserError)]


@pytest.mark.parametrize(("status", "error"), FAILURES)
def test_an_outage_of_the_hub_may_pass_and_a_wrong_name_will_not(hub, status, error):
    hub.status = status
    with pytest.raises(error, match="hf:someone/pairs"):
        fields_of("hf:someone/pairs")


def test_offline_mode_is_no_outage(hub, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="Offline"):
        fields_of("hf:someone/pairs")


@pytest.mark.parametrize(("status", "error"), FAILURES)
def test_the_same_holds_for_the_origin_of_a_tensorflow_dataset(hub, status, error, monkeypatch, tmp_path):
    hub.status = status
    monkeypatch.setattr(TinyPairs, "_split_generators", lambda _, manager: manager.download(f"{hub.address}/pairs"))
    with pytest.raises(error, match="tfds:tiny_pairs"):
        fields_of("tfds:tiny_pairs", data_dir=tmp_path)
