"""Whole runs, whose remote runs must equal their `metrics.jsonl`."""

import os
import signal

import pytest

import jaxrl
from jaxrl.runs.log import read_lines
from jaxrl.storage import locate
from tests import tiny
from tests.training.loggers.driving import ALL, processes_in
from tests.training.processes import finish, hosts, wait_until
from tests.training.runs import interrupted

pytestmark = [pytest.mark.slow, pytest.mark.shares_programs]

KILLER = """
import os, signal, time, jaxrl

class Killer(jaxrl.Callback):
    def on_log(self, run, metrics):
        if run.step == 3:
            while not os.path.exists(run.output_dir + "/checkpoints/2"):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
"""


def assert_has_the_log(stored, lines):
    for key in {key for line in lines for key in line} - {"step", "step_time"}:
        if "per_second" not in key:
            expected = [(line["step"], line[key]) for line in lines if key in line]
            name = key if key.startswith("eval/") else f"train/{key}"
            assert (stored.points[name] or stored.points[name.replace("@", "_at_")]) == expected, key


def test_a_grpo_run_in_a_bucket_is_stopped_resumed_and_made_longer(configure, services, bucket, tmp_path):
    def length(completions):
        return [float(len(text)) for text in completions]

    prompts = tiny.write_lines(tmp_path / "prompts.jsonl", [{"prompt": pair["prompt"]} for pair in tiny.text_pairs(4)])
    objective = "objective={name: grpo, num_generations: 2, max_completion_length: 4}"
    folder = "gs://bucket/run"
    settings = [ALL, objective, f"output_dir={folder}", f"data.train={prompts}", f"data.eval={prompts}"]
    settings += ["train.log_every=1", "train.eval_on_start=true"]
    interrupted(configure(*settings, "train.steps=3"), after=2, reward_funcs=length)
    jaxrl.train(configure(*settings, "train.steps=4"), reward_funcs=length)

    lines = list(read_lines(locate(folder) / "metrics.jsonl"))
    completions = [line for line in read_lines(locate(folder) / "completions.jsonl") if line["step"] == 4]
    assert [line["step"] for line in lines] == [0, 1, 2, 3, 4]
    for runs in services.values():
        (stored,) = runs()
        assert_has_the_log(stored, lines)
        assert stored.steps_setting == 4
        assert stored.tables["train/completions", 4] == completions
        assert stored.tables["eval/completions", 4]


def test_after_a_kill_each_step_is_there_once_and_a_fork_is_a_new_run(config_path, configure, services, tmp_path):
    (tmp_path / "killer.py").write_text(KILLER)
    settings = ["train.report_to=[wandb, trackio]", "train.log_every=1", "train.save_every=2"]
    with hosts(config_path, *settings, f"train.callbacks={tmp_path}/killer.py:Killer") as processes:
        finish(processes, -signal.SIGKILL)
    wait_until(lambda: not processes_in(os.getcwd()), [])
    jaxrl.train(configure(*settings))
    fork = [f"output_dir={tmp_path / 'fork'}", f"train.resume_from_checkpoint={tmp_path / 'run'}", "train.steps=7"]
    jaxrl.train(configure(*settings, *fork))
    for service in ("wandb", "trackio"):
        first, second = services[service]()
        assert_has_the_log(first, tiny.read_metrics(tmp_path / "run"))
        assert (second.name, second.steps("train/loss")) == ("fork", [6, 7])
