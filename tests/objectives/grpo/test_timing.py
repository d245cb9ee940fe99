"""The split of a GRPO step's time. Delays of known length stand in for slow work."""

import time

import jax
import jax.numpy as jnp
import pytest

import jaxrl
from jaxrl.objectives.grpo.rewards.scoring import Notes
from jaxrl.training.step import Programs
from tests import tiny

PARTS = ("sampling_time", "reward_time", "update_time")
REWARD_SECONDS, UPDATE_SECONDS = 0.2, 0.6


@pytest.mark.slow
@pytest.mark.parametrize("iterations", [1, 2])
def test_each_part_is_booked_where_it_was_spent(configure, tmp_path, monkeypatch, iterations):
    update = Programs._update

    def slow_update(self, state, accumulator, step):
        """The delay is on the device, so the host runs ahead of it."""
        zero = jax.pure_callback(lambda x: time.sleep(UPDATE_SECONDS) or x * 0, jnp.zeros(()), accumulator.loss)
        return update(self, state, accumulator._replace(loss=accumulator.loss + zero), step)

    def slow_reward(completion_ids):
        time.sleep(REWARD_SECONDS)
        return [sum(ids) % 7 for ids in completion_ids]

    monkeypatch.setattr(Programs, "_update", slow_update)
    objective = f"{{name: grpo, num_generations: 2, max_completion_length: 3, num_iterations: {iterations}}}"
    config = configure(f"objective={objective}", "train.steps=8", "train.log_every=4")
    jaxrl.train(
        config, train_data=[{"prompt": pair["prompt"]} for pair in tiny.text_pairs(8)], reward_funcs=slow_reward
    )
    lines = tiny.read_metrics(tmp_path / "run")
    for line in lines:
        assert sum(line[part] for part in PARTS) == pytest.approx(line["step_time"])
    # The first line includes compilation.
    sampling, rewards, updates = (lines[-1][part] for part in PARTS)
    assert 0 < sampling < UPDATE_SECONDS / 4
    assert REWARD_SECONDS <= rewards * iterations < 2 * REWARD_SECONDS
    assert updates >= 0.95 * UPDATE_SECONDS


def test_a_reward_that_logs_a_time_of_the_same_name_keeps_it():
    notes = Notes()
    notes.log_metric("reward_time", 2)
    assert notes.metrics == [("extra/reward_time", 2.0)]
