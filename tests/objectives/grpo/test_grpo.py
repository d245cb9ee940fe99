import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import jaxrl
from jaxrl import UserError, group_advantages, grpo_loss
from jaxrl.objectives.feed import TrainerState
from jaxrl.training.evaluation import evaluate
from jaxrl.training.job import Job
from jaxrl.training.metrics import pool
from jaxrl.training.step import FrozenParams, Programs, State
from tests import tiny
from tests.models.loading import load
from tests.objectives.gradients import Outcome, assert_same, nudged
from tests.training.processes import finish, hosts
from tests.training.runs import assert_same_run, interrupted

REWARDS = """
def uneven(completion_ids, n, **kwargs): return [sum(x) % 7 + m for x, m in zip(completion_ids, n)]
def only_odd(completion_ids, n, **kwargs): return [sum(x) * (m % 2) for x, m in zip(completion_ids, n)]
"""
# With a quarter of the vocabulary as stop ids, completions end at all lengths, and some do not.
STOPS = list(range(4, 264, 4))


@pytest.fixture
def grpo(tmp_path, config_path):
    """The overrides that turn the small run into GRPO."""
    (tmp_path / "rewards.py").write_text(REWARDS)
    (tiny.write_model(tmp_path / "m") / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    tiny.write_lines(
        tmp_path / "train.jsonl", [{"prompt": x["prompt"], "n": n} for n, x in enumerate(tiny.text_pairs(7))]
    )
    objective = f"{{name: grpo, rewards: '{tmp_path}/rewards.py:uneven', num_generations: 4, max_completion_length: 5}}"
    return f"model.name={tmp_path / 'm'}", f"objective={objective}", "train.batch_size=3"


def first_update(config, reward_funcs=None, iteration=0):
    """One rollout, with what its rewards saw, and the gradient that it gives."""
    seen = {}

    def spy(completion_ids, n, **kwargs):
        seen.update(
            completion_ids=completion_ids, rewards=[sum(x) % 7 + m for x, m in zip(completion_ids, n, strict=True)]
        )
        return seen["rewards"]

    job = Job(config, jax.devices(), reward_funcs or spy)
    dataset, programs = job.read("train")["train"], job.programs(steps=1)
    shape, reference = job.microbatch_shape(dataset), job.load_starting_weights(programs.abstract_state.params)
    pending = job.objective.make_feed(job.mesh, shape, [dataset]).prepare(dataset.examples[:3], 0, training=True)
    batch = pending(reference if iteration else nudged(reference), TrainerState(0, 1, 0)).batches[iteration]
    held, state = (
        FrozenParams({}, {"reference": reference} if config.objective.beta else {}),
        State(nudged(reference), ()),
    )
    accumulator, parts = jax.device_get(programs.add_batch(programs.start_accumulator(), state, held, batch))
    outcome = Outcome(
        float(accumulator.loss), accumulator.grads, pool(x.metrics for x in parts), len(parts), shape.length
    )
    return outcome, batch, seen | {"prompts": [example.prompt for example in dataset.examples[:3]]}


def plain_gradient(config, seen, *, stale=False):
    """The same update from the public functions, with a row and a full softmax for each completion."""
    model, reference, _ = load(config.model.name)
    options, ids, targets = config.objective, np.zeros((12, 32), int), np.full((12, 5), -1)
    starts = np.repeat([len(prompt) - 1 for prompt in seen["prompts"]], 4)
    for row, completion in enumerate(seen["completion_ids"]):
        ids[row, : starts[row] + 1 + len(completion)] = [*seen["prompts"][row // 4], *completion]
        if completion[-1] in [*STOPS, tiny.EOS] or not options.mask_truncated_completions:
            targets[row, : len(completion)] = completion

    def logps(params):
        hidden, _ = model.forward(params, ids, jnp.broadcast_to(jnp.arange(32), ids.shape), jnp.full_like(ids, 32))
        every = jax.nn.log_softmax(hidden @ params["lm_head"]["weight"].T / options.temperature)
        at = np.arange(12)[:, None], starts[:, None] + np.arange(5)
        return every[*at, targets], -(jnp.exp(every) * every).sum(-1)[at]

    def loss(params):
        advantages = group_advantages(np.reshape(seen["rewards"], (3, 4))).ravel()
        (policy, entropy), (frozen, _) = logps(params), logps(reference)
        named = options.model_dump(include={"beta", "loss_type", "importance_sampling_level"})
        own = grpo_loss(policy, frozen if stale else policy, advantages, targets >= 0, ref_logps=frozen, **named)
        return own.mean() - options.entropy_coef * entropy.mean(where=targets >= 0)

    return jax.jit(jax.value_and_grad(loss))(nudged(reference))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "iteration"),
    [
        (["objective.temperature=0.5", "objective.beta=0.3", "objective.entropy_coef=0.1"], 0),
        (["objective.loss_type=dr_grpo", "objective.mask_truncated_completions=true", "data.row_length=32"], 0),
        (["objective.loss_type=grpo", "objective.importance_sampling_level=sequence", "objective.num_iterations=2"], 1),
    ],
    ids=["kl", "masked", "second-update"],
)
def test_the_update_is_that_of_the_public_loss_on_plain_rows(configure, grpo, overrides, iteration):
    outcome, batch, seen = first_update(config := configure(*grpo, *overrides), iteration=iteration)
    assert 0 < batch.rollout.finished.mean() < 1
    loss, grads = plain_gradient(config, seen, stale=bool(iteration))
    # The loss is a sum of terms near 1 that almost cancel, so its error is absolute.
    assert outcome.loss == pytest.approx(float(loss), abs=1e-6)
    assert_same(outcome, outcome._replace(grads=grads))
    if iteration:
        assert outcome.metrics["clip_ratio/region_mean"] > 0
    else:
        assert outcome.metrics["clip_ratio/region_mean"] == 0
        assert outcome.metrics["sampling/sampling_logp_difference/mean"] < 1e-5


@pytest.mark.slow
def test_spilling_a_mesh_and_sampling_in_parts_never_change_the_result(configure, grpo, capfd):
    grpo = *grpo, "objective.num_generations=8"
    whole, _, seen = first_update(configure(*grpo, "data.row_length=192"))
    split = "data.row_length=32", "mesh.fsdp=2", "mesh.tensor=2", "objective.sampling_microbatch_size=1"
    outcome, batch, seen_again = first_update(configure(*grpo, *split))
    assert seen_again["completion_ids"] == seen["completion_ids"]
    prompts, completions = sum(map(len, seen["prompts"])), sum(map(len, seen["completion_ids"]))
    assert whole.microbatches == 1
    assert batch.stats.used_slots > prompts + completions
    assert_same(outcome, whole)
    assert "Involuntary full rematerialization" not in capfd.readouterr().err


@pytest.mark.slow
def test_groups_with_equal_rewards_are_not_computed_but_still_count(configure, grpo):
    def only_the_second(n, **kwargs):
        return [0.35 if m != 1 else index % 2 for index, m in enumerate(n)]

    outcome, batch, _ = first_update(configure(*grpo), only_the_second)
    lengths, prompt = batch.rollout.lengths, len(tiny.text_pairs(7)[1]["prompt"]) + 1
    assert batch.stats.used_slots == prompt + lengths[1].sum()
    advantages = np.array([-1, 1, -1, 1]) / 2 / (3**-0.5 + 1e-4)
    assert outcome.loss == pytest.approx(-(advantages * lengths[1]).sum() / lengths.sum(), abs=1e-6)
    assert optax.tree.norm(outcome.grads) > 0


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_several_rewards_are_weighted_and_none_does_not_apply(configure, grpo, aggregation):
    first, second = (
        np.array([[1, 0, 0, 0], [5, 2, 0, np.nan], [1, 1, 1, 1]]),
        np.array([[0, 9, 0, 3], *[[np.nan] * 4] * 2]),
    )
    functions = [
        lambda values=values, **_: [None if np.isnan(x) else x for x in values.flat] for values in (first, second)
    ]
    config = configure(
        *grpo, "objective.reward_weights=[2,0.5]", f"objective.multi_objective_aggregation={aggregation}"
    )
    _, batch, _ = first_update(config, functions)

    def normalised(x, axis):
        masked = np.ma.masked_invalid(x)
        return (masked - masked.mean(axis, keepdims=True)) / (masked.std(axis, ddof=1, keepdims=True) + 1e-4)

    if aggregation == "sum_then_normalize":
        expected = normalised(2 * first + 0.5 * np.nan_to_num(second), 1)
    else:
        expected = normalised(2 * normalised(first, 1) + 0.5 * normalised(second, 1).filled(0), None)
    np.testing.assert_allclose(batch.rollout.advantages, expected.filled(0), atol=1e-5)
    assert "returned None for some" in batch.rollout.warnings[0]


def test_a_tiny_model_learns_an_answer_that_depends_on_the_prompt(configure, tmp_path):
    def right_half(completion_ids, upper, **kwargs):
        return [float((ids[0] >= 132) == wanted) for ids, wanted in zip(completion_ids, upper, strict=True)]

    rows = [{"prompt": f"{n} {word}", "upper": word == "H"} for n in range(12) for word in "HL"]
    objective = "objective={name: grpo, max_completion_length: 1, num_generations: 8}"
    config = configure(objective, "train.steps=40", "train.batch_size=8", "optimizer.learning_rate=1e-2")
    final = jaxrl.train(config, train_data=rows[:16], eval_data=rows[16:], reward_funcs=right_half).metrics
    assert tiny.read_metrics(tmp_path / "run")[0]["reward"] < 0.7
    assert final["eval/reward"] == final["eval/pass@1"] == final["eval/rewards/right_half/mean"] > 0.9
    assert final["eval/pass@8"] == 1


@pytest.mark.slow
def test_resume_is_bit_identical_and_each_program_compiles_once(configure, grpo, tmp_path, caplog):
    settings = *grpo, "objective.num_iterations=2", "train.steps=9", f"data.eval={tmp_path / 'train.jsonl'}"
    with jax.log_compiles():
        jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'unbroken'}"))
    programs = "_prefill", "_store", "_decode", "_accumulate", "_update"
    assert [caplog.text.count(f"Compiling jit({name})") for name in programs] == [1] * len(programs)
    interrupted(configure(*settings), after=3)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["3"]
    final = jaxrl.train(configure(*settings)).metrics
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    samples = (tmp_path / "run" / "completions.jsonl").read_text()
    assert samples == (tmp_path / "unbroken" / "completions.jsonl").read_text()
    assert {"step", "source", "prompt", "completion", "reward", "rewards/uneven"} < set(
        json.loads(samples.split("\n")[0])
    )
    assert evaluate(configure(*settings), run=tmp_path / "run")["reward"] == final["eval/reward"]


@pytest.mark.slow
@pytest.mark.long
def test_two_hosts_sample_and_learn_as_one_process_does(config_path, configure, grpo, tmp_path):
    large = "dynamic_sampling=true", "steps_per_generation=2", "concurrent_rewards=true"
    grpo = *grpo, f"objective.rewards={tmp_path}/rewards.py:only_odd", *(f"objective.{key}" for key in large)
    jaxrl.train(configure(*grpo, f"output_dir={tmp_path / 'alone'}"))
    with hosts(config_path, *grpo, "mesh.fsdp=4", count=2, devices=2) as processes:
        finish(processes, 0, 0)
    assert_same_run(tmp_path / "run", tmp_path / "alone", tolerance=1e-4)


def test_a_failing_reward_stops_the_run_after_saving_the_last_good_step(configure, grpo, tmp_path):
    def judge(completion_ids, n, trainer_state, log_metric, log_extra, broken=True, **kwargs):
        log_metric("seen", trainer_state.global_step)
        log_extra("note", n)
        return [1 / (m - 6) if broken else x[0] % 2 for x, m in zip(completion_ids, n, strict=True)]

    config = configure(*grpo, "data.shuffle=false", "train.log_every=5")
    with pytest.raises(UserError, match=r"judge raised ZeroDivisionError.*train.jsonl line 7.*\nStep 2 is saved"):
        jaxrl.train(config, reward_funcs=judge)
    jaxrl.train(config, reward_funcs=lambda **kwargs: judge(broken=False, **kwargs))
    assert [(line["step"], line["seen"]) for line in tiny.read_metrics(tmp_path / "run")] == [(2, 0.5), (5, 3)]
    assert json.loads((tmp_path / "run" / "completions.jsonl").read_text().split("\n")[0])["note"] == "3"


@pytest.mark.slow
def test_constant_rewards_and_cut_completions_warn_and_the_optimiser_still_steps(
    configure, model_dir, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(Programs, "place", lambda *_: pytest.fail("a forward pass was run"))
    seen = {}
    config = configure(
        "objective={name: grpo, max_completion_length: 1, num_generations: 2}",
        "optimizer.weight_decay=100",
        "train.steps=1",
        "data.max_prompt_length=24",
    )
    jaxrl.train(
        config,
        train_data=[{"question": "old " * 9 + "new?"}],
        reward_funcs=lambda **kwargs: seen.update(kwargs) or [1, 1],
    )
    assert "rewards are all equal" in caplog.text
    assert "Every completion was cut" in caplog.text
    assert "lost its oldest text" in caplog.text
    assert seen["prompts"][0] == [tiny.user("old " * 9 + "new?")]
    assert seen["completions"][0][0]["role"] == "assistant"
    assert tiny.read_metrics(tmp_path / "run")[0]["num_tokens"] == 2 * (24 + 1)
    before, after = (tiny.read_weights(x)["lm_head.weight"] for x in (model_dir, tmp_path / "run" / "model"))
    np.testing.assert_allclose(after, 0.9 * before, rtol=1e-5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective.num_generations=1", r"num_generations: .*Set it to 2 or more"),
        ("objective.rewards=[]", r"objective\.rewards is required"),
        ("objective.rewards=exact", "Did you mean 'exact_match'"),
        ("objective.rewards=regex", "needs a pattern"),
        ("objective.rewards=[{name: length, column: x}]", "column has no effect"),
        ("objective.rewards=[{name: length, taget_length: 1}]", "Did you mean .*target"),
        ("objective.rewards=soft_overlong_punishment", "needs a length"),
        ("objective.rewards=[{name: soft_overlong_punishment, soft_punish_cache: 6}]", "over max_completion_length"),
        ("objective.rewards=[{name: length, options: {a: 1}}]", "options has no effect"),
        ("objective.max_sampling_rounds=3", "no effect with dynamic_sampling=false"),
        ("objective.reward_weights=[1,2]", "one weight for each"),
        ("objective.loss_type=cispo", "epsilon_high"),
        ("objective.max_completion_length=48", "cannot hold a prompt"),
        ("data.row_length=16", "needs a row of"),
    ],
)
def test_a_bad_config_is_refused(configure, grpo, override, message):
    with pytest.raises(UserError, match=message):
        jaxrl.train(configure(*grpo, override))


def test_a_last_evaluation_that_failed_is_made_up_for_and_a_missing_column_is_none(configure, grpo, tmp_path):
    def judge(completion_ids, bonus, **kwargs):
        return map(lambda ids, extra: ids[0] % 2 + (extra or 0), completion_ids, bonus)

    config, held_out = configure(*grpo, "train.steps=1"), [{"prompt": "p", "bonus": "two"}]
    with pytest.raises(UserError, match=r"eval_data row 0.*\nStep 1 is saved"):
        jaxrl.train(config, eval_data=held_out, reward_funcs=judge)
    final = jaxrl.train(config, eval_data=[{"prompt": "p", "bonus": 2}], reward_funcs=judge).metrics
    assert tiny.read_metrics(tmp_path / "run") == [final]
    assert final["reward"] <= 1 < 2 <= final["eval/reward"]


def test_a_model_that_gives_nan_stops_the_run(configure, grpo, tmp_path):
    weights = tiny.read_weights(tmp_path / "m")
    weights["model.norm.weight"][0] = np.nan
    safetensors.numpy.save_file(weights, tmp_path / "m" / "model.safetensors")
    with pytest.raises(jaxrl.RunError, match="non-finite"):
        jaxrl.train(configure(*grpo))


def test_reward_functions_are_refused_by_other_objectives(configure):
    with pytest.raises(UserError, match="reward_funcs has no effect on dpo"):
        jaxrl.train(configure(), reward_funcs=[len])
