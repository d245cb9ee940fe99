"""tpu/lib/check.py, in a working directory that has a tiny model and a few files."""

import json
import os
import re
import shutil

import pytest

from jaxrl import UserError
from jaxrl.devices.slices import parse_slice
from jaxrl.training.config_file import load_config
from tests import tiny, tiny_vision, tiny_xlnet
from tests.objectives.grpo.turns.scripted import HERMES
from tests.tpu.cloud import needs_linux
from tpu.lib import check

pytestmark = needs_linux

COPIES = ["model", "./data/", "rewards.py", "chat.jinja"]
GRPO = "objective={name: grpo, rewards: 'rewards.py:judge'}"
USER_CODE = "import only_on_the_workers\n\ndef judge(completions): ...\ndef loss(logps): ...\nclass Watcher: ...\n"
SHORT = ["data.max_source_length=16", "data.max_target_length=16"]
SORTING = ["objective.loss_type=aot", "train.batch_size=32"]


@pytest.fixture
def run_check(cloud, model_dir, monkeypatch):
    monkeypatch.chdir(cloud.cwd)
    monkeypatch.setenv("CLOUD", str(cloud.state))
    monkeypatch.setenv("PATH", cloud.env["PATH"])
    # With no weights, so that none can be read.
    shutil.copytree(model_dir, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copytree("model", "pickled")
    (cloud.cwd / "model/model.safetensors").touch()
    shutil.copytree("model", cloud.state / "bucket/model")
    os.mkdir("data")
    for name in ("data/a.jsonl", "data/b.jsonl", "other.jsonl"):
        tiny.write_lines(cloud.cwd / name, tiny.text_pairs(2))
    (cloud.cwd / "rewards.py").write_text(USER_CODE)
    (cloud.cwd / "broken.py").write_text("\ndef judge(:\n")
    (cloud.cwd / "chat.jinja").write_text("{{ messages }}")
    for folder in (cloud.cwd / "mamba", cloud.state / "bucket/mamba"):
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    settings = {"output_dir": "gs://bucket/run", "model": {"name": "model"}, "objective": {"name": "dpo"}}

    def run(*overrides, copies=COPIES, zone="test-zone", tpu="v5e-16", packages=()):
        config = load_config(settings, ["data.train=data", *overrides])
        check.check_config(config, copies, zone, tpu and parse_slice(tpu), packages)

    return run


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["data.train=data/*.jsonl"],
        [GRPO, "model.chat_template_path=chat.jinja"],
        ["data.eval=hf:a/b", "train.eval_every=5"],
        ["data.eval_fraction=0.5", "train.eval_every=5"],
        ["data.eval={a: data/a.jsonl, b: 'hf:a/b'}", "train.eval_every=5"],
        ["data.train=gs://bucket/model", "train.eval_every=5"],
        ["model.name=gs://bucket/model/", "model.lora.rank=2"],
        ["objective.loss_type=[sigmoid, 'rewards.py:loss']", "train.callbacks=rewards.py:Watcher"],
        [GRPO, "objective.loss_type=rewards.py:loss", "objective.reward_weights=[2]"],
        [*SORTING, "train.microbatch_size=4", "mesh.tensor=2"],
    ],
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
        (["data.eval={a: data/a.jsonl, b: other.jsonl}"], COPIES, "data.eval.b: the workers will not have other.jsonl"),
        (["data.eval.a={path: data, split: test}"], COPIES, "split 'test'"),
        (["objective.ref_model=pickled"], COPIES, "objective.ref_model: the workers will not have pickled/"),
        (["objective={name: distill, teacher: pickled, on_policy: false}"], COPIES, "objective.teacher: the workers"),
        (["train.resume_from_checkpoint=gs://bucket/old"], COPIES, "there is no gs://bucket/old"),
        (["train.report_to=wandb"], COPIES, "Add --secret WANDB_API_KEY."),
        ([GRPO, "objective.eval_temperature=0"], COPIES, "nothing to evaluate"),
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
        (["train.callbacks=rewards.py:Watcher"], COPIES[:2], "train.callbacks: the workers will not have rewards.py"),
        (["train.callbacks=rewards.py:Wacher"], COPIES, "has no class Wacher"),
        (["train.callbacks=gs://bucket/a.py:Watcher"], COPIES, "cannot be read from a bucket"),
        (["objective.loss_type=rewards.py:loss"], COPIES[:2], "objective.loss_type: the workers will not have"),
        ([GRPO, "objective.loss_type=rewards.py:los"], COPIES, "has no function los"),
        ([GRPO, "objective.tools=rewards.py:jugde"], COPIES, "objective.tools: rewards.py has no function jugde"),
        ([GRPO, "objective.tools=rewards.py:judge"], COPIES, "chat template"),
        (["data.image_root=mamba"], COPIES, "data.image_root: the workers will not have mamba/"),
        (["data.eval={path: data, image_root: photos}"], COPIES, "data.eval.image_root: there is no photos"),
        ([GRPO, "objective.rewards=[]"], COPIES, "objective.rewards is required"),
        ([GRPO, "objective.reward_weights=[1,2]"], COPIES, "one weight for each"),
        ([GRPO, "objective.rewards=math"], COPIES, "Add --pip math-verify."),
        ([GRPO, "data.row_length=16"], COPIES, "data.row_length cannot hold"),
        (["train.eval_every=5"], COPIES, "nothing to evaluate"),
        (["train.eval_every=5", "data.train=hf:a/b"], COPIES, "nothing to evaluate"),
        (["train.steps=3", "train.profile_steps=[4,5]"], COPIES, "starts after the last step"),
        (["data.prefix=x"], COPIES, "data.prefix has no effect"),
        (["data.chat_template_kwargs.think=true"], COPIES, "does not read think"),
        (["model.name=gs://bucket/model", "data.chat_template_kwargs.think=true"], COPIES, "does not read think"),
        (["model.name=gs://bucket/model", "model.freeze_vision=true"], COPIES, "gs://bucket/model has no vision"),
        (["model.lora.target_modules=[q_prj]"], COPIES, "'q_prj' is not a linear layer"),
        (["model.name=pickled"], ["."], "has no model.safetensors"),
        (["mesh.tensor=3"], COPIES, "does not fit 16 devices"),
        (["mesh.fsdp=8"], COPIES, "does not fit 16 devices"),
        ([*SORTING, "train.microbatch_size=1"], COPIES, "Set it to 2"),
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


def test_without_a_slice_the_mesh_gets_a_warning(run_check, caplog):
    run_check(*SORTING, "train.microbatch_size=4", "mesh.tensor=2", tpu=None)
    assert "--tpu" in caplog.text


@pytest.mark.parametrize("code", ["objective.tools=rewards.py:judge", "objective.environment=rewards.py:Watcher"])
def test_tools_and_environments_are_not_run(run_check, cloud, code):
    """Their file imports a package that only the workers have."""
    (cloud.cwd / "chat.jinja").write_text(HERMES)
    run_check(GRPO, code, "objective.tool_timeout=5", "model.chat_template_path=chat.jinja")


def test_a_reward_passes_once_its_package_is_sent(run_check):
    run_check(GRPO, "objective.rewards=math", packages=["Math_Verify>=0.8"])


def test_a_folder_with_its_own_validation_files_can_be_evaluated(run_check, cloud, model_of):
    shutil.copytree(model_of("t5"), "t5")
    os.mkdir("aligned")
    for name in ("train.source", "train.target", "val.source", "val.target"):
        (cloud.cwd / "aligned" / name).write_text("a\n")
    run_check("model.name=t5", "objective.name=seq2seq", "data.train=aligned", "train.eval_every=5", copies=["."])


@pytest.mark.parametrize(
    ("family", "sound", "mistake", "message"),
    [
        ("t5", ["objective.name=dpo"], "objective.layout=concatenated", "objective.layout has no effect"),
        ("bart", ["objective.name=seq2seq", *SHORT], "data.max_source_length=100000", "positions"),
        ("xlnet", ["objective.name=plm"], "train.batch_size=3", "Make it even"),
        ("idefics3", [GRPO], "data.processor_kwargs.do_splitting=false", "do_splitting"),
    ],
)
def test_every_kind_of_model_is_checked(run_check, cloud, model_of, family, sound, mistake, message):
    folder = cloud.cwd / family
    if family == "xlnet":
        tiny_xlnet.write_model(folder)
    elif family == "idefics3":
        tiny_vision.write_model(folder, family)
    else:
        shutil.copytree(model_of(family), folder)
    run_check(f"model.name={family}", *sound, copies=["."])
    with pytest.raises(UserError, match=message):
        run_check(f"model.name={family}", *sound, mistake, copies=["."])


@pytest.fixture
def code(cloud):
    """A folder whose reward imports a neighbour, which imports a package, which imports a module of its own."""
    files = {
        "judge.py": "import json, jaxrl, elsewhere\ndef judge(completions):\n    import helper\n",
        "helper.py": "import judge\nfrom tools import parse\n",
        "tools/__init__.py": "from .text import parse\n",
        "tools/text.py": "from . import parse\n",
        "jaxrl/__init__.py": "",
        "unused.py": "",
    }
    for name, text in files.items():
        (cloud.cwd / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (cloud.cwd / "code" / name).write_text(text)
    return cloud.cwd / "code"


@pytest.mark.parametrize("key", ["objective.rewards", "objective.loss_type", "train.callbacks"])
def test_the_neighbours_that_a_file_imports_must_be_copied(run_check, code, key):
    copies = [*COPIES, "code/judge.py"]
    for missing, message in [
        ("helper.py", "code/judge.py line 3 imports helper.py, .* Add --copy code/helper.py."),
        ("tools/__init__.py", "code/helper.py line 2 .* Add --copy code/tools."),
        ("tools/text.py", "line 1 imports tools/text.py"),
    ]:
        with pytest.raises(UserError, match=message):
            run_check(GRPO, f"{key}=code/judge.py:judge", copies=copies)
        copies.append(f"code/{missing}")
    run_check(GRPO, f"{key}=code/judge.py:judge", copies=copies)


def test_a_symlink_does_not_bring_its_targets_neighbours(run_check, code):
    os.symlink("code/judge.py", "judge.py")
    with pytest.raises(UserError, match=r"Link .*/code/helper\.py to helper\.py, and add --copy helper\.py"):
        run_check(GRPO, "objective.rewards=judge.py:judge", copies=["."])


def test_a_drivers_neighbours_must_be_copied(run_check, code, capsys):
    with pytest.raises(SystemExit, match="2"):
        check.main(["--zone=here", "code/judge.py"])
    assert "Add --copy code/helper.py." in capsys.readouterr().err
    check.main(["--zone=here", "--copy=code/helper.py", "--copy=code/tools", "code/judge.py"])
