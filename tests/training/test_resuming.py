"""Which changes a run that resumes, or has finished, accepts."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import UserError
from jaxrl.training.continuing.manifest import changed_facts, changed_settings
from jaxrl.training.evaluation import evaluate
from tests import tiny
from tests.training.runs import interrupted

pytestmark = pytest.mark.shares_programs


def edit_manifest(run, edit):
    manifest = json.loads((run / "run.json").read_text())
    edit(manifest)
    (run / "run.json").write_text(json.dumps(manifest))


def as_format_1(manifest):
    manifest["format_version"] = 1
    del manifest["digests"]["sources"], manifest["digests"]["tokenizer"]
    del manifest["objective"], manifest["stopped_at"]


@pytest.mark.slow
def test_a_corrected_reading_never_blocks_a_resume_and_another_template_does(configure, tmp_path, caplog):
    rows = [{"chosen": [tiny.user("q"), tiny.assistant("a")], "rejected": [tiny.user("q"), tiny.assistant("b")]}]
    interrupted(configure(), after=2, train_data=rows)
    (template := tmp_path / "other.jinja").write_text("x" + tiny.TEMPLATE)
    with pytest.raises(UserError, match="the tokenizer or its chat template differs"):
        jaxrl.train(configure(f"model.chat_template_path={template}"), train_data=rows)
    edit_manifest(tmp_path / "run", lambda manifest: manifest["digests"].update(data="as an older jaxrl read it"))
    assert jaxrl.train(configure(), train_data=rows).metrics["step"] == 5
    assert "The training data is unchanged, but its tokens differ" in caplog.text


def test_a_run_of_format_1_goes_on_with_other_tokens_only_from_as_many_records(configure, tmp_path, caplog):
    interrupted(configure(), after=2)
    edit_manifest(tmp_path / "run", as_format_1)
    tiny.write_lines(tmp_path / "train.jsonl", tiny.text_pairs(9))
    with pytest.raises(UserError, match="the training tokens differ"):
        jaxrl.train(configure())
    tiny.write_lines(tmp_path / "train.jsonl", tiny.text_pairs(10, seed=2))
    assert jaxrl.train(configure()).metrics["step"] == 5
    assert "was edited, or this version of jaxrl" in caplog.text


def test_other_rewards_or_stop_ids_are_warned_of(configure, tmp_path, caplog):
    def short(completion_ids):
        return [-len(ids) for ids in completion_ids]

    def long(completion_ids):
        return [len(ids) for ids in completion_ids]

    model = tiny.write_model(tmp_path / "m")
    config = configure("objective={name: grpo, num_generations: 2, max_completion_length: 2}", f"model.name={model}")
    jaxrl.train(config, reward_funcs=short)
    jaxrl.train(config, reward_funcs=short)
    assert "and are now" not in caplog.text
    long.__name__ = "short"
    (model / "generation_config.json").write_text('{"eos_token_id": [77]}')
    jaxrl.train(config, reward_funcs=long)
    assert "The rewards were short" in caplog.text
    assert "77. The run has finished, and is not trained again" in caplog.text


@pytest.mark.parametrize(
    ("override", "change"),
    [
        (
            "objective.rewards=[length, org/judge]",
            "was [{name: length}], and is now [{name: length}, {name: org/judge}]",
        ),
        ("objective.reward_weights=0.5", "was null, and is now [0.5]"),
        ("objective.loss_type=bnpo", "was dapo, and is now bnpo"),
        ("data.shuffle=false", "was true, and is now false"),
    ],
)
def test_a_changed_setting_is_shown_as_it_would_be_typed(configure, override, change):
    grpo, key = "objective={name: grpo, rewards: length, max_completion_length: 2}", override.partition("=")[0]
    old, new = ({"config": configure(grpo, *more).model_dump(mode="json")} for more in ([], [override]))
    assert changed_settings(old, new) == {key: f"{key} {change}"}


def test_tools_that_python_no_longer_gives_or_newly_gives_are_a_change():
    plain, with_tools = {"objective": {"stop_ids": [2]}}, {"objective": {"stop_ids": [2], "tools": ["add", "look"]}}
    assert changed_facts(with_tools, plain) == ["the tools were add, look, and are now none"]
    assert changed_facts(plain, with_tools) == ["the tools were none, and are now add, look"]
    assert changed_facts({"format_version": 1}, with_tools) == []


@pytest.mark.parametrize("lora", ["null", "{rank: 2}"])
def test_a_finished_run_writes_a_deleted_model_again(configure, tmp_path, lora):
    config, run = configure(f"model.lora={lora}"), tmp_path / "run"
    result, weights = jaxrl.train(config), tiny.read_weights(run / "model")
    for delete in (lambda: shutil.rmtree(run / "model"), (run / "model" / "model.safetensors").unlink):
        delete()
        assert jaxrl.train(config) == result
        jax.tree.map(np.testing.assert_array_equal, tiny.read_weights(run / "model"), weights)
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="its model and its last checkpoint are gone"):
        jaxrl.train(config)


@pytest.mark.slow
def test_eval_of_a_run_scores_the_rows_that_the_run_held_out(configure, tmp_path):
    expected = jaxrl.train(configure("data.eval_fraction=0.3")).metrics["eval/loss"]
    other_split = configure("data.eval_fraction=0.5", "train.seed=7")
    assert evaluate(other_split, run=tmp_path / "run")["loss"] == pytest.approx(expected, rel=1e-5)
    jaxrl.train(configure(f"output_dir={tmp_path / 'whole'}"))
    with pytest.raises(UserError, match="held no rows out"):
        evaluate(other_split, run=tmp_path / "whole")
