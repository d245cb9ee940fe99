"""Adapters of models with mixed layers and with experts go both ways between jaxrl and PEFT."""

import jax
import numpy as np
import pytest
from etils import epath

from jaxrl import UserError
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.hub.card import Card
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.export import write_adapter, write_model
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.loading import load_weights
from jaxrl.models.base import merge
from tests.models.families import settings_of
from tests.parity.checkpoints.random_models import build, load_theirs, our_logits, their_logits
from tests.parity.checkpoints.test_multimodal import WRAPPERS

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("error:.*adapter keys")]
peft = pytest.importorskip("peft")

BOTH = ["gate_up_proj", "down_proj"]
SETTINGS = {
    "qwen3_moe": settings_of("qwen3_moe", num_hidden_layers=2),
    "qwen3_5_moe": WRAPPERS["qwen3_5_moe"][0] | {"model_type": "qwen3_5_moe"},
    # Its `down_proj` is square, so no shape shows a wrong transposition.
    "gpt_oss": settings_of("gpt_oss", intermediate_size=32),
}


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    built = {}

    def base_of(family):
        if family not in built:
            settings = SETTINGS.get(family) or settings_of(family)
            built[family], _ = build(tmp_path_factory.mktemp("base"), settings, base={})
        return built[family]

    return base_of


def load(**config):
    pretrained, mesh = Pretrained(ModelConfig(**config)), make_mesh(MeshConfig(fsdp=1), jax.devices())
    model = pretrained.model("cpu")
    return pretrained, model, load_weights(pretrained, model, model.abstract_params(mesh)), mesh


def merged_logits(folder, pretrained, model, params):
    write_model(epath.Path(folder), pretrained, model, model.split(params)[0], start=pretrained)
    return their_logits(load_theirs(folder))


def assert_close(logits, expected):
    print(f"The logits differ by {np.abs(logits - expected).max():.1e}.")
    np.testing.assert_allclose(logits, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "lora", "is_run"),
    [
        ("qwen3_moe", {}, False),
        ("qwen3_moe", {"target_modules": ["gate_proj"]}, False),
        ("qwen3_moe", {"target_parameters": BOTH}, True),
        ("qwen3_5_moe_text", {}, False),
        ("qwen3_5_moe_text", {"target_parameters": ["mlp.experts.down_proj"]}, True),
        ("qwen3_5_moe", {"target_parameters": BOTH}, False),
        ("gemma4_text", {}, False),
        ("gemma4_text/experts", {"target_parameters": BOTH}, False),
        ("gpt_oss", {"target_parameters": BOTH}, True),
        ("granitemoe", {"target_parameters": ["gate_up_proj"]}, False),
        ("mixtral", {"target_parameters": BOTH}, False),
        ("phi3", {}, False),
    ],
    ids=str,
)
def test_peft_computes_our_adapter_as_we_merge_it_and_run_it(base_of, tmp_path, family, lora, is_run):
    base, rng = base_of(family), np.random.RandomState(0)
    pretrained = Pretrained(ModelConfig(name=base, lora=lora | {"rank": 2, "alpha": 3}))
    model, (_, _, own, mesh) = pretrained.model("cpu"), load(name=base)
    factors = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.1, x.shape)), model.split(model.shapes)[0])
    params = merge(own, factors)
    write_adapter(epath.Path(tmp_path / "adapter"), pretrained, model, params, str(base), None, card=Card(None, None))

    expected = their_logits(peft.PeftModel.from_pretrained(load_theirs(base), tmp_path / "adapter"))
    assert np.abs(expected - their_logits(load_theirs(base))).max() > 0.01
    assert_close(merged_logits(tmp_path / "merged", pretrained, model, params), expected)
    jax.tree.map(np.testing.assert_array_equal, load(name=tmp_path / "adapter")[2], params)
    if is_run:
        assert_close(our_logits(model, params, mesh), expected)


@pytest.mark.parametrize(
    ("family", "modules", "parameters"),
    [
        ("qwen3_moe", ["q_proj"], ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]),
        ("qwen3_5_moe_text", ["in_proj_qkv", "o_proj"], ["down_proj"]),
        ("gemma4_text", "all-linear", None),
        ("gpt_oss", [], BOTH),
        ("granitemoe", ["v_proj"], ["experts.gate_up_proj"]),
        ("mixtral", ["w2"], None),
        ("phi3", "all-linear", None),
    ],
    ids=str,
)
def test_we_load_an_adapter_of_peft(base_of, tmp_path, family, modules, parameters):
    config = peft.LoraConfig(
        r=2, lora_alpha=1, target_modules=modules, target_parameters=parameters, init_lora_weights=False
    )
    adapted = peft.get_peft_model(load_theirs(base_of(family)), config)
    adapted.save_pretrained(tmp_path / "adapter")
    assert_close(merged_logits(tmp_path / "merged", *load(name=tmp_path / "adapter")[:3]), their_logits(adapted))


@pytest.mark.parametrize(("family", "modules"), [("mixtral", "all-linear"), ("qwen3_moe", ["gate_proj", "up_proj"])])
def test_an_adapter_whose_ranks_peft_doubled_is_refused_with_the_cause(base_of, tmp_path, family, modules):
    config = peft.LoraConfig(r=2, target_modules=modules)
    peft.get_peft_model(load_theirs(base_of(family)), config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"rank_pattern.* Merge it .* all-linear .* target_parameters="):
        load(name=tmp_path)
