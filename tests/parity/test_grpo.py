import json

import numpy as np
import pytest

import jaxrl
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.rewards.scoring import Rewards
from jaxrl.tools.demo import MODEL
from tests import tiny
from tests.parity.peer import record_completions, trl_trainer

pytestmark = pytest.mark.parity
pytest.importorskip("trl")


def uneven(completion_ids, **kwargs):
    return [float(sum(ids) % 7) for ids in completion_ids]


def sometimes(completion_ids, n, **kwargs):
    return [None if m % 2 else float(len(ids)) for ids, m in zip(completion_ids, n, strict=True)]


def test_the_sampler_and_the_trainer_agree_on_real_weights(configure):
    objective = "objective={name: grpo, num_generations: 4, max_completion_length: 12, temperature: 0.7}"
    config = configure(objective, f"model.name={MODEL}", "data.max_length=128", "train.steps=1", "train.batch_size=2")
    rows = [{"question": "Hi"}, {"question": "Name a colour, a fruit and a city, and say why you like them."}]
    metrics = jaxrl.train(config, train_data=rows, reward_funcs=uneven).metrics
    print({name: value for name, value in metrics.items() if name.startswith("sampling")})
    assert metrics["sampling/sampling_logp_difference/max"] < 1.5e-4


@pytest.mark.parametrize("large", [False, True], ids=["plain", "several-steps-and-entropy"])
def test_trl_takes_the_same_steps_when_it_is_given_our_samples(configure, tmp_path, monkeypatch, large):
    import trl

    (tiny.write_model(tmp_path / "m") / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [2, *range(4, 264, 9)]})
    )
    options = {"num_generations": 4, "max_completion_length": 6, "temperature": 0.7, "beta": 0.1, "num_iterations": 2}
    options |= {"reward_weights": [1.0, 0.5], "epsilon": 0.05}
    if large:
        options |= {"steps_per_generation": 2, "entropy_coef": 0.5}
    overrides = (
        f"objective={json.dumps({'name': 'grpo'} | options)}",
        f"model.name={tmp_path / 'm'}",
        "data.shuffle=false",
    )
    config = configure(*overrides, "train.steps=4", "train.batch_size=2")
    rows = [{"prompt": pair["prompt"], "n": n} for n, pair in enumerate(tiny.text_pairs(4))]
    drawn = record_completions(monkeypatch)
    jaxrl.train(config, train_data=rows, reward_funcs=[uneven, sometimes])
    ours = tiny.read_metrics(tmp_path / "run")

    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", lambda *_, **__: (drawn.pop(0), None, None))
    # TRL deals single completions to the steps at random, and jaxrl whole groups in order.
    monkeypatch.setattr(trl.trainer.grpo_trainer, "shuffle_sequence_dict", lambda batch: batch)
    settings = options | {"per_device_train_batch_size": 8, "shuffle_dataset": False}
    trainer = trl_trainer("GRPO", config, rows, {"reward_funcs": [uneven, sometimes]}, **settings)
    trainer.train()
    assert not drawn
    for line, theirs in zip(ours, trainer.state.log_history[:-1], strict=True):
        for key in set(theirs) - {"step_time", "epoch", "policy_loss", "entropy_coef"}:
            np.testing.assert_allclose(line[key], theirs[key], rtol=1e-3, atol=1e-4, err_msg=f"{key} at {line['step']}")


def test_the_overlong_punishment_is_trls_which_a_config_can_also_name():
    named = {"name": "trl.rewards:get_soft_overlong_punishment"}
    named |= {"options": {"max_completion_len": 9, "soft_punish_cache": 4}}
    rewards = [{"name": "soft_overlong_punishment", "soft_punish_cache": 4}, named]
    both = Rewards(GRPOConfig(name="grpo", max_completion_length=9, rewards=rewards), None)
    (ours, theirs), _ = both({"completion_ids": [[1] * n for n in range(12)]}, ["line 1"] * 12, None)
    assert ours == theirs
