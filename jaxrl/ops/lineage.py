"""Which token a slot continues, for layers that read a row in order and have no attention mask.

Slot `i` descends from each slot `j <= i < until[j]`. Its predecessor is the slot before it or, where an answer opens
after another, the trunk: the last slot that is seen for as long as any before it, which is the end of the prompt.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

FOR_EVER = 2**31 - 1
"""The `until` of tokens that a later call continues."""


def continued(until: Int[Array, "rows length"], is_real: Bool[Array, "rows length"]) -> Int[Array, "rows length"]:
    """`until`, with the sequence that ends each row going on past its padding."""
    last = jnp.where(is_real, jnp.arange(until.shape[1]), -1).max(1, keepdims=True)
    return jnp.where(is_real & (until > last), FOR_EVER, until)


def trunks(until: Int[Array, "rows length"]) -> Int[Array, "rows length"]:
    """The trunk up to each slot, itself included."""
    return lax.cummax(jnp.where(until == lax.cummax(until, axis=1), jnp.arange(until.shape[1]), 0), axis=1)


def predecessors(until: Int[Array, "rows length"]) -> Int[Array, "rows length_and_1"]:
    """The slot that each one continues, or -1. The last column is for a slot after the row's end.

    >>> predecessors(jnp.array([[1, 7, 7, 5, 5, 7, 7, 8]])).tolist()
    [[-1, -1, 1, 2, 3, 2, 5, -1, -1]]
    """
    before, trunk = jnp.arange(until.shape[1]), trunks(until)
    forks = jnp.take_along_axis(until, trunk, axis=1) > before + 1
    found = jnp.where(until > before + 1, before, jnp.where(forks, trunk, -1))
    return jnp.pad(found, ((0, 0), (1, 0)), constant_values=-1)


def causal_convolution(
    x: Float[Array, "rows length channels"],
    weight: Float[Array, "channels width"],
    until: Int[Array, "rows length"],
    tail: Float[Array, "rows earlier channels"] | None = None,
) -> tuple[Float[Array, "rows length channels"], Float[Array, "rows earlier channels"]]:
    """Convolves each channel over a token and its true predecessors, in float32.

    `tail` holds the `width - 1` inputs before the row. The one for the next call is returned too.
    """
    length, earlier = x.shape[1], weight.shape[1] - 1
    if tail is not None:
        x = jnp.concatenate([tail, x], axis=1)
        until = jnp.minimum(until, FOR_EVER - earlier) + earlier
        until = jnp.pad(until, ((0, 0), (earlier, 0)), constant_values=FOR_EVER)

    def take(values: Array, slots: Array, blank: int) -> Array:
        return jnp.take_along_axis(values, slots, axis=1, mode="fill", fill_value=blank, wrap_negative_indices=False)

    weight, parents = weight.astype(jnp.float32), predecessors(until)
    out, slots = x[:, -length:] * weight[:, earlier], parents[:, -length - 1 :]
    new_tail = x[:, :0]
    for tap in reversed(range(earlier)):
        out += take(x, slots[:, :-1, None], 0) * weight[:, tap]
        new_tail = jnp.concatenate([take(x, slots[:, -1:, None], 0), new_tail], axis=1)
        slots = take(parents, slots, -1)
    return out, new_tail
