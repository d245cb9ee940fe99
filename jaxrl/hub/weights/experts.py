"""Files that hold a tensor for each expert, where we hold one for all the experts of a layer."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxrl.errors import UserError
from jaxrl.hub.weights.tensor_format import FLOATS, Readable, read_together
from jaxrl.models.naming import Naming


@dataclass(frozen=True)
class FusedExperts(Readable):
    """`[experts, outputs, inputs]`, from each expert's matrices one below the other."""

    experts: tuple[tuple[Readable, ...], ...]

    def read_rows(self, rows: range) -> np.ndarray:
        matrices = [matrix for expert in rows for matrix in self.experts[expert]]
        arrays = read_together(part for matrix in matrices for part in matrix.parts)
        fused = np.empty((len(matrices), *matrices[0].shape), FLOATS[self.kind])
        for place, matrix in zip(fused, matrices, strict=True):
            place[...] = matrix.assemble(arrays)
        return fused.reshape(len(rows), *self.shape[1:])


def fuse_experts(tensors: Mapping[str, Readable], naming: Naming, place: str) -> dict[str, Readable]:
    """`tensors` with the experts of each layer fused. Those that an export only copies stay as they are."""
    counts: dict[str, int] = defaultdict(int)
    for name in tensors if naming.expert_matrices else ():
        if (found := re.fullmatch(r"(.*\.experts)\.(\d+)\.\w+\.weight", name)) and not re.search(naming.unused, name):
            counts[found[1]] = max(counts[found[1]], int(found[2]) + 1)

    fused = dict(tensors)
    for layer, count in counts.items():
        for name, own in naming.expert_matrices.items():
            names = [[f"{layer}.{expert}.{matrix}.weight" for matrix in own] for expert in range(count)]
            fused[f"{layer}.{name}"] = _fuse(fused, names, place)
    return fused


def _fuse(tensors: dict[str, Readable], names: list[list[str]], place: str) -> FusedExperts:
    """Takes the matrices of each expert out of `tensors`."""
    first = tensors.get(names[0][0])
    for name in (name for expert in names for name in expert):
        tensor = tensors.get(name)
        if not (first and tensor and len(tensor.shape) == 2 and tensor.shape == first.shape):
            raise UserError(
                f"In {place}, {name} is missing or unlike the other experts'. Copy or download the model again."
            )
        if tensor.kind not in FLOATS:
            raise UserError(f"In {place}, {name} is quantised ({tensor.kind}). Use the unquantised model.")
    assert first
    experts = tuple(tuple(map(tensors.pop, expert)) for expert in names)
    kinds = {matrix.kind for expert in experts for matrix in expert}
    outputs, inputs = first.shape
    shape = len(experts), len(experts[0]) * outputs, inputs
    return FusedExperts(shape, first.kind if len(kinds) == 1 else "F32", experts)
