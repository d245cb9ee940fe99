"""Sending each token to its experts, and adding up what they return. No token is dropped, however uneven the load."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int


class Dispatched(NamedTuple):
    """A row for each pair of a token and one of its experts, sorted by expert. Spare rows come last, and are 0."""

    x: Float[Array, "rows embed"]
    gates: Float[Array, "rows 1"]
    experts: Int[Array, " rows"]
    sizes: Int[Array, " experts"]


def through_experts(
    compute: Callable[[Dispatched], Float[Array, "rows embed"]],
    x: Float[Array, "tokens embed"],
    choices: Int[Array, "tokens active"],
    gates: Float[Array, "tokens active"],
    experts: int,
    capacity: int,
) -> Float[Array, "tokens embed"]:
    """For each token, the sum of what `compute` gives for its `choices`. Any outside `range(experts)` are skipped.

    `compute` gets `capacity` rows at a time, and runs again only if there are more.
    """
    wanted = jnp.where((choices >= 0) & (choices < experts), choices, experts).ravel()
    order = jnp.argsort(wanted, stable=True)
    places = jnp.argsort(order)
    ends = (wanted[:, None] <= jnp.arange(experts)).sum(0)
    rounds = math.ceil(len(order) / capacity)
    order = jnp.pad(order, (0, rounds * capacity - len(order)))

    def run(start: int | Int[Array, ""]) -> Float[Array, "tokens embed"]:
        own_ends, rows = jnp.clip(ends - start, 0, capacity), jnp.arange(capacity)[:, None]
        pair_of_row = jnp.where(rows < own_ends[-1], lax.dynamic_slice_in_dim(order, start, capacity)[:, None], -1)
        row_of_pair = jnp.where(places < start + own_ends[-1], places - start, -1)
        token_of_row, rows_of_token = pair_of_row // choices.shape[1], row_of_pair.reshape(choices.shape)
        dispatched = Dispatched(
            _sum_of_rows(x, token_of_row, rows_of_token),
            _sum_of_rows(gates.reshape(-1, 1), pair_of_row, row_of_pair[:, None]),
            (own_ends <= rows).sum(1),
            jnp.diff(own_ends, prepend=0),
        )
        return _sum_of_rows(compute(dispatched), rows_of_token, token_of_row)

    if rounds == 1:
        return run(0)

    # Rematerialised, or every round would keep its rows and a copy of the weights.
    @partial(jax.checkpoint, prevent_cse=False)
    def add_round(total: Array, start: Int[Array, ""]) -> tuple[Array, None]:
        return lax.cond(start < ends[-1], lambda: total + run(start), lambda: total), None

    return lax.scan(add_round, jnp.zeros_like(x), capacity * jnp.arange(rounds))[0]


@jax.custom_vjp
def _sum_of_rows(
    x: Float[Array, "sources columns"], sources: Int[Array, "targets each"], targets: Int[Array, "sources other"]
) -> Float[Array, "targets columns"]:
    """`x[sources].sum(1)`, where a negative index gives 0.

    `targets` says where each row goes, so that the gradient is a gather too. A TPU scatters slowly.
    """
    rows = x.at[sources].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return rows.sum(1, dtype=jnp.float32).astype(x.dtype)


_sum_of_rows.defvjp(
    lambda x, sources, targets: (_sum_of_rows(x, sources, targets), (targets, sources)),
    lambda inverse, d_out: (_sum_of_rows(d_out, *inverse), None, None),
)
