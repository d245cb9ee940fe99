"""`tests/parity/objectives` compares whole steps with TRL's."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import kto_loss

LABELS = jnp.array([True, False, True, False])


@pytest.mark.parametrize(("kl", "reference_point"), [(2.0, 2.0), (-2.0, 0.0)])
def test_equation_8_of_the_paper(kl, reference_point):
    ratios = [3.0, 3.0, -1.0, -1.0]
    losses = kto_loss(jnp.array(ratios) - 7, jnp.full(4, -7.0), LABELS, kl, beta=0.5, undesirable_weight=3.0)
    gains = [1 / (1 + math.exp(-0.5 * (ratio - reference_point))) for ratio in ratios]
    np.testing.assert_allclose(losses, [1 - gains[0], 3 * gains[1], 1 - gains[2], 3 * gains[3]], rtol=1e-6)


def test_no_gradient_reaches_the_kl_or_a_masked_answer_and_extremes_stay_finite():
    def total(logps, kl):
        return kto_loss(logps, jnp.zeros(4), LABELS.astype(int), kl, example_mask=jnp.arange(4) < 3).sum()

    loss, (by_logps, by_kl) = jax.value_and_grad(total, (0, 1))(jnp.array([1.0, 1.0, -1e30, jnp.nan]), 1.0)
    assert (loss, by_kl) == (2.0, 0.0)
    np.testing.assert_allclose(by_logps, [-0.025, 0.025, 0, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": LABELS[:, None]}, "one value per answer"),
        ({"kl": jnp.zeros(4)}, "kl is one number"),
        ({"beta": 0.0}, "beta must be greater than 0"),
        ({"desirable_weight": -1}, "desirable_weight must be at least 0"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        kto_loss(**{"logps": jnp.zeros(4), "ref_logps": jnp.zeros(4), "labels": LABELS, "kl": 0.0} | changes)
