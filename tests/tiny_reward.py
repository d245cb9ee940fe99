"""Tiny reward models, and their scores of one text at a time, with no packing and no shared prompt."""

import json

import jax
import numpy as np
import safetensors.numpy

import jaxrl
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.inference.reward_model import RewardModel, Scorer, open_reward_model
from tests import tiny

ONE_LABEL = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
OTHER_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"


def write_model(folder, seed=1, pad="</s>", template=tiny.TEMPLATE, **changes):
    """A classifier as transformers saves one. By default its pad token is EOS."""
    weights = tiny.read_weights(tiny.write_model(folder, seed))
    weights["score.weight"] = weights.pop("lm_head.weight")[:1]
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    settings = tiny.SETTINGS | ONE_LABEL | {"pad_token_id": tiny.VOCABULARY.get(pad)} | changes
    (folder / "config.json").write_text(json.dumps(settings))
    return tiny.write_tokenizer(folder, template=template, pad=pad)


def scorer_of(folder, mesh, width, has_images=False):
    files = open_reward_model(str(folder), "key", has_images=has_images)
    model = RewardModel(files, files.model("cpu"), width, has_images=has_images, max_length=width)
    return Scorer(model, make_mesh(MeshConfig(**mesh), jax.devices()), width)


def scores_of(folder, contents, width=128):
    """Of texts or conversations, at the last token that is not the pad token of `config.json`."""
    model = jaxrl.load_model(folder, mesh={"fsdp": 1})
    pad, tokenizer = json.loads((folder / "config.json").read_text())["pad_token_id"], model.tokenizer
    rows = [
        tokenizer(x + "</s>")["input_ids"] if isinstance(x, str) else tokenizer.apply_chat_template(x)["input_ids"]
        for x in contents
    ]
    ids = np.array([row + [pad] * (width - len(row)) for row in rows])
    last = (np.arange(width) * (ids != pad)).argmax(1)
    return np.asarray(model.apply(model.params, ids))[np.arange(len(ids)), last, 0]
