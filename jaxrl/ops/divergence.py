"""The divergence between two models' next-token distributions, over the whole vocabulary, a tile at a time.

With the student's `p`, the teacher's `q` and `m = beta * q + (1 - beta) * p`:

    beta      divergence                                 its gradient at the student's logits
    0         KL(q | p)                                  p - q
    between   beta * KL(q | m) + (1 - beta) * KL(p | m)  (1 - beta) * p * (log(p / m) - KL(p | m))
    1         KL(p | q)                                  p * (log(p / q) - KL(p | q))

A KL takes one walk over the tiles. The mixture needs both normalisers first, and so takes two.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Bool, Float

from jaxrl.ops.head_split import HeadSplit
from jaxrl.ops.head_tiles import Compaction, Head, OnlineSoftmax, Tile, Tiles, walk_backward, walk_forward
from jaxrl.ops.output_head import at_temperature
from jaxrl.ops.varying import varying_alike

_Both = tuple[OnlineSoftmax, OnlineSoftmax]
"""The student's and the teacher's."""


class Logits(NamedTuple):
    """A model's logits, as the factors whose product they are."""

    hidden: Float[Array, "*batch embed"]
    unembedding: Float[Array, "vocab embed"]
    cap: float | None = None


class Divergences(NamedTuple):
    """Both are 0 where a position is not scored. Only the first has a gradient, and only for the student."""

    divergence: Float[Array, "*batch"]
    entropy: Float[Array, "*batch"]
    """The student's."""


def token_divergences(
    student: Logits, teacher: Logits, scored: Bool[Array, "*batch"], beta: float, temperature: float
) -> Divergences:
    """The generalised Jensen-Shannon divergence at each position. It covers the tokens for which both have a row."""
    compaction = Compaction(scored)
    own_hidden, own_cap = at_temperature(student.hidden, student.cap, temperature)
    other_hidden, other_cap = at_temperature(lax.stop_gradient(teacher.hidden), teacher.cap, temperature)
    own_hidden, own_table, other_hidden, other_table, scored = varying_alike(
        compaction.apply(own_hidden),
        jnp.asarray(student.unembedding),
        compaction.apply(other_hidden),
        lax.stop_gradient(jnp.asarray(teacher.unembedding)),
        compaction.apply(scored),
    )
    own, other = (HeadSplit.on_current_mesh(len(scored), table.shape) for table in (own_table, other_table))
    heads = (
        Head(own_hidden, own_table, own_cap, own.beside(other)),
        Head(other_hidden, other_table, other_cap, other.beside(own)),
    )
    divergence, entropy = map(compaction.undo, _diverge_tiles(heads, scored, beta))
    return Divergences(divergence, lax.stop_gradient(entropy))


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _diverge_tiles(heads: tuple[Head, Head], scored: Bool[Array, "rows length"], beta: float) -> Divergences:
    return walk_forward(partial(_divergences, beta), heads, scored, None)[0]


class _Summary(NamedTuple):
    """What a tile needs to know of its positions' whole distributions."""

    normaliser: Float[Array, "rows length"]
    teacher_normaliser: Float[Array, "rows length"]
    student_kl: Float[Array, "rows length"] | None = None
    """`KL(p | m)`."""

    def logps(self, tile: Tile) -> tuple[Float[Array, "rows chunk block"], Float[Array, "rows chunk block"]]:
        student, teacher = tile.logits
        return student - self.normaliser[..., None], teacher - self.teacher_normaliser[..., None]


def _divergences(beta: float, tiles: Tiles, _: None) -> tuple[Divergences, _Summary]:
    def update(running: _Both, tile: Tile, _: None) -> _Both:
        # KL(a | b) is the mean of a's logit less b's, under a, less the same difference of their normalisers.
        own, other = tile.logits
        own_values = [own, own - other] if beta == 1 else [own]
        other_values = [other - own] if beta == 0 else []
        return running[0].update(own, tile.is_new, *own_values), running[1].update(other, tile.is_new, *other_values)

    start = OnlineSoftmax.start(tiles, 2 if beta == 1 else 1), OnlineSoftmax.start(tiles, 1 if beta == 0 else 0)
    student, teacher = (softmax.finish(tiles.split) for softmax in tiles.fold(update, start, None))
    summary = _Summary(student.normaliser, teacher.normaliser)
    shift = (student.peak - teacher.peak) + (student.log_mass - teacher.log_mass)
    student_kl = None
    if beta == 0:
        divergence = teacher.means[-1] + shift
    elif beta == 1:
        divergence = student_kl = student.means[-1] - shift
    else:
        student_kl, teacher_kl = _kls_to_the_mixture(beta, tiles, summary)
        divergence = beta * teacher_kl + (1 - beta) * student_kl
    return Divergences(divergence, student.normaliser - student.means[0]), summary._replace(student_kl=student_kl)


def _kls_to_the_mixture(beta: float, tiles: Tiles, summary: _Summary) -> tuple[Array, Array]:
    """The student's and the teacher's."""

    def update(kls: tuple[Array, Array], tile: Tile, summary: _Summary) -> tuple[Array, Array]:
        own, other = summary.logps(tile)
        own_ratio = _log_ratio_to_the_mixture(beta, own, other)
        terms = jnp.exp(own) * own_ratio, jnp.exp(other) * (own_ratio + (other - own))
        return jax.tree.map(lambda kl, term: kl + jnp.where(tile.is_new, term, 0.0).sum(-1), kls, terms)

    return jax.tree.map(tiles.split.sum_over_vocabulary, tiles.fold(update, (tiles.zeros(), tiles.zeros()), summary))


def _log_ratio_to_the_mixture(
    beta: float, logps: Float[Array, "*shape"], teacher_logps: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """`log(p / m)`, for `0 < beta <= 1`."""
    if beta == 1:
        return logps - teacher_logps
    return -jnp.logaddexp(math.log1p(-beta), math.log(beta) + (teacher_logps - logps))


def _forward(primals: tuple[Head, Head], is_scored: CustomVJPPrimal, beta: float) -> tuple[Divergences, tuple]:
    heads, scored = custom_vjp_primal_tree_values((primals, is_scored))
    divergences, summary = walk_forward(partial(_divergences, beta), heads, scored, None)
    return divergences, (heads, scored, summary, primals[0].trained_marker)


def _backward(beta: float, residuals: tuple, cotangents: Divergences) -> tuple[tuple[Head, None] | None, None]:
    if isinstance(cotangents.divergence, SymbolicZero):
        return None, None
    heads, scored, summary, marker = residuals
    given = summary, cotangents.divergence
    return (walk_backward(partial(_d_logits, beta), heads, scored, given, trained=marker is not None), None), None


def _d_logits(beta: float, tile: Tile, given: tuple[_Summary, Array]) -> Float[Array, "rows chunk block"]:
    summary, d_divergence = given
    own, other = summary.logps(tile)
    if summary.student_kl is None:
        return (jnp.exp(own) - jnp.exp(other)) * d_divergence[..., None]
    weight = d_divergence if beta == 1 else (1 - beta) * d_divergence
    centred = _log_ratio_to_the_mixture(beta, own, other) - summary.student_kl[..., None]
    return jnp.exp(own) * centred * weight[..., None]


_diverge_tiles.defvjp(_forward, _backward, symbolic_zeros=True)
