"""The files of an export, and exports that are cut short."""

import errno
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from etils import epath

import jaxrl
from jaxrl import RunError, UserError
from jaxrl.hub.adapter import adapter_settings
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.folder import is_whole
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights import saving
from jaxrl.hub.weights.loading import tensors_of
from tests import tiny, tiny_vision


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


def describe(source, target, **settings):
    Pretrained(ModelConfig(name=source, **settings)).save_description(epath.Path(target), "float32")
    return {path.relative_to(target).as_posix(): path.read_bytes() for path in target.rglob("*") if path.is_file()}


def test_the_tokenizer_s_files_are_copied_byte_for_byte_but_for_a_new_template(tmp_path):
    source = tiny.write_model(tmp_path / "source")
    (source / "tokenizer.model").write_bytes(b"for other tools")
    (source / "special_tokens_map.json").write_text('{ "bos_token":  "<s>" }')
    names = "tokenizer.json", "tokenizer.model", "special_tokens_map.json", "tokenizer_config.json"
    files = describe(source, tmp_path / "same")
    assert files.keys() == {*names, "config.json", "generation_config.json"}
    assert all(files[name] == (source / name).read_bytes() for name in names)

    (tmp_path / "t.jinja").write_text(template := "{{ messages[0].content }} é", encoding="utf-8")
    files = describe(source, tmp_path / "changed", chat_template_path=tmp_path / "t.jinja")
    assert all(files[name] == (source / name).read_bytes() for name in names[:3])
    assert (
        files["chat_template.jinja"].decode() == json.loads(files["tokenizer_config.json"])["chat_template"] == template
    )


def test_a_description_replaces_that_of_another_model(tmp_path):
    first, second = tiny.write_model(tmp_path / "first"), tiny.write_model(tmp_path / "second")
    (first / "chat_template.jinja").write_text("the first")
    (first / "additional_chat_templates").mkdir()
    (first / "additional_chat_templates/tool_use.jinja").write_text("the first, with tools")
    assert "additional_chat_templates/tool_use.jinja" in describe(first, tmp_path / "base")
    assert describe(second, tmp_path / "base") == describe(second, tmp_path / "fresh")


def test_a_base_model_s_export_also_stops_where_its_own_template_ends_a_turn(tmp_path):
    source = tiny.write_model(tmp_path / "source")
    tiny.write_tokenizer(source, template="{% for m in messages %}{{ m.content }}<turn>{% endfor %}")
    (source / "generation_config.json").write_text('{"eos_token_id": [9, 2], "top_k": 3, "_from_model_config": true}')
    exported = json.loads(describe(source, tmp_path / "out")["generation_config.json"])
    assert exported == {"eos_token_id": [9, tiny.EOS, tiny.START], "top_k": 3}


@pytest.mark.parametrize(
    "template",
    [
        # Like GLM's, this closes no turn.
        "{% for m in messages %}{% if m.role == 'user' %}<turn>{% endif %}{{ m.content }}{% endfor %}",
        # Like gpt-oss's, this ends a call with another token than an answer.
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls ~ '<turn>' if m.tool_calls else '</s>' }}{% endfor %}",
        # The token that also closes the reasoning comes first.
        "{% for m in messages %}{{ m.thinking ~ '<s>' if m.thinking }}{{ m.content }}<s><turn>{% endfor %}",
    ],
)
def test_an_export_stops_at_each_token_that_ends_a_turn_and_at_no_other(tmp_path, template):
    source = tiny.write_model(tmp_path / "source")
    tiny.write_tokenizer(source, template=template)
    exported = json.loads(describe(source, tmp_path / "out")["generation_config.json"])
    assert exported["eos_token_id"] == [tiny.EOS, tiny.START]


def test_an_adapter_lists_its_layers_in_full_where_their_last_parts_would_pick_others(tmp_path):
    folder = tiny_vision.write_model(tmp_path / "model", "idefics3")
    pretrained = Pretrained(ModelConfig(name=folder, lora={"target_modules": ["q_proj"]}, freeze_vision=True))
    model = pretrained.model("cpu")
    settings = adapter_settings(model, tensors_of(model, model.shapes), "base", None)
    assert settings["target_modules"] == [f"model.text_model.layers.{n}.self_attn.q_proj" for n in range(2)]
