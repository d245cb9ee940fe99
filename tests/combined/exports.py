"""What transformers and PEFT compute from a run's exports, beside what jaxrl does."""

import jax
import numpy as np
import peft
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

import jaxrl
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job
from tests import tiny_vision, tiny_xlnet
from tests.combined.draws import DECODERS, SEQ2SEQ
from tests.combined.inputs import START
from tests.models.loading import TOKENS
from tests.parity.vision import test_towers

ONE_DEVICE = {"fsdp": 1}


def assert_peers_agree(draw, run):
    export = run / "model"
    model_type = transformers.AutoConfig.from_pretrained(export).model_type
    if draw.name == "reward" and model_type not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        assert "transformers has no sequence classifier" in (export / "README.md").read_text()
        return
    # Only the eager attention applies a soft cap.
    auto_class, options = _auto_class(draw), {"attn_implementation": "eager", "dtype": torch.float32}
    model, report = auto_class.from_pretrained(export, output_loading_info=True, **options)
    assert not any(report.values()), report
    peers = {"transformers": model}
    if "lora" in draw.model:
        base = auto_class.from_pretrained(START, config=model.config, **options)
        peers["PEFT"] = peft.PeftModel.from_pretrained(base, run / "adapter")

    ours, inputs = (_on_xlnet if draw.family == "xlnet" else _on_image if draw.sees_images else _on_text)(draw, export)
    # In a random delta net, changing the weights' last bits moves transformers' own logits by up to 1.7e-3.
    atol = 2e-3 if draw.family.startswith("qwen3_5") else 3e-4
    for name, peer in peers.items():
        with torch.no_grad():
            theirs = peer.eval()(**inputs).logits
        np.testing.assert_allclose(ours[:, -1] if draw.name == "reward" else ours, theirs, atol=atol, err_msg=name)


def _auto_class(draw):
    if draw.name == "reward":
        return transformers.AutoModelForSequenceClassification
    if draw.family in SEQ2SEQ:
        return transformers.AutoModelForSeq2SeqLM
    if draw.family in (*DECODERS, "xlnet"):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


# Each of these gives jaxrl's logits, and the same inputs as transformers takes them.


def _on_text(draw, export):
    model, ids = jaxrl.load_model(export, mesh=ONE_DEVICE), np.array([TOKENS])
    inputs = {"input_ids": ids}
    if draw.family in SEQ2SEQ:
        inputs = {"input_ids": ids % 8 + 4, "decoder_input_ids": ids[:, :9] % 7 + 4}
    return np.asarray(model.apply(model.params, **inputs)), jax.tree.map(torch.tensor, inputs)


def _on_image(draw, export):
    row = tiny_vision.mixed_pairs()[0]
    settings = {"model": {"name": export, "vision": True}, "data": {"max_length": 256}, "mesh": ONE_DEVICE}
    job = Job(load_config(settings, [f"objective.name={'reward' if draw.name == 'reward' else 'dpo'}"]), jax.devices())
    example = job.read("train", train_data=[row])["train"].examples[0]
    ids, length = example.prompt[None], len(example.prompt)

    def logits(params, images):
        hidden, _ = job.model.forward(params, ids, np.arange(length)[None], np.full_like(ids, length), images)
        return job.model.logits(params, hidden)

    params = job.load_starting_weights(job.model.abstract_params(job.mesh))
    ours = job.model.jit(logits, job.mesh)(params, job.images.image_inputs([[example]], ids, example.tiles))
    if draw.family in tiny_vision.NEWER_FAMILIES:
        _, processor = test_towers.load_theirs(export.parents[1] / START if draw.name == "reward" else export)
    else:
        processor = transformers.AutoProcessor.from_pretrained(export)
    return np.asarray(ours), test_towers.their_inputs(processor, row)


def _on_xlnet(draw, export):
    (model, params), given = tiny_xlnet.load(export), tiny_xlnet.inputs(bi_data=False, remembered=0)
    ours, _ = jax.jit(lambda params: model.predict(params, *given, reuse_len=tiny_xlnet.REUSE))(params)
    inputs = {name: given.batch[name] for name in ("input_ids", "perm_mask", "target_mapping")}
    # The last row has slots without a target.
    inputs = {name: torch.tensor(x[:-1]) for name, x in (inputs | {"token_type_ids": given.segment_ids}).items()}
    return np.asarray(ours[:-1]), inputs
