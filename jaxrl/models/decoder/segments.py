"""Scanning layers of several stacks in their order, with one compiled copy of each for as long as a pattern repeats."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from jaxrl.models.decoder.context import Hidden, LayerOutputs, StackOutputs
from jaxrl.models.decoder.spec import DecoderSpec, Stack

ApplyLayer = Callable[[StackOutputs, Stack, Hidden, Int[Array, ""]], tuple[Hidden, LayerOutputs]]
"""`apply_layer(the outputs of earlier segments, stack, x, the layer's index in the stack)`."""


class Run(NamedTuple):
    """Neighbouring layers of one stack."""

    stack: Stack
    length: int


class Segment(NamedTuple):
    period: tuple[Run, ...]
    repeats: int


def segments_of(spec: DecoderSpec) -> list[Segment]:
    """The layers in order, as the longest stretches that repeat."""
    stacks = [spec.place_of(layer)[0] for layer in range(spec.layers)]
    runs = tuple(Run(stack, len(list(layers))) for stack, layers in groupby(stacks))
    segments = []
    while runs:
        candidates = (Segment(runs[:size], _repeats(runs, size)) for size in range(2, len(runs) // 2 + 1))
        repeating = [each for each in candidates if each.repeats > 1]
        segments.append(max(repeating, key=_runs_in, default=Segment(runs[:1], 1)))
        runs = runs[_runs_in(segments[-1]) :]
    return segments


def _repeats(runs: Sequence[Run], size: int) -> int:
    count = 1
    while runs[count * size : (count + 1) * size] == runs[:size]:
        count += 1
    return count


def _runs_in(segment: Segment) -> int:
    return len(segment.period) * segment.repeats


def scan_segments(
    spec: DecoderSpec, apply_layer: ApplyLayer, x: Hidden, weights: Mapping[str, PyTree]
) -> tuple[Hidden, StackOutputs]:
    """Passes `x` through every layer, and stacks their outputs as their weights are.

    `weights` are those of each stack that `apply_layer` closes over, if a gradient may be taken.
    """
    outputs: StackOutputs = {}
    indices = np.array([spec.place_of(layer)[1] for layer in range(spec.layers)], np.int32)
    for period, repeats in segments_of(spec):
        own, indices = np.split(indices, [repeats * sum(run.length for run in period)])
        apply_period = partial(_apply_period, period, partial(apply_layer, outputs), weights)
        if repeats == 1:
            x, new = apply_period(x, jnp.asarray(own))
        else:
            x, new = jax.lax.scan(apply_period, x, own.reshape(repeats, -1))
            new = jax.tree.map(lambda each: jax.lax.collapse(each, 0, 2), new)
        outputs = _joined(outputs, new)
    return x, outputs


def _apply_period(
    period: Sequence[Run],
    apply_layer: Callable[..., tuple[Hidden, LayerOutputs]],
    weights: Mapping[str, PyTree],
    x: Hidden,
    indices: Int[Array, " layers"],
) -> tuple[Hidden, StackOutputs]:
    # JAX 0.10 adds a scan's gradients in place only if the weights come first among its constants, before activations
    # such as shared keys. They are ordered by first use, and this use is never computed.
    jax.lax.optimization_barrier([weights.get(run.stack.name) for run in period])
    outputs: StackOutputs = {}
    for stack, length in period:
        x, new = jax.lax.scan(partial(apply_layer, stack), x, indices[:length])
        outputs, indices = _joined(outputs, {stack.name: new}), indices[length:]
    return x, outputs


def _joined(old: StackOutputs, new: StackOutputs) -> StackOutputs:
    both = {name: jax.tree.map(lambda *x: jnp.concatenate(x), old[name], new[name]) for name in old if name in new}
    return old | new | both
