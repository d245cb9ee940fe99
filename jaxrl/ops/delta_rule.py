"""The gated delta rule (Yang et al. 2024, arXiv:2412.06464) over packed rows, in chunks.

For each token, a head's state `S` decays, learns the token's value, and is read:

    S <- exp(log_decay) S        u = beta (v - k S)        S <- S + k^T u        out = q S

Within a chunk all the `u` come from one triangular system, masked as attention is. Two states pass between chunks:
that of the last slot, and that of the trunk (see `lineage`), from which a prompt's next answer starts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrl.ops.lineage import FOR_EVER

CHUNK = 64

State = Float[Array, "rows heads key_dim value_dim"]


class DeltaInputs(NamedTuple):
    q: Float[Array, "rows length heads key_dim"]
    k: Float[Array, "rows length heads key_dim"]
    v: Float[Array, "rows length heads value_dim"]
    log_decay: Float[Array, "rows length heads"]
    beta: Float[Array, "rows length heads"]


class _Chunk(NamedTuple):
    """What a chunk's tokens give before any earlier state is known."""

    until: Int[Array, "rows chunk"]
    sees: Bool[Array, "rows chunk chunk"]
    decayed: Float[Array, "rows heads chunk"]
    """The logarithm of the decay from the chunk's start."""
    k: Float[Array, "rows heads chunk key_dim"]
    updates: Float[Array, "rows heads chunk value_dim"]
    """Each `u`, if the chunk started from no state."""
    readers: Float[Array, "rows heads two_chunks key_dim"]
    """Times the starting state, these give what each `u` loses, and then what each output gains."""
    scores: Float[Array, "rows heads chunk chunk"]


class _Carried(NamedTuple):
    """The state after one slot, and the slot's `until`."""

    state: State
    until: Int[Array, " rows"]


def gated_delta_rule(
    inputs: DeltaInputs, until: Int[Array, "rows length"], state: State | None = None
) -> tuple[Float[Array, "rows length heads value_dim"], State]:
    """The outputs of float32 `inputs` on one device, and the state after the last token whose `until` is `FOR_EVER`.

    A token continues the slots that it would attend to, and any given `state`. Memory is linear in the length.
    """
    rows, length, heads, key_dim = inputs.k.shape
    if length == 1 and state is not None:
        return _step(inputs, until, state)
    size = min(length, CHUNK)

    def in_chunks(x: Array) -> Array:
        x = jnp.pad(x, ((0, 0), (0, -length % size), *[(0, 0)] * (x.ndim - 2)))
        return x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)

    # Padding has an `until` of 0, so nothing sees it.
    untils = in_chunks(until)
    starts = size * jnp.arange(len(untils))
    chunks = jax.vmap(_within_chunk)(jax.tree.map(in_chunks, inputs), untils, starts)
    none = _Carried(jnp.zeros((rows, heads, key_dim, inputs.v.shape[-1])), jnp.zeros(rows, until.dtype))
    trunk = none if state is None else _Carried(state, jnp.full(rows, FOR_EVER, until.dtype))
    (_, trunk), out = lax.scan(_across_chunks, (none, trunk), (chunks, starts))
    return out.transpose(1, 0, 3, 2, 4).reshape(rows, -1, *inputs.v.shape[2:])[:, :length], trunk.state


def _step(
    inputs: DeltaInputs, until: Int[Array, "rows 1"], state: State
) -> tuple[Float[Array, "rows 1 heads value_dim"], State]:
    """The rule as it is written. Both readings take the old state, so that one pass over it gives them."""
    q, k, v, log_decay, beta = (x[:, 0] for x in inputs)
    decay = jnp.exp(log_decay)[..., None]
    remembered, read = (decay * (x[..., None] * state).sum(-2) for x in (k, q))
    update = beta[..., None] * (v - remembered)
    learnt = decay[..., None] * state + k[..., None] * update[..., None, :]
    out = read + (q * k).sum(-1, keepdims=True) * update
    return out[:, None], jnp.where((until == FOR_EVER)[..., None, None], learnt, state)


def _within_chunk(inputs: DeltaInputs, until: Int[Array, "rows chunk"], start: Int[Array, ""]) -> _Chunk:
    q, k, v, log_decay, beta = (x.swapaxes(1, 2) for x in inputs)
    slots = start + jnp.arange(until.shape[1])
    sees = (slots <= slots[:, None]) & (slots[:, None] < until[:, None])
    decayed = jnp.einsum("rij,rhj->rhi", sees.astype(jnp.float32), log_decay, precision="highest")
    between = jnp.exp(jnp.where(sees[:, None], decayed[..., None] - decayed[..., None, :], -jnp.inf))
    from_start = jnp.exp(decayed)[..., None]
    solve = _inverse(jnp.tril(beta[..., None] * between * (k @ k.mT), -1)) * beta[..., None, :]
    updates, forgetters = solve @ v, solve @ (from_start * k)
    readers = jnp.concatenate([forgetters, from_start * q], axis=-2)
    return _Chunk(until, sees, decayed, k, updates, readers, between * (q @ k.mT))


@jax.custom_jvp
def _inverse(below: Float[Array, "*batch size size"]) -> Float[Array, "*batch size size"]:
    """Inverts the identity plus a strictly lower triangle, in diagonal blocks that double, by products alone.

    `triangular_solve` goes row by row on a TPU, and on a mesh of CPU devices it can hang.
    """
    index = np.arange(below.shape[-1])
    # The smallest block, as a power of two, that holds both a row and a column.
    level = np.frexp(index[:, None] ^ index)[1]
    inverse = jnp.eye(len(index)) - jnp.where(level == 1, below, 0.0)
    for joined in range(2, level.max() + 1):
        inverse -= _exactly(inverse, jnp.where(level == joined, below, 0.0), inverse)
    return inverse


@_inverse.defjvp
def _inverse_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_exactly(inverse, tangents[0], inverse)


def _exactly(first: Array, second: Array, third: Array) -> Array:
    """Their product, which an accelerator would round to bfloat16."""
    return jnp.matmul(jnp.matmul(first, second, precision="highest"), third, precision="highest")


def _across_chunks(
    carried: tuple[_Carried, _Carried], scanned: tuple[_Chunk, Int[Array, ""]]
) -> tuple[tuple[_Carried, _Carried], Float[Array, "rows heads chunk value_dim"]]:
    (last, trunk), (chunk, start) = carried, scanned
    offsets = jnp.arange(chunk.until.shape[1])
    follows_last = start + offsets < last.until[:, None]
    follows_trunk = start + offsets < trunk.until[:, None]

    def starting(at: Array, of_last: Array, of_trunk: Array) -> Array:
        """For the tokens `at`, what belongs to the state that each starts from."""
        is_last, is_trunk = (
            jnp.take_along_axis(x, at, axis=1)[:, None, :, None] for x in (follows_last, follows_trunk)
        )
        return jnp.where(is_last, of_last, jnp.where(is_trunk, of_trunk, 0.0))

    read = starting(jnp.tile(offsets, (1, 2)), chunk.readers @ last.state, chunk.readers @ trunk.state)
    lost, gained = jnp.split(read, 2, axis=-2)
    updates = chunk.updates - lost

    def after(at: Int[Array, "rows 1"]) -> _Carried:
        decayed = jnp.take_along_axis(chunk.decayed, at[:, None], axis=2)
        sees = jnp.take_along_axis(chunk.sees, at[..., None], axis=1)
        keys = chunk.k * jnp.exp(jnp.where(sees, decayed - chunk.decayed, -jnp.inf))[..., None]
        state = jnp.exp(decayed)[..., None] * starting(at, last.state, trunk.state) + keys.mT @ updates
        return _Carried(state, jnp.take_along_axis(chunk.until, at, axis=1)[:, 0])

    longest = jnp.maximum(chunk.until.max(1), trunk.until)
    at = jnp.where(chunk.until == longest[:, None], offsets, -1).max(1, keepdims=True)
    moved = jnp.where((at >= 0)[..., None, None], after(jnp.maximum(at, 0)).state, trunk.state)
    return (after(jnp.full_like(at, offsets[-1])), _Carried(moved, longest)), gained + chunk.scores @ updates
