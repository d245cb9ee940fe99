"""A loss of one's own. Each is a paper's formula, and must train as the built-in of that name does."""

import pytest

import jaxrl
from jaxrl import UserError
from tests import tiny
from tests.objectives.gradients import assert_same, first_batch
from tests.training.runs import interrupted

LOSSES = """
import jax, jax.numpy as jnp

def ipo(chosen_logps, rejected_logps, ref_chosen_logps, ref_rejected_logps, chosen_lengths, rejected_lengths, beta):
    gap = (chosen_logps - ref_chosen_logps) / chosen_lengths - (rejected_logps - ref_rejected_logps) / rejected_lengths
    # This adds nothing to a real pair, and has no finite gradient at a log-probability of 0.
    return (gap - 0.5 / beta) ** 2 + 0 * jnp.sqrt(-chosen_logps)

def ppo(logps, old_logps, advantages, ref_logps, beta, **others):
    ratio, advantages, gap = jnp.exp(logps - old_logps), advantages[:, None], ref_logps - logps
    kl = ratio * (jnp.exp(gap) - gap - 1)
    return -jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages) + beta * kl + 0 * jnp.sqrt(-logps)

def likelihood(logps): return -logps
def mean(chosen_logps): return chosen_logps.mean()
def each_completion(logps): return logps.sum(-1)
def centred(chosen_logps): return chosen_logps - chosen_logps.mean()
def divided(logps, mask): return logps / mask.sum()
def misnamed(policy_logps): return policy_logps
def branching(chosen_logps): return chosen_logps if chosen_logps[0] else -chosen_logps
def several(chosen_logps): return chosen_logps, chosen_logps
def counts(chosen_logps, rejected_logps): return chosen_logps < rejected_logps
def scaled(chosen_logps): return -chosen_logps / len(chosen_logps)
def fixed(ref_chosen_logps): return -ref_chosen_logps
def logarithm(chosen_logps): return jnp.log(chosen_logps)
def looping(chosen_logps): return jax.lax.while_loop(lambda x: False, lambda x: x / 2, chosen_logps)
def plain(chosen_logps): return -chosen_logps
"""
GRPO = "objective={name: grpo, rewards: length, num_generations: 4, max_completion_length: 5}"


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "losses.py").write_text(LOSSES)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["objective.layout=concatenated", "mesh.fsdp=2"]])
def test_a_preference_loss_gives_the_built_in_s_gradient_in_a_mixture(configure, file, overrides):
    weights = "objective.loss_weights=[2, 0.5]"
    own = first_batch(configure(f"objective.loss_type=['{file}:ipo', sft]", weights, *overrides))
    assert_same(own, first_batch(configure("objective.loss_type=[ipo, sft]", weights)))


@pytest.mark.slow
def test_a_policy_loss_trains_as_the_built_in_does(configure, file, tmp_path):
    def parity(completion_ids):
        return [sum(ids) % 2 for ids in completion_ids]

    settings = GRPO, "objective.beta=0.1", "objective.num_iterations=2", "train.steps=4"
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'dapo'}"), reward_funcs=parity)
    jaxrl.train(configure(*settings, f"objective.loss_type={file}:ppo"), reward_funcs=parity)
    for own, expected in zip(tiny.read_metrics(tmp_path / "run"), tiny.read_metrics(tmp_path / "dapo"), strict=True):
        for name in ("loss", "grad_norm", "kl", "reward"):
            assert own[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-6)


@pytest.mark.slow
def test_a_policy_loss_sees_groups_without_advantage_and_an_edit_is_warned_of(configure, file, tmp_path, caplog):
    config = configure(GRPO, f"objective.loss_type={file}:likelihood", "train.steps=2")
    interrupted(config, after=1, reward_funcs=lambda prompts: [0] * len(prompts))
    assert tiny.read_metrics(tmp_path / "run")[0]["grad_norm"] > 0
    file.write_text(LOSSES + "A_CONSTANT = 2")
    jaxrl.train(config, reward_funcs=lambda prompts: [0] * len(prompts))
    assert "The losses were likelihood (source" in caplog.text


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("mean", [], r"mean in .*losses.py returned float32 of shape \(\), .* one loss for each pair"),
        ("each_completion", [GRPO], r"returned float32 of shape \(5,\), .* one loss for each token"),
        ("several", [], "returned a tuple"),
        ("counts", [], "returned bool"),
        ("centred", [], "depends on the other rows"),
        ("divided", [GRPO], "depends on the other rows"),
        ("scaled", [], "on their number"),
        ("fixed", [], "has no gradient"),
        ("logarithm", [], "only NaN"),
        ("looping", [], "cannot be differentiated"),
        ("plain", ["objective.beta=0.2"], "beta has no effect"),
        ("misnamed", [], "policy_logps.* may take these keywords: chosen_lengths, chosen_logps, ref_chosen_logps"),
        ("branching", [], r"(?s)losses.py line 20\). It is compiled by jax.jit"),
        ("ppo", [GRPO], r"ref_logps \(None here\)"),
        ("likelihood", [GRPO, "objective.beta=0.1"], "beta has no effect, since likelihood does not take ref_logps"),
        ("likelihood", [GRPO, "objective.epsilon=0.3"], "epsilon has no effect"),
        ("ipo", ["objective.label_smoothing=0.1"], "label_smoothing has no effect"),
        ("ipoo", [], "has no function ipoo. Did you mean 'ipo'"),
    ],
)
def test_a_wrong_loss_is_refused_before_the_run_starts(configure, file, tmp_path, name, overrides, message):
    with pytest.raises(UserError, match=message):
        jaxrl.train(configure(*overrides, f"objective.loss_type={file}:{name}"))
    assert not (tmp_path / "run").exists()


def test_a_function_in_a_config_is_refused_with_the_way_to_name_it():
    with pytest.raises(UserError, match=r"objective\.loss_type.*file\.py:function"):
        jaxrl.train({"model": {"name": "any"}, "objective": {"name": "dpo", "loss_type": lambda: 0}})
