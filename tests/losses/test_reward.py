import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import reward_loss


def test_a_worked_example_with_margins_and_centring():
    losses = reward_loss(
        jnp.array([2.0, -1.0]), jnp.array([0.5, 1.0]), margin=jnp.array([0.5, 0.0]), center_rewards_coefficient=0.1
    )
    np.testing.assert_allclose(losses, [math.log(1 + math.exp(-1)) + 0.625, math.log(1 + math.exp(2))], rtol=1e-6)


def test_extreme_and_masked_pairs_have_finite_gradients():
    chosen, margin = jnp.array([-1e4, 1e4, jnp.nan]), jnp.array([0.0, 0.0, jnp.nan])

    def total(chosen):
        return reward_loss(chosen, jnp.zeros(3), margin=margin, example_mask=jnp.array([True, True, False])).sum()

    loss, gradient = jax.value_and_grad(total)(chosen)
    assert (loss, gradient.tolist()) == (1e4, [-1.0, 0.0, 0.0])


def test_bfloat16_rewards_give_a_float32_loss():
    assert reward_loss(*jnp.ones((2, 3), jnp.bfloat16)).dtype == jnp.float32


@pytest.mark.parametrize(
    ("rejected", "options", "message"),
    [
        (np.zeros((2, 1)), {}, "one value per pair"),
        (np.zeros(2), {"margin": np.zeros(3)}, "one value per pair"),
        (np.zeros(2), {"center_rewards_coefficient": -1.0}, "at least 0"),
    ],
)
def test_mistakes_are_refused(rejected, options, message):
    with pytest.raises(ValueError, match=message):
        reward_loss(np.zeros(2), rejected, **options)
