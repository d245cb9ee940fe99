"""Exports that are cut short, and the files of one that is not."""

import errno
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from etils import epath

import jaxrl
from jaxrl import RunError, UserError
from jaxrl.models import saving
from jaxrl.models.folder import is_whole
from tests import tiny


@pytest.fixture(scope="module")
def model(model_dir):
    return jaxrl.load_model(model_dir, mesh={"fsdp": 1})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_weights_are_the_bytes_that_safetensors_writes_and_as_readable_as_the_rest(
    model, model_dir, tmp_path, dtype
):
    jaxrl.save_model(model, tmp_path / "out", dtype=dtype)
    weights = {name: weight.astype(dtype) for name, weight in tiny.read_weights(model_dir).items()}
    assert (tmp_path / "out/model.safetensors").read_bytes() == safetensors.numpy.save(weights, {"format": "pt"})
    (tmp_path / "plain").touch()
    assert {path.stat().st_mode for path in (tmp_path / "out").iterdir()} == {(tmp_path / "plain").stat().st_mode}


def test_a_full_disk_is_a_message_and_the_retry_replaces_only_what_the_export_left(
    model, model_dir, tmp_path, monkeypatch
):
    out, write_bytes = tmp_path / "out", Path.write_bytes

    def fill_the_disk(path, contents):
        if "model-00003" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, contents)

    with monkeypatch.context() as patch:
        patch.setattr(saving, "FILE_BYTES", 20_000)
        patch.setattr(Path, "write_bytes", fill_the_disk)
        with pytest.raises(RunError, match=r"No space left on device\. Free some space"):
            jaxrl.save_model(model, out)
    assert len(list(out.glob("model-*"))) == 2
    assert not is_whole(epath.Path(out))

    # What a kill leaves besides, and two files of the user's.
    for name in (".model-00003-of-00008.safetensors.123.partial", "notes.txt", "mine.safetensors.bak"):
        (out / name).write_text("kept?")
    jaxrl.save_model(model, out)
    jaxrl.save_model(model, tmp_path / "clean")
    clean = {path.name for path in (tmp_path / "clean").iterdir()}
    assert {path.name for path in out.iterdir()} == clean | {"notes.txt", "mine.safetensors.bak"}
    jax.tree.map(np.testing.assert_array_equal, tiny.read_weights(out), tiny.read_weights(model_dir))


def test_a_folder_with_the_user_s_own_weights_is_refused_and_one_with_only_a_partial_file_is_not(model, tmp_path):
    (tmp_path / ".model.safetensors.123.partial").write_text("half")
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        jaxrl.save_model(model, tmp_path)
    assert (tmp_path / "model.safetensors").read_text() == "mine"
    (tmp_path / "model.safetensors").unlink()
    jaxrl.save_model(model, tmp_path)
    assert not list(tmp_path.glob(".*"))


def test_an_export_is_whole_only_with_its_config_and_every_weight_file(model, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "FILE_BYTES", 50_000)
    jaxrl.save_model(model, tmp_path / "out")
    assert is_whole(epath.Path(tmp_path / "out"))
    assert not is_whole(epath.Path(tmp_path / "absent"))
    for path in [tmp_path / "out/config.json", *(tmp_path / "out").glob("model*")]:
        copy = shutil.copytree(tmp_path / "out", tmp_path / path.name)
        (copy / path.name).unlink()
        assert not is_whole(epath.Path(copy))
