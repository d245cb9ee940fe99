"""Variations of the tiny model, which the parity tests also run in transformers."""

import jax

from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.loading import load_weights
from tests.recorded.scores import SCORES

TOKENS = [(7 * index * index + 1) % 263 for index in range(24)]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIATIONS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True, "rope_theta": 10.0, "rms_norm_eps": 0.01},
    "biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "hidden_act": "gelu_pytorch_tanh"},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}, "num_key_value_heads": 4},
    "llama3": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
}
# The log-probability of TOKENS in transformers.
RECORDED = SCORES["llama_variations"]


def load(folder, mesh=None, **options):
    pretrained, mesh = Pretrained(ModelConfig(name=folder)), make_mesh(mesh or MeshConfig(fsdp=1), jax.devices())
    model = pretrained.model_class(pretrained.spec, **options)
    return model, load_weights(pretrained, model, model.abstract_params(mesh)), mesh
