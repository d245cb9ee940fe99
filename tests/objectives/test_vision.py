"""DPO, GRPO and SFT with images."""

import random
import re
from collections import Counter

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import jaxrl
from jaxrl.models.vision.tower import Tower
from jaxrl.training.config_file import load_config
from tests import tiny, tiny_vision
from tests.objectives.gradients import assert_same, first_batch
from tests.recorded.scores import SCORES
from tests.tiny_vision import IMAGE, mixed_pairs, noise, pair
from tests.training.runs import assert_same_run, interrupted

RECORDED_PAIR = pair([noise(40, 28), noise(9, 60)])
# The log-probability of its chosen answer in transformers.
RECORDED = SCORES["vision"]


@pytest.fixture
def configure(tmp_path):
    def configure(*overrides, family="idefics3"):
        if not (tmp_path / family).exists():
            tiny_vision.write_model(tmp_path / family, family)
        settings = {"output_dir": tmp_path / "run", "model": {"name": tmp_path / family}, "objective": {"name": "dpo"}}
        settings |= {"optimizer": {"learning_rate": 1e-3}, "train": {"batch_size": 5}, "mesh": {"fsdp": 1}}
        return load_config(settings, overrides)

    return configure


@pytest.mark.slow
@pytest.mark.parametrize("family", RECORDED)
def test_scores_are_those_recorded_from_transformers_and_depend_on_the_image(configure, family):
    def score(row):
        return first_batch(configure(family=family), [row], prepare=lambda params: params).metrics["logps/chosen"]

    assert score(RECORDED_PAIR) == pytest.approx(RECORDED[family], abs=1e-4)
    assert abs(score(pair([noise(40, 28, seed=1), noise(9, 60)])) - RECORDED[family]) > 1e-2


@pytest.mark.slow
def test_in_bfloat16_the_policy_starts_equal_to_its_reference(configure):
    outcome = first_batch(
        configure("model.dtype=bfloat16", family="llava"), [RECORDED_PAIR], prepare=lambda params: params
    )
    assert outcome.loss == pytest.approx(np.log(2), abs=1e-6)


@pytest.mark.slow
def test_layout_packing_and_mesh_leave_the_result_alone(configure):
    def outcome(*overrides):
        result = first_batch(configure("data.max_length=128", *overrides, family="llava_next"), mixed_pairs())
        # A softmax ignores a shift of all its keys, so this gradient is rounding alone.
        del result.grads["vision"]["layers"]["self_attn"]["k_proj"]["bias"]
        return result

    packed = outcome("data.row_length=480")
    assert packed.microbatches == 1
    assert_same(outcome("objective.layout=concatenated", "mesh.fsdp=2", "mesh.tensor=2"), packed)


@pytest.mark.slow
def test_a_preference_that_only_the_image_reveals_is_learnt_unless_the_images_are_shuffled(configure, tmp_path):
    rng = random.Random(0)

    def pairs(count, shuffled=False):
        answers = [rng.sample("rb", 2) for _ in range(count)]
        colours = [{"r": (200, 30, 30), "b": (30, 30, 200)}[chosen] for chosen, _ in answers]
        colours = rng.sample(colours, count) if shuffled else colours
        images = [Image.blend(Image.new("RGB", (16, 16), x), noise(16, 16, rng.randrange(999)), 0.3) for x in colours]
        return [pair([image], "colour?", *answer) for image, answer in zip(images, answers, strict=True)]

    def held_out_metrics(name, training):
        config = configure(f"output_dir={tmp_path / name}", "train.batch_size=8", "objective.beta=0.5", family="llava")
        result = jaxrl.train(load_config(config, ["data.row_length=432"]), train_data=training, eval_data=held_out)
        return result.metrics["eval/loss"], result.metrics["eval/rewards/accuracies"]

    held_out = pairs(64)
    loss, accuracy = held_out_metrics("true", pairs(240))
    assert (loss < 0.2, accuracy) == (True, 1)
    # Guessing gives ln 2. Accuracy would also reward the faintest lean in the right direction.
    assert held_out_metrics("shuffled", pairs(240, shuffled=True))[0] > 0.6


@pytest.mark.slow
def test_sft_with_a_frozen_tower_resumes_exactly_and_exports_the_tower_as_it_was(configure, tmp_path, command):
    rows = [{"prompt": x["prompt"], "completion": x["chosen"], "images": x["images"]} for x in mixed_pairs()]
    settings = "objective.name=sft", "model.freeze_vision=true", "train.batch_size=2"
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'unbroken'}", family="llava"), train_data=rows)
    interrupted(configure(*settings, family="llava"), after=1, train_data=rows)
    jaxrl.train(configure(*settings, family="llava"), train_data=rows)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")

    before, after = tiny.read_weights(tmp_path / "llava"), tiny.read_weights(tmp_path / "run" / "model")
    assert before.keys() == after.keys()
    assert all(np.array_equal(before[name], after[name]) == name.startswith("vision_tower") for name in before)

    noise(20, 30).save(tmp_path / "a.png")
    answers = [
        command("generate", tmp_path / "run" / "model", "?", "--max-new-tokens=6", *image).out
        for image in ([], ["--image", tmp_path / "a.png"])
    ]
    assert answers[0] != answers[1]


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_grpo_scores_what_it_sampled_with_each_program_compiled_once(configure, tmp_path, caplog, monkeypatch, frozen):
    seen, traces, call = [], [], Tower.__call__
    monkeypatch.setattr(Tower, "__call__", lambda *args: traces.append(None) or call(*args))

    def reward(completion_ids, images, **_):
        seen.extend(zip(completion_ids, images, strict=True))
        return [float(n % 3) for n in range(len(images))]

    objective = (
        "objective={name: grpo, num_generations: 3, max_completion_length: 4, beta: 0.1, sampling_microbatch_size: 1}"
    )
    config = configure(
        objective, f"model.freeze_vision={frozen}", "train.batch_size=3", "mesh.fsdp=2", "data.max_length=128"
    )
    # The placeholder has by far the highest logit after some tokens, and its negation after the rest.
    weights = tiny.read_weights(tmp_path / "idefics3")
    weights["lm_head.weight"][IMAGE] *= 5
    safetensors.numpy.save_file(weights, tmp_path / "idefics3" / "model.safetensors", {"format": "pt"})
    rows = [{"prompt": row["prompt"], "images": row["images"]} for row in mixed_pairs()]
    with jax.log_compiles():
        jaxrl.train(config, train_data=rows, reward_funcs=reward)

    compiled = Counter(re.findall(r"Compiling jit\((\w+)\)", caplog.text))
    programs = "_prefill", "_decode", "_accumulate", "encode_images", "_gather"
    assert [compiled[name] for name in programs] == [1, 1, 1, frozen, frozen]
    assert len(traces) == (1 if frozen else 3), "the tower runs for the sampler, the policy and the reference"
    assert all(line["sampling/sampling_logp_difference/max"] < 1e-4 for line in tiny.read_metrics(tmp_path / "run"))
    assert not any(IMAGE in ids for ids, _ in seen)
    assert {image.size for _, images in seen for image in images} == {x.size for row in rows for x in row["images"]}


@pytest.mark.slow
def test_llava_next_trains_on_a_whole_image_under_a_limit_on_the_text(tmp_path, caplog):
    model = tiny_vision.write_model(tmp_path / "model", "llava_next", tile=336, patch=14)
    config = {
        "output_dir": tmp_path / "run",
        "model": {"name": model},
        "objective": {"name": "dpo"},
        "mesh": {"fsdp": 1},
    }
    config["data"] = {"max_prompt_length": 512, "image_length_mode": "text_only"}
    metrics = jaxrl.train(config, train_data=[pair([noise(459, 320)])]).metrics
    assert metrics["loss"] == pytest.approx(np.log(2))
    assert metrics["num_tokens"] == 2 * (1416 + 24 + 4)
    assert metrics["grad_norm"] > 0
