"""Named sets and `jaxrl.evaluate`. GRPO's held-out completions are in `tests/objectives/grpo/test_held_out.py`."""

import json
import re

import jax
import pytest
import yaml

import jaxrl
from jaxrl import UserError
from jaxrl.training import auxiliary, job
from jaxrl.training.config_file import dump_config, load_config
from jaxrl.training.evaluation import scored_run
from jaxrl.training.job import Job
from tests import tiny, tiny_seq2seq
from tests.training.runs import snapshot

pytestmark = pytest.mark.shares_programs

SETS = {"short": tiny.text_pairs(3, seed=1), "long": tiny.text_pairs(6, seed=2)}


@pytest.fixture
def named(tmp_path):
    """The overrides that give the small run two named sets."""
    return [f"data.eval.{name}={tiny.write_lines(tmp_path / f'{name}.jsonl', rows)}" for name, rows in SETS.items()]


@pytest.fixture
def forbid_weights(monkeypatch):
    def forbid():
        for module, name in ((job, "load_weights"), (auxiliary, "load_weights"), (scored_run, "restore_weights")):
            monkeypatch.setattr(module, name, lambda *_: pytest.fail("Weights were loaded."))

    return forbid


@pytest.mark.parametrize(
    ("overrides", "written"),
    [
        (["data.eval=a"], "a"),
        (["data.eval=[a, b]"], ["a", "b"]),
        (["data.eval=a", "data.eval.split=test"], {"path": "a", "split": "test"}),
        (["data.eval.x=a"], {"x": "a"}),
        (["data.eval={x: a, 2024: [b, c]}"], {"x": "a", "2024": ["b", "c"]}),
        (["data.eval.x=a", "data.eval.x.split=test"], {"x": {"path": "a", "split": "test"}}),
        (["data.eval={x: a, y: b}", "data.eval.x=null"], {"y": "b"}),
        (["data.eval={x: a}", "data.eval.x=null"], None),
        (["data.eval=a", "data.eval=null", "data.eval.x=b"], {"x": "b"}),
    ],
)
def test_each_form_of_held_out_data_is_stored_as_it_would_be_written(configure, overrides, written):
    config = configure(*overrides)
    stored = yaml.safe_load(dump_config(config))
    assert stored["data"]["eval"] == written
    assert load_config(stored).data == load_config(config).data == config.data


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.eval={a/b: x}"], "'a/b' cannot name a set"),
        (["data.eval={v1.0: x}"], "'v1.0' cannot name a set"),
        (["data.eval={no: x}"], "False cannot name a set"),
        (["data.eval={x: []}"], "the set x has no source"),
        (["data.eval=a", "data.eval.gsm=b"], "data.eval=null first"),
        (["data.eval={gsm: a, config: b}"], "both config, which is a key of a source, and gsm"),
        (["data.eval={path: a, splt: b}"], "Did you mean data.eval.0.split?"),
        (["data.eval.x={path: a, splt: b}"], "Did you mean data.eval.x.0.split?"),
        (["data.eval.x={path: a, weight: 2}"], "weight has no effect in eval"),
        (["data.eval.x=a", "data.eval_fraction=0.5"], "both set"),
        (["data.train={x: a}"], "data.train.0.x is not a setting"),
    ],
)
def test_a_mistake_in_named_sets_is_explained(configure, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        configure(*overrides)


def test_named_sets_are_read_apart_from_files_and_from_python(configure, named):
    from_files = Job(configure(*named), jax.devices()).read("train", "eval")
    assert {key: len(x.examples) for key, x in from_files.items()} == {"train": 10, "eval/short": 3, "eval/long": 6}
    given = Job(configure(*named), jax.devices()).read("eval", eval_data={"other": SETS["long"]})
    assert list(given) == ["eval/other"]
    assert given["eval/other"].digest == from_files["eval/long"].digest
    assert given["eval/other"].place(2) == "eval_data['other'] row 2"


@pytest.mark.slow
def test_a_dataset_dict_gives_named_sets(configure):
    datasets = pytest.importorskip("datasets")
    given = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in SETS.items()})
    read = Job(configure(), jax.devices()).read("eval", eval_data=given)
    assert {key: len(dataset.examples) for key, dataset in read.items()} == {"eval/short": 3, "eval/long": 6}


def test_inspect_reports_each_set(command, config_path, named):
    jax.devices()
    splits = json.loads(command("inspect", config_path, "--json", *named).out)["splits"]
    assert [(split["name"], split["kept"]) for split in splits] == [("train", 10), ("eval/short", 3), ("eval/long", 6)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing to score"),
        ({"eval_data": {}}, "eval_data is an empty dict"),
        ({"eval_data": {"a/b": SETS["short"]}}, "eval_data: 'a/b' cannot name a set"),
        ({"eval_data": {"a": "a.jsonl"}}, "eval_data['a'] must be a sequence of dicts"),
        ({"eval_data": SETS, "step": 2}, "no run is named"),
        ({"eval_data": SETS, "run": "nowhere"}, "is not a run folder"),
        ({"eval_data": SETS, "predictions": "out.jsonl"}, "generates no text"),
        ({"eval_data": SETS, "predictions": "."}, "is a folder"),
        ({"eval_data": SETS, "predictions": f"{__file__}/out.jsonl"}, "--predictions: cannot write in"),
        ({"eval_data": SETS, "predictions": "s3://bucket/out.jsonl"}, "local path or a gs://"),
        ({"eval_data": SETS, "reward_funcs": len}, "reward_funcs has no effect on dpo"),
    ],
)
def test_a_mistake_in_the_arguments_is_refused_before_weights_load(config_path, forbid_weights, arguments, message):
    forbid_weights()
    with pytest.raises(UserError, match=re.escape(message)):
        jaxrl.evaluate(config_path, **arguments)


def test_too_little_memory_is_explained(config_path, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(job, "load_weights", exhausted)
    with pytest.raises(jaxrl.RunError, match=r"Lower train\.microbatch_size"):
        jaxrl.evaluate(config_path, eval_data=SETS)


@pytest.mark.slow
def test_each_step_and_set_scores_as_the_run_logged_it_and_as_it_does_alone(
    command, config_path, configure, named, forbid_weights, tmp_path
):
    run, settings = tmp_path / "run", [*named, "train.steps=4", "train.eval_every=2", "train.save_every=2"]
    jaxrl.train(configure(*settings))
    assert list(json.loads((run / "data_report.json").read_text())) == ["train", "eval/short", "eval/long"]
    logged = {
        line["step"]: {key.removeprefix("eval/"): value for key, value in line.items() if key.startswith("eval/")}
        for line in tiny.read_metrics(run)
    }
    assert logged[2]["short/loss"] != pytest.approx(logged[4]["short/loss"], rel=1e-4)

    before = snapshot(run)
    assert jaxrl.evaluate(configure(*settings), run=run) == pytest.approx(logged[4], abs=1e-4)
    printed = command("eval", config_path, *named, "--run", run, "--step", 2).out
    assert json.loads(printed) == pytest.approx(logged[2], abs=1e-4)
    alone = jaxrl.evaluate(config_path, run=run, step=2, eval_data=SETS["long"])
    expected = {key.removeprefix("long/"): value for key, value in logged[2].items() if key.startswith("long/")}
    assert alone == pytest.approx(expected, abs=1e-4)
    assert snapshot(run) == before

    forbid_weights()
    refusal = command("eval", config_path, *named, "--run", run, "--step", 3, status=2).err
    assert "no checkpoint of step 3. Choose from [2, 4]" in " ".join(refusal.split())


@pytest.mark.slow
def test_scores_against_another_reference_than_the_run_had_come_with_a_warning(configure, model_dir, tmp_path, caplog):
    other = f"objective.ref_model={tiny.write_model(tmp_path / 'other', seed=1)}"
    jaxrl.train(configure("train.steps=1", f"output_dir={tmp_path / 'plain'}"))
    jaxrl.train(configure("train.steps=1", f"output_dir={tmp_path / 'named'}", other))

    def warns(run, *overrides):
        caplog.clear()
        jaxrl.evaluate(configure(*overrides), run=tmp_path / run, eval_data=SETS["short"])
        return "which is the reference for these scores" in caplog.text

    assert not warns("plain")
    assert not warns("plain", f"objective.ref_model={model_dir}")
    assert not warns("named", other)
    assert warns("plain", other)
    assert warns("named")
    assert warns("plain", f"model.name={tmp_path / 'other'}")


@pytest.mark.slow
def test_seq2seq_adds_the_metrics_that_it_announces_and_labels_each_prediction(model_of, tmp_path):
    rows = tiny_seq2seq.pairs(3)
    settings = {
        "model": {"name": str(model_of("t5"))},
        "objective": {"name": "seq2seq"},
        "data": {"max_source_length": 16, "max_target_length": 8},
        "train": {"batch_size": 2},
        "mesh": {"fsdp": 1},
    }
    metrics = jaxrl.evaluate(settings, eval_data={"a": rows[:2], "b": rows[2:]}, predictions=tmp_path / "out.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(line["eval_set"], line["source"]) for line in lines] == [
        (name, row["source"]) for name, row in zip("aab", rows, strict=True)
    ]

    built = Job(load_config(settings), jax.devices())
    (dataset,) = built.read("eval", eval_data=rows).values()
    announced = built.objective.make_feed(built.mesh, built.microbatch_shape(dataset), [dataset]).metric_names()
    plain = jaxrl.evaluate(load_config(settings, ["objective.predict_with_generate=false"]), eval_data=rows)
    assert set(metrics) == {f"{name}/{metric}" for name in "ab" for metric in {*plain, *announced.names}}
    assert announced.names.isdisjoint(plain)
    assert (announced.is_open, announced.omitted) == (False, frozenset())
