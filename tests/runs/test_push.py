"""`jaxrl export --push`, with the hub's real client and a stand-in for the service."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from huggingface_hub import ModelCard, constants

import jaxrl
from jaxrl.hub.weights import saving
from jaxrl.runs import export
from tests import tiny
from tests.hub.client import client_of
from tests.hub.large import QUOTA, Disk, write_sharded_model
from tests.hub.writable_server import READ_ONLY_TOKEN, Repo, taking_uploads

pytestmark = [pytest.mark.slow, pytest.mark.shares_programs]

STORED = Path(__file__).parents[1] / "stored" / "format-1"
REPO = "me/tuned"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """The stand-in. The working directory holds the runs `full` and `lora`, and the model that they started from."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "runs"))
    with taking_uploads() as hub, client_of(hub.endpoint, tmp_path / "client", monkeypatch):
        yield hub


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def without_card(files):
    return {name: data for name, data in files.items() if name != "README.md"}


@pytest.mark.parametrize("run", ["full", "lora"])
def test_a_push_is_one_private_commit_of_what_an_export_writes(hub, command, run):
    before = sorted(Path(run).iterdir())
    assert command("export", run, "--push", "tuned").out.strip() == f"{hub.endpoint}/{REPO}"
    repo = hub.repos[REPO]
    assert (repo.private, repo.commits) == (True, 1)
    assert sorted(Path(run).iterdir()) == before
    assert without_card(repo.files) == without_card(files_in(command("export", run).out.strip()))
    assert f'name = "{REPO}"' in repo.files["README.md"].decode()

    command("export", run, "--push", REPO)
    assert (repo.commits, len(hub.received)) == (1, 1)


def test_only_the_flag_makes_a_repository_public(hub, command):
    assert "is public" in command("export", "full", "--push", REPO, "--public").err
    assert not hub.repos[REPO].private


@pytest.mark.parametrize(
    ("arguments", "token", "message"),
    [
        (["--push", "a/b/c"], None, "owner/name"),
        (["--push", ""], None, "owner/name"),
        (["--push", "https://example.org/me/tuned"], None, "owner/name"),
        (["--public"], None, "without --push"),
        (["--push", REPO, "--output-dir", "out"], None, "--output-dir has no effect"),
        (["--push", REPO], "", "no token"),
        (["--push", REPO], "hf_revoked", "Set HF_TOKEN"),
        (["--push", REPO], READ_ONLY_TOKEN, "a token that may write"),
        (["--push", "me/closed"], READ_ONLY_TOKEN, "a token that may write"),
        (["--push", "them/tuned"], None, "Check its owner"),
        (["--push", "me/open"], None, "Add --public"),
        (["--push", "me/closed", "--public"], None, "its whole history"),
        (["--push", REPO, "--step", "99"], None, "no checkpoint of step 99"),
        (["--push", REPO, "--base", "expected"], None, "needs the frozen weights"),
        (["--push", REPO, "--adapter-only", "--base", "model"], None, "cannot name the folder"),
        (["--push", REPO, "--adapter-only", "--base", "me/misspelt"], None, "has no model me/misspelt"),
        (["--push", "me/closed", "--adapter-only", "--base", "me/closed"], None, "the adapter's base model"),
    ],
)
def test_a_mistake_is_refused_before_weights_load_and_changes_nothing(
    hub, command, monkeypatch, arguments, token, message
):
    hub.repos |= {"me/open": Repo(private=False), "me/closed": Repo(private=True)}
    monkeypatch.setattr(export, "restore_weights", None)
    if token is not None:
        monkeypatch.setenv("HF_TOKEN", token)
    assert message in command("export", "lora", *arguments, status=2).err
    assert hub.repos == {"me/open": Repo(private=False), "me/closed": Repo(private=True)}


def test_offline_mode_is_named_as_the_cause(command, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in command("export", "full", "--push", REPO, status=2).err


def test_a_repository_that_is_opened_during_the_upload_gets_no_commit(hub, command):
    def open_it(method, _):
        if method == "PUT":
            hub.repos[REPO].private = False

    hub.intercept = open_it
    assert "is public" in command("export", "full", "--push", REPO, status=2).err
    assert hub.repos[REPO].files == {}


def test_a_push_replaces_the_earlier_model_s_files_and_no_others(hub, command, monkeypatch):
    theirs = {".gitattributes": b"x", ".gitignore": b"model.safetensors", "onnx/model.safetensors": b"x", "a.md": b"x"}
    repo = hub.repos[REPO] = Repo(private=True, files=dict(theirs))
    with monkeypatch.context() as patch:
        patch.setattr(saving, "FILE_BYTES", 5_000)
        command("export", "full", "--push", REPO)
    shards = set(json.loads(repo.files["model.safetensors.index.json"])["weight_map"].values())
    assert len(shards) > 1
    assert shards < repo.files.keys()
    for number, flags in enumerate([[], ["--adapter-only"], []]):
        assert "Removed the files of an earlier model" in command("export", "lora", "--push", REPO, *flags).err
        command("export", "lora", "--output-dir", number, *flags)
        assert repo.files.keys() == files_in(str(number)).keys() | theirs.keys()
    assert "LoRA" in repo.files["README.md"].decode()


def test_a_card_that_was_edited_on_the_hub_is_kept(hub, command):
    command("export", "full", "--push", REPO)
    files = hub.repos[REPO].files
    files["README.md"] = edited = files["README.md"].replace(b"---\n", b"---\nlicense: mit\n", 1)
    assert "so it is kept" in command("export", "lora", "--push", REPO).err
    assert files["README.md"] == edited
    assert hub.repos[REPO].commits == 2


@pytest.mark.parametrize("failing", ["the third file", "the commit"])
def test_a_failed_push_shows_nothing_and_the_next_sends_only_the_rest(hub, command, monkeypatch, failing):
    def fail(method, path):
        is_down = "/commit/" in path if failing == "the commit" else method == "PUT" and len(hub.received) == 2
        return 503 if is_down else None

    monkeypatch.setattr(saving, "FILE_BYTES", 3_000)
    hub.intercept = fail
    assert "run the same command again" in command("export", "full", "--push", REPO, status=75).err
    assert hub.repos[REPO].files == {}
    hub.intercept = lambda *_: None
    command("export", "full", "--push", REPO)
    assert without_card(hub.repos[REPO].files) == without_card(files_in(command("export", "full").out.strip()))
    assert len(hub.received) == len(set(hub.received)) > 2


def test_a_pushed_adapter_names_its_base_only_by_a_hub_id(hub, command, tmp_path):
    manifest = json.loads(Path("lora/run.json").read_text())
    Path("lora/run.json").write_text(json.dumps(manifest | {"base_model": str(Path("model").absolute())}))
    assert "name it with --base" in command("export", "lora", "--adapter-only", "--push", REPO).err
    files = hub.repos[REPO].files
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] is None
    assert not [name for name, data in files.items() if str(tmp_path).encode() in data]

    hub.repos["them/base"] = Repo(private=False)
    command("export", "lora", "--adapter-only", "--push", REPO, "--base", "them/base")
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == "them/base"
    assert ModelCard(files["README.md"].decode()).data.base_model == "them/base"


def test_a_run_in_a_bucket_is_pushed_with_one_file_on_the_disk_at_a_time(
    hub, bucket, command, configure, tmp_path, monkeypatch
):
    weights = write_sharded_model(tmp_path / "large")
    jaxrl.train(configure("output_dir=gs://bucket/run", f"model.name={tmp_path / 'large'}", "train.steps=1"))
    disk = Disk(tmp_path / "disk", monkeypatch)
    monkeypatch.setattr(saving, "FILE_BYTES", QUOTA)
    hub.intercept = disk.measure
    command("export", "gs://bucket/run", "--push", REPO)
    assert QUOTA / 2 < disk.peak < 1.2 * QUOTA < sum(weight.nbytes for weight in weights.values()) / 8

    (pushed := tmp_path / "pushed").mkdir()
    for name, data in hub.repos[REPO].files.items():
        (pushed / name).write_bytes(data)
    expected = tiny.read_weights(bucket.download("run/model/", tmp_path / "trained"))
    jax.tree.map(np.testing.assert_array_equal, tiny.read_weights(pushed), expected)
    assert "gs://" not in (pushed / "README.md").read_text()
