"""Folders whose small files are missing, or hold what jaxrl does not implement."""

import json

import numpy as np
import pytest
import safetensors.numpy

from jaxrl import UserError
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.files import Files
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.processor import load_image_processor
from jaxrl.hub.tokenizer import load_tokenizer
from tests.models.families import settings_of


def files_in(folder, **contents):
    for name, settings in contents.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return Files(str(folder), "model.name")


@pytest.mark.parametrize("added", [{}, {"200": {"content": "<think>"}, "201": {"content": "</think>"}}])
@pytest.mark.parametrize("model_type", ["phi3", "gemma4_text", "gemma2", "qwen3", "t5", "mbart"])
def test_a_folder_without_a_vocabulary_is_told_so(tmp_path, model_type, added):
    files = files_in(tmp_path, config={"model_type": model_type}, tokenizer_config={"added_tokens_decoder": added})
    with pytest.raises(UserError, match=r"has no tokenizer\. Add its tokenizer\.json\.$"):
        load_tokenizer(files, None, has_processor=False)


def test_a_damaged_tokenizer_is_not_called_missing(tmp_path):
    with pytest.raises(UserError, match="cannot load the tokenizer"):
        load_tokenizer(files_in(tmp_path, config={"model_type": "phi3"}, tokenizer={}), None, has_processor=False)


def test_a_tokenizer_of_bytes_needs_no_vocabulary(tmp_path):
    files = files_in(tmp_path, config={"model_type": "t5"}, tokenizer_config={"tokenizer_class": "ByT5Tokenizer"})
    # ByT5 has three special tokens before the bytes.
    assert load_tokenizer(files, None, has_processor=False).encode("a") == [ord("a") + 3, 1]


@pytest.mark.parametrize(
    ("key", "message"),
    [("do_pan_and_scan", "jaxrl does not implement do_pan_and_scan"), ("do_resise", "Did you mean 'do_resize'")],
)
def test_a_setting_that_the_processor_leaves_unset_is_not_called_unknown(tmp_path, key, message):
    # As Gemma 3 is published.
    settings = {"image_processor_type": "Gemma3ImageProcessor", "do_pan_and_scan": None}
    files = files_in(tmp_path, config={"model_type": "gemma3"}, preprocessor_config=settings)
    with pytest.raises(UserError, match=message):
        load_image_processor(files, {key: True})


@pytest.mark.parametrize(
    ("family", "layer"), [("gemma4_text/experts", "router.proj"), ("qwen3_moe", "mlp.experts.0.up_proj")]
)
def test_an_adapter_of_a_layer_that_jaxrl_cannot_adapt_is_told_to_be_merged(tmp_path, family, layer):
    (adapter := tmp_path / "adapter").mkdir()
    files_in(tmp_path, config=settings_of(family))
    files_in(adapter, adapter_config={"peft_type": "LORA"})
    factor = {f"base_model.model.model.layers.1.{layer}.lora_A.weight": np.ones((8, 32), np.float32)}
    safetensors.numpy.save_file(factor, adapter / "adapter_model.safetensors")
    with pytest.raises(UserError, match=rf"adapts {layer}, .* merge it into that with PEFT"):
        Pretrained(ModelConfig(name=tmp_path, adapter=adapter)).model("cpu")
