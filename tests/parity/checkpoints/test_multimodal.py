"""Checkpoints with towers that we never load: their decoders agree with transformers, and exports are whole."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxrl
from tests import tiny
from tests.models.families import settings_of
from tests.parity.checkpoints.random_models import assert_same_logits, build, load_theirs, their_logits

pytestmark = pytest.mark.parity

_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4}
_QWEN = {
    "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32},
    "image_token_id": 263,
}
_MTP = ["mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight", "mtp.layers.1.mlp.experts.down_proj"]
_SHARED = [f"model.language_model.layers.2.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]
_GEMMA_LAYERS = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 1}
# The settings, and the tensors of published checkpoints that transformers leaves out.
WRAPPERS = {
    "qwen3_5": (
        _QWEN | {"text_config": settings_of("qwen3_5_text", num_hidden_layers=3), "tie_word_embeddings": True},
        _MTP,
    ),
    "qwen3_5_moe": (_QWEN | {"text_config": settings_of("qwen3_5_moe_text")}, _MTP),
    "gemma4": (
        {
            "text_config": settings_of("gemma4_text", **_GEMMA_LAYERS),
            "vision_config": _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 4},
            "audio_config": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8},
            "image_token_id": 263,
        },
        _SHARED,
    ),
    "gemma4_unified": (
        {
            "text_config": tiny.SETTINGS
            | {"model_type": "gemma4_unified_text", "architectures": None, "head_dim": 8, "global_head_dim": 16}
            | {"sliding_window": 5, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
            "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
            "audio_config": {"audio_embed_dim": 8},
            "image_token_id": 263,
        },
        [],
    ),
    "mistral3": (
        {
            "text_config": settings_of("ministral3"),
            "vision_config": _TOWER | {"model_type": "pixtral"},
            "image_token_index": 263,
            "tie_word_embeddings": False,
        },
        [],
    ),
}


@pytest.fixture(scope="module", params=WRAPPERS)
def wrapper(request, tmp_path_factory):
    settings, carried = WRAPPERS[request.param]
    settings = settings | {"model_type": request.param, "text_config": settings["text_config"] | {"pad_token_id": 0}}
    # Qwen publishes these experts fused.
    saving = {"save_original_format": request.param != "qwen3_5_moe"}
    folder, _ = build(tmp_path_factory.mktemp("wrapper"), settings, base={}, **saving)
    weights = tiny.read_weights(folder) | {name: np.float32(np.random.rand(2, 4, 3)) for name in carried}
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "processor_config.json").write_text('{"image_processor": {"patch_size": 4}}')
    return folder


def test_logits(wrapper):
    assert_same_logits(wrapper, load_theirs(wrapper))


def test_an_export_has_every_tensor_and_the_processor(wrapper, tmp_path):
    jaxrl.save_model(jaxrl.load_model(wrapper, mesh={"fsdp": 1}), tmp_path)
    np.testing.assert_equal(tiny.read_weights(tmp_path), tiny.read_weights(wrapper))
    np.testing.assert_array_equal(their_logits(load_theirs(tmp_path)), their_logits(load_theirs(wrapper)))
    assert json.loads((tmp_path / "processor_config.json").read_text()) == {"image_processor": {"patch_size": 4}}


def test_the_decoder_that_transformers_saves_from_a_qwen_with_a_tower_loads(tmp_path):
    from transformers import AutoModelForCausalLM

    whole, _ = build(tmp_path / "whole", WRAPPERS["qwen3_5_moe"][0] | {"model_type": "qwen3_5_moe"}, base={})
    AutoModelForCausalLM.from_pretrained(whole).save_pretrained(tiny.write_tokenizer(tmp_path / "text"))
    both = [jaxrl.load_model(folder, mesh={"fsdp": 1}).params for folder in (whole, tmp_path / "text")]
    jax.tree.map(np.testing.assert_array_equal, *both)


@pytest.mark.parametrize("tied", [False, True])
def test_mistral_3_as_published_says_only_in_its_text_config_whether_it_is_tied(tmp_path, tied):
    settings = WRAPPERS["mistral3"][0] | {"model_type": "mistral3", "tie_word_embeddings": tied}
    build(tmp_path, settings | {"text_config": settings_of("ministral3", tie_word_embeddings=tied)}, base={})
    saved = json.loads((tmp_path / "config.json").read_text())
    del saved["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(saved))
    assert_same_logits(tmp_path, load_theirs(tmp_path))
