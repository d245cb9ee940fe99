import json
import math
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxrl
from jaxrl import UserError
from jaxrl.training.job import Job
from tests import tiny
from tests.objectives.gradients import assert_same, first_batch
from tests.training.runs import assert_same_run, interrupted

pytestmark = pytest.mark.shares_programs

LORA = "model.lora={rank: 2, alpha: 6}", "optimizer.learning_rate=0.01"
IDS = np.arange(40).reshape(2, 20)


def logits(name, **options):
    model = jaxrl.load_model(name, mesh={"fsdp": 1}, **options)
    return model.apply(model.params, IDS)


@pytest.fixture
def run(configure, tmp_path):
    jaxrl.train(configure(*LORA, "train.save_every=3"))
    return tmp_path / "run"


@pytest.mark.slow
def test_the_merged_export_is_the_base_plus_the_scaled_product_of_the_adapter(run, model_dir):
    base, merged, adapter = (tiny.read_weights(folder) for folder in (model_dir, run / "model", run / "adapter"))
    assert (merged.keys(), len(adapter)) == (base.keys(), 2 * 7 * 2)
    for name in base:
        down, up = (adapter.get(f"base_model.model.{name[:-7]}.lora_{x}.weight") for x in "AB")
        assert (up is not None and up.any()) == name.endswith("proj.weight")
        np.testing.assert_allclose(merged[name], base[name] + (0 if up is None else 3 * up @ down), rtol=0, atol=1e-7)

    np.testing.assert_allclose(logits(run / "adapter"), logits(run / "model"), atol=1e-4)
    np.testing.assert_array_equal(logits(run / "adapter"), logits(model_dir, adapter=run / "adapter"))
    losses = [line["loss"] for line in tiny.read_metrics(run)]
    assert losses[-1] < losses[0] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.slow
def test_training_on_from_an_adapter_starts_at_ln_2(run, configure, tmp_path):
    result = jaxrl.train(configure(f"model.adapter={run / 'adapter'}", f"output_dir={tmp_path / 'next'}"))
    first = tiny.read_metrics(tmp_path / "next")[0]
    assert (first["loss"], first["rewards/chosen"]) == (pytest.approx(math.log(2), abs=1e-6), 0)
    assert abs(first["logps/chosen"] - tiny.read_metrics(run)[0]["logps/chosen"]) > 0.5
    assert tiny.read_weights(tmp_path / "next" / "adapter").keys() == tiny.read_weights(run / "adapter").keys()
    assert result.metrics["loss"] < math.log(2)
    with pytest.raises(UserError, match=r"differs from the adapter, which has rank 2"):
        jaxrl.train(configure(f"model.name={run / 'adapter'}", "model.lora.rank=3"))


def test_only_the_adapter_has_gradients_optimiser_state_and_a_reference(configure):
    programs = Job(
        configure(*LORA, "model.dtype=bfloat16", "model.lora.target_modules=[q_proj]"), jax.devices()
    ).programs(1)
    frozen, reference = programs.abstract_frozen.policy, programs.abstract_frozen.auxiliary["reference"]

    def count(tree):
        return sum(x.size for x in jax.tree.leaves(tree))

    adapter = 2 * (2 * 32 + 32 * 2)
    assert [count(x) for x in (*programs.abstract_state, reference)] == [adapter, 2 * adapter + 1, adapter]
    assert count(programs.abstract_accumulator.grads) == adapter
    assert {x.dtype.name for x in jax.tree.leaves(frozen)} == {"bfloat16"}


@pytest.mark.slow
def test_a_mesh_and_a_precomputed_reference_leave_the_gradient_alone(configure):
    def started(params):
        return jax.tree.map(lambda x: jax.device_put(np.asarray(x) + np.float32(0.05), x.sharding), params)

    split = configure(*LORA, "mesh.fsdp=2", "mesh.tensor=2", "objective.precompute_ref_log_probs=true")
    assert_same(first_batch(split, prepare=started), first_batch(configure(*LORA), prepare=started))


@pytest.mark.slow
@pytest.mark.traces_anew
def test_a_run_resumes_exactly_and_exports_once_its_base_is_found(run, configure, model_dir, tmp_path, command):
    base, other = shutil.copytree(model_dir, tmp_path / "base"), tmp_path / "other"
    config = configure(*LORA, f"output_dir={other}", f"model.name={base}")
    interrupted(config, after=2)
    jaxrl.train(config)
    assert_same_run(other, run)

    scores = [
        json.loads(command("eval", other / "config.yaml", f"data.eval={tmp_path}/train.jsonl", *x).out)
        for x in ([], ["--run", other])
    ]
    assert scores[1]["loss"] < scores[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    scaled = "eval", other / "config.yaml", f"data.eval={tmp_path}/train.jsonl", "model.lora.alpha=7", "--run", other
    assert "trained other weights" in command(*scaled, status=2).err
    tiny.write_model(base, seed=1)
    assert "has others. Give its place with --base" in command("export", other, status=2).err
    shutil.rmtree(base)
    assert "or export the adapter alone" in command("export", other, status=2).err
    for flags, exported, expected in [
        (["--adapter-only"], "adapter-5", "adapter"),
        (["--base", model_dir], "model-5", "model"),
    ]:
        command("export", other, *flags)
        jax.tree.map(
            np.testing.assert_array_equal, tiny.read_weights(other / exported), tiny.read_weights(run / expected)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective", ["{name: sft}", "{name: grpo, rewards: length, beta: 0.1, max_completion_length: 4}"]
)
def test_other_objectives_move_the_adapter_and_keep_the_base_unrounded(configure, model_dir, tmp_path, objective):
    config = configure(*LORA, f"objective={objective}", "model.dtype=bfloat16", "train.steps=2")
    rewards = (
        {"reward_funcs": lambda completion_ids, **_: [sum(x) for x in completion_ids]} if "grpo" in objective else {}
    )
    jaxrl.train(config, train_data=[{"prompt": "a", "completion": "b"}], **rewards)
    base, merged = tiny.read_weights(model_dir), tiny.read_weights(tmp_path / "run" / "model")
    assert all(np.array_equal(base[name], merged[name]) != name.endswith("proj.weight") for name in base)


@pytest.mark.parametrize(
    ("settings", "without", "message"),
    [
        ({"use_dora": True}, None, "use_dora=True, which jaxrl does not implement"),
        ({"modules_to_save": ["lm_head"]}, None, "modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "init_lora_weights"),
        ({"init_lora_weights": "astra"}, None, "init_lora_weights"),
        ({"init_lora_weights": "not invented yet"}, None, "init_lora_weights"),
        ({"trainable_token_indices": [3]}, None, "trainable_tokens_delta is missing"),
        ({"peft_type": "IA3"}, None, "peft_type"),
        ({"r": 4}, None, r"has shape \(2, \d+\), not \(4,"),
        ({}, "layers.1.", "layers.1.* is missing"),
    ],
)
def test_an_adapter_that_we_would_compute_differently_is_refused(model_dir, tmp_path, settings, without, message):
    shapes = {"A": (2, 32), "B": (32, 2)}
    names = [f"base_model.model.model.layers.{n}.self_attn.q_proj" for n in range(2)]
    tensors = {f"{name}.lora_{x}.weight": np.ones(shape, "float32") for name in names for x, shape in shapes.items()}
    safetensors.numpy.save_file(
        {k: v for k, v in tensors.items() if str(without) not in k}, tmp_path / "adapter_model.safetensors"
    )
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2} | settings))
    with pytest.raises(UserError, match=message):
        jaxrl.load_model(model_dir, adapter=tmp_path)


def test_an_adapter_keeps_the_template_that_it_was_trained_with(configure, tmp_path):
    (tmp_path / "t.jinja").write_text(template := "{{ messages[0].content }}")
    jaxrl.train(configure(*LORA, f"model.chat_template_path={tmp_path}/t.jinja"))
    assert jaxrl.load_model(tmp_path / "run" / "adapter").tokenizer.chat_template == template


def test_peft_s_word_for_every_layer_is_read_and_a_single_layer_is_refused(configure):
    assert configure("model.lora.target_modules=all-linear").model.lora.target_modules is None
    with pytest.raises(UserError, match="all layers are adapted alike"):
        configure("model.lora.target_modules=layers.0.self_attn.q_proj")


def test_an_unknown_target_is_refused_with_the_nearest(configure):
    with pytest.raises(UserError, match=r"'qproj' is not a linear layer.*Did you mean 'q_proj'"):
        jaxrl.train(configure("model.lora.target_modules=qproj"))
