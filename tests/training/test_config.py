import json
from pathlib import Path

import pytest
import yaml

from jaxrl import Config, UserError
from jaxrl.training.config_file import dump_config, load_config

MINIMAL = "model: {name: m}\nobjective:\n  name: dpo\noptimizer:\n  learning_rate: 1e-6\ndata:\n"


@pytest.fixture
def read(tmp_path):
    def read(*overrides, contents=MINIMAL):
        (tmp_path / "c.yaml").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return load_config(tmp_path / "c.yaml", overrides)

    return read


def test_a_file_a_dict_and_an_object_give_the_same_config(read):
    settings = {"model": {"name": Path("m")}, "objective": {"name": "dpo"}, "optimizer": {"learning_rate": 1e-6}}
    assert read() == load_config(settings) == load_config(Config(**settings))


def test_an_override_takes_the_place_of_its_alternative_in_the_file(read):
    contents = MINIMAL + "  eval: a.jsonl\ntrain: {epochs: 2}\n"
    config = read("train.steps=3", "data.eval_fraction=0.1", contents=contents)
    assert (config.train.steps, config.train.epochs, config.data.eval) == (3, None, None)
    assert read("train.steps=null", contents=contents).train.epochs == 2
    with pytest.raises(UserError, match="both set"):
        read("train.steps=3", "train.epochs=1", contents=contents)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_file_saved_on_windows_reads_the_same(read, encoding):
    assert read(contents=MINIMAL.replace("\n", "\r\n").encode(encoding)) == read()


def test_json_indented_with_tabs_reads_the_same(read):
    settings = {"model": {"name": "m"}, "objective": {"name": "dpo"}, "optimizer": {"learning_rate": 1e-6}}
    assert read(contents=json.dumps(settings, indent="\t")) == read()


@pytest.mark.parametrize("written", ["a.csv", ["a.csv", "b"], {"path": "tfds:c", "split": "train[:10%]"}])
def test_sources_are_dumped_as_they_were_written(read, written):
    assert yaml.safe_load(dump_config(read(f"data.train={json.dumps(written)}")))["data"]["train"] == written


def test_an_override_adds_a_key_to_a_bare_path(read):
    (source,) = read("data.train=tfds:c", "data.train.split=train[:10%]").data.train
    assert (source.path, source.split) == ("tfds:c", "train[:10%]")


def test_a_dumped_config_reads_back(read):
    config = read("objective.loss_type=[ipo,sft]", "output_dir=010", "train.profile_steps=[1,2]", "data.packing=false")
    assert read(contents=dump_config(config)) == config


@pytest.mark.parametrize("name", ["010", "1e5", "2026-01-02", "a: b #c", "no"])
def test_a_path_stays_as_it_was_written(read, name):
    assert read(f"output_dir={name}").output_dir == name


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "optimizer.learing_rate=1",
            r"optimizer\.learing_rate is not a setting\. Did you mean optimizer\.learning_rate",
        ),
        ("train.learning_rate=1", r"Did you mean optimizer\.learning_rate"),
        ("trian.steps=1", "Did you mean train"),
        ("data.train={path: a, splt: b}", r"Did you mean data\.train\.0\.split"),
        ("model.lora.rnk=1", r"Did you mean model\.lora\.rank"),
        ("objective={name: grpo, rewards: [{name: exact_match, colum: a}]}", r"mean objective\.rewards\.0\.column"),
        ("objective.bta=1", r"Did you mean objective\.beta"),
        ("objective.loss_type=sigmod", "Did you mean 'sigmoid'"),
        ("objective.name=DPO", "Did you mean 'dpo'"),
        ("optimizer.schedule=cosin", "Did you mean 'cosine'"),
        ("objective.beta=-1", r"objective\.beta: it should be greater than 0"),
        ("objective.beta=nan", r"objective\.beta: it should be a finite number"),
        ("train.steps=true", r"train\.steps: it is not a switch"),
        ("train.steps=1.5", r"train\.steps: it should be a valid integer"),
        ("train={steps: 1, epochs: 1}", "steps and epochs are both set"),
        ("objective.loss_weights=[1,2]", "one weight for each"),
        ("objective={name: dpo, loss_type: hinge, label_smoothing: 0.1}", "label_smoothing has no effect"),
        ("objective.discopop_tau=1", "discopop_tau has no effect"),
        ("objective={name: sft, beta: 0.1}", r"objective\.beta is not a setting"),
        ("optimizer={name: adafactor, adam_beta1: 0.5}", "adam_beta1 has no effect"),
        ("mesh.data=-1", "-1 on one axis only"),
        ("distributed.process_id=1", "together"),
        ("model=null", r"model\.name is required"),
        ("model=m", "model is a section"),
        ("steps", "not an override"),
        ("model.name.x=1", "name is a value"),
        ("objective.loss_type=[a", "cannot read"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(read, override, message):
    with pytest.raises(UserError, match=message):
        read(override)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (MINIMAL + "model: {name: n}", "line 7.*model appears twice"),
        ("model:\n\tname: m", "line 2: not valid YAML"),
        ("model: !!python/object/apply:os.getcwd []", "line 1: not valid YAML"),
        (MINIMAL + "train.steps: 3", "nest the key"),
        ("model:\n\u00a0\u00a0name: m", "line 2.*no-break space"),
        ("model:\u00a0\n  name: m", "line 1.*no-break space"),
        ("model:\n  name: \u201cm\u201d", "line 2.*curly quote"),
        ("model:\n  name: m\x1b", "line 2 has the control character 0x1b"),
        ("", "must hold sections"),
        pytest.param("model: " + "[" * 900, "must hold sections", id="nested"),
        ("model: &a {name: *a}", "must hold sections"),
        (b"model: {name: caf\xe9}", "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused(read, contents, message):
    with pytest.raises(UserError, match=message):
        read(contents=contents)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("configs/**/*.yaml")), ids=lambda path: path.name
)
def test_every_recipe_loads(path):
    assert load_config(path).data.train
