"""Tokens that the model lacks, or has never learnt."""

import json
import math

import jax
import numpy as np
import pytest
import safetensors.numpy
from transformers import AutoTokenizer

import jaxrl
from jaxrl import UserError
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.new_tokens import untrained_token_warnings
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.loading import load_weights
from tests import tiny, tiny_seq2seq

TABLES = "model.embed_tokens.weight", "lm_head.weight"
NEW = [264, 265]
IDS = np.array([[5, 264, tiny.EOS, 265, 9, 200]])


def write_model_with_new_tokens(folder, **changes):
    tokenizer = AutoTokenizer.from_pretrained(tiny.write_model(folder, **changes))
    # The first takes the one spare row.
    tokenizer.add_tokens(["<spare>", "<yes>", "<no>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def write_model_that_cannot_stop(folder):
    weights = tiny.read_weights(tiny.write_model(folder))
    for name in TABLES:
        weights[name][[tiny.PAD, tiny.EOS]] = 0
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def logits(name):
    model = jaxrl.load_model(name, mesh={"fsdp": 2, "tensor": 2})
    return model.apply(model.params, IDS)


@pytest.mark.parametrize("tied", [False, True])
def test_new_rows_start_as_the_mean_of_the_old(tmp_path, tied):
    folder = write_model_with_new_tokens(tmp_path, tie_word_embeddings=tied)
    pretrained = Pretrained(ModelConfig(name=folder, resize_token_embeddings=True))
    model = pretrained.model("cpu")
    params = load_weights(pretrained, model, model.abstract_params(make_mesh(MeshConfig(), jax.devices())))
    for table, name in zip(["embed_tokens", "lm_head"], TABLES[: 1 if tied else 2], strict=False):
        old = tiny.read_weights(folder)[name]
        np.testing.assert_allclose(params[table]["weight"], [*old, old.mean(0), old.mean(0)], atol=1e-7)
    assert pretrained.digest != Pretrained(ModelConfig(name=folder)).digest


@pytest.mark.slow
def test_under_lora_new_and_chosen_rows_are_trained_and_reach_every_export(configure, tmp_path, command):
    base, run = write_model_with_new_tokens(tmp_path / "base"), tmp_path / "run"
    lora = f"model.lora={{rank: 2, target_modules: [q_proj], trainable_token_indices: [{tiny.EOS}]}}"
    config = configure(f"model.name={base}", "model.resize_token_embeddings=true", lora, "optimizer.learning_rate=0.02")
    jaxrl.train(config, train_data=[{"prompt": "a<no>?", "chosen": "<yes>b", "rejected": "<no>c"}] * 4)
    assert tiny.read_metrics(run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)

    old, merged, adapter = (tiny.read_weights(folder) for folder in (base, run / "model", run / "adapter"))
    for name in TABLES:
        start = np.array([*old[name], old[name].mean(0), old[name].mean(0)])
        moved = np.abs(merged[name] - start).max(1) > 1e-6
        # No token follows the EOS, so its embedding has no gradient.
        assert moved.nonzero()[0].tolist() == ([tiny.EOS, *NEW] if "head" in name else NEW)
        rows = adapter[f"base_model.model.{name.removesuffix('.weight')}.token_adapter.trainable_tokens_delta"]
        np.testing.assert_array_equal(rows, merged[name][[tiny.EOS, *NEW]])
    settings = json.loads((run / "adapter/adapter_config.json").read_text())
    assert settings["trainable_token_indices"] == {"embed_tokens": [tiny.EOS, *NEW], "lm_head": [tiny.EOS, *NEW]}
    assert settings["target_modules"] == ["q_proj"]
    np.testing.assert_allclose(logits(run / "adapter"), logits(run / "model"), atol=1e-4)

    command("export", run)
    jax.tree.map(np.testing.assert_array_equal, tiny.read_weights(run / "model-5"), merged)


def test_a_frozen_zero_row_of_the_template_is_warned_of_with_the_remedy(model_dir, tmp_path):
    def warnings(name, **settings):
        pretrained = Pretrained(ModelConfig(name=name, **settings))
        return list(untrained_token_warnings(pretrained, pretrained.model("cpu")))

    folder = write_model_that_cannot_stop(tmp_path)
    (warning,) = warnings(folder, lora={"trainable_token_indices": [7]})
    assert "template's </s>, and" in warning
    assert warning.endswith("cannot learn to stop. Set model.lora.trainable_token_indices=[2,7].")
    assert warnings(folder, lora={"trainable_token_indices": [2, 7]}) == warnings(folder) == []
    assert warnings(model_dir, lora={}) == []


@pytest.mark.slow
def test_a_run_that_cannot_learn_to_stop_says_so(config_path, tmp_path, command):
    folder = write_model_that_cannot_stop(tmp_path / "base")
    output = command("train", config_path, f"model.name={folder}", "model.lora.rank=2", "train.steps=1")
    assert "cannot learn to stop" in " ".join(output.err.split())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resize_token_embeddings": True}, "has a row for every token"),
        ({"lora": {"trainable_token_indices": [264]}}, "has 264, but the model has only 264 tokens"),
    ],
)
def test_rows_that_cannot_be_added_or_trained_are_refused(model_dir, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        Pretrained(ModelConfig(name=model_dir, **settings)).model("cpu")
    with pytest.raises(UserError, match="implemented for decoders"):
        Pretrained(ModelConfig(name=tiny_seq2seq.write_model(tmp_path, "t5"), **settings)).model("cpu")
