import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import group_advantages, grpo_loss
from jaxrl.losses.grpo import VARIANTS

# From TRL 1.20.0, by `python -m tests.recorded.trl_losses`.
CASES = [json.loads(line) for line in Path(__file__).with_name("grpo_losses.jsonl").read_text().splitlines()]
ARRAYS = ("logps", "old_logps", "advantages", "mask", "ref_logps")


def name_of(case):
    name = "-".join(str(value) for value in case["options"].values())
    return f"{name}-token_advantages" if np.ndim(case["advantages"]) == 2 else name


def loss_of(case, **changes):
    return grpo_loss(**{key: jnp.array(case[key]) for key in ARRAYS} | case["options"] | changes)


def value_and_grad(case, **changes):
    logps = changes.pop("logps", jnp.array(case["logps"]))
    return jax.jit(jax.value_and_grad(lambda x: loss_of(case, logps=x, **changes).mean()))(logps)


def test_the_recorded_cases_cover_every_loss():
    assert {case["options"]["loss_type"] for case in CASES} == set(VARIANTS)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_value_and_gradient_match_trl(case):
    loss, grad = value_and_grad(case)
    np.testing.assert_allclose(loss, case["loss"], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(grad, case["grad"], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("case", CASES[3::4], ids=name_of)
def test_masked_places_filler_rows_and_splitting_change_nothing(case):
    mask = np.array(case["mask"], bool)
    wild = {key: np.where(mask, case[key], value) for key, value in [("old_logps", -100), ("ref_logps", np.nan)]}
    if np.ndim(case["advantages"]) == 2:
        wild["advantages"] = np.where(mask, case["advantages"], np.nan)
    loss, grad = value_and_grad(case, **wild)
    np.testing.assert_allclose(grad, case["grad"], rtol=1e-5, atol=1e-6)
    first = jnp.arange(4) < 1
    halves = loss_of(case, example_mask=first) + loss_of(case, example_mask=~first)
    np.testing.assert_allclose([loss, halves.mean()], case["loss"], rtol=1e-5, atol=1e-6)

    loss, grad = value_and_grad(case, mask=np.zeros_like(mask), **wild)
    assert (loss, grad.any()) == (0, False)


def test_only_logps_gets_a_gradient():
    others = {key: jnp.array(CASES[1][key]) for key in ("old_logps", "ref_logps", "advantages")}
    grads = jax.grad(lambda others: loss_of(CASES[1], **others).mean())(others)
    assert not any(grad.any() for grad in grads.values())


def test_dr_grpo_divides_by_the_limit_and_not_by_the_width():
    case = next(case for case in CASES if case["options"]["loss_type"] == "dr_grpo")
    assert loss_of(case, max_completion_length=10).mean() == pytest.approx(case["loss"] / 2, rel=1e-5)


def test_vmap_gives_each_rows_sum():
    totals = jax.vmap(grpo_loss)(*(jnp.array(CASES[12][key]) for key in ARRAYS[:4]))
    assert totals.total.sum() / totals.weight.sum() == pytest.approx(CASES[12]["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss_type": "drgrpo"}, "Did you mean 'dr_grpo'"),
        ({"importance_sampling_level": "seq"}, "importance_sampling_level"),
        ({"loss_type": "cispo", "epsilon_high": None}, "caps the ratio at epsilon_high"),
        ({"beta": 0.1, "ref_logps": None}, "pass ref_logps"),
        ({"advantages": jnp.ones((4, 1))}, r"\[N\] or \[N, T\] advantages"),
    ],
)
def test_bad_options_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        loss_of(CASES[0], **changes)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_advantages_follow_the_formula_and_skip_unscored_rewards(scale):
    rewards = np.array([[1, 0, 0, 3], [2, np.nan, 5, 1]])
    spread = {
        "group": np.nanstd(rewards, 1, ddof=1, keepdims=True),
        "batch": np.nanstd(rewards, ddof=1),
        "none": 1 - 1e-4,
    }
    expected = np.nan_to_num((rewards - np.nanmean(rewards, 1, keepdims=True)) / (spread[scale] + 1e-4))
    np.testing.assert_allclose(group_advantages(rewards, scale_rewards=scale), expected, atol=1e-6)


def test_the_leave_one_out_baseline_is_the_mean_of_the_others():
    advantages = group_advantages(jnp.array([[1.0, 2.0, 6.0]]), scale_rewards="none", leave_one_out=True)
    np.testing.assert_allclose(advantages, [[1 - 4, 2 - 3.5, 6 - 1.5]], rtol=1e-6)


@pytest.mark.parametrize("rewards", [[0.35] * 8, [1e6 + 0.1] * 7, [np.nan] * 3, [np.nan, 2]])
def test_equal_rewards_give_exactly_zero(rewards):
    assert not jax.jit(group_advantages)(jnp.array([rewards])).any()


def test_a_group_of_one_is_refused():
    with pytest.raises(ValueError, match="two rewards or more"):
        group_advantages(jnp.ones((4, 1)))
