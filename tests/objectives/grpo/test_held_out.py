"""GRPO's evaluations, with their own count and temperature."""

import json
import math
import re

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import UserError
from jaxrl.devices.slices import parse_slice
from jaxrl.tools.plan import blueprint
from jaxrl.training.job import Job
from tests import tiny, tiny_vision
from tests.training.processes import finish, hosts
from tests.training.runs import interrupted

ROWS = [{"prompt": pair["prompt"], "answer": "c"} for pair in tiny.text_pairs(5)]
OBJECTIVE = "objective={name: grpo, num_generations: 2, max_completion_length: 5, num_completions_to_log: 3}"
GREEDY = "objective.eval_temperature=0"


def uneven(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def grpo(configure, tmp_path):
    """The small run as GRPO, with overrides. With a quarter of the vocabulary as stop ids, lengths vary."""
    model = tiny.write_model(tmp_path / "m")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(4, 264, 4))}))
    tiny.write_lines(tmp_path / "train.jsonl", ROWS)
    return lambda *overrides: configure(f"model.name={model}", OBJECTIVE, "train.batch_size=3", *overrides)


@pytest.fixture
def evaluated(grpo, tmp_path):
    def evaluate(*overrides, **arguments):
        arguments = {"eval_data": ROWS, "reward_funcs": uneven} | arguments
        metrics = jaxrl.evaluate(grpo(*overrides), predictions=tmp_path / "out.jsonl", **arguments)
        return metrics, read_lines(tmp_path / "out.jsonl")

    return evaluate


def announced(config, reward_funcs=None):
    job = Job(config, jax.devices(), reward_funcs)
    (dataset,) = job.read("eval", eval_data=ROWS).values()
    return job.objective.make_feed(job.mesh, job.microbatch_shape(dataset), [dataset]).metric_names()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([GREEDY, "objective.num_generations_eval=2"], "makes all completions of a held-out prompt equal"),
        (["objective.num_generations_eval=0"], "greater than 0"),
        (["objective.num_generations_eval=100000"], "4,096 at most"),
        (["objective.eval_temperature=-1"], "greater than or equal to 0"),
        (["objective.ref_model=other"], "ref_model has no effect with beta=0"),
    ],
)
def test_settings_that_cannot_work_are_refused(grpo, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        grpo(*overrides)


def test_only_a_reward_of_the_users_that_takes_log_metric_leaves_the_names_open(grpo):
    assert not announced(grpo("objective.rewards=[exact_match, length]")).is_open
    assert not announced(grpo(), uneven).is_open
    assert announced(grpo(), [uneven, lambda completions, log_metric: 0]).is_open
    assert announced(grpo(), lambda **everything: 0).is_open


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "of_the_loss"),
    [
        (["num_generations_eval=3"], None),
        (["eval_temperature=1"], None),
        (["num_generations_eval=1"], {"entropy"}),
        (["num_generations_eval=1", "loss_type=cispo", "epsilon_high=5", "beta=0.1"], {"entropy", "kl"}),
        (["num_generations_eval=1", "loss_type=vespo"], {"entropy"}),
        (["eval_temperature=0.5", "beta=0.1"], set()),
        (["eval_temperature=0"], set()),
    ],
)
def test_an_evaluation_gives_the_announced_metrics_and_none_without_meaning(
    grpo, evaluated, settings, of_the_loss, caplog
):
    overrides = [f"objective.{setting}" for setting in settings]
    usual = [override for override in overrides if "eval" not in override]
    losses = set(evaluated(*usual)[0]) - announced(grpo(*usual), uneven).names
    assert {"loss", "entropy"} < losses

    (metrics, lines), names = evaluated(*overrides), announced(grpo(*overrides), uneven)
    assert set(metrics) == names.names | (losses - names.omitted)
    kept = {name for name in losses & set(metrics) if not (of_the_loss and name.startswith("sampling/"))}
    assert kept == (losses if of_the_loss is None else of_the_loss)
    has_groups = len(lines) > len(ROWS)
    assert ("frac_reward_zero_std" in metrics, "pass@2" in metrics, "advantage" in lines[0]) == (has_groups,) * 3
    assert all(map(math.isfinite, metrics.values()))
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.slow
def test_greedy_completions_are_what_generate_gives(evaluated, tmp_path):
    metrics, lines = evaluated(GREEDY, "objective.pass_threshold=3")
    model, prompts = jaxrl.load_model(tmp_path / "m"), [row["prompt"] for row in ROWS]
    assert [line["completion"] for line in lines] == jaxrl.generate(model, prompts, max_new_tokens=5, raw=True)
    rewards = np.array([line["reward"] for line in lines])
    assert (metrics["reward"], metrics["reward_std"]) == pytest.approx((rewards.mean(), rewards.std(ddof=1)))
    assert metrics["pass@1"] == pytest.approx(np.mean(rewards >= 3))

    alone, _ = evaluated(GREEDY, eval_data=ROWS[:1])
    assert alone["reward"] == rewards[0]
    assert all(map(math.isfinite, alone.values()))


@pytest.mark.slow
def test_a_group_larger_than_in_training_scores_as_if_training_had_that_size(evaluated):
    # One row could hold all 27 completions of a batch, where training has 6.
    wide = "data.row_length=256", "objective.beta=0.1"
    metrics, lines = evaluated(*wide, "objective.num_generations_eval=9")
    expected, expected_lines = evaluated(*wide, "objective.num_generations=9")
    assert metrics == pytest.approx(expected, abs=1e-5)
    assert lines == expected_lines
    assert [line["source"] for line in lines] == [f"eval_data row {n}" for n in range(5) for _ in range(9)]
    assert set(lines[0]) == {"source", "prompt", "completion", "rewards/uneven", "reward", "advantage", "finished"}


@pytest.mark.slow
def test_each_slice_of_a_larger_group_is_scored_with_its_own_images(evaluated, tmp_path):
    tiny_vision.write_model(tmp_path / "vision", "idefics3")
    rows = [{"prompt": row["prompt"], "images": row["images"]} for row in tiny_vision.mixed_pairs()]
    settings = f"model.name={tmp_path / 'vision'}", "model.freeze_vision=true", "data.max_length=128"
    metrics, lines = evaluated(*settings, "objective.num_generations_eval=3", eval_data=rows)
    assert len(lines) == 15
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.slow
def test_the_keys_change_no_training_sample_and_may_change_on_resume(grpo, tmp_path):
    arguments = {"eval_data": ROWS, "reward_funcs": uneven}
    settings = "train.steps=4", "train.eval_every=1", "train.log_every=1"
    jaxrl.train(grpo(*settings, f"output_dir={tmp_path / 'plain'}"), **arguments)
    interrupted(grpo(*settings, "objective.num_generations_eval=5"), 2, **arguments)
    final = jaxrl.train(grpo(*settings, GREEDY), **arguments).metrics
    assert "eval/reward" in final
    assert "eval/loss" not in final
    runs = tmp_path / "run", tmp_path / "plain"
    np.testing.assert_equal(*(tiny.read_weights(run / "model") for run in runs))
    assert read_lines(runs[0] / "completions.jsonl") == read_lines(runs[1] / "completions.jsonl")


@pytest.mark.slow
def test_rewards_see_the_progress_of_the_scored_checkpoint(grpo, evaluated, tmp_path):
    seen = set()

    def spy(completion_ids, trainer_state):
        seen.add(tuple(trainer_state))
        return uneven(completion_ids)

    jaxrl.train(grpo("train.steps=null", "train.epochs=3", "train.save_every=3"), reward_funcs=uneven)
    evaluated(GREEDY, run=tmp_path / "run", step=3, reward_funcs=spy)
    # Five prompts in batches of three make two steps an epoch.
    assert seen == {(3, 6, 1.5)}


@pytest.mark.slow
@pytest.mark.long
def test_two_hosts_write_all_completions_in_the_order_of_one(grpo, config_path, tmp_path):
    settings = ["objective.rewards=length", "objective.num_generations_eval=3", f"data.eval.a={tmp_path}/train.jsonl"]
    jaxrl.evaluate(grpo(*settings), predictions=tmp_path / "alone.jsonl")
    shared = f"model.name={tmp_path / 'm'}", OBJECTIVE, "train.batch_size=3", *settings, "mesh.fsdp=-1"
    output = "--predictions", tmp_path / "both.jsonl"
    with hosts(config_path, *shared, *output, count=2, command=("-m", "jaxrl", "eval")) as processes:
        finish(processes, 0, 0)
    assert len(read_lines(tmp_path / "alone.jsonl")) == 15
    assert read_lines(tmp_path / "both.jsonl") == read_lines(tmp_path / "alone.jsonl")


@pytest.mark.slow
def test_a_plan_counts_the_larger_cache_and_each_program_that_will_run(grpo, monkeypatch):
    monkeypatch.setattr(blueprint, "slice_devices", lambda tpu: jax.devices()[:1])

    def planned(*overrides):
        config = grpo("data.eval=held-out.jsonl", "model.dtype=float32", "data.max_prompt_length=32", *overrides)
        plan = blueprint.Blueprint(config, parse_slice("v5e-1"))
        return plan.feed.kv_cache, {name for name, _, _ in plan.lowered()} & {"sample", "sample_eval", "evaluate"}

    def cache_bytes(completions):
        layers, prompts, heads, head_dim, page = 2, 3, 2, 8, 64
        return 2 * 4 * layers * prompts * heads * head_dim * page * (1 + completions)

    cache, programs = planned()
    assert (cache.bytes, programs) == (cache_bytes(2), {"sample", "evaluate"})
    cache, programs = planned(GREEDY)
    assert (cache.bytes, programs) == (cache_bytes(2), {"sample", "sample_eval"})
    cache, programs = planned("objective.num_generations_eval=16")
    assert (cache.bytes, programs) == (cache_bytes(16), {"sample", "sample_eval", "evaluate"})
