"""Log-likelihoods of labels under logits."""

from numbers import Real

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.losses.weighted import WeightedSum, masked_sum, widen
from jaxrl.ops.masking import IGNORE, out_of_vocabulary


def sequence_logps(
    logits: Float[Array, "*batch time vocab"], labels: Int[Array, "*batch time"]
) -> Float[Array, "*batch"]:
    """Computes the log-probability of each row. It shifts by one: `logits[t]` scores `labels[t + 1]`.

    Args:
        logits: A decoder's output.
        labels: Its input tokens, with -100 where they are not scored.

    Returns:
        Each row's sum, in float32. It is NaN if a label lies outside the vocabulary.

    >>> round(float(sequence_logps(jnp.zeros((1, 3, 2)), jnp.array([[-100, 1, 0]]))[0]), 4)
    -1.3863
    """
    _check_shapes(logits, labels)
    labels = labels[..., 1:]
    return _pick(_log_softmax(logits[..., :-1, :], labels), labels).sum(-1)


def cross_entropy(
    logits: Float[Array, "*batch vocab"], labels: Int[Array, "*batch"], *, label_smoothing: float = 0.0
) -> WeightedSum:
    """Computes the cross-entropy of labels under logits. It does not shift.

    Args:
        logits: The scores of every token at each position.
        labels: The right token at each position, or -100 where none is scored.
        label_smoothing: The share of the target that moves onto the uniform distribution (Szegedy et al. 2016).

    Returns:
        The sum over the scored labels, and their count. Take its `.mean()`.

    >>> round(float(cross_entropy(jnp.zeros((2, 4)), jnp.array([3, -100])).mean()), 4)
    1.3863
    """
    _check_shapes(logits, labels)
    if isinstance(label_smoothing, Real) and not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, but is {label_smoothing}.")
    logps = _log_softmax(logits, labels)
    # Without smoothing, a token that the model rules out with -inf must not reach the mean.
    uniform = jnp.where(label_smoothing > 0, logps, 0.0).mean(-1)
    return masked_sum(-(1 - label_smoothing) * _pick(logps, labels) - label_smoothing * uniform, labels != IGNORE)


def _log_softmax(logits: Float[Array, "*batch vocab"], labels: Int[Array, "*batch"]) -> Float[Array, "*batch vocab"]:
    # Models leave NaN at padding; it would reach the gradient through the softmax.
    return jax.nn.log_softmax(jnp.where((labels != IGNORE)[..., None], widen(logits), 0.0))


def _pick(logps: Float[Array, "*batch vocab"], labels: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
    """Each label's entry: 0 for -100, and NaN for any other label outside the vocabulary."""
    vocabulary = logps.shape[-1]
    picked = jnp.where(labels[..., None] == jnp.arange(vocabulary), logps, 0.0).sum(-1)
    return jnp.where(out_of_vocabulary(labels, vocabulary), jnp.nan, picked)


def _check_shapes(logits: Array, labels: Array) -> None:
    if logits.shape[:-1] != labels.shape:
        raise ValueError(f"logits {logits.shape} must have the shape of labels {labels.shape} plus a vocabulary axis.")
