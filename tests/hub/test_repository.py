"""Models on the hub, with the real client and a stand-in for the service."""

import hashlib
import json
import shutil
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
from etils import epath
from huggingface_hub import constants
from transformers.models.auto import tokenization_auto

import jaxrl
from jaxrl.errors import TransientError, UserError
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.weight_file import LocalFile
from tests import tiny
from tests.hub.client import client_of
from tests.hub.large import QUOTA, Disk, write_sharded_model
from tests.hub.server import MODEL, serving
from tests.training.processes import finish, hosts


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving() as hub, client_of(hub.endpoint, tmp_path / "disk", monkeypatch):
        yield hub


@pytest.fixture
def small(hub, tmp_path):
    folder = tiny.write_model(tmp_path / "small")
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 7, 9]}')
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE + "{# its own #}")
    (folder / "original.pth").write_bytes(bytes(100))
    hub.commit(folder)
    return folder


@pytest.fixture
def large(hub, tmp_path):
    weights = write_sharded_model(tmp_path / "large")
    hub.commit(tmp_path / "large")
    return weights


def pretrained(name=MODEL, **settings):
    return Pretrained(ModelConfig(name=name, **settings))


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_a_model_of_ten_times_the_disk_is_read_once_by_ranges_and_never_stored(hub, large, tmp_path, monkeypatch):
    disk = Disk(tmp_path / "disk", monkeypatch)
    hub.intercept = disk.measure
    model = jaxrl.load_model(MODEL, mesh={"fsdp": 4, "tensor": 2})
    size = sum(path.stat().st_size for path in (tmp_path / "large").glob("*.safetensors"))
    assert hub.weight_bytes_sent() == size > 10 * QUOTA
    resolved = [x.name for x in hub.requests if x.kind == "resolve" and x.name.endswith(".safetensors")]
    assert len(resolved) == len(set(resolved)) == 6
    assert all(request.has_token == (request.kind != "cdn") for request in hub.requests)

    jaxrl.save_model(model, tmp_path / "out")
    assert_same_weights(tiny.read_weights(tmp_path / "out"), large)
    assert 0 < disk.peak < QUOTA


# Loads and exports as one of several hosts, with the hub's cache ruled out.
HOST = """
import sys, yaml, jaxrl
from jaxrl.devices.joining import DistributedConfig, join_hosts
from jaxrl.hub import repository
from jaxrl.hub.weights import saving

_, out, name, section = sys.argv
join_hosts(DistributedConfig(**yaml.safe_load(section.partition("=")[2])))
repository.CACHED_SHARE, saving.FILE_BYTES = 0, 300_000
jaxrl.save_model(jaxrl.load_model(name, mesh={"fsdp": 2, "tensor": 2}), out)
"""


def test_two_hosts_read_a_model_once_between_them(hub, large, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "disk"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with hosts(tmp_path / "out", MODEL, count=2, devices=2, command=("-c", HOST)) as processes:
        finish(processes, 0, 0)
    assert_same_weights(tiny.read_weights(tmp_path / "out"), large)
    # Both read the headers and the norms.
    assert hub.weight_bytes_sent() < 1.02 * sum(weight.nbytes for weight in large.values())


def test_a_small_model_fills_the_cache_and_then_needs_no_hub(hub, small, tmp_path, monkeypatch):
    expected = jaxrl.load_model(small).params
    assert_same_weights(jaxrl.load_model(MODEL).params, expected)
    assert "original.pth" not in {request.name for request in hub.requests}
    cached = huggingface_hub.hf_hub_download(MODEL, "model.safetensors", local_files_only=True)
    assert Path(cached).read_bytes() == (small / "model.safetensors").read_bytes()

    def assert_loads():
        assert_same_weights(jaxrl.load_model(MODEL).params, expected)
        assert (pretrained().digest, pretrained().stop_ids) == (pretrained(small).digest, (1, tiny.EOS, 7, 9))

    hub.intercept = lambda *_: 503
    assert_loads()
    # As if another program had filled the cache.
    shutil.rmtree(tmp_path / "disk" / "assets")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads()


def test_the_digest_and_inspect_fetch_no_weights(hub, small, config_path, command):
    sha256 = hashlib.sha256((small / "model.safetensors").read_bytes()).hexdigest()
    expected = hashlib.sha256(json.dumps([tiny.SETTINGS, [sha256]], sort_keys=True).encode()).hexdigest()
    assert pretrained().digest == pretrained(small).digest == expected
    command("inspect", config_path, f"model.name={MODEL}")
    assert hub.weight_bytes_sent() == 0


def test_a_file_in_the_shared_blob_store_is_known_by_its_link(tmp_path):
    sha256, xet_hash = "a" * 64, "b" * 64
    for folder in ("blobs/bb", "model/blobs", "model/snapshots/1"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "blobs/bb" / xet_hash).write_bytes(b"weights")
    (tmp_path / "model/blobs" / sha256).symlink_to(f"../../blobs/bb/{xet_hash}")
    (tmp_path / "model/snapshots/1/model.safetensors").symlink_to(f"../../blobs/{sha256}")
    assert LocalFile(tmp_path / "model/snapshots/1/model.safetensors").sha256 == sha256
    assert LocalFile(tmp_path / "blobs/bb" / xet_hash).sha256 == hashlib.sha256(b"weights").hexdigest()


def test_a_new_commit_does_not_reach_a_model_that_is_open(hub, small, tmp_path):
    opened, first = pretrained(), hub.head
    hub.commit(tiny.write_model(tmp_path / "next", seed=1))
    assert opened.digest == pretrained(revision=first).digest == pretrained(small).digest != pretrained().digest
    assert opened.tokenizer.chat_template.endswith("{# its own #}")


@pytest.mark.parametrize(
    ("failing", "status"),
    [
        ("", 503),
        ("", 429),
        ("generation_config.json", 503),
        ("chat_template.jinja", 503),
        ("tokenizer_config.json", 429),
        ("model.safetensors", 500),
    ],
)
def test_an_outage_is_never_taken_for_a_missing_file(hub, small, failing, status):
    hub.intercept = lambda kind, name: status if name == failing else None
    with pytest.raises(TransientError, match=f"(?s)the hub did not supply.*{status}"):
        jaxrl.load_model(MODEL)
    hub.intercept = lambda *_: None
    assert pretrained().stop_ids == (1, tiny.EOS, 7, 9)


def test_a_read_outlasts_a_short_outage_and_an_expired_address_but_not_a_long_outage(hub, small):
    (file,) = pretrained().weight_files
    statuses = [503, 429]
    hub.intercept = lambda *_: statuses.pop() if statuses else None
    hub.signature += 1
    assert file.read(3, 30) == (small / "model.safetensors").read_bytes()[3:30]
    hub.intercept = lambda kind, _: 502 if kind == "cdn" else None
    with pytest.raises(TransientError, match="502"):
        file.read(3, 30)


def test_a_wrong_name_a_wrong_revision_and_a_refusal_are_the_user_s_to_mend(hub, small):
    for settings in ({"name": "tests/absent"}, {"revision": "absent"}):
        with pytest.raises(UserError, match="Check the spelling"):
            pretrained(**settings)
    hub.intercept = lambda kind, _: 403 if kind == "resolve" else None
    with pytest.raises(UserError, match="set HF_TOKEN"):
        pretrained()


def test_an_export_keeps_a_tokenizer_that_transformers_chose_by_the_hub_id(hub, small, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenization_auto, "MODEL_IDS_TO_TOKENIZERS_BACKEND", [MODEL])
    settings = json.loads((small / "tokenizer_config.json").read_text())
    (small / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "GPT2Tokenizer"}))
    hub.commit(small)
    pretrained().save_description(epath.Path(tmp_path / "out"), "float32")
    trained, exported, misread = (type(pretrained(name).tokenizer) for name in (MODEL, tmp_path / "out", small))
    assert trained is exported is not misread
