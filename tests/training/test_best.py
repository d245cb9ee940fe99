"""The best checkpoint, early stopping, and what else a run does at its evaluations."""

import json
import shutil
from types import SimpleNamespace
from typing import ClassVar

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import UserError
from jaxrl.runs.best import Best
from jaxrl.training import job
from jaxrl.training.evaluation.best_metric import _digest
from tests import tiny, tiny_seq2seq
from tests.training.runs import assert_same_run, interrupted, killed, saved

pytestmark = pytest.mark.shares_programs

PAIRS = tiny.text_pairs(10)
# The more a run learns, the worse it does on these.
SWAPPED = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in PAIRS]
GRPO = "objective={name: grpo, num_generations: 2, max_completion_length: 3}"


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same_weights(folder, expected):
    jax.tree.map(np.testing.assert_array_equal, tiny.read_weights(folder), tiny.read_weights(expected))


def test_the_earliest_of_equals_is_best_and_a_value_that_is_not_finite_never():
    best = Best("eval/loss", False, "")
    for step, value in enumerate([np.nan, 2.0, 1.0, 1.0, -np.inf], 1):
        best.add(step, value)
    assert (best.step, best.among([1, 2]), best.among([1]), best.is_out_of(2), best.is_out_of(3)) == (3, 2, None, 1, 0)
    assert best.resumed(json.loads(json.dumps(best.to_json())), last_step=2).step == 2
    assert not Best("eval/loss", False, "other data").resumed(best.to_json(), last_step=9).values


def test_a_key_that_a_later_version_adds_does_not_make_a_stored_run_forget_its_best(configure):
    held_out, objective = SimpleNamespace(digest="tokens"), configure(GRPO).objective

    class Later(type(objective)):
        eval_top_k: int = 0
        evaluation_keys: ClassVar = (*objective.evaluation_keys, "eval_top_k")
        metric_keys: ClassVar = evaluation_keys

    settings = objective.model_dump()
    assert _digest(held_out, Later(**settings)) == _digest(held_out, objective)
    assert _digest(held_out, Later(**settings, eval_top_k=5)) != _digest(held_out, objective)


@pytest.mark.slow
def test_the_best_checkpoint_outlives_newer_ones_and_a_resume(configure, tmp_path, caplog):
    run = tmp_path / "run"
    jaxrl.train(configure("train.steps=2", f"output_dir={tmp_path / 'two'}"))
    settings = "train.steps=8", "train.eval_every=2", "train.save_every=1", "train.keep_checkpoints=1"
    config = configure(*settings, "train.metric_for_best_model=eval_loss", "train.eval_on_start=true")
    interrupted(config, after=5, eval_data=SWAPPED)
    jaxrl.train(config, eval_data=SWAPPED)
    losses = {line["step"]: line["eval/loss"] for line in tiny.read_metrics(run) if "eval/loss" in line}
    assert (sorted(losses, key=losses.get)[:2], saved(run)) == ([0, 2], [2, 8])
    assert "No step did better than the model that the run started with" in caplog.text
    assert_same_weights(run / "best", tmp_path / "two" / "model")

    jaxrl.evaluate(configure(f"model.name={run / 'best'}"), eval_data=SWAPPED)
    assert "best is its own reference" in caplog.text
    jaxrl.evaluate(configure("objective.beta=0.2"), run=run, step=2, eval_data=SWAPPED)
    assert "under other settings than the run's: objective.beta was 0.1" in caplog.text

    shutil.rmtree(run / "best")
    jaxrl.train(config, eval_data=SWAPPED)
    assert_same_weights(run / "best", tmp_path / "two" / "model")

    # Its only copy is then the export.
    (run / "checkpoints" / "2").rename(tmp_path / "aside")
    jaxrl.train(configure(*settings, "train.steps=9", "train.metric_for_best_model=loss"), eval_data=SWAPPED)
    assert_same_weights(run / "best", tmp_path / "two" / "model")
    (tmp_path / "aside").rename(run / "checkpoints" / "2")

    jaxrl.train(configure(*settings, "train.steps=10", "train.metric_for_best_model=loss"), eval_data=PAIRS)
    assert "step 2, which was its best, stays" in caplog.text
    assert saved(run) == [2, 10]
    assert_same_weights(run / "best", run / "model")


@pytest.mark.slow
def test_patience_survives_a_kill_and_more_of_it_goes_on(configure, tmp_path, caplog):
    run, sets = tmp_path / "run", {"same": PAIRS, "swapped": SWAPPED}
    settings = "train.steps=20", "train.eval_every=2", "train.metric_for_best_model=swapped/rewards/margins"
    config = configure(*settings, "train.early_stopping_patience=2", "train.save_every=4")
    jaxrl.train(configure(*settings, "train.early_stopping_patience=2", "train.steps=3"), eval_data=sets)
    killed(config, at=5, eval_data=sets)
    assert jaxrl.train(config, eval_data=sets).metrics["step"] == 6
    longer = *settings, "train.steps=30"
    assert jaxrl.train(configure(*longer, "train.early_stopping_patience=2"), eval_data=sets).metrics["step"] == 6
    assert jaxrl.train(configure(*longer, "train.early_stopping_patience=3"), eval_data=sets).metrics["step"] == 8
    unbroken = configure(*settings, "train.early_stopping_patience=3", f"output_dir={tmp_path / 'unbroken'}")
    jaxrl.train(unbroken, eval_data=sets)
    assert_same_run(run, tmp_path / "unbroken", after=3)
    assert_same_weights(run / "best", tmp_path / "unbroken" / "best")


@pytest.mark.slow
def test_a_reward_may_log_the_metric(configure, tmp_path, caplog):
    def reward(completion_ids, trainer_state, log_metric):
        log_metric("closeness", -abs(trainer_state.global_step - 2))
        return list(map(sum, completion_ids))

    rows, settings = PAIRS[:4], (GRPO, "train.steps=3", "train.eval_every=1", "train.metric_for_best_model=closeness")
    with pytest.raises(UserError, match=r"also set train\.greater_is_better"):
        jaxrl.train(configure(*settings), eval_data=rows, reward_funcs=reward)
    config = configure(*settings, "train.greater_is_better=true", "objective.num_completions_to_log=3")
    jaxrl.train(config, eval_data=rows, reward_funcs=reward)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["best"]["step"] == 2
    completions = lines_of(tmp_path / "run" / "eval_completions.jsonl")
    assert [line["step"] for line in completions] == [1, 1, 1, 2, 2, 2, 3, 3, 3]

    settings += "train.greater_is_better=true", "train.steps=4"
    with pytest.raises(UserError, match="Did you mean 'eval/reward'"):
        jaxrl.train(configure(*settings, "train.metric_for_best_model=rewrd"), eval_data=rows, reward_funcs=reward)
    jaxrl.train(configure(*settings, "objective.eval_temperature=0"), eval_data=rows, reward_funcs=reward)
    assert "no longer follows eval/closeness as it was measured" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.metric_for_best_model=eval/rewards/acuracies"], "Did you mean 'eval/rewards/accuracies'"),
        (["train.metric_for_best_model=grad_norm", "objective.precompute_ref_log_probs=true"], "gives no 'grad_norm'"),
        (["train.metric_for_best_model=entropy"], r"Set train\.greater_is_better"),
        (["train.metric_for_best_model=loss", "train.eval_every=null"], r"Set train\.eval_every"),
        (["train.metric_for_best_model=loss", GRPO, "objective.rewards=length"], "Follow eval/reward instead"),
        (["train.early_stopping_patience=2"], "no effect without metric_for_best_model"),
        (["train.sample_prompts=hi", "train.sample_max_new_tokens=9999"], r"train\.sample_prompts: .* positions"),
        (["optimizer.schedule=warmup_stable_decay", "optimizer.decay_steps=6"], "leave no room"),
        (["optimizer.warmup_steps=0.1"], "warmup_ratio=0.1"),
        (["train.push_to_hub=true"], "--push REPO"),
        (["optimizer.min_lr_ratio=0.1"], "no effect with the schedule constant"),
    ],
)
def test_what_could_not_work_is_refused_before_weights_load(configure, monkeypatch, overrides, message):
    monkeypatch.delattr(job.Job, "load_starting_weights")
    with pytest.raises(UserError, match=message):
        jaxrl.train(configure("train.eval_every=2", *overrides), eval_data=PAIRS)


@pytest.mark.slow
def test_step_0_and_the_sample_prompts_are_logged_once(configure, model_dir, tmp_path):
    run, prompts = tmp_path / "run", ["ab", [tiny.user("cd")]]
    settings = "train.eval_on_start=true", f"train.sample_prompts={json.dumps(prompts)}", "train.eval_every=3"
    config = configure(*settings, "train.sample_max_new_tokens=4", "optimizer.learning_rate=0.05")
    killed(config, at=1, eval_data=PAIRS)
    interrupted(config, after=3, eval_data=PAIRS)
    jaxrl.train(config, eval_data=PAIRS)
    lines, answers = tiny.read_metrics(run), lines_of(run / "answers.jsonl")
    assert [line["step"] for line in lines] == [0, 1, 2, 3, 4, 5]
    assert lines[0]["eval/loss"] == pytest.approx(np.log(2))
    assert [(line["step"], line["prompt"]) for line in answers] == [(step, x) for step in (0, 3, 5) for x in prompts]
    for folder, logged in ((model_dir, answers[:2]), (run / "model", answers[-2:])):
        expected = jaxrl.generate(jaxrl.load_model(folder, mesh={"fsdp": 1}), prompts, max_new_tokens=4)
        assert [line["answer"] for line in logged] == expected
    assert answers[0]["answer"] != answers[-2]["answer"]


@pytest.mark.slow
def test_sample_prompts_need_no_held_out_data_and_get_the_prefix(configure, model_of, tmp_path):
    settings = (
        f"model.name={model_of('t5')}",
        "objective={name: seq2seq}",
        "data={prefix: 'a b ', max_target_length: 6}",
    )
    config = configure(*settings, "train.steps=1", "train.sample_prompts=c", "train.sample_max_new_tokens=4")
    result = jaxrl.train(config, train_data=tiny_seq2seq.pairs(4))
    (answer,) = jaxrl.generate(jaxrl.load_model(result.model_dir, mesh={"fsdp": 1}), ["a b c"], max_new_tokens=4)
    assert lines_of(tmp_path / "run" / "answers.jsonl") == [{"step": 1, "prompt": "c", "answer": answer}]
