"""A tiny model of each family, with its settings spelt as the hub's files spell them.

Windows are shorter than the tests' sequences, and caps low enough to bend the scores.
"""

import json

import numpy as np
import safetensors.numpy

from jaxrl.hub.weights.loading import tensors_of
from jaxrl.models.decoder.families import read_spec
from jaxrl.models.decoder.model import LanguageModel
from tests import tiny
from tests.models.loading import LLAMA3
from tests.recorded.scores import SCORES

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 6, "sliding_window": 5, "tie_word_embeddings": True}
FAMILIES = {
    "llama": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "mistral": {"sliding_window": 5, "head_dim": 12},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 16, "rope_scaling": YARN, "use_sliding_window": False, "sliding_window": 5},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA
    | {
        "num_hidden_layers": 3,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 20.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.7, "logits_scaling": 1.5}
_QWEN3_5 = {
    "num_hidden_layers": 6,
    "full_attention_interval": 3,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "vocab_size_per_layer_input": 264}
_TWO_TYPES = ["sliding_attention", "full_attention"]
# Each has its unusual settings on. The name of a second variation follows a slash.
NEWER_FAMILIES = {
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5, "pad_token_id": None},
    "olmo2": {"attention_bias": True, "pad_token_id": None},
    "olmo3": {"layer_types": _TWO_TYPES, "sliding_window": 5, "rope_scaling": YARN, "pad_token_id": None},
    "granite": _GRANITE | {"mlp_bias": True, "tie_word_embeddings": True},
    "phi3": {
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 256,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]},
        "sliding_window": 7,
        "pad_token_id": None,
    },
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": YARN
        | {"factor": 64.0, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3, "rope_theta": 500.0},
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "granitemoe": _GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 12},
    "qwen3_moe": {
        "num_hidden_layers": 5,
        "decoder_sparse_step": 2,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 12,
        "norm_topk_prob": False,
        "head_dim": 16,
    },
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5
    | {
        "num_hidden_layers": 3,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 12,
        "shared_expert_intermediate_size": 20,
    },
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 6,
        "layer_types": _TWO_TYPES * 3,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 4,
        "final_logit_softcapping": 3.0,
        "tie_word_embeddings": True,
    },
    "gemma4_text/experts": _GEMMA4
    | {
        "layer_types": _TWO_TYPES,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 12,
    },
    "gpt_oss": {
        "head_dim": 8,
        "sliding_window": 5,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,
        "swiglu_limit": 1.0,
        "rope_scaling": YARN | {"truncate": False},
    },
}
# The log-probability of `loading.TOKENS` in transformers.
RECORDED = SCORES["decoder_families"]


def settings_of(family, **changes):
    own = {"model_type": family.partition("/")[0], "architectures": None} | (FAMILIES | NEWER_FAMILIES)[family]
    return tiny.SETTINGS | own | changes


def write_random(folder, family, **changes):
    """A model whose tensors have the names and shapes that we expect, so only invariants can be tested on it."""
    settings = settings_of(family, **changes)
    (tiny.write_tokenizer(folder) / "config.json").write_text(json.dumps(settings))
    return write_random_weights(folder, LanguageModel(read_spec(settings)))


def write_random_weights(folder, model):
    weights, rng = {}, np.random.RandomState(0)
    for name, tensor in tensors_of(model, model.shapes).items():
        mean = 0.7 * ("norm" in name or "scal" in name) + name.endswith("_max") - name.endswith("_min")
        weight = np.asarray(rng.normal(mean, 0.2, tensor.shape), np.float32)
        weights |= model.naming.exported_tensors(name, weight)
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_family(folder, model_type, **changes):
    changes = {"model_type": model_type, "architectures": None} | FAMILIES[model_type] | changes
    settings, rng = tiny.SETTINGS | changes, np.random.RandomState(1)
    weights = tiny.read_weights(tiny.write_model(folder, **changes))
    for layer in (f"model.layers.{n}" for n in range(settings["num_hidden_layers"])):
        shapes = {}
        if model_type == "qwen2":
            shapes |= {f"self_attn.{x}_proj.bias": len(weights[f"{layer}.self_attn.{x}_proj.weight"]) for x in "qkv"}
        if model_type in ("qwen3", "gemma3_text"):
            shapes |= {f"self_attn.{x}_norm.weight": settings["head_dim"] for x in "qk"}
        if model_type.startswith("gemma"):
            shapes |= {f"{x}_feedforward_layernorm.weight": settings["hidden_size"] for x in ("pre", "post")}
        weights |= {f"{layer}.{name}": np.float32(rng.normal(0.5, 0.3, size)) for name, size in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
