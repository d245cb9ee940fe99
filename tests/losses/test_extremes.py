"""A policy that has drifted far leaves the losses and their gradients finite."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.losses import dpo, grpo

LOGPS = (0.0, -1.0, -100.0, -3000.0)


def grid(*axes):
    return jnp.array(list(itertools.product(*axes))).T


def token_loss(logp, old_logp, advantage, ref_logp=0.0, **options):
    """The GRPO loss of a completion of one token, and its derivative."""

    def loss(logp):
        logps, old_logps, ref_logps = jnp.array([logp, old_logp, ref_logp])[:, None]
        return jaxrl.grpo_loss(logps, old_logps, advantage, jnp.ones(1), ref_logps=ref_logps, **options).total

    return jax.value_and_grad(loss)(logp)


@pytest.mark.parametrize("level", grpo.LEVELS)
@pytest.mark.parametrize("loss_type", grpo.VARIANTS)
def test_grpo_is_finite(loss_type, level):
    def loss(*point):
        options = {"loss_type": loss_type, "importance_sampling_level": level, "epsilon_high": 0.3}
        return token_loss(*point, beta=0.04, **options)

    assert np.isfinite(jax.jit(jax.vmap(loss))(*grid(LOGPS, LOGPS, (-2.0, 0.0, 2.0), LOGPS))).all()


@pytest.mark.parametrize(("advantage", "expected"), [(2.0, -2.4), (0.0, 0.0)])
def test_a_clipped_token_has_the_clipped_loss_and_no_gradient(advantage, expected):
    assert np.array(token_loss(0.0, -100.0, advantage)) == pytest.approx([expected, 0.0])


def test_a_bad_token_is_still_pushed_down_at_a_ratio_past_the_cap():
    assert token_loss(0.0, -100.0, -1.0)[1] > 1e30


@pytest.mark.parametrize("ref_logp", [0.0, -math.inf, math.nan])
def test_a_reference_of_no_weight_changes_nothing(ref_logp):
    def loss(beta):
        return token_loss(-100.0, -100.0, 2.0, ref_logp, beta=beta)

    np.testing.assert_array_equal([loss(0.0), jax.jit(loss)(0.0)], [[-2.0, -2.0]] * 2)


@pytest.mark.parametrize(("logp", "old_logp"), [(-9.0, -9.0), (-11.0, -10.0), (-30.0, -30.0), (-100.0, -1.0)])
def test_the_kl_follows_its_formula_far_from_the_reference(logp, old_logp):
    gap = -logp
    ratio = math.exp(logp - old_logp)
    value, slope = token_loss(logp, old_logp, 0.0, beta=1.0)
    assert value == pytest.approx((math.expm1(gap) - gap) * ratio, rel=1e-5)
    assert slope == pytest.approx(-gap * ratio, rel=1e-3)


@pytest.mark.parametrize("scale", ["group", "batch"])
def test_advantages_of_equal_rewards_have_the_slope_of_their_formula(scale):
    rewards = jnp.array([[0.35, 0.35, 0.35, np.nan], [np.nan] * 4])
    slopes = jax.jit(jax.grad(lambda x: jaxrl.group_advantages(x, scale_rewards=scale)[0, 0]))(rewards)
    # The deviation is 0, so only the 1e-4 divides.
    np.testing.assert_allclose(slopes * 1e-4, [[2 / 3, -1 / 3, -1 / 3, 0], [0] * 4], atol=1e-6)


def pair_losses_and_gradients(loss):
    def of_pair(*logps):
        value, slopes = jax.value_and_grad(loss, (0, 1))(*logps)
        return value, *slopes

    return jax.vmap(of_pair)(*grid(LOGPS, LOGPS, LOGPS, LOGPS))


@pytest.mark.parametrize("loss_type", dpo.VARIANTS)
def test_dpo_is_finite(loss_type):
    divergences = list(dpo.DIVERGENCES) if dpo.VARIANTS[loss_type].uses_divergence else ["reverse_kl"]
    if loss_type == "ipo":
        # The square of an exponential margin really is beyond float32.
        divergences = ["reverse_kl", "js_divergence"]
    options = {"loss_type": loss_type, "chosen_lengths": 3, "rejected_lengths": 5}
    if loss_type == "exo_pair":
        options["label_smoothing"] = 0.001

    def run(name):
        return pair_losses_and_gradients(lambda *logps: jaxrl.dpo_loss(*logps, f_divergence_type=name, **options))

    results = jax.jit(lambda: {name: run(name) for name in divergences})()
    assert [name for name in divergences if not np.isfinite(results[name]).all()] == []


def test_a_pair_that_is_won_by_far_costs_nothing_under_forward_kl():
    def loss(rejected):
        return jaxrl.dpo_loss(0.0, rejected, 0.0, 0.0, f_divergence_type="forward_kl")

    assert jax.value_and_grad(loss)(-100.0) == (0, 0)


def test_the_reference_free_losses_are_finite():
    def total(chosen, rejected, *_):
        pair = chosen, rejected
        return jaxrl.simpo_loss(*pair, 1, 0) + jaxrl.orpo_loss(*pair, 1, 0) + jaxrl.cpo_loss(*pair)

    assert np.isfinite(jax.jit(lambda: pair_losses_and_gradients(total))()).all()
