"""Rollouts that serve several steps, and dynamic sampling."""

import itertools
import json

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.data.batching.order import spare_examples
from jaxrl.inference.completions import Completions, no_images
from jaxrl.objectives.feed import TrainerState
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.dynamic_sampling import choose_groups
from jaxrl.objectives.grpo.format import ADVANTAGES, IS_FRESH
from jaxrl.objectives.rollout import rollout_metrics
from jaxrl.objectives.sampling.sampler import GroupSampler
from jaxrl.training.job import Job
from tests import tiny
from tests.objectives.grpo.test_grpo import grpo  # noqa: F401
from tests.training.runs import assert_same_run

# ruff: noqa: F811


@pytest.mark.parametrize(
    ("rounds", "chosen"),
    [
        (["1111"], [0, 1, 2, 3]),
        # One is missing at a rate of 3 in 4, so two are drawn, and the second is left over.
        (["1101", "11"], [0, 1, 4, 3]),
        (["0101", "0010", "011"], [6, 1, 9, 3]),
        (["0000", "0000", "0100"], [9, 1, 2, 3]),
    ],
)
def test_groups_with_equal_rewards_give_their_places_to_later_ones_up_to_the_limit(rounds, chosen):
    first, *later = (np.array([mark == "1" for mark in marks]) for marks in rounds)

    def draw(count):
        assert count == len(later[0])
        return later.pop(0)

    assert (choose_groups(first, draw, max_rounds=3).tolist(), later) == (chosen, [])


def test_spares_are_new_to_their_rollout_until_the_data_runs_out():
    def spares(seed, number):
        return list(itertools.islice(spare_examples(50, [3, 4], seed, number), 98))

    assert sorted([3, 4, *spares(0, 0)[:48]]) == sorted(spares(0, 0)[48:]) == list(range(50))
    assert spares(1, 0) != spares(0, 0) != spares(0, 1)


def test_a_rollouts_batches_take_turns():
    config = GRPOConfig(name="grpo", steps_per_generation=3, num_iterations=2)
    assert [config.batch_after(steps) for steps in range(10)] == [0, 1, 2, 0, 1, 2, 3, 4, 5, 3]


def test_what_the_steps_of_a_filtered_rollout_train_on_and_log(configure, grpo, monkeypatch, caplog):
    firsts = []

    def scripted(self, params, prompts, number, *, first, on_group, **_):
        """Each completion of the prompt `n` is the token `100 + n`, `n % 5 + 1` times."""
        firsts.append(first)
        numbers = np.array([[prompt.record.fields["n"]] * 4 for prompt in prompts])
        sampled = np.arange(5) <= numbers[..., None] % 5
        drawn = Completions(
            sampled * (100 + numbers[..., None]),
            sampled * -1.0,
            sampled.sum(-1),
            numbers >= 0,
            sampled,
            np.zeros((*sampled.shape, 0), np.uint16),
            no_images(numbers.shape),
        )
        for index in range(len(prompts)):
            on_group(index, Completions(*(array[index] for array in drawn)))
        return drawn

    def only_odd(n):
        return [index % 2 * (m % 2) for index, m in enumerate(n)]

    monkeypatch.setattr(GroupSampler, "draw", scripted)
    keys = "dynamic_sampling=true", "max_sampling_rounds=2", "steps_per_generation=2", "num_iterations=2"
    job = Job(configure(*grpo, *(f"objective.{key}" for key in keys)), jax.devices(), only_odd)
    dataset = job.read("train")["train"]
    feed, examples = job.objective.make_feed(job.mesh, job.microbatch_shape(dataset), [dataset]), dataset.examples

    def steps(stored):
        batches, spares = (
            [[examples[n] for n in batch] for batch in ([0, 1, 2], [4])],
            [examples[n] for n in (6, 3, 5, 6)],
        )
        return feed.prepare_steps(batches, 0, spares, stored)({}, TrainerState(0, 4, 0))

    def trained_tokens(batch):
        tokens = [rows.tokens[rows.extras[ADVANTAGES] != 0] for rows, _ in batch.microbatches]
        return set(itertools.chain(*tokens))

    batches, serialise = steps(None)
    # Prompts 3 and 5 take the places of 0 and 2, and nothing is left for that of 4.
    for made in (batches, steps(serialise()).batches):
        assert [trained_tokens(batch) for batch in made] == [{103, 101, 105}, set()] * 2
    assert firsts == [0, 4]
    assert [bool(batch.microbatches[0].shared[IS_FRESH]) for batch in batches[::2]] == [True, False]
    tokens = 4 * (4 + 2 + 1 + 5)
    assert [batch.weights["policy"] for batch in batches] == [tokens * 3 / 4, tokens / 4] * 2
    sampled = 4 * sum(len(examples[n].prompt) + n % 5 + 1 for n in (0, 1, 2, 4, 6, 3, 5, 6))
    assert [batch.stats.tokens for batch in batches] == [sampled, 0, 0, 0]
    expected = {"reward": 0.5 / 4, "frac_reward_zero_std": 3 / 4, "completions/mean_length": (1 + 2 + 3 + 5) / 4}
    expected |= {"dynamic_sampling/rounds": 2, "dynamic_sampling/extra_prompts": 4}
    expected |= {"dynamic_sampling/frac_unfilled": 1 / 4}
    assert expected.items() <= rollout_metrics([batches[0].rollout]).items()
    assert [line["advantage"] != 0 for line in batches[0].samples[::4]] == [False, True, False, False]
    assert "raise objective.max_sampling_rounds" in caplog.text


@pytest.mark.slow
def test_a_run_made_longer_or_forked_within_a_filtered_rollout_is_the_unbroken_one(configure, grpo, tmp_path):
    keys = "dynamic_sampling=true", "steps_per_generation=2", "num_iterations=2"
    settings = *grpo, f"objective.rewards={tmp_path}/rewards.py:only_odd", *(f"objective.{key}" for key in keys)
    settings = *settings, "optimizer.schedule=constant", "train.steps=6"
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'unbroken'}"))
    lines = tiny.read_metrics(tmp_path / "unbroken")
    assert all(line["dynamic_sampling/frac_unfilled"] < line["frac_reward_zero_std"] for line in lines)
    # Seven prompts make three batches, and each takes two steps.
    assert lines[-1]["epoch"] == 1

    jaxrl.train(configure(*settings, "train.steps=1"))
    fork = f"train.resume_from_checkpoint={tmp_path / 'run'}", f"output_dir={tmp_path / 'fork'}"
    jaxrl.train(configure(*settings, *fork))
    jaxrl.train(configure(*settings, "objective.concurrent_rewards=true"))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert json.loads((tmp_path / "fork" / "run.json").read_text())["forked_from"]["batch_offset"] == 0
    forked, unbroken = (tiny.read_weights(tmp_path / name / "model") for name in ("fork", "unbroken"))
    jax.tree.map(np.testing.assert_array_equal, forked, unbroken)
