"""The hub's real client, pointed at a stand-in."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import huggingface_hub
from huggingface_hub import constants

from jaxrl.hub import repository

TOKEN = "hf_tests"


@contextmanager
def client_of(endpoint, folder, monkeypatch):
    """A client that knows no other hub or token, has an empty cache in `folder`, and tries again without waiting."""
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(folder / "assets"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(folder / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    # The stand-ins speak Git LFS.
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(repository, "_WAITS", (0, 0))
    monkeypatch.setattr(huggingface_hub.utils._http, "time", SimpleNamespace(**vars(time) | {"sleep": int}))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    huggingface_hub.close_session()
    yield
    huggingface_hub.close_session()
