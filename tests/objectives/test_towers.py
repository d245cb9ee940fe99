"""Qwen's and Gemma's vision-language models in training. `tests/parity/vision` compares them with transformers."""

import json
import re
from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy
import transformers
from etils import epath

import jaxrl
from jaxrl import UserError
from jaxrl.collate.rows import decoder_rows
from jaxrl.models.vision import packed, tower
from jaxrl.models.vision.model import VisionLanguageModel
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job
from tests import tiny, tiny_vision
from tests.models.families import write_random_weights
from tests.objectives.gradients import first_batch
from tests.tiny_vision import IMAGE, mixed_pairs, noise, pair


@pytest.fixture
def configure(tmp_path):
    def configure(family, *overrides):
        if not (tmp_path / family).exists():
            tiny_vision.write_newer_model(tmp_path / family, family)
        settings = {"output_dir": tmp_path / "run", "model": {"name": tmp_path / family, "vision": True}}
        settings |= {"objective": {"name": "dpo"}, "train": {"batch_size": 5}, "mesh": {"fsdp": 1}}
        return load_config(settings, overrides)

    return configure


def examples_of(config, rows):
    return Job(config, jax.devices()).read("train", train_data=rows)["train"].examples[:]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("gemma4", marks=pytest.mark.long)])
def test_the_fused_pass_equals_two_separate_passes_on_a_mesh(configure, family, monkeypatch):
    # So that rows have several chunks of patches, of which some are empty.
    monkeypatch.setattr(packed, "_FEWEST_TILES", 16)
    rows = mixed_pairs()[:3] + [pair([noise(30, 30, seed)]) for seed in (1, 2)]
    fused = first_batch(configure(family, "data.max_length=192", "data.row_length=768"), rows)
    mesh = "objective.layout=concatenated", "mesh.fsdp=2", "mesh.tensor=2", "train.remat=full"
    apart = first_batch(configure(family, "data.max_length=192", *mesh), rows)
    assert fused.microbatches == 1
    assert apart.loss == pytest.approx(fused.loss, rel=1e-4)
    scale = np.median([np.linalg.norm(x) for x in jax.tree.leaves(fused.grads)])
    for ours, theirs in zip(*map(jax.tree.leaves, (apart.grads, fused.grads)), strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-3 * np.linalg.norm(theirs) + 1e-5 * scale
    assert all(x.any() for x in jax.tree.leaves(fused.grads["connector"]))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_the_tpu_kernel_gives_the_same_scores_and_they_depend_on_the_image(configure, family, monkeypatch):
    monkeypatch.setattr(tower, "_MANY_PATCHES", 1)
    monkeypatch.setitem(tower.LENGTH_MULTIPLES, "interpreted", 4)
    job = Job(configure(family, "data.row_length=256"), jax.devices())
    dataset = job.read("train", train_data=[pair([noise(40, 28, seed)]) for seed in (1, 2)])["train"]
    ((rows, _),) = job.objective.collate(dataset.examples[:], job.microbatch_shape(dataset)).microbatches
    params = job.load_starting_weights(job.model.abstract_params(job.mesh))
    ours, kernels = (
        np.asarray(model.jit(model.score, job.mesh)(params, decoder_rows(rows)).logps)
        for model in (job.model, replace(job.model, kernel="interpreted"))
    )
    np.testing.assert_allclose(kernels, ours, atol=1e-4)
    assert abs(ours[rows.example == 0].sum() - ours[rows.example == 1].sum()) > 1e-2


@pytest.mark.slow
def test_grpo_scores_what_it_sampled_after_images_of_any_shape_and_compiles_once(configure, tmp_path, caplog):
    objective = "objective={name: grpo, num_generations: 3, max_completion_length: 4, beta: 0.1}"
    config = configure(
        "qwen3_vl_moe", objective, "model.freeze_vision=true", "train.batch_size=3", "data.max_length=128"
    )
    rows, seen = [{"prompt": row["prompt"], "images": row["images"]} for row in mixed_pairs()], []

    def reward(completion_ids, **_):
        seen.extend(completion_ids)
        return [float(n % 3) for n in range(len(completion_ids))]

    with jax.log_compiles():
        jaxrl.train(config, train_data=rows, reward_funcs=reward)
    compiled = Counter(re.findall(r"Compiling jit\((\w+)\)", caplog.text))
    assert [compiled[name] for name in ("_prefill", "_decode", "_accumulate", "encode_images")] == [1] * 4
    assert all(line["sampling/sampling_logp_difference/max"] < 1e-4 for line in tiny.read_metrics(tmp_path / "run"))
    assert not {IMAGE, IMAGE + 3} & {token for ids in seen for token in ids}
    before, after = tiny.read_weights(tmp_path / "qwen3_vl_moe"), tiny.read_weights(tmp_path / "run" / "model")
    assert before.keys() == after.keys()
    assert all(np.array_equal(before[name], after[name]) for name in before if "visual.blocks" in name)


def with_published_sizes(configure, tmp_path, family, *overrides):
    """The patches and the processor's bounds of the real models."""
    config = configure(family, *overrides)
    tower, images = {
        "qwen2_5_vl": (
            {"patch_size": 14, "window_size": 112},
            {"patch_size": 14, "min_pixels": 3136, "max_pixels": 12845056},
        ),
        "qwen3_vl": ({"patch_size": 16}, {"patch_size": 16, "min_pixels": 65536, "max_pixels": 16777216}),
        "gemma4": ({"patch_size": 16, "position_embedding_size": 10240}, {"patch_size": 16, "max_soft_tokens": 280}),
    }[family]
    model, processor, _ = tiny_vision.NEWER_FAMILIES[family]
    model = model | {"vision_config": model["vision_config"] | tower}
    (tmp_path / family / "config.json").write_text(json.dumps(model))
    write_random_weights(tmp_path / family, VisionLanguageModel(VisionLanguageModel.read_spec(model)))
    (tmp_path / family / "preprocessor_config.json").write_text(json.dumps(processor | images))
    return config


@pytest.mark.parametrize(
    ("family", "tokens"),
    [("qwen2_5_vl", [16 * 11, 143, 2 * 2]), ("qwen3_vl", [14 * 10, 125, 8 * 8]), ("gemma4", [20 * 13, 193, 16 * 16])],
)
def test_pictures_of_odd_sizes_keep_their_shape_and_a_large_one_is_scaled_down(
    configure, tmp_path, caplog, family, tokens
):
    rows = [pair([noise(*size)]) for size in [(459, 320), (4000, 30), (8, 8)]]
    examples = examples_of(with_published_sizes(configure, tmp_path, family, "data.max_length=512"), rows)
    assert [int((example.prompt == IMAGE).sum()) for example in examples] == tokens
    assert "fewer tiles" not in caplog.text

    (small,) = examples_of(with_published_sizes(configure, tmp_path, family, "data.max_length=128"), rows[:1])
    assert 60 <= (small.prompt == IMAGE).sum() == small.tiles < len(small.prompt) + 4 <= 128
    assert not small.cuts
    assert "fewer tiles" in caplog.text


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma4"])
def test_pictures_of_odd_sizes_train_under_512_tokens(configure, tmp_path, family):
    rows = [pair([noise(*size)]) for size in [(459, 320), (4000, 30), (8, 8)]]
    settings = "data.max_length=512", "train={batch_size: 3, steps: 3}", "optimizer.learning_rate=1e-4"
    jaxrl.train(with_published_sizes(configure, tmp_path, family, *settings), train_data=rows)
    losses = [line["loss"] for line in tiny.read_metrics(tmp_path / "run")]
    assert losses[0] == pytest.approx(np.log(2), abs=1e-4)
    assert losses[2] < losses[1] < losses[0]


@pytest.mark.parametrize(
    "objective", ["{name: dpo}", "{name: grpo, max_completion_length: 256, rewards: [final_number]}"]
)
def test_rows_follow_the_datas_images_if_the_limit_leaves_them_out(configure, tmp_path, objective):
    limits = "data={max_length: 300, image_length_mode: text_only}", "train.batch_size=64", f"objective={objective}"
    job = Job(with_published_sizes(configure, tmp_path, "qwen3_vl", *limits), jax.devices())
    row = pair([noise(459, 320)])
    row = {"prompt": row["prompt"], "images": row["images"], "answer": "1"} if "grpo" in objective else row
    dataset = job.read("train", train_data=[row])["train"]
    assert dataset.tiles.tolist() == [14 * 10]
    assert job.microbatch_shape(dataset).length <= 1024


def test_experts_that_were_published_transposed_load_alike(configure, tmp_path):
    configure("qwen3_vl_moe")
    folder = tmp_path / "qwen3_vl_moe"
    expected, weights = jaxrl.load_model(folder, mesh={"fsdp": 1}).params, tiny.read_weights(folder)
    turned = {name: x.swapaxes(1, 2).copy() for name, x in weights.items() if ".experts." in name}
    assert any(x.shape != weights[name].shape for name, x in turned.items())
    safetensors.numpy.save_file(weights | turned, folder / "model.safetensors", {"format": "pt"})
    jax.tree.map(np.testing.assert_array_equal, jaxrl.load_model(folder, mesh={"fsdp": 1}).params, expected)


def test_a_picture_that_cannot_fit_is_refused_with_the_numbers(configure, tmp_path):
    config = with_published_sizes(configure, tmp_path, "qwen3_vl", "data.max_length=64")
    with pytest.raises(UserError, match=r"the image takes 66 tokens .*data.max_length is 64"):
        examples_of(config, [pair([noise(8, 8)])])
    with pytest.raises(UserError, match="it is 4000 x 10 pixels, but this model takes no side over 200 times"):
        examples_of(config, [pair([noise(4000, 10)])])


@pytest.mark.parametrize(
    ("family", "block"), [("qwen3_vl", "{open}{image}{close}"), ("gemma3", "\n\n{open}{image}{close}\n\n")]
)
def test_every_way_to_say_where_an_image_goes_gives_the_same_tokens(configure, family, block):
    block = block.format(open="<|vision_start|>", image="<|image_pad|>" * 9, close="<|vision_end|>")
    parts = [{"type": "text", "text": "a"}, {"type": "image"}, {"type": "text", "text": "b"}]
    spellings = "<image>", block, "<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>"
    rows = [pair([noise(24, 24)], question) for question in (parts, *(f"a{x}b" for x in spellings))]
    examples = examples_of(configure(family), rows)
    tokenizer = Job(configure(family), jax.devices()).pretrained.tokenizer
    assert {tokenizer.decode(example.prompt) for example in examples} == {f"<turn>user\na{block}b</s><turn>assistant\n"}


def test_gemma_3s_image_token_in_an_answer_is_refused_before_any_batch(configure):
    with pytest.raises(UserError, match=r"row 0: it holds <\|image_pad\|> outside an image's block"):
        examples_of(configure("gemma3"), [pair([noise(24, 24)], rejected="a <|image_pad|>")])


def test_what_is_said_of_an_image_and_not_read_is_reported(configure, caplog):
    image, question = {"type": "image"}, {"type": "text", "text": "<image>what?"}
    rows = [pair([noise(24, 24)], x) for x in ([image, question], [image | {"max_pixels": 256}], "<image>what?")]
    rows += [pair([], "<image>what?"), pair([noise(24, 24)], "<|vision_start|><image><|vision_end|>what?")]
    examples_of(configure("qwen3_vl"), rows)
    words, key = sorted(line for line in caplog.messages if " of 5 records" in line)[::-1]
    assert words.endswith("<image> in the text, which the model reads as words (row 0, 3).")
    assert key.endswith("has the key 'max_pixels', which nothing reads (row 1).")


def test_a_processor_under_qwens_first_name_for_it_is_read_and_exported_under_todays(configure, tmp_path):
    config, rows = configure("qwen2_5_vl", "data.processor_kwargs.max_pixels=256"), [pair([noise(99, 99)])]
    path = tmp_path / "qwen2_5_vl" / "preprocessor_config.json"
    path.write_text(path.read_text().replace("Qwen2VLImageProcessor", "Qwen2_5_VLImageProcessor"))
    assert examples_of(config, rows)[0].tiles == 256 // 8**2
    (export := tmp_path / "export").mkdir()
    Job(config, jax.devices()).pretrained.save_description(epath.Path(export), "float32")
    assert transformers.AutoImageProcessor.from_pretrained(export, backend="pil").size["longest_edge"] == 256


@pytest.mark.parametrize(
    ("family", "override", "message"),
    [
        ("gemma3", "data.processor_kwargs.do_pan_and_scan=true", "do_pan_and_scan"),
        ("qwen3_vl", "data.processor_kwargs.merge_size=1", "merge_size=1"),
        ("qwen3_vl", "data.processor_kwargs.max_pixels=0", "max_pixels=0 .* needs a positive number"),
        ("qwen3_vl", "data.processor_kwargs.min_pixels=4*28*28", r"min_pixels='4\*28\*28' .* needs a positive number"),
        ("qwen3_vl", "data.processor_kwargs.size={shortest_edge: 64, longest_edge: 640}", "max_pixels"),
        ("qwen3_vl", "model.vision=false", "always has its tower"),
    ],
)
def test_a_setting_that_would_be_misread_is_refused(configure, family, override, message):
    with pytest.raises(UserError, match=message):
        examples_of(configure(family, override), [pair([noise(24, 24)])])


def test_max_pixels_bounds_qwens_images(configure):
    (example,) = examples_of(configure("qwen3_vl", "data.processor_kwargs.max_pixels=256"), [pair([noise(99, 99)])])
    assert example.tiles == 256 // 8**2
