import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl import WeightedSum, cross_entropy, sequence_logps


def test_sequence_logps_shifts_by_one_and_skips_ignored_labels():
    probabilities = jnp.array([[[0.5, 0.5], [0.2, 0.8], [0.9, 0.1], [0.3, 0.7]]])
    logps = sequence_logps(jnp.log(probabilities) + 3, jnp.array([[1, -100, 1, 0]]))
    assert logps[0] == pytest.approx(math.log(0.8 * 0.9))


def test_sums_stay_apart_in_bfloat16():
    logits = jnp.array([[[0, 300], [0, 0.7], [0, 0]], [[0, 300], [0, 0.2], [0, 0]]], jnp.bfloat16)
    logps = sequence_logps(logits, jnp.array([[-100, 0, 1]] * 2))
    np.testing.assert_allclose(logps, [-300.403, -300.598], atol=2e-3)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_matches_optax(smoothing):
    logits = jax.random.normal(jax.random.key(0), (2, 3, 7))
    labels = jnp.array([[1, 6, -100], [0, -100, -100]])
    expected = optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(labels, 7), smoothing))
    total, weight = cross_entropy(logits, labels, label_smoothing=smoothing)
    assert (total, weight) == pytest.approx((float(expected[labels >= 0].sum()), 3))


def test_microbatches_are_weighted_by_their_tokens():
    def tokens_at(loss, count):
        logits = jnp.log(jnp.array([[math.exp(-loss), 1 - math.exp(-loss)]] * count))
        return cross_entropy(logits, jnp.zeros(count, int))

    assert (tokens_at(4, 1) + tokens_at(1, 9)).mean() == pytest.approx(1.3)


def test_nan_at_ignored_places_and_ruled_out_tokens_stay_out_of_the_gradient():
    logits = jnp.array([[0.0, 0.0, -jnp.inf], [jnp.nan] * 3])
    loss, grad = jax.value_and_grad(lambda x: cross_entropy(x, jnp.array([0, -100])).mean())(logits)
    assert loss == pytest.approx(math.log(2))
    np.testing.assert_allclose(grad, [[-0.5, 0.5, 0], [0, 0, 0]])


def test_no_labels_give_a_mean_of_zero():
    assert cross_entropy(jnp.ones((2, 3)), jnp.array([-100, -100])).mean() == 0


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_outside_the_vocabulary_is_nan_and_never_another_token(label):
    assert jnp.isnan(cross_entropy(jnp.ones((1, 3)), jnp.array([label])).total)


def test_mismatched_shapes_are_refused():
    with pytest.raises(ValueError, match="plus a vocabulary axis"):
        sequence_logps(jnp.ones((2, 4, 3)), jnp.ones((2, 3), int))


def test_the_built_in_sum_joins_weighted_sums():
    parts = [WeightedSum(4.0, 1.0), WeightedSum(8.0, 7.0), WeightedSum(0.0, 2.0)]
    assert sum(parts) == WeightedSum(12.0, 10.0)
    assert jax.jit(sum)(parts).mean() == pytest.approx(1.2)
    with pytest.raises(TypeError):
        sum(parts, start=1)
