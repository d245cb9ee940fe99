"""The entry point: checks its arguments, cuts the rows into blocks and ties in the gradient."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from jaxrl.devices.platform import runs_on_cpu
from jaxrl.ops.attention import kernels, loops
from jaxrl.ops.attention.tiles import Visibility
from jaxrl.ops.remat import save_attention

Kernel = Literal["xla", "pallas", "interpreted"]
"""`interpreted` runs the TPU's Pallas kernels on any backend, slowly, to test them."""

LENGTH_MULTIPLES: dict[Kernel, int] = {"xla": 16, "pallas": 128, "interpreted": 128}
# Large enough to outweigh a grid step's overhead; small enough for float32 heads of 256 in 16 MiB of VMEM.
_MAX_BLOCK, _MAX_HEAD_DIM = 512, 256
# For larger heads, and for a CPU, whose tile should stay in its cache.
_SMALL_BLOCK = 256
# Wider than any row, yet far from overflowing when it is subtracted from a position.
_NO_WINDOW = 2**30


def blockwise_attention(
    q: Float[Array, "rows length heads head_dim"],
    k: Float[Array, "rows length kv_heads head_dim"],
    v: Float[Array, "rows length kv_heads head_dim"],
    until: Int[Array, "rows length"],
    positions: Int[Array, "rows length"],
    *,
    window: int | Int[Array, ""] | None = None,
    soft_cap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    since: Int[Array, "rows length"] | None = None,
    kernel: Kernel,
) -> Float[Array, "rows length heads head_dim"]:
    """`softmax(q k^T) v` over the visible keys, on one device, with no length x length array.

    Query `i` sees key `j` iff `since[j] <= i < until[j]` and `positions[i] - positions[j] < window`.

    Args:
        q: Queries, already scaled. Products run in their dtype; softmax and sums run in float32.
        k: Keys. Query head `h` uses key head `h // (heads // kv_heads)`.
        v: Values.
        until: One past the last query that sees each key. It exceeds the key's own index.
        positions: Each token's position in its sequence.
        window: At least 1, or None for no limit. It may be traced.
        soft_cap: Replaces each score `s` with `soft_cap * tanh(s / soft_cap)`.
        sinks: For each head, a score that joins every softmax and has no value.
        since: The first query that sees each key: by default the key's own index, and never a later one.
        kernel: What visits the tiles. The Pallas kernels need a length that is a multiple of 128.

    Returns:
        Each query's weighted sum of values, in the dtype of `q`.
    """
    _check_arguments(q, k, v, until, positions, window, kernel)
    rows, length, heads, head_dim = q.shape
    visibility = blocked_visibility(until, positions, window, kernel, head_dim, since)
    padding = visibility.until[0].size - length

    def heads_first(x: Float[Array, "rows length n head_dim"]) -> Float[Array, "n tokens head_dim"]:
        x = jnp.pad(x.astype(q.dtype), ((0, 0), (0, padding), (0, 0), (0, 0)))
        return x.reshape(-1, *x.shape[2:]).swapaxes(0, 1)

    out = _attend(heads_first(q), heads_first(k), heads_first(v), sinks, visibility, soft_cap, kernel)
    return out.swapaxes(0, 1).reshape(rows, -1, heads, head_dim)[:, :length]


def blocked_visibility(
    until: Int[Array, "rows length"],
    positions: Int[Array, "rows length"],
    window: int | Int[Array, ""] | None,
    kernel: Kernel,
    head_dim: int = 128,
    since: Int[Array, "rows length"] | None = None,
) -> Visibility:
    """Cuts each row into as few equal blocks as it can, and lays the rows end to end.

    A length with no large divisor is padded: blocks a quarter as wide would make 16 times as many tiles.
    """
    rows, length = until.shape
    needs_small_blocks = head_dim > _MAX_HEAD_DIM or (kernel == "xla" and runs_on_cpu())
    blocks = pl.cdiv(length, _SMALL_BLOCK if needs_small_blocks else _MAX_BLOCK)
    block = pl.cdiv(length, blocks * LENGTH_MULTIPLES[kernel]) * LENGTH_MULTIPLES[kernel]
    padded = blocks * block
    padding = ((0, 0), (0, padded - length))
    # The lower bound makes the padding see itself.
    slots, starts = jnp.arange(padded), padded * jnp.arange(rows)[:, None]
    until = jnp.clip(jnp.pad(until, padding), slots + 1, padded) + starts
    if since is not None:
        since = jnp.minimum(jnp.pad(since, padding, constant_values=padded), slots) + starts
    positions = jnp.pad(positions, padding)
    horizon = positions - (_NO_WINDOW if window is None else jnp.minimum(window, _NO_WINDOW))
    visibility = Visibility(until, positions, horizon, since)
    return jax.tree.map(lambda x: x.astype(jnp.int32).reshape(rows, blocks, block), visibility)


def _check_arguments(
    q: Array, k: Array, v: Array, until: Array, positions: Array, window: int | Array | None, kernel: Kernel
) -> None:
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or k.shape != (*q.shape[:2], k.shape[2], q.shape[3]):
        raise ValueError(
            "q must be [rows, length, heads, head_dim], and k and v [rows, length, kv_heads, head_dim], "
            f"but they are {q.shape}, {k.shape} and {v.shape}."
        )
    rows, length, heads, _ = q.shape
    if not until.shape == positions.shape == (rows, length):
        raise ValueError(f"until and positions must be {(rows, length)}, not {until.shape} and {positions.shape}.")
    if heads % k.shape[2]:
        raise ValueError(f"{heads} query heads cannot share {k.shape[2]} key heads evenly.")
    if kernel != "xla" and length % (multiple := LENGTH_MULTIPLES[kernel]):
        raise ValueError(
            f"Blockwise attention needs a length that is a multiple of {multiple}, not {length}. "
            f"Pad the rows to {length + -length % multiple}."
        )
    if isinstance(window, int) and window < 1:
        raise ValueError(f"window must be at least 1, not {window}. Pass None for no window.")


@partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def _attend(
    q: Array, k: Array, v: Array, sinks: Array | None, visibility: Visibility, cap: float | None, kernel: Kernel
) -> Array:
    return _attend_forward(q, k, v, sinks, visibility, cap, kernel)[0]


def _attend_forward(
    q: Array, k: Array, v: Array, sinks: Array | None, visibility: Visibility, cap: float | None, kernel: Kernel
) -> tuple[Array, tuple]:
    forward = loops.forward if kernel == "xla" else partial(kernels.forward, interpret=kernel == "interpreted")
    out, logsumexp = forward(q, k, v, visibility, cap)
    if sinks is not None:
        # A sink only adds to the softmax's total, which is all that the backward kernels need to know of it.
        with_sinks = jnp.logaddexp(logsumexp, sinks[:, None, None])
        out, logsumexp = (out * jnp.exp(logsumexp - with_sinks).mT).astype(q.dtype), with_sinks
    out, logsumexp = save_attention(out), save_attention(logsumexp)
    return out, (q, k, v, sinks, visibility, out, logsumexp)


def _attend_backward(
    cap: float | None, kernel: Kernel, residuals: tuple, d_out: Array
) -> tuple[Array, Array, Array, Array | None, None]:
    q, k, v, sinks, visibility, out, logsumexp = residuals
    # The softmax gradient needs sum(probs * d_probs) over all keys, which equals out . d_out.
    mean_d_probs = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)[:, None]
    d_sinks = None
    if sinks is not None:
        d_sinks = -(jnp.exp(sinks[:, None, None] - logsumexp) * mean_d_probs).sum((1, 2)).astype(sinks.dtype)
    backward = loops.backward if kernel == "xla" else partial(kernels.backward, interpret=kernel == "interpreted")
    return *backward(q, k, v, visibility, d_out, logsumexp, mean_d_probs, cap), d_sinks, None


_attend.defvjp(_attend_forward, _attend_backward)
