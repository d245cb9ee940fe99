import json
import math
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxrl.cli.reports import print_demo
from jaxrl.tools import demo
from jaxrl.wording import plain
from tests import tiny

pytestmark = pytest.mark.shares_programs


@pytest.mark.slow
def test_train_then_eval_export_and_generate(command, config_path, tmp_path):
    run, held_out = tmp_path / "run", f"data.eval={tmp_path / 'train.jsonl'}"
    assert command("train", config_path, "train.save_every=3").out == ""

    untrained = json.loads(command("eval", config_path, held_out).out)
    assert (untrained["loss"], untrained["rewards/margins"]) == pytest.approx((math.log(2), 0), abs=1e-6)
    assert json.loads(command("eval", config_path, "--run", run, held_out).out)["loss"] < 0.6

    other = f"model.name={tiny.write_model(tmp_path / 'other', seed=1)}"
    assert "did not start from" in command("eval", config_path, "--run", run, held_out, other).err

    assert command("export", run).out == f"{run / 'model-5'}\n"
    jax.tree.map(np.testing.assert_array_equal, tiny.read_weights(run / "model-5"), tiny.read_weights(run / "model"))
    assert "already exists" in command("export", run, status=2).err
    assert "Choose from [3, 5]" in command("export", run, "--step", 4, status=2).err
    command("export", run, "--step", 3, "--dtype", "bfloat16", "--output-dir", tmp_path / "small")
    assert tiny.read_weights(tmp_path / "small")["lm_head.weight"].dtype == "bfloat16"

    assert f"Name {run}/model" in command("generate", run, "hi", status=2).err
    sample = "generate", run / "model", "hi", "--max-new-tokens", 8, "--temperature", 1, "--seed"
    assert command(*sample, 1).out == command(*sample, 1).out != command(*sample, 2).out


@pytest.mark.slow
def test_generate_answers_as_the_model_was_taught(command, config_path, tmp_path):
    rows = [{"messages": [tiny.user("hi"), tiny.assistant("\x1b[2J[red]ok")]}, {"text": "1 2 3"}]
    tiny.write_lines(tmp_path / "train.jsonl", rows)
    command("train", config_path, "objective.name=sft", "optimizer.learning_rate=1e-2", "train.steps=40")
    assert command("generate", tmp_path / "run" / "model", "hi").out == "\\x1b[2J[red]ok\n"
    assert command("generate", tmp_path / "run" / "model", "1 2", "--raw").out == " 3\n"
    assert command("generate", tmp_path / "run" / "model", "hi", "--stop", "red", "--stop", "J[").out == "\\x1b[2J[\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "missing.yaml"], "Cannot read the config missing.yaml"),
        (["train", "{config}", "train.step=1"], "Did you mean train.steps?"),
        (["train", "{config}", "--train.steps", "3"], "write train.steps=VALUE"),
        (["plan", "{config}", "--tpu", "v5e-4", "--output_dir=x"], "write output_dir=VALUE"),
        (["eval", "{config}"], "data.eval is not set"),
        (["export", "{model}"], "is not a run folder"),
        (["generate", "{model}", "hi", "--top-k", "3"], "Also set a temperature"),
        (["generate", "{model}", "hi", "--max-new-tokens", "600"], "the model has 512 positions"),
        (["trian"], "train"),
    ],
)
def test_a_mistake_exits_with_2_and_a_message(command, config_path, model_dir, arguments, message):
    assert message in command(*(x.format(config=config_path, model=model_dir) for x in arguments), status=2).err


def test_a_mistake_that_is_found_while_tracing_is_one_line(command, config_path):
    (line,) = command("train", config_path, "model.lora.target_modules=[score]", status=2).err.splitlines()
    assert "'score' is not a linear layer" in line


def test_generate_refuses_a_token_that_the_model_lacks(command, tmp_path):
    assert "has only 100" in command("generate", tiny.write_model(tmp_path, vocab_size=100), "hello", status=2).err


@pytest.mark.slow
def test_the_process_prints_one_line_and_no_traceback_for_a_bad_row(config_path, tmp_path):
    tiny.write_lines(tmp_path / "train.jsonl", [*tiny.text_pairs(2), {"prompt": "p", "chosen": "c"}])
    done = subprocess.run([sys.executable, "-m", "jaxrl", "train", config_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done.stderr
    assert "train.jsonl line 3, field 'rejected': it is missing" in done.stderr


def test_the_list_of_commands_cuts_no_summary_short(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "..." not in command("--help").out.partition("Commands:")[2]


def test_control_characters_are_spelt_out():
    assert plain("a\x1b]0;title\x07\r\x9b\tb\n") == "a\\x1b]0;title\\x07\\x0d\\x9b\tb\n"


@pytest.mark.slow
def test_the_demo_reports_on_questions_that_it_does_not_train_on(model_dir, tmp_path, capsys):
    result = demo.run_demo(str(tmp_path / "run"), model=str(model_dir))
    report = json.loads((tmp_path / "run" / "data_report.json").read_text())
    questions = {pair["prompt"][0]["content"] for pair in demo.preference_pairs()}
    assert report["train"]["kept"] + report["eval"]["kept"] == len(questions)
    print_demo(result)
    assert f"{result.accuracy_after:.0%} after" in capsys.readouterr().out
