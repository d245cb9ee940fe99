import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import dpo_loss
from jaxrl.losses.dpo import VARIANTS

# From TRL 1.20.0, by `python -m tests.recorded.trl_losses`.
CASES = [json.loads(line) for line in Path(__file__).with_name("dpo_losses.jsonl").read_text().splitlines()]
LOGPS = ("chosen_logps", "rejected_logps", "ref_chosen_logps", "ref_rejected_logps")
LENGTHS = ("chosen_lengths", "rejected_lengths")
ONE = [jnp.array([-1.0])] * 4


def name_of(case):
    return "-".join(str(value) for value in case["options"].values())


def value_and_grads(case, spread=jnp.array, **options):
    def mean_loss(*logps):
        lengths = {key: spread(case[key]) for key in LENGTHS}
        return dpo_loss(*logps, **lengths, **case["options"], **options).sum() / len(case["chosen_logps"])

    return jax.jit(jax.value_and_grad(mean_loss, (0, 1)))(*(spread(case[key]) for key in LOGPS))


def test_the_recorded_cases_cover_every_loss():
    assert {case["options"]["loss_type"] for case in CASES} == set(VARIANTS)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_value_and_gradient_match_trl(case):
    loss, grads = value_and_grads(case)
    np.testing.assert_allclose(loss, case["loss"], rtol=1e-5)
    np.testing.assert_allclose(grads, [case["grad_chosen"], case["grad_rejected"]], rtol=2e-5, atol=1e-7)


@pytest.mark.parametrize("case", CASES[:15], ids=name_of)
def test_masked_pairs_change_nothing_even_when_they_hold_nan(case):
    real = np.array([1, 2, 4, 5, 7])

    def spread(values):
        return jnp.full(8, jnp.nan).at[real].set(jnp.array(values))

    loss, grads = value_and_grads(case, spread, example_mask=jnp.zeros(8, bool).at[real].set(True))
    np.testing.assert_allclose(loss, case["loss"], rtol=1e-5)
    np.testing.assert_allclose(grads[0], np.nan_to_num(spread(case["grad_chosen"])), rtol=2e-5, atol=1e-7)


def test_sigmoid_applies_label_smoothing_as_conservative_dpo():
    loss = dpo_loss(jnp.array([9.0]), *ONE[1:], label_smoothing=0.2)
    assert loss[0] == pytest.approx(0.8 * math.log(1 + math.exp(-1)) + 0.2 * math.log(1 + math.e))


def test_alpha_divergence_is_reverse_kl_at_one():
    loss = dpo_loss(jnp.array([9.0]), *ONE[1:], f_divergence_type="alpha_divergence", f_alpha_divergence_coef=1.0)
    assert loss[0] == pytest.approx(math.log(1 + math.exp(-1)))


def test_discopop_stays_finite_far_on_the_wrong_side():
    loss, grad = jax.value_and_grad(lambda x: dpo_loss(x, *ONE[1:], loss_type="discopop")[0])(jnp.array([-2001.0]))
    assert (loss, grad[0]) == pytest.approx((200, -0.1))


def test_vmap_over_pairs_and_over_a_traced_beta():
    logps = [jnp.array(CASES[0][key]) for key in LOGPS]
    np.testing.assert_allclose(jax.vmap(dpo_loss)(*logps), dpo_loss(*logps), rtol=1e-6)
    losses = jax.vmap(lambda beta: dpo_loss(*logps, beta=beta).mean())(jnp.array([0.05, 0.5]))
    assert losses[0] == pytest.approx(CASES[0]["loss"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "sigmod"}, "Did you mean 'sigmoid'"),
        ({"f_divergence_type": "forward"}, "Did you mean 'forward_kl'"),
        ({"beta": -1}, "beta must be greater than 0"),
        ({"beta": np.float32(-1)}, "beta must be greater than 0"),
        ({"discopop_tau": 1.0}, "discopop_tau has no effect"),
        ({"loss_type": "discopop", "discopop_tau": 0.0}, "greater than 0"),
        ({"loss_type": "ipo"}, "pass chosen_lengths"),
        ({"loss_type": "exo_pair"}, "infinite without label_smoothing"),
        ({"loss_type": "robust", "label_smoothing": 0.5}, "below 0.5"),
        ({"loss_type": "hinge", "label_smoothing": 0.1}, "no label smoothing"),
        ({"loss_type": "apo_zero", "f_divergence_type": "forward_kl"}, "reverse_kl only"),
        ({"example_mask": jnp.ones((1, 1), bool)}, "one value per pair"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        dpo_loss(*ONE, **options)
