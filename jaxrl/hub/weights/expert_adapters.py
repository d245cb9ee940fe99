"""LoRA's factors for experts, as PEFT's `ParamWrapper` lays them out.

We hold `A` as `[experts, rank, inputs]` and `B` as `[experts, outputs, rank]`, under the name of the weight. PEFT holds
`[experts * rank, inputs]` and `[outputs, rank * experts]`, under the name of the experts' module. It wraps that module
once for each adapted weight, so only the depth of a name tells which weight a factor belongs to.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from jaxrl.hub.weights.tensor_format import Readable, StoredTensor

WEIGHTS = ("down_proj", "gate_up_proj")
"""From the outermost wrapper inwards."""
_INNER = ".base_layer"
_OURS = rf"(.*\.experts)\.({'|'.join(WEIGHTS)})\.(lora_[AB]\.weight)"
_PEFTS = rf"(.*\.experts)({re.escape(_INNER)})?\.(lora_[AB]\.weight)"


@dataclass(frozen=True)
class _Factor(Readable):
    """A factor in our layout."""

    stored: StoredTensor
    is_a: bool

    def read_rows(self, rows: range) -> np.ndarray:
        if self.is_a:
            rank = self.shape[1]
            return self.stored.read_rows(range(rows.start * rank, rows.stop * rank)).reshape(-1, *self.shape[1:])
        experts, outputs, rank = self.shape
        return self.stored.read_whole().reshape(outputs, rank, experts).transpose(2, 0, 1)[rows.start : rows.stop]


def is_of_experts(name: str) -> bool:
    """Whether this is our name for a factor of experts."""
    return re.fullmatch(_OURS, name) is not None


def from_peft(stored: Mapping[str, StoredTensor], target_parameters: Collection[str], rank: int) -> dict[str, Readable]:
    """An adapter's tensors in our layout. One that fits no target keeps its name, and is refused by that."""
    tensors: dict[str, Readable] = dict(stored)
    for name, tensor in stored.items():
        if not (found := re.fullmatch(_PEFTS, name)) or len(tensor.shape) != 2:
            continue
        module, inner, factor = found.groups()
        ends = tuple(f".{target}" for target in target_parameters)
        adapted = [weight for weight in WEIGHTS if f".{module}.{weight}".endswith(ends)]
        depth, is_a = int(bool(inner)), "lora_A" in factor
        experts, rest = divmod(tensor.shape[0 if is_a else 1], rank)
        if depth < len(adapted) and not rest:
            shape = (experts, rank, tensor.shape[1]) if is_a else (experts, tensor.shape[0], rank)
            tensors[f"{module}.{adapted[depth]}.{factor}"] = _Factor(shape, tensor.kind, tensor, is_a)
            del tensors[name]
    return tensors


def peft_name(name: str, all_names: Collection[str]) -> str:
    """PEFT's name for any tensor of an adapter."""
    if not (found := re.fullmatch(_OURS, name)):
        return name
    module, own, factor = found.groups()
    adapted = [weight for weight in WEIGHTS if f"{module}.{weight}.{factor}" in all_names]
    return f"{module}{_INNER * adapted.index(own)}.{factor}"


def peft_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not is_of_experts(name):
        return shape
    experts, rows, columns = shape
    return (experts * rows, columns) if ".lora_A." in name else (rows, columns * experts)


def peft_values(name: str, values: np.ndarray) -> np.ndarray:
    ordered = values.transpose(1, 2, 0) if is_of_experts(name) and ".lora_B." in name else values
    return ordered.reshape(peft_shape(name, values.shape))
