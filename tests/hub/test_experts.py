"""Reading, adapting and exporting the experts of a mixture."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import NamedSharding

import jaxrl
from jaxrl.devices.mesh import MeshConfig
from jaxrl.errors import UserError
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights import saving, shards
from jaxrl.hub.weights.weight_file import LocalFile
from jaxrl.inference.completions import Sampling
from jaxrl.models.base import merge
from jaxrl.models.lora import Lora
from tests import tiny
from tests.inference.engines import PROMPTS, draw
from tests.models.families import write_random
from tests.models.loading import load

LAYER = "model.layers.1.block_sparse_moe.experts"


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return write_random(tmp_path_factory.mktemp("mixtral"), "mixtral", num_local_experts=8)


def test_a_layers_experts_are_fused_from_one_request(mixtral, monkeypatch):
    pretrained, weights, requests = Pretrained(ModelConfig(name=mixtral)), tiny.read_weights(mixtral), []
    stored, read = pretrained.open_weights(pretrained.plain_model()), LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda *request: requests.append(request) or read(*request))
    expected = [np.concatenate([weights[f"{LAYER}.{n}.{x}.weight"] for x in ("w1", "w3")]) for n in range(8)]
    np.testing.assert_array_equal(stored.read("model.layers.1.mlp.experts.gate_up_proj"), expected)
    assert len(requests) == 1


def test_a_missing_expert_is_named(mixtral, tmp_path):
    weights = tiny.read_weights(write_random(tmp_path, "mixtral"))
    del weights[f"{LAYER}.2.w3.weight"]
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"experts\.2\.w3\.weight is missing"):
        load(tmp_path)


def test_on_many_hosts_each_device_reads_whole_experts_of_its_own(mixtral, monkeypatch):
    mesh, shapes, read = MeshConfig(fsdp=2, expert=2, tensor=2), [], shards._read
    expected = load(mixtral, mesh)[1]["layers"]["mlp"]["experts"]

    def record(layers, weight, sharding, row_axis):
        shapes.append(sharding.shard_shape(weight.shape))
        return read(layers, weight, sharding, row_axis)

    pretrained = Pretrained(ModelConfig(name=mixtral))
    stored = pretrained.open_weights(pretrained.plain_model())
    monkeypatch.setattr(shards, "_read", record)
    for name, own in expected.items():
        weight = own["weight"]
        with monkeypatch.context() as patch:
            patch.setattr(NamedSharding, "is_fully_addressable", False)
            array = shards.read_sharded(
                [stored.tensors[f"model.layers.{n}.mlp.experts.{name}"] for n in (0, 1)], weight
            )
        assert array.sharding == weight.sharding
        np.testing.assert_array_equal(array, weight)
    assert sorted(shapes) == [(2, 1, 32, 48), (2, 1, 96, 32)]


def test_tensors_too_large_for_a_device_are_exported_in_pieces(mixtral, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "GATHER_BYTES", 7_500)
    monkeypatch.setattr(saving, "FILE_BYTES", 100_000)
    jaxrl.save_model(jaxrl.load_model(mixtral, mesh={"fsdp": 4, "expert": 2}), tmp_path)
    weights = tiny.read_weights(mixtral)
    np.testing.assert_equal(tiny.read_weights(tmp_path), weights)
    assert json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].keys() == weights.keys()


def test_a_run_adapts_the_experts_and_is_exported_from_its_folder(mixtral, configure, command, tmp_path):
    lora = "model.lora={rank: 2, target_modules: [q_proj], target_parameters: [down_proj]}"
    jaxrl.train(configure(f"model.name={mixtral}", lora, "objective.loss_type=cpo", "train.steps=2"))
    command("export", tmp_path / "run", "--output-dir", tmp_path / "again")
    before, after = tiny.read_weights(mixtral), tiny.read_weights(tmp_path / "run" / "model")
    assert {name.split(".")[-2] for name in before if not np.array_equal(before[name], after[name])} == {"q_proj", "w2"}
    np.testing.assert_equal(tiny.read_weights(tmp_path / "again"), after)


def test_sampling_with_adapted_experts_agrees_with_scoring(mixtral):
    _, own, mesh = load(mixtral)
    lora, rng = Lora(2, 4, targets=(), parameters=("gate_up_proj", "down_proj")), np.random.RandomState(0)
    model = Pretrained(ModelConfig(name=mixtral)).plain_model(lora)
    abstract = model.split(model.abstract_params(mesh))[0]
    factors = jax.tree.map(lambda x: jax.device_put(np.float32(rng.normal(0, 0.3, x.shape)), x.sharding), abstract)
    params = merge(own, factors)
    drawn = draw((model, params, mesh), Sampling(6), group=1, prompts=PROMPTS[:1])
    ids = np.array([[*PROMPTS[0], *drawn.tokens[0, 0]]])

    def logps(params):
        hidden, _ = model.forward(params, ids, np.arange(ids.size)[None], np.full_like(ids, ids.size))
        return jax.nn.log_softmax(model.logits(params, hidden))[0, np.arange(ids.size - 1), ids[0, 1:]][-6:]

    score = model.jit(logps, mesh)
    np.testing.assert_allclose(drawn.logps[0, 0], score(params), atol=1e-4)
    assert np.abs(score(merge(own, jax.tree.map(lambda x: 0 * x, factors))) - score(params)).max() > 0.01


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"target_modules": ["q_proj", "down_proj"]}, "Adapt them with model.lora.target_parameters"),
        ({"target_modules": ["w1"]}, "Adapt them with model.lora.target_parameters"),
        ({"target_parameters": ["gate.weight"]}, "not a weight of the experts"),
        ({"target_parameters": ["gate_proj"]}, "gate_up_proj"),
    ],
)
def test_a_wrong_target_is_refused_with_the_right_one(mixtral, lora, message):
    with pytest.raises(UserError, match=message):
        jaxrl.load_model(mixtral, lora=lora)


def test_a_dense_model_has_no_parameters_to_target(model_dir):
    with pytest.raises(UserError, match="has no experts"):
        jaxrl.load_model(model_dir, lora={"target_parameters": ["down_proj"]})
