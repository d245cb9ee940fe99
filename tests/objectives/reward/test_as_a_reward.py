"""Reward models in GRPO, in its plan, and in `generate --best-of`."""

import ast
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.data.records.record import Record
from jaxrl.devices.slices import parse_slice
from jaxrl.errors import UserError
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.pretrained import Pretrained
from jaxrl.objectives.grpo.config import RewardConfig, names_a_model
from jaxrl.objectives.grpo.rewards.models import make_scorer, open_reward_models, score_groups
from jaxrl.tools.plan import blueprint as blueprints
from jaxrl.training.job import Job
from jaxrl.wording import plain
from tests import tiny, tiny_reward, tiny_vision
from tests.tiny import assistant, user
from tests.tiny_reward import scorer_of
from tests.training.processes import finish, hosts

GRPO = "objective={name: grpo, num_generations: 4, max_completion_length: 6}", "data.max_length=64"


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """It has another chat template than the policy."""
    return tiny_reward.write_model(tmp_path_factory.mktemp("models") / "judge", template=tiny_reward.OTHER_TEMPLATE)


def completions_of(run):
    return [json.loads(line) for line in (run / "completions.jsonl").read_text().splitlines()]


def whole_texts(lines):
    return [
        x["prompt"] + (x["completion"] if isinstance(x["prompt"], str) else [assistant(x["completion"])]) for x in lines
    ]


@pytest.mark.parametrize(
    "name", ["Owner/Model-1.5B", "./math", "/data/judge/", "gs://bucket/judge", "runs/12:30/model"]
)
def test_a_name_with_a_slash_is_a_model(name):
    assert names_a_model(RewardConfig(name=name).name)


@pytest.mark.parametrize("name", ["math", "trl.rewards:accuracy_reward", "code/rewards.py:polite"])
def test_built_ins_and_functions_are_no_models_whatever_folders_there_are(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).mkdir(parents=True)
    assert not names_a_model(RewardConfig(name=name).name)


@pytest.mark.parametrize("name", ["judge", "code/rewards.py", "code/rewards:polite", "final_numbr"])
def test_any_other_name_is_refused_with_the_forms(configure, name):
    with pytest.raises(UserError, match=r"nor a reward model, which is written as OWNER/NAME or \./FOLDER"):
        configure(*GRPO, f"objective.rewards={name}")


def test_what_could_not_score_is_refused_before_any_weights_load(configure, tmp_path, model_dir, monkeypatch):
    monkeypatch.setattr(Job, "load_starting_weights", None)
    no_weights = tiny_reward.write_model(tmp_path / "c")
    (no_weights / "model.safetensors").unlink()
    picky = "{{ raise_exception('No system messages.') }}"
    cases = {
        model_dir: "has no score head",
        tiny_reward.write_model(tmp_path / "a", template=None): "has no chat template",
        tiny_reward.write_model(tmp_path / "b", template=picky): "reward model .* cannot read .*No system messages",
        no_weights: r"objective\.rewards: .* has no model\.safetensors",
    }
    for folder, message in cases.items():
        with pytest.raises(UserError, match=message):
            jaxrl.train(configure(*GRPO, f"objective.rewards={folder}"), train_data=[{"prompt": [user("Hi")]}])
    with pytest.raises(UserError, match="options has no effect"):
        configure(*GRPO, "objective.rewards={name: a/b, options: {}}")


@pytest.mark.slow
def test_groups_that_spill_over_rows_get_the_scores_of_their_texts_one_by_one(judge):
    prompts = ["Short?", [user("A conversation")], "p" * 40, "q" * 200, "Broken?"]
    answers = [
        ["", "a" * 50, "bb", "c" * 30],
        [[assistant("x")], [assistant("")]],
        ["yes", "no"],
        ["cut"],
        ["\ud800", "ok"],
    ]
    records = [Record({"prompt": prompt}, n, f"line {n}") for n, prompt in enumerate(prompts)]
    warnings = []
    scorer = scorer_of(judge, {"fsdp": 2, "tensor": 2}, width=64)
    scores = np.concatenate(score_groups(scorer, list(zip(records, answers, strict=True)), warnings.append))

    prompts[3] = "q" * 59
    texts = [prompt + answer for prompt, own in zip(prompts, answers, strict=True) for answer in own]
    del texts[-2]
    assert scores[-2] == scores[-1]
    np.testing.assert_allclose(np.delete(scores, -2), tiny_reward.scores_of(judge, texts), atol=1e-5)
    assert "cannot read some completions" in warnings[0]
    assert "scored truncated texts" in warnings[1]


@pytest.mark.slow
def test_longrope_keeps_its_short_factors_for_short_texts_however_wide_the_rows(
    configure, tmp_path, model_dir, command
):
    rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    judge = tiny_reward.write_model(tmp_path / "judge", rope_scaling=rope | {"original_max_position_embeddings": 128})
    job = Job(configure(*GRPO, f"objective.rewards={judge}"), jax.devices()[:1])
    (model,) = open_reward_models(job.config.objective, job.objective.setup).values()
    group = Record({"prompt": "Short?"}, 0, "row"), [" Yes", " No"]
    (scores,) = score_groups(make_scorer(model, job.mesh, []), [group], pytest.fail)
    np.testing.assert_allclose(scores, tiny_reward.scores_of(judge, ["Short? Yes", "Short? No"]), atol=1e-4)

    output = command("generate", model_dir, "Hi", "--best-of", 32, "--reward", judge, "--max-new-tokens", 4)
    listed = re.findall(r"([-+]\d+\.\d{4})  (.*)", output.err)
    expected = tiny_reward.scores_of(judge, [[user("Hi"), assistant(ast.literal_eval(text))] for _, text in listed])
    np.testing.assert_allclose([float(score) for score, _ in listed], expected, atol=1e-4)


def test_tool_calls_that_the_template_leaves_out_are_scored_without_but_not_trained_on(judge, configure):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    answer = [assistant("") | {"tool_calls": [call]}, {"role": "tool", "content": "1"}, assistant("One")]
    row = {"prompt": [user("Sum?")], "chosen": answer, "rejected": [assistant("No")]}
    draft = scorer_of(judge, {"fsdp": 1}, 64).reward.draft(Record(row, 0, "row"), [answer])
    assert draft.texts[1] == "[user]Sum?</s>[assistant]</s>[tool]1</s>[assistant]One</s>"
    with pytest.raises(UserError, match="leaves out its tool_calls"):
        jaxrl.train(configure("objective={name: reward}", f"model.name={judge}"), train_data=[row])


@pytest.mark.slow
def test_a_vision_language_reward_model_scores_as_it_was_trained_and_a_text_one_skips_images(
    configure, tmp_path, judge
):
    rows = tiny_vision.mixed_pairs()[:3]
    start = tiny_vision.write_model(tmp_path / "start", "llava_next")
    config = configure("objective={name: reward}", f"model.name={start}", "data.max_length=256", "train.steps=1")
    metrics = jaxrl.train(config, train_data=rows, eval_data=rows).metrics
    groups = [(Record(row, 0, "row"), [row["chosen"], row["rejected"]]) for row in rows]
    scores = np.array(score_groups(scorer_of(tmp_path / "run/model", {"fsdp": 1}, 256, True), groups, pytest.fail))
    assert np.mean(scores[:, 0] - scores[:, 1]) == pytest.approx(metrics["eval/margin"], abs=1e-5)
    assert scores.max() == pytest.approx(metrics["eval/max_reward"], abs=1e-5)

    inline = Record(
        {"prompt": [user([{"type": "image", "image": rows[0]["images"][0]}, {"type": "text", "text": "q"}])]}, 0, "row"
    )
    blind = scorer_of(judge, {"fsdp": 1}, 64, True).reward
    with_image, without = (
        blind.draft(x, [rows[0]["chosen"]]).texts for x in (inline, Record({"prompt": [user("q")]}, 0, "row"))
    )
    assert with_image == without


@pytest.mark.slow
def test_sft_then_a_reward_model_then_grpo_against_it(configure, tmp_path):
    """The data prefers lower case. The SFT model writes both cases, and GRPO has only the reward model to go by."""
    prompts = [[user(f"Say {n}")] for n in range(8)]
    common = "optimizer.learning_rate=1e-2", "train.batch_size=8", "data.max_length=64"
    chats = [{"prompt": x, "completion": [assistant(text)]} for x in prompts for text in ("cde", "CDE")]
    sft = configure(*common, "objective={name: sft}", "train.steps=40", f"output_dir={tmp_path / 'sft'}")
    start = jaxrl.train(sft, train_data=chats).model_dir

    pairs = [{"prompt": x, "chosen": [assistant("cde")], "rejected": [assistant("CDE")]} for x in prompts]
    common += f"model.name={start}", "optimizer.learning_rate=2e-3", "train.steps=12"
    reward = configure(*common, "objective={name: reward}", f"output_dir={tmp_path / 'reward'}")
    trained = jaxrl.train(reward, train_data=pairs[:6], eval_data=pairs[6:])
    assert trained.metrics["eval/accuracy"] == 1

    rewards = f"objective.rewards=[length, {trained.model_dir}]", "objective.reward_weights=[0.01, 2]"
    jaxrl.train(configure(*common, *GRPO, *rewards), train_data=[{"prompt": x} for x in prompts])
    lines = completions_of(tmp_path / "run")
    first, last = (np.mean([x["completion"] == "cde" for x in part]) for part in (lines[:32], lines[-64:]))
    assert first < 0.7 < 0.85 < last
    expected = tiny_reward.scores_of(Path(trained.model_dir), whole_texts(lines[:32]))
    np.testing.assert_allclose([x["rewards/model"] for x in lines[:32]], expected, atol=1e-4)
    np.testing.assert_allclose(
        [x["reward"] for x in lines], [0.01 * x["rewards/length"] + 2 * x["rewards/model"] for x in lines]
    )
    assert str(tmp_path) not in (tmp_path / "run" / "model" / "README.md").read_text()
    facts = json.loads((tmp_path / "run" / "run.json").read_text())["objective"]
    assert Pretrained(ModelConfig(name=trained.model_dir), head="stored").digest[:8] in facts["reward_models"][0]


@pytest.mark.slow
@pytest.mark.long
def test_two_hosts_score_together_with_the_models_own_template(config_path, tmp_path, judge):
    rows = [{"prompt": [user(f"Say {n}")] if n % 2 else f"Say {n}"} for n in range(3)]
    settings = f"objective.rewards={judge}", f"data.train={tiny.write_lines(tmp_path / 'prompts.jsonl', rows)}"
    settings += "train.steps=1", "train.batch_size=3", "mesh.fsdp=2"
    with hosts(config_path, *GRPO, *settings, count=2) as processes:
        finish(processes, 0, 0)
    lines = completions_of(tmp_path / "run")
    assert len(lines) == 12
    expected = tiny_reward.scores_of(judge, whole_texts(lines))
    np.testing.assert_allclose([x["rewards/judge"] for x in lines], expected, atol=1e-4)


@pytest.mark.slow
def test_a_plan_counts_the_model_from_its_config_alone(configure, tmp_path, monkeypatch):
    (folder := tmp_path / "shape").mkdir()
    (folder / "config.json").write_text(json.dumps(tiny.SETTINGS | tiny_reward.ONE_LABEL))
    monkeypatch.setattr(blueprints, "slice_devices", lambda _: jax.devices()[:1])
    blueprint = blueprints.Blueprint(configure(*GRPO, f"objective.rewards={folder}"), parse_slice("v5e-1"))
    resident = blueprint.resident()
    # All of the policy but its output head, and one row.
    assert resident["reward_model"] == resident["weights"] - 4 * 32 * (264 - 1)
    beside = {name: size for name, _, size in blueprint.lowered()}
    assert beside["accumulate"] == beside["update"] == resident["reward_model"]
    assert beside["reward_1"] == sum(resident.values()) - resident["reward_model"]


@pytest.mark.slow
def test_best_of_prints_the_answer_with_the_highest_score(model_dir, judge, command):
    output = command("generate", model_dir, "Hi", "--best-of", 5, "--reward", judge, "--max-new-tokens", 4)
    listed = re.findall(r"([-+]\d+\.\d{4})  (.*)", output.err)
    texts = [ast.literal_eval(text) for _, text in listed]
    expected = tiny_reward.scores_of(judge, [[user("Hi"), assistant(text)] for text in texts])
    assert len(set(texts)) == 5
    np.testing.assert_allclose([float(score) for score, _ in listed], expected, atol=1e-4)
    assert output.out == plain(texts[expected.argmax()]) + "\n"


@pytest.mark.slow
def test_best_of_loads_an_optional_tower_for_an_image(judge, tmp_path, command):
    gemma = tiny_vision.write_newer_model(tmp_path / "gemma", "gemma3")
    tiny_vision.noise(24, 24).save(image := tmp_path / "a.png")
    asked = "generate", gemma, "what?", "--image", image, "--max-new-tokens", 4
    output = command(*asked, "--best-of", 1, "--temperature", 0, "--reward", judge)
    assert output.out == command(*asked).out
    assert "scores without the images" in output.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--best-of", 2], "Give both"),
        (["--reward", "a/b"], "Give both"),
        (["--best-of", 2, "--reward", "a/b", "--temperature", 0], "makes all answers"),
        (["--best-of", 2, "--reward", "a/b", "--num-beams", 2], "Leave them out"),
    ],
)
def test_best_of_refuses_flags_that_would_rank_nothing(model_dir, command, flags, message):
    assert message in command("generate", model_dir, "Hi", *flags, status=2).err
