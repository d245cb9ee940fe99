"""A tiny model of each family, with its settings spelt as the hub's files spell them.

Windows are shorter than the tests' sequences, and caps low enough to bend the scores.
"""

import numpy as np
import safetensors.numpy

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
# The log-probability of `loading.TOKENS` in transformers.
RECORDED = SCORES["decoder_families"]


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
