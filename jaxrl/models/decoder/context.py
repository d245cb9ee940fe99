"""What a layer is told of the tokens around it, and what it leaves for later ones."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt16

from jaxrl.models.decoder.rope import Rotation
from jaxrl.models.layers import Heads
from jaxrl.ops.attention.attention import Kernel

Hidden = Float[Array, "rows length embed"]
Window = Int[Array, ""] | None
Sinks = Float[Array, " heads"] | None


class KeyValues(NamedTuple):
    """The keys and values of one layer, or of stacked layers."""

    keys: Float[Array, "... kv_heads dim"]
    values: Float[Array, "... kv_heads dim"]


class RecurrentState(NamedTuple):
    """All that a delta net keeps of a sequence."""

    memory: Float[Array, "... heads key_dim value_dim"]
    tail: Float[Array, "... earlier channels"]
    """The last inputs of its convolution."""


Attend = Callable[[Heads, KeyValues, Window, Sinks], Heads]
"""`attend(scaled queries, keys and values, window, sinks)`. It applies the attention mask."""


class LayerContext(NamedTuple):
    """How a pass lets its tokens meet: over whole rows, or with a cache."""

    attend: Attend
    until: Int[Array, "rows length"]
    """For recurrent layers, as `ops.lineage` reads it."""
    copies: Int[Array, "rows length"]
    """How many sequences hold each token: 0 for padding, and for a shared prompt the number of its answers."""
    kernel: Kernel
    state: RecurrentState | None = None
    """What a recurrent layer goes on from."""


class LayerInputs(NamedTuple):
    """What differs between the layers of a stack, as arrays for the tokens at hand."""

    rope: Rotation | None
    window: Window
    shared: KeyValues | None = None
    """Another layer's, for one that has none of its own."""
    embeddings: Float[Array, "rows length layer_embed"] | None = None


class Routing(NamedTuple):
    """What the routers of one layer, or of stacked layers, made of the tokens. Sums count each of a token's copies."""

    experts: Int[Array, "*layers rows length active"]
    load: Float[Array, "*layers experts"]
    """The tokens that each expert got."""
    probability: Float[Array, "*layers experts"]
    """The sum over the tokens of each expert's probability."""

    def fingerprints(self) -> UInt16[Array, "rows length *layers"]:
        """A hash of each token's set of experts. Sets that differ in one expert never collide."""
        hashes = self.experts.astype(jnp.uint16) + 1
        # Each step can be undone, so no two experts share a hash.
        for odd in (0x9E37, 0x85EB):
            hashes *= odd
            hashes ^= hashes >> 7
        return jnp.moveaxis(hashes.sum(-1, dtype=jnp.uint16), (-2, -1), (0, 1))


class LayerOutputs(NamedTuple):
    """What a layer gives beside the hidden states."""

    cached: KeyValues | RecurrentState | None
    routing: Routing | None


StackOutputs = dict[str, LayerOutputs]
"""Those of each stack's layers, by its name."""


def routing_of(outputs: StackOutputs) -> Routing | None:
    """That of all layers with experts, stack after stack. None if there are none."""
    stacks = [outputs[name].routing for name in sorted(outputs) if outputs[name].routing]
    return jax.tree.map(lambda *x: jnp.concatenate(x), *stacks) if stacks else None
