"""The common part of towers that keep an image's own resolution.

A tile is then the few patches that become one token. The patches of a row's images lie end to end, and attend within
their image. The rest of a layer takes them in chunks, and skips those that no row has filled.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, DTypeLike, Float, Int

from jaxrl.collate.rows import ImageInputs
from jaxrl.devices.sharding import constrain
from jaxrl.models.decoder.attention import attend_rows
from jaxrl.models.decoder.context import KeyValues
from jaxrl.models.decoder.rope import Rotation
from jaxrl.models.layers import Heads, gathered
from jaxrl.ops.attention.attention import LENGTH_MULTIPLES, Kernel
from jaxrl.ops.remat import Remat, rematerialised

Patches = Float[Array, "rows patches width"]
T = TypeVar("T")

_MOST_CHUNKS = 8
_FEWEST_TILES = 64
"""In a chunk. Fewer would make its products slow."""


class PackedLayer(Protocol):
    """A tower's layer, on either side of its attention."""

    def project(self, x: Patches, rope: Rotation) -> tuple[Heads, KeyValues]:
        """The scaled queries, and the keys and values."""

    def finish(self, x: Patches, mixed: Heads) -> Patches: ...


class Spans(NamedTuple):
    """The run of patches within which each one attends."""

    since: Int[Array, "rows patches"]
    until: Int[Array, "rows patches"]


class PackedPatches:
    """The patches of `images`, whose tiles have `merged` of them along a side, padded to whole chunks."""

    def __init__(self, images: ImageInputs, merged: int, kernel: Kernel) -> None:
        assert images.pixels is not None
        assert images.places is not None
        rows, self._tiles, _, side, _ = images.pixels.shape
        self._kernel, self._per_tile = kernel, merged**2
        chunks = min(max(self._tiles // _FEWEST_TILES, 1), _MOST_CHUNKS)
        multiple = math.lcm(LENGTH_MULTIPLES[kernel], self._per_tile) // self._per_tile
        chunk = math.ceil(self._tiles / chunks / multiple) * multiple
        self._is_live = jnp.arange(0, self._tiles, chunk) < images.filled.max()

        def padded(x: Array) -> Array:
            return jnp.pad(x, ((0, 0), (0, -self._tiles % chunk), *[(0, 0)] * (x.ndim - 2)))

        size, self._places = side // merged, padded(images.places)
        squares = padded(images.pixels).reshape(rows, -1, 3, merged, size, merged, size)
        self.pixels: Float[Array, "rows patches 3 size size"] = lax.collapse(
            squares.transpose(0, 1, 3, 5, 2, 4, 6), 1, 4
        )
        within = np.stack(np.divmod(np.arange(self._per_tile), merged), axis=1)
        self.places: Int[Array, "rows patches 2"] = lax.collapse(merged * self._places[:, :, None, :2] + within, 1, 3)
        """Each patch's row and column in its image."""
        self.sizes: Int[Array, "rows patches 2"] = (merged * self._places[..., 2:]).repeat(self._per_tile, axis=1)
        """The rows and columns of its image."""

    def spans(self, window: int | None = None) -> Spans:
        """Each image, or each of its squares of `window` tiles. An empty tile is an image of its own."""
        corner = self._places[..., :2] % window if window else self._places[..., :2]
        opens, index = (corner == 0).all(-1), jnp.arange(corner.shape[1])
        since = lax.cummax(jnp.where(opens, index, 0), axis=1)
        until = lax.cummin(jnp.where(jnp.roll(opens, -1, axis=1), index + 1, len(index)), axis=1, reverse=True)
        return Spans(*((self._per_tile * x).repeat(self._per_tile, axis=1) for x in (since, until)))

    def rotation(self, head_dim: int, theta: float) -> Rotation:
        """The first half of a head's waves turn with the row, and the second with the column."""
        frequencies = theta ** (-np.arange(0, head_dim // 2, 2) / (head_dim // 2))
        angles = lax.collapse(self.places[..., None] * jnp.array(frequencies, jnp.float32), 2)[:, :, None]
        return Rotation(jnp.cos(angles), jnp.sin(angles), None)

    def map(self, function: Callable[..., T], module: Any, *arrays: Any) -> T:
        """`function(module, *arrays)`, which treats each patch alone. It gives 0 in the chunks that are empty."""

        def in_chunks(x: Array) -> Array:
            return x.reshape(len(x), len(self._is_live), -1, *x.shape[2:]).swapaxes(0, 1)

        def blank(*arguments: Any) -> T:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))

        def apply(module: Any, is_live: Bool[Array, ""], *arrays: Any) -> T:
            return lax.cond(is_live, function, blank, module, *arrays)

        if len(self._is_live) == 1:
            return function(module, *arrays)
        # Or the backward pass would keep a copy of the weights for each chunk.
        apply_chunk = partial(rematerialised(apply, "elementwise"), module)
        chunks = lax.map(lambda each: apply_chunk(*each), (self._is_live, *jax.tree.map(in_chunks, arrays)))
        return jax.tree.map(lambda x: lax.collapse(x.swapaxes(0, 1), 1, 3), chunks)

    def through_layers(
        self,
        layers: Any,
        x: Patches,
        rope: Rotation,
        spans_at: Callable[[Int[Array, ""]], Spans],
        dtype: DTypeLike,
        remat: Remat,
        taps: Sequence[int] = (),
    ) -> Float[Array, "rows tiles of_a_tile width"]:
        """Scans stacked `PackedLayer`s. A tile gets its patches after the last, and then after each layer in `taps`."""
        depth = len(jax.tree.leaves(layers)[0])

        def apply_layer(x: Patches, layer: Any, index: Int[Array, ""]) -> Patches:
            layer, (since, until) = gathered(layer, dtype), spans_at(index)
            q, key_values = self.map(type(layer).project, layer, x, rope)
            mixed = attend_rows(q, key_values, until, jnp.zeros_like(until), self._kernel, since=since)
            return constrain(self.map(type(layer).finish, layer, x, mixed), "batch", None, None)

        def step(carry: tuple[Patches, Array], scanned: tuple[Any, Array]) -> tuple[tuple[Patches, Array], None]:
            (x, tapped), (layer, index) = carry, scanned
            x = rematerialised(apply_layer, remat)(x, layer, index)
            # Each layer overwrites the place of the next tap. After the last tap, that is a spare one.
            return (x, lax.dynamic_update_index_in_dim(tapped, x, (jnp.array(taps, int) < index).sum(), 0)), None

        x = constrain(x, "batch", None, None)
        tapped = jnp.zeros((len(taps) + 1, *x.shape), x.dtype)
        (x, tapped), _ = lax.scan(step, (x, tapped), (layers, jnp.arange(depth)))
        by_tile = jnp.concatenate([x[None], tapped[:-1]]).reshape(len(tapped), len(x), -1, self._per_tile, x.shape[-1])
        return constrain(lax.collapse(jnp.moveaxis(by_tile, 0, 2), 2, 4)[:, : self._tiles], "batch", None, None, None)
