"""Quantised tensors, which are widened to float32 as they are read."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

from jaxrl.errors import UserError
from jaxrl.hub.weights.tensor_format import FLOATS, FP8, Readable, StoredTensor
from jaxrl.models.configs import Quantisation

_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_OF_ACTIVATIONS = r"[._](activation|input|k|v)_scale$"

_FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], axis=1)
"""The two numbers in each byte, with the low bits first."""
_EXPONENT_BIAS = 127


@dataclass(frozen=True)
class Fp8Tensor(Readable):
    """8-bit floats, each times the scale of its block."""

    values: StoredTensor
    scales: StoredTensor
    block: tuple[int, ...]
    """A block's length along each axis."""

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return self.values, self.scales

    def assemble(self, arrays: Mapping[StoredTensor, np.ndarray]) -> np.ndarray:
        return self._widen(arrays[self.values], arrays[self.scales], range(self.shape[0]))

    def read_rows(self, rows: range) -> np.ndarray:
        return self._widen(self.values.read_rows(rows), self._all_scales, rows)

    @cached_property
    def _all_scales(self) -> np.ndarray:
        return self.scales.read_whole()

    def _widen(self, values: np.ndarray, scales: np.ndarray, rows: range) -> np.ndarray:
        grid = scales.astype(np.float32).reshape(_grid(self.shape, self.block))
        factors = grid[np.array(rows) // self.block[0]]
        for axis in range(1, values.ndim):
            factors = factors.take(np.arange(self.shape[axis]) // self.block[axis], axis)
        factors *= values.astype(np.float32)
        return factors


@dataclass(frozen=True)
class Mxfp4Tensor(Readable):
    """Experts' matrices as `[experts, inputs, outputs]`, from 4-bit floats in blocks that share a power of two."""

    blocks: StoredTensor
    """`[experts, outputs, blocks, bytes]`."""
    scales: StoredTensor
    """`[experts, outputs, blocks]`."""

    def read_rows(self, rows: range) -> np.ndarray:
        values = _FP4_PAIRS.take(self.blocks.read_rows(rows), axis=0)
        exponents = self.scales.read_rows(rows).astype(np.int32) - _EXPONENT_BIAS
        values *= np.ldexp(np.float32(1), exponents)[..., None, None]
        return values.reshape(*values.shape[:2], -1).swapaxes(1, 2)


def widened(stored: Mapping[str, StoredTensor], quantisation: Quantisation) -> dict[str, Readable]:
    """The tensors of the same model unquantised. Activations are never quantised here, so their scales are left out."""
    tensors: dict[str, Readable] = {name: x for name, x in stored.items() if not re.search(_OF_ACTIVATIONS, name)}
    for name, tensor in stored.items():
        if tensor.kind in FP8:
            scale_name = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in stored), "")
            tensors[name] = _fp8(name, tensor, stored.get(scale_name), quantisation.block_size)
            del tensors[scale_name]
        elif tensor.kind == "U8" and name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            tensors[stem] = _mxfp4(name, tensor, stored.get(f"{stem}_scales"))
            del tensors[name], tensors[f"{stem}_scales"]
    return tensors


def _fp8(name: str, values: StoredTensor, scales: StoredTensor | None, block_size: tuple[int, ...]) -> Fp8Tensor:
    shape = values.shape
    if scales is None or scales.kind not in FLOATS or len(shape) < 2:
        raise _without_scales(name, values)
    grid = scales.shape + (1,) * (len(shape) - len(scales.shape))
    # The last block along an axis may be short, and then only the config tells a block's length.
    declared = (1,) * (len(shape) - len(block_size)) + block_size
    if _grid(shape, declared) == grid:
        return Fp8Tensor(shape, "F32", values, scales, declared)
    if len(grid) != len(shape) or any(not count or size % count for size, count in zip(shape, grid, strict=True)):
        raise _without_scales(name, values)
    return Fp8Tensor(shape, "F32", values, scales, _grid(shape, grid))


def _mxfp4(name: str, blocks: StoredTensor, scales: StoredTensor | None) -> Mxfp4Tensor:
    if scales is None or scales.kind != "U8" or len(blocks.shape) != 4 or scales.shape != blocks.shape[:3]:
        raise _without_scales(name, blocks)
    experts, outputs, count, length = blocks.shape
    return Mxfp4Tensor((experts, 2 * count * length, outputs), "F32", blocks, scales)


def _grid(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    """How many blocks cover each axis."""
    return tuple(math.ceil(size / length) for size, length in zip(shape, block, strict=True))


def _without_scales(name: str, tensor: StoredTensor) -> UserError:
    return UserError(
        f"{name} in {tensor.file.address} is quantised, and has no scales that fit it. Use the unquantised model."
    )
