"""Qwen's and Gemma's vision-language models, against random ones that transformers builds and saves."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from etils import epath
from PIL import Image

import jaxrl
from jaxrl.collate.rows import decoder_rows
from jaxrl.hub.card import Card
from jaxrl.hub.export import write_adapter, write_model
from jaxrl.hub.weights.loading import tensors_of
from jaxrl.inference.completions import Sampling
from jaxrl.inference.engine.scheduler import Hooks
from jaxrl.inference.generation import complete
from jaxrl.inference.loaded import unpack
from jaxrl.inference.prompts import encode_prompts
from jaxrl.models.base import merge
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job
from tests import tiny, tiny_vision
from tests.tiny_vision import NEWER_FAMILIES, noise, pair

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def pictures():
    """The photographs in the folder that `JAXRL_PHOTOS` names, each cut to another shape, or else noise."""
    sizes = [(120, 84), (27, 180), (40, 40)]
    if not (folder := os.environ.get("JAXRL_PHOTOS")):
        return [noise(*size) for size in sizes]
    photos = (Image.open(path).convert("RGB") for path in sorted(Path(folder).iterdir()))
    return [photo.crop((99, 99, 99 + x, 99 + y)) for photo, (x, y) in zip(photos, sizes, strict=False)]


def load_theirs(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    # Their processors for video need torchvision, and with that installed images would be scaled otherwise.
    settings = json.loads((folder / "processor_config.json").read_text())
    kind, tokenizer = (
        getattr(transformers, settings.pop("processor_class")),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    parts = dict.fromkeys(kind.get_attributes(), SimpleNamespace(model_input_names=[])) | {"tokenizer": tokenizer}
    parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "check_argument_for_proper_class", lambda *_: None)
        return model, kind(**parts, **settings, chat_template=tokenizer.chat_template)


@pytest.fixture(scope="module", params=NEWER_FAMILIES)
def folder(request, tmp_path_factory):
    folder = tiny_vision.write_newer_description(tmp_path_factory.mktemp(request.param), request.param)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    for name, weight in model.state_dict().items():
        mean = 0.7 * any(x in name for x in ("norm", "scal", "ln_q")) + name.endswith("_max") - name.endswith("_min")
        weight.normal_(mean, 0.2)
    model.save_pretrained(folder)
    return folder


def job_of(folder, *overrides):
    settings = {"model": {"name": str(folder), "vision": True}, "objective": {"name": "dpo"}, "mesh": {"fsdp": 1}}
    return Job(load_config(settings, ["data.max_length=512", "data.row_length=768", *overrides]), jax.devices())


def their_inputs(processor, row, *answer):
    parts = [{"type": "image"}] * len(row["images"]) + [{"type": "text", "text": row["prompt"][0]["content"]}]
    turns = [tiny.user(parts), *(tiny.assistant([{"type": "text", "text": turn["content"]}]) for turn in answer)]
    text = processor.apply_chat_template(turns, add_generation_prompt=not answer)
    return processor(text=[text], images=[row["images"]] if row["images"] else None, return_tensors="pt")


def test_packed_pairs_have_the_logits_and_gradients_of_each_answer_alone(folder):
    first, second, third = pictures()
    rows = [pair([first, second], "and?"), pair([], "none?"), pair([third], "this?", "a", "bcdefg")]
    job, (theirs, processor) = job_of(folder), load_theirs(folder)
    dataset, model = job.read("train", train_data=rows)["train"], job.model
    ((packed, _),) = job.objective.collate(dataset.examples[:], job.microbatch_shape(dataset)).microbatches
    assert len(packed.tokens) == 1
    direction = np.random.RandomState(0).normal(size=(packed.tokens.size, 288)).astype("float32") * packed.trained.T

    def along_direction(params, packed):
        x = decoder_rows(packed)
        hidden, _ = model.forward(params, x.input_ids, x.positions, x.until, x.image_inputs, x.copies)
        logits = model.logits(params, hidden)[0]
        return (logits * direction).sum(), logits

    params = job.load_starting_weights(model.abstract_params(job.mesh))
    grads, logits = jax.device_get(model.jit(jax.grad(along_direction, has_aux=True), job.mesh)(params, packed))

    for number, row in enumerate(rows):
        for side, name in enumerate(["chosen", "rejected"]):
            inputs, own = their_inputs(processor, row, *row[name]), packed.example[0] == number
            slots = own & (packed.answer[0] == side)
            assert packed.tokens[0, slots | own & (packed.answer[0] < 0)].tolist() == inputs["input_ids"][0].tolist()
            expected = theirs(**inputs).logits[0, -slots.sum() - 1 : -1]
            expected.backward(torch.tensor(direction[slots]))
            print(f"The logits differ by {np.abs(logits[slots] - expected.detach().numpy()).max():.1e}.")
            np.testing.assert_allclose(logits[slots], expected.detach(), atol=2e-4)

    wanted = {name: weight.grad.numpy() for name, weight in theirs.named_parameters()}
    ours = {name: x.leaf if x.layer is None else x.leaf[x.layer] for name, x in tensors_of(model, grads).items()}
    assert not any(ours.pop(name).any() for name in ours.keys() & dict(theirs.named_buffers()))
    assert ours.keys() == wanted.keys()
    scale = np.median([np.linalg.norm(grad) for grad in wanted.values()])
    for name, grad in wanted.items():
        assert np.linalg.norm(ours[name] - grad) < 2e-3 * np.linalg.norm(grad) + 1e-5 * scale, name


def test_greedy_output_after_no_image_one_and_two(folder):
    first, second, third = pictures()
    rows, (theirs, processor) = [pair([first, second]), pair([]), pair([third])], load_theirs(folder)
    handle, params = unpack(jaxrl.load_model(folder, mesh={"fsdp": 1}, vision=True), None)
    options = {"images": [x["images"] for x in rows], "raw": False, "chat_template_kwargs": None, "new_tokens": 12}
    prompts = encode_prompts(handle.pretrained, handle.model, [x["prompt"] for x in rows], **options)
    drawn = complete(handle, handle.model, params, prompts, Sampling(12, 0.0), jax.random.key(0), 1, Hooks())
    greedy = {"max_new_tokens": 12, "eos_token_id": tiny.EOS, "suppress_tokens": list(handle.model.never_sampled)}
    for row, (tokens,), (length,) in zip(rows, drawn.tokens, drawn.lengths, strict=True):
        inputs = their_inputs(processor, row)
        assert (
            tokens[:length].tolist() == theirs.generate(**inputs, **greedy)[0, inputs["input_ids"].shape[1] :].tolist()
        )


def test_import_then_export_returns_the_same_bits_and_the_processor(folder, tmp_path):
    job = job_of(folder)
    params = job.load_starting_weights(job.model.abstract_params(job.mesh))
    write_model(epath.Path(tmp_path), job.pretrained, job.model, params, start=job.pretrained)
    before, after = (
        {job.model.naming.current(k): (x.shape, x.tobytes()) for k, x in tiny.read_weights(f).items()}
        for f in (folder, tmp_path)
    )
    assert before == after
    row = pair(pictures()[:1])
    np.testing.assert_equal(
        *({k: x.numpy() for k, x in their_inputs(load_theirs(f)[1], row).items()} for f in (folder, tmp_path))
    )


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize("lora", ["{rank: 2}", "{rank: 2, target_modules: [q_proj]}"])
def test_peft_computes_our_adapter_as_we_merge_it(folder, tmp_path, lora):
    job, rng = job_of(folder, f"model.lora={lora}"), np.random.RandomState(0)
    model, (theirs, processor) = job.model, load_theirs(folder)
    factors = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.1, x.shape)), model.split(model.shapes)[0])
    write_adapter(epath.Path(tmp_path / "a"), job.pretrained, model, factors, str(folder), None, card=Card(None, None))
    write_model(epath.Path(tmp_path / "merged"), job.pretrained, model, factors, start=job.pretrained)
    inputs = their_inputs(processor, pair(pictures()[:1]))
    with torch.no_grad():
        before = theirs(**inputs).logits
        expected = peft.PeftModel.from_pretrained(theirs, tmp_path / "a")(**inputs).logits
        assert (expected - before).abs().max() > 0.01
        np.testing.assert_allclose(load_theirs(tmp_path / "merged")[0](**inputs).logits, expected, atol=3e-4)
    read_back = job_of(tmp_path / "a")
    assert jax.tree.structure(read_back.model.shapes) == jax.tree.structure(merge(factors, model.shapes))
