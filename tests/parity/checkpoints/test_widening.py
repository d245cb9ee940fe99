"""Quantised checkpoints give the weights that transformers gets by dequantising them."""

import json

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.hub.weights import weight_file
from tests.models.families import settings_of
from tests.parity.checkpoints.random_models import build, load_theirs, torch

pytestmark = pytest.mark.parity


def in_blocks(name, weight):
    if not name.endswith("_proj.weight"):
        return {name: weight}
    scales = torch.rand(weight.shape[0] // 4, weight.shape[1] // 4) + 0.5
    return {name: weight.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def with_one_scale(name, weight):
    if not name.endswith("_proj.weight"):
        return {name: weight}
    scale = torch.rand(()).bfloat16()
    return {
        name: weight.to(torch.float8_e4m3fn),
        f"{name}_scale_inv": scale,
        name.replace(".weight", ".activation_scale"): scale + 1,
    }


def in_mxfp4(name, weight):
    if not name.endswith("_proj"):
        return {name: weight}
    shape = len(weight), weight.shape[2], weight.shape[1] // 32
    return {
        f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(118, 128, shape, dtype=torch.uint8),
    }


@pytest.mark.parametrize(
    ("family", "quantise", "config"),
    [
        ("qwen3_moe", in_blocks, {"quant_method": "fp8", "weight_block_size": [4, 4]}),
        (
            "ministral3",
            with_one_scale,
            {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"},
        ),
        ("gpt_oss", in_mxfp4, {"quant_method": "mxfp4"}),
    ],
)
def test_an_export_holds_what_transformers_dequantises(tmp_path, monkeypatch, family, quantise, config):
    from safetensors.torch import load_file, save_file

    # So that a tensor takes several requests.
    monkeypatch.setattr(weight_file, "BLOCK_BYTES", 700)
    folder, _ = build(tmp_path / "start", settings_of(family))
    weights = load_file(folder / "model.safetensors")
    stored = {name: x for each in weights.items() for name, x in quantise(*each).items()}
    save_file(stored, tmp_path / "quantised", {"format": "pt"})
    (tmp_path / "quantised").replace(folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config | {"dequantize": True}}))

    jaxrl.save_model(jaxrl.load_model(folder, mesh={"fsdp": 2}), tmp_path / "export")
    ours, theirs = (
        {name: x.float().numpy() for name, x in load_theirs(each, dtype=torch.float32).state_dict().items()}
        for each in (tmp_path / "export", folder)
    )
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    assert load_file(tmp_path / "export" / "model.safetensors").keys() == weights.keys()
