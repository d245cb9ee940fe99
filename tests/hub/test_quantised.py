"""Quantised checkpoints. The parity tests compare their weights with transformers'."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from etils import epath

import jaxrl
from jaxrl.errors import UserError
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.export import write_model
from jaxrl.hub.pretrained import Pretrained
from jaxrl.models.configs import read_quantisation, without_quantisation
from tests import tiny
from tests.models.families import write_random

FP8 = {"quant_method": "fp8", "weight_block_size": [5, 7]}


def compressed(**weights):
    group = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"} | weights}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def quantise(folder, config, block, suffix):
    """Rewrites the projections in FP8, and returns the weights that they stand for."""
    weights, stored, rng = tiny.read_weights(folder), {}, np.random.RandomState(0)
    weights["mtp.layers.0.mlp.experts.0.up_proj.weight"] = np.float32(rng.normal(size=(12, 32)))
    for name, weight in weights.items():
        stored[name] = weight
        if name.endswith("_proj.weight"):
            stored[name] = weight.astype(ml_dtypes.float8_e4m3fn)
            stored[name + suffix] = np.float32(rng.uniform(1, 2, np.ceil(np.divide(weight.shape, block)).astype(int)))
            scales = np.kron(stored[name + suffix], np.ones(block, np.float32))
            weights[name] = np.float32(stored[name]) * scales[: weight.shape[0], : weight.shape[1]]
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return weights


@pytest.mark.parametrize(
    ("config", "block", "suffix"),
    [
        (FP8, (5, 7), "_scale_inv"),
        (compressed(), (1, 100), "_scale"),
        (compressed(strategy="block", block_structure=[8, 8]), (8, 8), "_scale"),
    ],
    ids=["short last blocks", "compressed-tensors by channel", "compressed-tensors by block"],
)
def test_an_adapter_is_merged_into_the_widened_weights(tmp_path, caplog, config, block, suffix):
    folder, export = write_random(tmp_path / "start", "qwen3_5_moe_text"), tmp_path / "export"
    weights = quantise(folder, config, block, suffix)
    lora = {"rank": 2, "alpha": 6, "target_modules": ["q_proj"], "target_parameters": ["down_proj"]}
    start = Pretrained(ModelConfig(name=folder, lora=lora))
    model = start.model("cpu")
    factors = jax.tree.map(lambda x: np.full(x.shape, 0.5, "float32"), model.split(model.shapes)[0])
    start.open_weights(model)
    write_model(epath.Path(export), start, model, factors, start=start)

    adapted = [name for name in weights if "q_proj" in name or (".experts." in name and "down_proj" in name)]
    np.testing.assert_equal(tiny.read_weights(export), weights | {name: weights[name] + 1.5 for name in adapted})
    assert "quantization_config" not in (export / "config.json").read_text()
    assert caplog.text.count("is stored in FP8") == 1


def test_a_text_config_may_name_the_quantisation():
    settings = {"text_config": {"vocab_size": 3, "quantization_config": FP8}}
    assert read_quantisation(settings).name == "FP8"
    assert without_quantisation(settings) == {"text_config": {"vocab_size": 3}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "awq"}, "quant_method='awq'"),
        (FP8 | {"scale_fmt": "ue8m0"}, "scale_fmt='ue8m0'"),
        (compressed() | {"format": "pack-quantized"}, "format='pack-quantized'"),
        (compressed(type="int"), "type='int'"),
    ],
)
def test_another_quantisation_is_refused_by_name_from_the_config_alone(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps(tiny.SETTINGS | {"quantization_config": config}))
    with pytest.raises(UserError, match=named):
        jaxrl.load_model(tmp_path)


@pytest.mark.parametrize(("config", "suffix"), [(FP8, "_factor"), (FP8 | {"weight_block_size": [9, 9]}, "_scale_inv")])
def test_weights_without_fitting_scales_are_refused(tmp_path, config, suffix):
    quantise(tiny.write_model(tmp_path), config, (5, 7), suffix)
    with pytest.raises(UserError, match="has no scales that fit"):
        jaxrl.load_model(tmp_path)
