"""Log-probabilities straight from hidden states, a tile of the logits at a time."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Float, Int

from jaxrl.ops.explicit import accepts_explicit_sharding
from jaxrl.ops.head_split import HeadSplit
from jaxrl.ops.head_tiles import Compaction, Head, OnlineSoftmax, Tile, Tiles, walk_backward, walk_forward
from jaxrl.ops.masking import IGNORE, out_of_vocabulary
from jaxrl.ops.varying import varying_alike


class TokenScores(NamedTuple):
    """Statistics of the logits at each position, 0 where there is no target. The first two have a gradient."""

    logps: Float[Array, "*batch"]
    entropy: Float[Array, "*batch"]
    mean_logit: Float[Array, "*batch"]
    is_top: Float[Array, "*batch"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CappedUnembedding:
    """The output head of a model that caps its logits. A bare matrix would give other probabilities, unnoticed."""

    weight: Float[Array, "vocab embed"]
    final_logit_softcapping: float = field(metadata={"static": True})


@accepts_explicit_sharding
def token_logps(
    hidden: Float[Array, "*batch embed"],
    unembedding: Float[Array, "vocab embed"] | CappedUnembedding,
    targets: Int[Array, "*batch"],
    *,
    final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
) -> Float[Array, "*batch"]:
    """Computes `log_softmax(hidden @ unembedding.T)` at `targets`. It does not shift.

    Neither this nor its gradient builds the `[*batch, vocab]` logits, and a frozen `unembedding` costs no gradient.

    Args:
        hidden: The final hidden states, in whose dtype the products take their operands. float32 is multiplied in full
            precision, on a TPU too, unless `jax.default_matmul_precision` says otherwise; bfloat16 is faster there.
        unembedding: The output head's matrix, or what `LoadedModel.unembedding` returns, which has the model's cap.
        targets: The token to score at each position, or -100 for none.
        final_logit_softcapping: With a cap of `c`, as in Gemma 2, the logits are `c * tanh(logits / c)`.
        temperature: Divides the logits, after the cap. With a cap, it cannot be traced.

    Returns:
        Each target's log-probability in float32: 0 for -100, and NaN for any other id outside the vocabulary.

    >>> round(float(token_logps(jnp.ones((1, 3)), jnp.ones((4, 3)), jnp.array([2]))[0]), 4)
    -1.3863
    """
    cap = final_logit_softcapping
    if isinstance(unembedding, CappedUnembedding):
        if cap not in (None, unembedding.final_logit_softcapping):
            raise ValueError(
                f"final_logit_softcapping is {cap}, but the model's is {unembedding.final_logit_softcapping}. "
                "Leave it out."
            )
        cap = unembedding.final_logit_softcapping
        unembedding = unembedding.weight
    check_temperature(temperature, cap)
    hidden, cap = at_temperature(hidden, cap, temperature)
    return token_scores(hidden, unembedding, targets, soft_cap=cap).logps


def check_temperature(temperature: float, *caps: float | None) -> None:
    """Refuses a temperature that is not positive, or one that is traced if any head has a cap."""
    if isinstance(temperature, Real):
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be finite and greater than 0, but is {temperature}.")
    elif any(cap is not None for cap in caps):
        raise ValueError("With capped logits, temperature must be a Python number. Under jit, make it static.")


def at_temperature(
    hidden: Float[Array, "*batch embed"], cap: float | None, temperature: float
) -> tuple[Float[Array, "*batch embed"], float | None]:
    """Divides the hidden states and the cap by `temperature`, which is the same as dividing the capped logits."""
    return jnp.asarray(hidden) / temperature, None if cap is None else cap / temperature


def token_scores(
    hidden: Float[Array, "*batch embed"],
    unembedding: Float[Array, "vocab embed"],
    targets: Int[Array, "*batch"],
    *,
    soft_cap: float | None = None,
) -> TokenScores:
    """`token_logps`, with the statistics that the same pass over the logits gives."""
    if hidden.shape[:-1] != targets.shape or unembedding.shape[1:] != hidden.shape[-1:]:
        raise ValueError(
            "Expected hidden [..., D], unembedding [V, D] and targets [...], "
            f"but got {hidden.shape}, {unembedding.shape} and {targets.shape}."
        )
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise ValueError(f"A soft cap must be finite and greater than 0, but is {soft_cap}. Pass None for no cap.")
    compaction = Compaction(jnp.asarray(targets) != IGNORE)
    hidden, table, compacted = varying_alike(
        compaction.apply(hidden), jnp.asarray(unembedding), compaction.apply(targets, IGNORE)
    )
    head = Head(hidden, table, soft_cap, HeadSplit.on_current_mesh(len(hidden), table.shape))
    unknown = out_of_vocabulary(targets, len(table))
    return jax.tree.map(lambda x: jnp.where(unknown, jnp.nan, compaction.undo(x)), _score_tiles(head, compacted))


@jax.custom_vjp
def _score_tiles(head: Head, targets: Int[Array, "rows length"]) -> TokenScores:
    return walk_forward(_scores, (head,), targets != IGNORE, targets)[0]


class _Running(NamedTuple):
    softmax: OnlineSoftmax
    total: Array
    picked: Array


def _scores(tiles: Tiles, targets: Int[Array, "rows length"]) -> tuple[TokenScores, Float[Array, "rows length"]]:
    """The scores, and the logsumexp of each position's logits."""

    def update(running: _Running, tile: Tile, targets: Array) -> _Running:
        (logits,) = tile.logits
        return _Running(
            running.softmax.update(logits, tile.is_new, logits),
            running.total + jnp.where(tile.is_new, logits, 0.0).sum(-1),
            running.picked + jnp.where(targets[..., None] == tile.ids, logits, 0.0).sum(-1),
        )

    seen = tiles.fold(update, _Running(OnlineSoftmax.start(tiles, 1), tiles.zeros(), tiles.zeros()), targets)
    softmax = seen.softmax.finish(tiles.split)
    total, picked = map(tiles.split.sum_over_vocabulary, (seen.total, seen.picked))
    scores = TokenScores(
        logps=picked - softmax.peak - softmax.log_mass,
        entropy=softmax.normaliser - softmax.means[0],
        mean_logit=total / tiles.vocabulary,
        is_top=(picked >= softmax.peak).astype(jnp.float32),
    )
    return scores, softmax.normaliser


def _forward(primals: Head, given_targets: CustomVJPPrimal) -> tuple[TokenScores, tuple]:
    head, targets = custom_vjp_primal_tree_values((primals, given_targets))
    scores, normaliser = walk_forward(_scores, (head,), targets != IGNORE, targets)
    return scores, (head, targets, normaliser, scores.entropy, primals.trained_marker)


class _ByPosition(NamedTuple):
    """What the backward pass reads at each position."""

    targets: Int[Array, "rows length"]
    normaliser: Float[Array, "rows length"]
    entropy: Float[Array, "rows length"]
    d_logps: Float[Array, "rows length"]
    d_entropy: Float[Array, "rows length"] | None


def _backward(residuals: tuple, cotangents: TokenScores) -> tuple[Head | None, None]:
    d_logps, d_entropy = (None if isinstance(x, SymbolicZero) else x for x in (cotangents.logps, cotangents.entropy))
    if d_logps is None and d_entropy is None:
        return None, None
    head, targets, normaliser, entropy, marker = residuals
    d_logps = jnp.zeros_like(normaliser) if d_logps is None else d_logps
    given = _ByPosition(targets, normaliser, entropy, d_logps, d_entropy)
    return walk_backward(_d_logits, (head,), targets != IGNORE, given, trained=marker is not None), None


def _d_logits(tile: Tile, given: _ByPosition) -> Float[Array, "rows chunk block"]:
    targets, normaliser, entropy, d_logps, d_entropy = jax.tree.map(lambda x: x[..., None], given)
    logps = tile.logits[0] - normaliser
    probabilities = jnp.exp(logps)
    d_logits = ((targets == tile.ids) - probabilities) * d_logps
    return d_logits if d_entropy is None else d_logits - probabilities * (logps + entropy) * d_entropy


_score_tiles.defvjp(_forward, _backward, symbolic_zeros=True)
