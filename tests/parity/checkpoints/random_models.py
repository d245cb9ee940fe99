"""Random models that transformers builds and saves."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

from tests import tiny
from tests.models.loading import TOKENS, load

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def _class_of(folder):
    has_tower = "vision_config" in json.loads((folder / "config.json").read_text())
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def load_theirs(folder, **options):
    # Only the eager attention applies a soft cap.
    model, report = _class_of(folder).from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not any(report.values())
    return model.requires_grad_(False)


def build(folder, settings, base=tiny.SETTINGS, **saving):
    (tiny.write_tokenizer(folder) / "config.json").write_text(json.dumps(base | settings))
    model = _class_of(folder).from_config(transformers.AutoConfig.from_pretrained(folder))
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=0.7 * ("norm" in name or "scale" in name), std=0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    model.save_pretrained(folder, **saving)
    return folder, load_theirs(folder)


def their_logits(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([TOKENS])).logits.numpy()


def our_logits(model, params, mesh):
    def logits(params, ids):
        hidden, _ = model.forward(params, ids, jnp.arange(ids.size)[None], jnp.full_like(ids, ids.size))
        return model.logits(params, hidden)

    return np.asarray(model.jit(logits, mesh)(params, np.array([TOKENS])))


def assert_same_logits(folder, theirs):
    error = np.abs(our_logits(*load(folder)) - their_logits(theirs))
    print(f"The logits differ by {error.max():.1e}.")
    assert error.max() < 1e-4
