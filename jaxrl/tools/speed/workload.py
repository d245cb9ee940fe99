"""What is timed on a machine: the model's shape, the mesh, and each device's share of the work."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax

from jaxrl.devices.hosts import from_every_host
from jaxrl.devices.mesh import group_by_slice
from jaxrl.devices.slices import chip_of
from jaxrl.training.config import Config
from jaxrl.training.config_file import load_config

EXAMPLES_IN_A_ROW = 2
MICROBATCHES = 2

# DPO holds a weight, its two moments and its gradient in float32, and the reference in bfloat16.
_STATE_BYTES_PER_PARAMETER = 18
# The rest is for temporaries. By the TPU compiler, 8B on v5e-16 takes 53% for its state, and 26% for longer rows.
_STATE_SHARE = 0.55
_LARGEST_FSDP = 256
_HEAD_DIM = 128


@dataclass(frozen=True)
class Workload:
    """A Llama, and the work of one device. More devices do more work, so a pod takes about as long as one host."""

    width: int
    mlp_width: int
    layers: int
    kv_heads: int
    vocabulary: int = 128_256
    tied: bool = True
    row_length: int = 4096
    prompts: int = 4
    completions: int = 8
    """For each prompt."""
    new_tokens: int = 256
    """A prompt has as many."""

    @property
    def heads(self) -> int:
        return self.width // _HEAD_DIM

    @property
    def parameters(self) -> int:
        """Those of the matrices."""
        layer = 2 * (self.heads + self.kv_heads) * _HEAD_DIM + 3 * self.mlp_width
        tables = 1 if self.tied else 2
        return self.width * (self.layers * layer + tables * self.vocabulary)

    def config(self, objective: str, folder: Path, devices: Sequence[jax.Device]) -> Config:
        """A run of full rows on `devices`, from random weights. The model's `config.json` is written to `folder`."""
        settings = {
            "model_type": "llama",
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": self.row_length,
        }
        (folder / "config.json").write_text(json.dumps(settings))
        return load_config(
            {
                "model": {"name": str(folder), "from_scratch": True},
                "objective": {"name": objective},
                "data": {"max_length": self.row_length // EXAMPLES_IN_A_ROW, "row_length": self.row_length},
                "train": {"batch_size": len(devices) * MICROBATCHES * EXAMPLES_IN_A_ROW},
                "mesh": {"data": -1, "fsdp": _fsdp_size(devices)},
            }
        )


# Largest first. The first two have the shapes of Llama 3.1 8B and Llama 3.2 3B.
FOR_ACCELERATORS = (
    Workload(4096, 14336, layers=32, kv_heads=8, tied=False),
    Workload(3072, 8192, layers=28, kv_heads=8),
    Workload(2048, 8192, layers=16, kv_heads=4),
    Workload(1024, 4096, layers=16, kv_heads=2),
    Workload(512, 2048, layers=8, kv_heads=2, vocabulary=32_768),
)
FOR_CPU = Workload(512, 1536, layers=4, kv_heads=2, vocabulary=8192, row_length=512, prompts=1, new_tokens=64)


def choose_workload(devices: Sequence[jax.Device]) -> Workload:
    """The largest whose DPO step fits with room to spare."""
    if devices[0].platform == "cpu":
        return FOR_CPU
    room = _STATE_SHARE * _memory_of_a_device(devices) * _fsdp_size(devices)
    for workload in FOR_ACCELERATORS:
        if workload.parameters * _STATE_BYTES_PER_PARAMETER <= room:
            return workload
    return FOR_ACCELERATORS[-1]


def _fsdp_size(devices: Sequence[jax.Device]) -> int:
    """The most chips of one slice that divide the widths."""
    return math.gcd(len(group_by_slice(devices)[0]), _LARGEST_FSDP)


def _memory_of_a_device(devices: Sequence[jax.Device]) -> int:
    if chip := chip_of(devices[0].device_kind):
        return chip.usable_hbm_bytes
    return min(from_every_host(lambda: (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)))
