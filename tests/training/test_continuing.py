"""Longer runs and forks, held to the run that was never broken."""

import json
import logging
import shutil

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import UserError
from jaxrl.training import job
from tests import tiny, tiny_xlnet
from tests.training.processes import finish, hosts, logged_steps, wait_until
from tests.training.runs import assert_same_run, killed, saved, snapshot

pytestmark = pytest.mark.shares_programs

PROMPTS = [{"prompt": row["prompt"], "n": n} for n, row in enumerate(tiny.text_pairs(10))]
GRPO = "objective={name: grpo, num_generations: 2, max_completion_length: 3, beta: 0.1, num_iterations: 2}"


def uneven(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]


@pytest.fixture(autouse=True)
def _log_all(caplog):
    caplog.set_level(logging.INFO, "jaxrl")


@pytest.fixture
def fork(configure, tmp_path):
    """The config of a fork of the small run."""
    source = f"train.resume_from_checkpoint={tmp_path / 'run'}"
    return lambda *overrides: configure(f"output_dir={tmp_path / 'fork'}", source, *overrides)


@pytest.fixture(params=["dpo", "lora", "grpo", "xlnet"])
def kind(request, tmp_path):
    """Overrides and arguments. After 3 steps GRPO has used half of a rollout, and XLNet has a memory."""
    if request.param == "xlnet":
        model = f"model.name={tiny_xlnet.write_model(tmp_path / 'xlnet')}"
        overrides = [model, "objective={name: plm, num_predict: 6, perm_size: 6}", "data.max_length=24"]
        return overrides, {"train_data": tiny_xlnet.lines(24)}
    if request.param == "grpo":
        return [GRPO], {"train_data": PROMPTS, "reward_funcs": uneven}
    return ["model.lora={rank: 2}"] * (request.param == "lora"), {}


@pytest.mark.slow
@pytest.mark.traces_anew
def test_longer_and_forked_runs_equal_the_unbroken_one_even_after_a_kill(configure, fork, kind, tmp_path):
    overrides, arguments = kind
    longer, run = [*overrides, "train.steps=8", "train.save_every=5"], tmp_path / "run"
    jaxrl.train(configure(*longer, f"output_dir={tmp_path / 'unbroken'}"), **arguments)
    jaxrl.train(configure(*overrides, "train.steps=3"), **arguments)
    source, first_model = snapshot(run), snapshot(run / "model")

    killed(fork(*longer), at=4, **arguments)
    assert snapshot(run) == source

    killed(configure(*longer), at=7, **arguments)
    assert (saved(run), snapshot(run / "model")) == ([3, 5], first_model)
    jaxrl.train(configure(*longer), **arguments)
    assert_same_run(run, tmp_path / "unbroken")

    shutil.rmtree(run)
    jaxrl.train(fork(*longer), **arguments)
    assert_same_run(tmp_path / "fork", tmp_path / "unbroken", after=3)


@pytest.mark.slow
@pytest.mark.long
def test_two_hosts_that_are_killed_in_a_fork_resume_it_and_keep_its_best(config_path, configure, tmp_path):
    settings = "mesh.fsdp=2", "train.steps=20", "train.save_every=4", f"data.eval={tmp_path / 'train.jsonl'}"
    settings += "train.eval_every=10", "train.metric_for_best_model=loss", "train.sample_prompts=ab"
    settings += ("train.sample_max_new_tokens=2",)
    jaxrl.train(configure(*settings, "train.keep_checkpoints=20"))
    settings += f"output_dir={tmp_path / 'fork'}", f"train.resume_from_checkpoint={tmp_path / 'run/checkpoints/4'}"
    with hosts(config_path, *settings, count=2) as processes:
        wait_until(lambda: logged_steps(tmp_path / "fork") > 1, processes)
    assert not (tmp_path / "fork" / "model").exists()
    with hosts(config_path, *settings, count=2) as processes:
        finish(processes, 0, 0)
    assert_same_run(tmp_path / "fork", tmp_path / "run", tolerance=1e-3, after=4)
    assert (tmp_path / "fork" / "best" / "config.json").exists()


@pytest.mark.slow
def test_a_longer_run_says_what_becomes_of_its_rate_and_cannot_go_back(configure, tmp_path, caplog):
    linear = "optimizer.schedule=linear", "train.steps=null"
    jaxrl.train(configure(*linear, "train.epochs=1"))
    jaxrl.train(configure(*linear, "train.epochs=2"))
    rates = [line["learning_rate"] for line in tiny.read_metrics(tmp_path / "run")]
    np.testing.assert_allclose(rates, 1e-3 * np.array([1, 2 / 3, 1 / 3, 3 / 6, 2 / 6, 1 / 6]), rtol=1e-5)
    assert "It was 0.000333 at step 3, and now follows the schedule of 6 steps: 0.0005 at step 4" in caplog.text

    before = snapshot(tmp_path / "run")
    jaxrl.train(configure(linear[0], "train.steps=6"))
    with pytest.raises(UserError, match="has taken 6 steps, but these settings make 3"):
        jaxrl.train(configure(*linear))
    assert snapshot(tmp_path / "run") == before
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    with pytest.raises(UserError, match="its checkpoints are gone"):
        jaxrl.train(configure(*linear, "train.epochs=3"))


@pytest.mark.slow
def test_a_fork_from_the_stable_stage_equals_a_run_that_decays_later(configure, fork, tmp_path):
    schedule = "optimizer={learning_rate: 0.001, schedule: warmup_stable_decay, warmup_steps: 1, decay_steps: 2}"
    jaxrl.train(configure(schedule, "train.save_every=3"))
    jaxrl.train(configure(schedule, "train.steps=7", f"output_dir={tmp_path / 'unbroken'}"))
    jaxrl.train(fork(schedule, "train.steps=7", f"train.resume_from_checkpoint={tmp_path}/run/checkpoints/3/"))
    assert_same_run(tmp_path / "fork", tmp_path / "unbroken", after=3)


@pytest.mark.slow
def test_more_steps_lift_a_callbacks_stop(configure):
    class Stop(jaxrl.Callback):
        def on_log(self, run, metrics):
            run.stop()

    assert jaxrl.train(configure(), callbacks=[Stop]).metrics["step"] == 1
    assert jaxrl.train(configure()).metrics["step"] == 1
    assert jaxrl.train(configure("train.steps=6")).metrics["step"] == 6


@pytest.mark.slow
def test_a_fork_takes_its_new_settings_and_keeps_the_reference(configure, fork, tmp_path, caplog):
    other = tiny.write_model(tmp_path / "other", seed=1)
    jaxrl.train(configure(f"objective.ref_model={other}", "train.steps=3"))
    jaxrl.train(configure(f"objective.ref_model={other}", "train.steps=4", f"output_dir={tmp_path / 'unbroken'}"))
    config = fork("train.steps=4", "objective.beta=0.3", "optimizer.learning_rate=0")
    metrics = jaxrl.train(config).metrics
    assert "objective.beta was 0.1, and is now 0.3\n  optimizer.learning_rate was 0.001, and is now 0.0" in caplog.text
    # A reward is beta times the distance from the reference.
    expected = 3 * tiny.read_metrics(tmp_path / "unbroken")[-1]["rewards/chosen"]
    assert metrics["rewards/chosen"] == pytest.approx(expected, rel=1e-5)
    weights = [tiny.read_weights(tmp_path / name / "model") for name in ("fork", "run")]
    jax.tree.map(np.testing.assert_array_equal, *weights)
    origin = json.loads((tmp_path / "fork" / "run.json").read_text())["forked_from"]
    assert (origin["run"], origin["step"]) == (str(tmp_path / "run"), 3)
    assert jaxrl.train(config).metrics == metrics

    jaxrl.train(fork("train.steps=4", "objective.loss_type=simpo", f"output_dir={tmp_path / 'free'}"))
    jaxrl.train(fork(f"train.resume_from_checkpoint={tmp_path / 'free'}", f"output_dir={tmp_path / 'held'}"))
    assert f"ref_model: {other}" in (tmp_path / "held" / "config.yaml").read_text()
    assert "the reference is another model" not in caplog.text

    tiny.write_model(other, seed=2)
    with pytest.raises(UserError, match="has changed since"):
        jaxrl.train(fork(f"output_dir={tmp_path / 'second'}"))


@pytest.mark.slow
def test_a_fork_goes_on_in_its_data_and_starts_other_data_from_the_beginning(configure, fork, tmp_path):
    def trained_on(config, rows):
        seen = []

        def reward(completion_ids, n):
            seen.append(sorted(set(n)))
            return uneven(completion_ids)

        jaxrl.train(config, train_data=rows, reward_funcs=reward)
        return seen

    common = GRPO, "data.shuffle=false", "train.steps=null", "train.epochs=1"
    assert trained_on(configure(*common, "train.epochs=0.6"), PROMPTS) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    halves = *common, "train.batch_size=2", "data.max_prompt_length=3"
    assert trained_on(fork(*halves), PROMPTS) == [[8, 9]]
    second = f"train.resume_from_checkpoint={tmp_path / 'fork'}", f"output_dir={tmp_path / 'second'}"
    assert trained_on(fork(*common, *second, "train.epochs=1.3"), PROMPTS) == [[0, 1, 2, 3]]
    assert trained_on(fork(*common, f"output_dir={tmp_path / 'new'}"), PROMPTS[5:]) == [[5, 6, 7, 8], [9]]
    lines = tiny.read_metrics(tmp_path / "new")
    assert [(line["step"], line["epoch"]) for line in lines] == [(5, 0.25), (6, 0.5), (7, 0.75), (8, 1)]


@pytest.mark.slow
def test_a_fork_with_other_rewards_does_not_train_on_the_old_ones_rollout(configure, fork):
    jaxrl.train(configure(GRPO, "train.steps=1"), train_data=PROMPTS, reward_funcs=uneven)
    result = jaxrl.train(fork(GRPO, "train.steps=2"), train_data=PROMPTS, reward_funcs=lambda n: [100] * len(n))
    assert result.metrics["reward"] == 100


@pytest.mark.slow
def test_a_fork_with_other_streams_starts_with_an_empty_memory(configure, fork, tmp_path):
    model, rows = f"model.name={tiny_xlnet.write_model(tmp_path / 'xlnet')}", tiny_xlnet.lines(24)
    plm = model, "objective={name: plm, num_predict: 6, perm_size: 6}", "data.max_length=24"
    jaxrl.train(configure(*plm, "train.steps=3"), train_data=rows)
    assert np.isfinite(jaxrl.train(fork(*plm, "train.batch_size=2"), train_data=rows).metrics["loss"])


def test_a_wrong_checkpoint_is_refused_before_weights_load(configure, fork, tmp_path, monkeypatch):
    run = tmp_path / "run"
    jaxrl.train(configure())
    shutil.copytree(run, tmp_path / "taken")
    before = snapshot(run)
    monkeypatch.delattr(job.Job, "load_starting_weights")
    cases = {
        f"train.resume_from_checkpoint={run}/checkpoints/4": r"no checkpoint of step 4. Choose from \[5\]",
        f"train.resume_from_checkpoint={run}/model": "set model.name",
        f"train.resume_from_checkpoint={tmp_path}/none": "neither a jaxrl run",
        "train.resume_from_checkpoint=true": "the same command resumes",
        f"output_dir={run}": "lies in output_dir",
        f"output_dir={tmp_path}/taken": "holds a run that did not start from",
        f"model.name={run}/model": "the model is not",
        "model.lora={}": "model.lora",
        "optimizer.name=adafactor": "optimizer.name was adamw",
        "train.steps=5": "is at step 5, and these settings end the run at step 5",
    }
    for override, message in cases.items():
        with pytest.raises(UserError, match=message):
            jaxrl.train(fork("train.steps=6", override))
    assert not (tmp_path / "fork").exists()
    assert snapshot(run) == before
