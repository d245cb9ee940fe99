import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from etils import epath

from jaxrl import UserError
from jaxrl.collate.rows import Packed, decoder_rows
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.export import write_model
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights import saving
from jaxrl.models.decoder.model import LanguageModel
from tests import tiny
from tests.models.loading import RECORDED, TOKENS, VARIATIONS, load


def token_logps(model, params, mesh, pads=0):
    tokens = np.array([[0] * pads + TOKENS])
    real = np.arange(tokens.size)[None] >= pads
    rows = decoder_rows(Packed(tokens, real - 1, np.full_like(tokens, -1), real))
    return np.asarray(model.jit(model.score, mesh)(params, rows).logps)[0, pads + 1 :]


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIATIONS)
def test_scores_match_those_recorded_from_transformers(tmp_path, name):
    logps = token_logps(*load(tiny.write_model(tmp_path, **VARIATIONS[name])))
    assert logps.sum() == pytest.approx(RECORDED[name], abs=1e-4)


@pytest.mark.slow
def test_left_padding_changes_no_score(model_dir):
    np.testing.assert_allclose(token_logps(*load(model_dir), pads=3), token_logps(*load(model_dir)), atol=1e-5)


def test_bfloat16_stays_close_and_scores_in_float32(model_dir):
    logps = token_logps(*load(model_dir, dtype=jnp.bfloat16))
    assert logps.dtype == np.float32
    assert 0 < np.abs(logps - token_logps(*load(model_dir))).max() < 0.2


def test_each_device_holds_only_its_shard(model_dir):
    _, params, _ = load(model_dir, MeshConfig(data=2, fsdp=2, tensor=2))
    up = params["layers"]["mlp"]["up_proj"]["weight"]
    assert {shard.data.shape for shard in up.addressable_shards} == {(2, 24, 16)}
    np.testing.assert_array_equal(up[1], tiny.read_weights(model_dir)["model.layers.1.mlp.up_proj.weight"])


def test_a_mesh_that_divides_nothing_gives_the_same_scores(model_dir):
    logps = token_logps(*load(model_dir, MeshConfig(fsdp=1, tensor=7)))
    assert logps.sum() == pytest.approx(RECORDED["plain"], abs=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_export_in_several_files_and_import_return_the_same_tensors(model_dir, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(saving, "FILE_BYTES", 20_000)
    mesh = MeshConfig(fsdp=4, tensor=2)
    for source, target in [(model_dir, tmp_path / "first"), (tmp_path / "first", tmp_path / "second")]:
        write_model(
            epath.Path(target), Pretrained(ModelConfig(name=source)), *load(source, mesh)[:2], dtype, start=None
        )
    assert len(list((tmp_path / "first").glob("model-*.safetensors"))) > 2
    expected = {name: weight.astype(dtype) for name, weight in tiny.read_weights(model_dir).items()}
    jax.tree.map(np.testing.assert_array_equal, tiny.read_weights(tmp_path / "second"), expected)
    assert json.loads((tmp_path / "second" / "config.json").read_text())["dtype"] == dtype
    assert Pretrained(ModelConfig(name=tmp_path / "second")).tokenizer.chat_template == tiny.TEMPLATE


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'.*one of: llama"),
        ({"rope_scaling": {"rope_type": "axial"}}, "rope_type='axial'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"hidden_act": "relu2"}, "hidden_act='relu2'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"num_hidden_layers": 3}, "layers.2.*is missing"),
        ({"num_hidden_layers": 1}, "no place for model.layers.1"),
        ({"intermediate_size": 64}, r"has shape \(32, 48\), not \(32, 64\)"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs from the embedding"),
    ],
)
def test_a_config_that_we_would_misread_is_refused_by_name(model_dir, tmp_path, changes, message):
    folder = shutil.copytree(model_dir, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(tiny.SETTINGS | changes))
    with pytest.raises(UserError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "not valid JSON"),
        ("model.safetensors", None, "Pickled weights are never read"),
        ("model.safetensors", b"half", "is damaged"),
        ("tokenizer.json", None, "tokenizer"),
    ],
)
def test_a_missing_or_damaged_file_is_named(model_dir, tmp_path, name, contents, message):
    folder = shutil.copytree(model_dir, tmp_path / "model")
    (folder / name).write_bytes(contents) if contents else (folder / name).unlink()
    with pytest.raises(UserError, match=message):
        _ = load(folder), Pretrained(ModelConfig(name=folder)).tokenizer


def test_the_digest_follows_the_weights_and_the_architecture_but_not_the_path(model_dir, tmp_path):
    def digest(folder):
        return Pretrained(ModelConfig(name=folder)).digest

    assert digest(tiny.write_model(tmp_path)) == digest(model_dir)
    assert digest(tiny.write_model(tmp_path, rope_theta=501.0)) != digest(model_dir)
    tensors = tiny.read_weights(tiny.write_model(tmp_path))
    tensors["lm_head.weight"][100, 7] += 1
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert digest(tmp_path) != digest(model_dir)


def test_every_stop_id_of_the_generation_config_counts(tmp_path):
    (tiny.write_model(tmp_path) / "generation_config.json").write_text('{"eos_token_id": [1, 106]}')
    assert Pretrained(ModelConfig(name=tmp_path)).stop_ids == (1, tiny.EOS, 106)


def test_the_token_that_ends_a_turn_in_a_new_template_stops_and_is_exported(model_dir, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }} <turn>{% endfor %}")
    pretrained = Pretrained(ModelConfig(name=model_dir, chat_template_path=tmp_path / "t.jinja"))
    pretrained.save_description(epath.Path(tmp_path), "float32")
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == [tiny.EOS, tiny.START]


def test_flops_are_two_for_each_weight_that_a_token_meets(model_dir):
    model = LanguageModel(Pretrained(ModelConfig(name=model_dir)).spec)
    sizes = {name: weight.size for name, weight in tiny.read_weights(model_dir).items() if weight.ndim == 2}
    assert model.forward_flops(tokens=1, targets=1, attended=0) == 2 * (sum(sizes.values()) - sizes["lm_head.weight"])


def test_a_mesh_must_fit_the_devices():
    with pytest.raises(UserError, match="does not fit 8 devices"):
        make_mesh(MeshConfig(data=3), jax.devices())
