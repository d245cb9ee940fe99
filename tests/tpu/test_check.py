"""tpu/lib/check.py, in a working directory that has a tiny model and a few files."""

import json
import os
import re
import shutil

import jax
import pytest

from jaxrl import UserError
from jaxrl.training.config_file import load_config
from tests import tiny
from tests.tpu.cloud import needs_linux
from tpu.lib import check

pytestmark = needs_linux

COPIES = ["model", "./data/", "rewards.py", "chat.jinja"]
GRPO = "objective={name: grpo, rewards: 'rewards.py:judge'}"


@pytest.fixture
def run_check(cloud, model_dir, monkeypatch):
    monkeypatch.chdir(cloud.cwd)
    monkeypatch.setenv("CLOUD", str(cloud.state))
    monkeypatch.setenv("PATH", cloud.env["PATH"])
    monkeypatch.setattr(jax, "devices", lambda: pytest.fail("the devices were started"))
    # With no weights, so that none can be read.
    shutil.copytree(model_dir, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    os.mkdir("data")
    for name in ("data/a.jsonl", "data/b.jsonl", "other.jsonl"):
        tiny.write_lines(cloud.cwd / name, tiny.text_pairs(2))
    (cloud.cwd / "rewards.py").write_text("import only_on_the_workers\n\ndef judge(completions): ...\n")
    (cloud.cwd / "broken.py").write_text("\ndef judge(:\n")
    (cloud.cwd / "chat.jinja").write_text("{{ messages }}")
    for folder in (cloud.cwd / "mamba", cloud.state / "bucket/mamba"):
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    settings = {"output_dir": "gs://bucket/run", "model": {"name": "model"}, "objective": {"name": "dpo"}}

    def run(*overrides, copies=COPIES, zone="test-zone"):
        check.check_config(load_config(settings, ["data.train=data", *overrides]), copies, zone)

    return run


@pytest.mark.parametrize(
    "overrides", [[], ["data.train=data/*.jsonl"], [GRPO, "model.chat_template_path=chat.jinja"], ["data.eval=hf:a/b"]]
)
def test_a_sound_config_passes_in_silence(run_check, overrides, caplog):
    run_check(*overrides)
    run_check(*overrides, copies=["."])
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("overrides", "copies", "message"),
    [
        ([], ["data"], "model.name: the workers will not have model/"),
        ([], ["model", "data/a.jsonl"], "will not have data/b.jsonl. Add --copy data."),
        (["data.train=data/*.jsonl"], ["model", "data/a.jsonl"], "Add --copy data/b.jsonl."),
        (["data.eval=[data/a.jsonl, other.jsonl]"], COPIES, "data.eval: the workers will not have other.jsonl"),
        (["data.train=../my project/data"], COPIES, "Give a path inside the working directory"),
        (["data.train=dta"], COPIES, "data.train: there is no dta"),
        (["data.train={path: data, split: test}"], COPIES, "split 'test'"),
        (["data.train=gs://bucket/missing.jsonl"], COPIES, "there is no gs://bucket/missing.jsonl"),
        (["data.train=null"], COPIES, "data.train is required"),
        (["model.adapter=mamba"], COPIES, "model.adapter: the workers will not have"),
        (["model.chat_template_path=chat.jinja"], COPIES[:2], "Add --copy chat.jinja."),
        ([GRPO], COPIES[:2], "Add --copy rewards.py."),
        ([GRPO, "objective.rewards=rewards.py:jugde"], COPIES, "Did you mean 'judge'?"),
        ([GRPO, "objective.rewards=broken.py:judge"], ["."], "broken.py line 2"),
        (["model.name=mamba"], ["."], "model_type"),
        (["model.name=gs://bucket/mamba"], ["."], "model_type"),
        (["objective.name=seq2seq"], COPIES, "cannot train"),
        (["output_dir=runs/dpo"], COPIES, "output_dir=gs://"),
        (["output_dir=gs://bukket/run"], COPIES, "there is no gs://bukket"),
    ],
)
def test_what_would_stop_the_run_is_refused(run_check, overrides, copies, message):
    with pytest.raises(UserError, match=re.escape(message)):
        run_check(*overrides, copies=copies)


def test_an_absolute_path_is_refused_if_it_is_here_and_may_be_a_mounted_disk_if_not(run_check, cloud, caplog):
    with pytest.raises(UserError, match="the workers will not have"):
        run_check(f"data.train={cloud.cwd}/data")
    run_check("data.train=/mnt/disks/no-such-disk/train.jsonl")
    assert "Every worker must have it" in caplog.text


def test_a_bucket_in_another_region_gets_a_warning(run_check, caplog):
    run_check(zone="europe-west4-a")
    assert "gs://bucket is in test and the TPU in europe-west4" in caplog.text
