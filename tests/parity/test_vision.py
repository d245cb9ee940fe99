"""Vision-language models against transformers and TRL."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jaxrl
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job
from tests import tiny, tiny_vision
from tests.objectives.gradients import first_batch

pytestmark = pytest.mark.parity

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZES = [(40, 28), (9, 60), (16, 16), (70, 11), (33, 47)]


def job_of(name, *overrides):
    settings = {"model": {"name": str(name)}, "objective": {"name": "dpo"}, "mesh": {"fsdp": 1}}
    return Job(load_config(settings, ["data.max_length=4096", *overrides]), jax.devices())


def our_logits(job, params, row):
    """The ids of a pair's prompt, and the logits after each."""
    example = job.read("train", train_data=[row])["train"].examples[0]
    ids, length = example.prompt[None], len(example.prompt)
    image_inputs = job.images.image_inputs([[example]], ids, example.tiles)

    def logits(params, ids, image_inputs):
        hidden, _ = job.model.forward(params, ids, np.arange(length)[None], np.full((1, length), length), image_inputs)
        return hidden[0] @ job.model.decoder(params).unembedding.T

    return ids[0].tolist(), np.asarray(job.model.jit(logits, job.mesh)(params, ids, image_inputs))


def their_logits(model, processor, row, **options):
    import torch

    parts = [{"type": "image"}] * len(row["images"]) + [{"type": "text", "text": row["prompt"][0]["content"]}]
    text = processor.apply_chat_template([tiny.user(parts)], add_generation_prompt=True)
    inputs = processor(text=[text], images=[row["images"]], return_tensors="pt", **options)
    with torch.no_grad():
        return inputs["input_ids"][0].tolist(), model(**inputs).logits[0].numpy()


def load_theirs(name):
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model, info = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    return model, AutoProcessor.from_pretrained(name)


def assert_same_logits(job, theirs, rows, tolerance, **options):
    params = job.load_starting_weights(job.model.abstract_params(job.mesh))
    for row in rows:
        (ids, logits), (their_ids, expected) = our_logits(job, params, row), their_logits(*theirs, row, **options)
        assert ids == their_ids
        print(f"{len(ids)} tokens: logits differ by {np.abs(logits - expected).max():.1e}")
        np.testing.assert_allclose(logits, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("family", "tower"), [("idefics3", None), ("llava", "clip"), ("llava", "siglip"), ("llava_next", "clip")]
)
def test_small_models_match_for_several_shapes_and_their_exports_load(tmp_path, family, tower):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    folder = tiny_vision.write_description(tmp_path / "model", family, tower=tower)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)

    rows = [tiny_vision.pair([tiny_vision.noise(*size) for size in sizes]) for sizes in (SIZES[:1], SIZES[1:])]
    assert_same_logits(job_of(folder), load_theirs(folder), rows, 1e-4)

    config = job_of(folder, f"output_dir={tmp_path}/run", "train.steps=1", "optimizer.learning_rate=0.01").config
    tuned = jaxrl.train(config, train_data=rows).model_dir
    assert_same_logits(job_of(tuned), load_theirs(tuned), rows[:1], 1e-4)


def photos():
    """Those in the folder that `JAXRL_PHOTOS` names, or else a drawn one."""
    if folder := os.environ.get("JAXRL_PHOTOS"):
        return [Image.open(path) for path in sorted(Path(folder).iterdir())]
    return [Image.effect_mandelbrot((459, 160), (-2, -0.6, 1, 0.6), 40).convert("RGB")]


@pytest.mark.parametrize("settings", [{"do_image_splitting": False}, {}], ids=["whole", "tiled"])
def test_smolvlm_logits_match(settings):
    if not settings and "JAXRL_PHOTOS" not in os.environ:
        pytest.skip("all tiles take minutes: set JAXRL_PHOTOS to a folder of photographs")
    job = job_of(SMOLVLM, f"data.processor_kwargs={json.dumps(settings)}")
    rows = [tiny_vision.pair([photo], "What is in this picture?") for photo in photos()]
    assert_same_logits(job, load_theirs(SMOLVLM), rows, 1e-3, **settings)


def test_the_first_dpo_step_of_smolvlm_matches_trl(tmp_path):
    import datasets
    import trl

    rows = [tiny_vision.pair([photos()[0]], "What is in this picture?", "A small pattern.", "I cannot tell at all.")]
    model, processor = load_theirs(SMOLVLM)
    processor.image_processor.do_image_splitting = False
    arguments = {"max_steps": 1, "per_device_train_batch_size": 1, "logging_steps": 1, "max_length": None}
    arguments |= {
        "bf16": False,
        "use_cpu": True,
        "report_to": [],
        "save_strategy": "no",
        "activation_checkpointing": False,
    }
    data = datasets.Dataset.from_list(rows)
    trainer = trl.DPOTrainer(
        model, args=trl.DPOConfig(tmp_path, **arguments), train_dataset=data, processing_class=processor
    )
    trainer.train()
    theirs = trainer.state.log_history[0]
    del trainer, model

    config = job_of(SMOLVLM, "data.processor_kwargs.do_image_splitting=false", "train.batch_size=1").config
    ours = first_batch(config, data, prepare=lambda params: params)
    norm = float(np.sqrt(sum(np.square(x, dtype=float).sum() for x in jax.tree.leaves(ours.grads))))
    print(
        {key: (ours.metrics[key], theirs[key]) for key in ("logps/chosen", "logps/rejected")}, norm, theirs["grad_norm"]
    )
    for key in ("logps/chosen", "logps/rejected"):
        assert ours.metrics[key] == pytest.approx(theirs[key], abs=2e-4)
    assert norm == pytest.approx(theirs["grad_norm"], rel=3e-4)
