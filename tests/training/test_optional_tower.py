"""Models that also run on text alone get their vision tower exactly when it is needed, and a run keeps its choice."""

import json
import os
from functools import partial

import jax
import numpy as np
import pytest
import yaml

import jaxrl
from jaxrl import UserError
from jaxrl.tools.inspection.inspector import inspect
from jaxrl.tools.plan.data_plan import with_the_tower_for_its_data
from jaxrl.training.config_file import dump_config, load_config
from jaxrl.training.job import Job, job_for_its_data, open_splits
from jaxrl.wording import plain
from tests import tiny, tiny_vision
from tests.tiny import assistant, user
from tests.tiny_vision import asking_about, data_url, noise
from tests.training.processes import finish, hosts
from tests.training.runs import interrupted

TEXT = {"messages": [user("what?"), assistant("yes")]}
PICTURE = {"messages": [user(asking_about(data_url(noise(24, 24)))), assistant("no")]}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny_vision.write_newer_model(tmp_path_factory.mktemp("gemma3"), "gemma3")


@pytest.fixture
def configure(gemma, tmp_path):
    def configure(*overrides, **files):
        data = {split: str(tiny.write_lines(tmp_path / f"{split}.jsonl", rows)) for split, rows in files.items()}
        settings = {"output_dir": tmp_path / "run", "model": {"name": gemma}, "objective": {"name": "sft"}}
        settings |= {"data": data | {"max_length": 64}, "train": {"batch_size": 2, "steps": 2}, "mesh": {"fsdp": 1}}
        return load_config(settings | {"optimizer": {"learning_rate": 1e-2}}, overrides)

    return configure


def prepared(config, **given):
    """What `model.vision` becomes, and each split's count of examples and of images."""
    splits = open_splits(config, "train", "eval", **given)
    job, datasets = job_for_its_data(partial(Job, config, jax.devices()), lambda job: job.encode(splits))
    assert job.config.model.vision is (job.images is not None)
    counts = [(len(x.examples), sum(len(example.images) for example in x.examples)) for x in datasets.values()]
    return job.config.model.vision, *counts


def stored_vision(run):
    return yaml.safe_load((run / "config.yaml").read_text())["model"]["vision"]


def has_changed(start, tuned, part):
    before, after = tiny.read_weights(start), tiny.read_weights(tuned)
    assert before.keys() == after.keys()
    return not all(np.array_equal(before[name], after[name]) for name in before if part in name)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5"])
def test_the_tower_is_loaded_exactly_if_the_data_has_an_image(configure, tmp_path, family):
    model = f"model.name={tiny_vision.write_newer_description(tmp_path / family, family)}", "data.max_length=256"
    assert prepared(configure(*model, train=[TEXT | {"images": []}])) == (False, (1, 0))
    assert prepared(configure(*model, train=[TEXT, PICTURE])) == (True, (2, 1))


def test_an_image_is_found_late_in_a_file_or_in_held_out_data_beside_cached_text(configure):
    assert prepared(configure(train=[TEXT] * 600 + [PICTURE])) == (True, (601, 1))
    assert prepared(configure(train=[TEXT])) == (False, (1, 0))
    assert prepared(configure(train=[TEXT], eval=[PICTURE])) == (True, (1, 0), (1, 1))


def test_what_can_be_read_only_once_loses_no_row(configure):
    def refilled(*answers):
        row = {}
        for answer in answers:
            row["messages"] = [user("what?"), assistant(answer)]
            yield row

    given = {"train_data": refilled("a", None, "b"), "eval_data": {"x": iter([TEXT, PICTURE, TEXT])}}
    assert prepared(configure("data.shuffle=false"), **given) == (True, (2, 0), (3, 1))

    output, into = os.pipe()
    with open(into, "w") as pipe:
        pipe.write(f"{json.dumps(TEXT)}\n{json.dumps(PICTURE)}\n")
    with open(output):
        assert prepared(configure(f"data.train=/dev/fd/{output}")) == (True, (2, 1))


def test_without_the_tower_an_image_is_an_error_and_what_was_skipped_is_not_cached(configure):
    with pytest.raises(UserError, match=r"train.jsonl line 2.*tower is not loaded.*model.vision=true"):
        prepared(configure("model.vision=false", train=[TEXT, PICTURE]))
    skipping = partial(configure, "data.skip_bad_rows=true", train=[TEXT, PICTURE])
    assert prepared(skipping("model.vision=false")) == (False, (1, 0))
    assert prepared(skipping()) == (True, (2, 1))


def test_video_does_not_pass_for_text(configure):
    clips = partial(configure, train=[TEXT | {"videos": ["a.mp4"]}])
    assert prepared(clips("model.vision=false")) == (False, (1, 0))
    with pytest.raises(UserError, match="line 1, field 'videos': jaxrl reads no video"):
        prepared(clips())
    job = Job(config := clips("model.vision=true"), jax.devices())
    assert job.encode(open_splits(config, "train"), is_stored=True)["train"].report.unused_fields == ["videos"]


@pytest.mark.parametrize(
    ("setting", "vision"),
    [
        ("model.freeze_vision=true", True),
        ("data.image_length_mode=text_only", True),
        ("data.train.image_root=.", True),
        (f"train.sample_prompts={json.dumps([[user(asking_about('a.png'))]])}", True),
        ("model.lora.target_modules=[q_proj,fc1]", True),
        ("model.lora.target_modules=[q_proj]", False),
        ("train.sample_prompts=[a, [{role: user, content: b}]]", False),
    ],
)
def test_a_setting_that_needs_the_tower_loads_it(configure, setting, vision):
    assert Job(configure(setting, train=[TEXT]), jax.devices()).config.model.vision is vision


def test_a_named_reference_has_the_tower_if_the_policy_does(configure, gemma):
    config = configure("objective.name=dpo", f"objective.ref_model={gemma}")
    assert prepared(config, train_data=[tiny_vision.pair([noise(8, 8)])]) == (True, (1, 1))


def test_inspect_and_plan_choose_as_training_does(configure):
    found = inspect(configure(train=[TEXT, {"messages": 3}, *[TEXT] * 600, PICTURE]), lines=[603])
    assert "line 2" in found.refusal
    assert len(found.rows[0].entries[0].images) == 1
    assert with_the_tower_for_its_data(configure("mesh.fsdp=64", train=[TEXT], eval=[PICTURE])).model.vision is True
    assert with_the_tower_for_its_data(configure(train=[TEXT])).model.vision is False
    assert with_the_tower_for_its_data(configure("data.train=hf:some/pictures")).model.vision is False


@pytest.mark.slow
def test_a_run_keeps_its_tower_whatever_data_it_meets_later(configure, gemma, tmp_path, command):
    run, prompts = tmp_path / "run", json.dumps([PICTURE["messages"][:1]])
    interrupted(configure(train=[TEXT, PICTURE]), after=1)
    assert stored_vision(run) is True
    jaxrl.train(configure(f"train.sample_prompts={prompts}", "train.sample_max_new_tokens=2", train=[TEXT, PICTURE]))
    assert has_changed(gemma, run / "model", "vision_tower")
    assert not any(data_url(noise(24, 24))[-200:] in path.read_text() for path in run.glob("*.jsonl"))

    exported = tmp_path / command("export", run).out.strip()
    assert not has_changed(run / "model", exported, "")
    on_text = configure(train=[TEXT] * 2, eval=[TEXT])
    of_the_export = jaxrl.evaluate(load_config(on_text, [f"model.name={exported}"]))
    assert jaxrl.evaluate(on_text, run=run)["loss"] == pytest.approx(of_the_export["loss"], rel=1e-5)

    fork = f"output_dir={tmp_path / 'fork'}", f"train.resume_from_checkpoint={run}", "train.steps=3"
    with pytest.raises(UserError, match=r"model.vision was true, and is now false"):
        jaxrl.train(configure(*fork, "model.vision=false", train=[TEXT] * 2))
    jaxrl.train(configure(*fork, train=[TEXT] * 2))
    assert stored_vision(tmp_path / "fork") is True


@pytest.mark.slow
def test_a_run_on_text_from_before_the_towers_resumes_and_takes_no_images(configure, gemma, tmp_path):
    run, on_text = tmp_path / "run", partial(configure, train=[TEXT] * 2)
    interrupted(on_text(), after=1)
    assert stored_vision(run) is False
    manifest = json.loads((run / "run.json").read_text())
    del manifest["config"]["model"]["vision"], manifest["config"]["data"]["image_root"]
    (run / "run.json").write_text(json.dumps(manifest))

    for attempt in (jaxrl.train, partial(jaxrl.evaluate, run=run)):
        with pytest.raises(UserError, match=r"eval.jsonl line 1.*A run that began on text cannot gain a tower"):
            attempt(on_text(eval=[PICTURE]))
    with pytest.raises(UserError, match=r"model.vision was false, and is now true"):
        jaxrl.train(on_text("model.vision=true"))
    before = tiny.read_metrics(run)
    jaxrl.train(on_text())
    assert tiny.read_metrics(run)[:-1] == before
    assert has_changed(gemma, run / "model", "language_model")
    assert not has_changed(gemma, run / "model", "vision_tower")


@pytest.mark.slow
def test_generate_loads_the_tower_for_an_image(gemma, tmp_path, command):
    noise(24, 24).save(path := tmp_path / "a.png")
    with pytest.raises(UserError, match="Give load_model vision=True"):
        jaxrl.generate(jaxrl.load_model(gemma), ["what?"], images=[[path]])
    model = jaxrl.load_model(gemma, vision=True, mesh={"fsdp": 1, "tensor": -1})
    (expected,) = jaxrl.generate(model, [PICTURE["messages"][:1]], max_new_tokens=4)
    assert command("generate", gemma, "what?", "--image", path, "--max-new-tokens", 4).out == f"{plain(expected)}\n"


@pytest.mark.long
def test_two_hosts_load_the_tower_together_and_stop_if_only_one_finds_an_image(configure, tmp_path):
    (path := tmp_path / "config.yaml").write_text(dump_config(configure("mesh.fsdp=2", train=[TEXT, PICTURE])))
    text = tiny.write_lines(tmp_path / "text.jsonl", [TEXT] * 2)
    with hosts(path, count=2, each=[[], [f"data.train={text}"]]) as processes:
        assert "differ in model.vision" in finish(processes, 2, 2)[0]
    with hosts(path, count=2) as processes:
        finish(processes, 0, 0)
    assert stored_vision(tmp_path / "run") is True
