import json
import math
import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from docs import plm_mask
from jaxrl import UserError
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.devices.tpu_compiler import collectives
from jaxrl.tools.plan.planner import plan
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job
from jaxrl.training.step import FrozenParams, State
from tests import tiny, tiny_xlnet
from tests.tiny_xlnet import PIECES
from tests.training.runs import assert_same_run, interrupted

pytestmark = pytest.mark.shares_programs

ROOT = Path(__file__).parents[2]
LINES = tiny_xlnet.lines(24)
DATA = {"train_data": LINES, "eval_data": tiny_xlnet.lines(20, seed=1)}


@pytest.fixture(scope="module")
def xlnet(tmp_path_factory):
    return tiny_xlnet.write_model(tmp_path_factory.mktemp("xlnet"))


@pytest.fixture(scope="module")
def plm(xlnet):
    """Four streams with rows of 24 tokens, of which 12 are reused and 18 remembered. An epoch is 7 steps."""
    settings = {
        "model": {"name": xlnet},
        "objective": {"name": "plm", "num_predict": 6, "perm_size": 6},
        "data": {"max_length": 24},
        "optimizer": {"learning_rate": 1e-2, "adam_epsilon": 1e-4},
        "train": {"steps": 3, "batch_size": 4},
        "mesh": {"fsdp": 1},
    }
    return lambda *overrides: load_config(settings, overrides)


@pytest.fixture(scope="module")
def plain_run(plm, tmp_path_factory):
    jaxrl.train(plm(f"output_dir={(run := tmp_path_factory.mktemp('run'))}"), **DATA)
    return run


def read(config, rows=LINES):
    job = Job(config, jax.devices())
    return job, job.read("train", train_data=rows)["train"]


class Steps:
    """Gradients of chosen batches, with the memory carried along and the weights left as they are."""

    def __init__(self, config):
        self.job, self.dataset = read(config)
        self.programs = self.job.programs(steps=3)
        self.params = self.job.load_starting_weights(self.programs.abstract_state.params)
        self.memory = self.programs.start_carry()
        self.epoch = self.job.order(self.dataset).steps_per_epoch

    def loss(self, batch, step, params=None):
        examples = [self.dataset.examples[index] for index in self.job.order(self.dataset)[batch]]
        collated = self.job.objective.collate(examples, self.job.microbatch_shape(self.dataset))
        start, state = self.programs.start_accumulator()._replace(carry=self.memory), State(params or self.params, ())
        (loss, _, self.memory, _), parts = self.programs.add_batch(start, state, FrozenParams({}, {}), collated, step)
        assert sum(part.terms["targets"].weight for part in parts) == collated.weights["targets"] == 4 * 6
        return float(loss)


@pytest.fixture(scope="module")
def steps(plm):
    return Steps(plm())


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        ["train.microbatch_size=1"],
        ["mesh.data=2", "mesh.fsdp=2", "mesh.tensor=2", "train.remat=full"],
        ["mesh.fsdp=3", "train.microbatch_size=1"],
    ],
    ids=" ".join,
)
def test_microbatches_and_meshes_give_the_same_run(plm, plain_run, tmp_path, layout):
    jaxrl.train(plm(f"output_dir={tmp_path}", *layout), **DATA)
    assert_same_run(tmp_path, plain_run, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.traces_anew
def test_a_resumed_run_is_the_same_bit_for_bit_with_dropout(plm, tmp_path):
    model = f"model.name={tiny_xlnet.write_model(tmp_path / 'model', dropout=0.1)}"
    jaxrl.train(plm(model, f"output_dir={tmp_path / 'whole'}"), train_data=LINES)
    interrupted(config := plm(model, f"output_dir={tmp_path / 'resumed'}"), after=1, train_data=LINES)
    assert len(tiny.read_metrics(tmp_path / "resumed")) < 3
    jaxrl.train(config, train_data=LINES)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.slow
def test_a_run_resumes_with_its_memory_on_another_mesh(plm, plain_run, tmp_path):
    interrupted(plm(f"output_dir={tmp_path}"), after=1, **DATA)
    jaxrl.train(plm(f"output_dir={tmp_path}", "mesh.fsdp=3", "train.microbatch_size=1"), **DATA)
    assert_same_run(tmp_path, plain_run, tolerance=1e-4)


def test_perplexity_is_the_exponential_of_the_loss(plain_run):
    last = tiny.read_metrics(plain_run)[-1]
    for prefix in ("", "eval/"):
        assert last[f"{prefix}perplexity"] == pytest.approx(math.exp(last[f"{prefix}loss"]))


@pytest.mark.slow
def test_a_step_reads_the_memory_that_the_one_before_left(steps):
    steps.loss(0, step=0)
    remembering = steps.loss(1, step=1)
    steps.memory = steps.programs.start_carry()
    assert abs(steps.loss(1, step=1) - remembering) > 1e-3


def test_each_epoch_starts_with_no_memory_and_has_fresh_targets(steps):
    first = steps.loss(0, step=0)
    assert (steps.memory.valid.sum(1) == 12).all()
    steps.loss(1, step=1)
    assert steps.memory.valid.all()
    assert steps.loss(steps.epoch, step=0) == first
    assert (steps.memory.valid.sum(1) == 12).all()
    assert steps.loss(steps.epoch, step=steps.epoch) != first


def test_a_step_that_is_not_finite_does_not_poison_the_memory(steps):
    steps.loss(0, step=0)
    assert math.isnan(steps.loss(1, step=1, params=jax.tree.map(lambda weight: weight * np.inf, steps.params)))
    assert not steps.memory.valid.any()
    assert math.isfinite(steps.loss(2, step=2))


def test_no_memory_travels_between_devices(plm):
    job, dataset = read(plm("mesh.fsdp=2", "train.microbatch_size=1", "objective.mem_len=19"))
    programs = job.programs(steps=1)
    microbatch = job.objective.collate(dataset.examples[:4], job.microbatch_shape(dataset)).microbatches[0]
    carry, params = programs.abstract_accumulator.carry, programs.abstract_state.params
    assert carry.states.sharding.shard_shape(carry.states.shape) == (2, 2, 19, 16)
    lowered = programs.evaluate.lower(carry, params, FrozenParams({}, {}), programs.place(microbatch), np.uint32(0))
    moved = [array for arrays in collectives(lowered.compile().as_text()).values() for array in arrays]
    assert moved
    assert [array for array in moved if re.search(r"\b19\b", array)] == []


def test_a_gap_between_records_ends_a_document_and_what_is_dropped_is_counted(plm):
    rows = [{"text": text} for text in ["a b", "c", " ", "d 7", "e<sep>f", "g"]] + LINES
    _, dataset = read(plm(), rows)
    pieces = ["▁a", "▁b", "▁c", "<eod>", "▁d", "▁", "<unk>", "<eod>", "▁g"]
    assert [PIECES[token] for token in dataset.examples[0].prompt[:9]] == pieces
    assert sorted(dataset.report.findings.values()) == [[2], [3], [4]]
    assert dataset.place(0) == "train_data row 0"


def test_blank_lines_and_files_end_documents_and_a_row_knows_its_line(plm, tmp_path):
    (tmp_path / "a.txt").write_text("a\n\nb\n")
    (tmp_path / "b.txt").write_text("\n" * 3 + "c\n" * 60)
    job = Job(plm(f"data.train=[{tmp_path}/a.txt,{tmp_path}/b.txt]"), jax.devices())
    dataset = job.read("train")["train"]
    assert [PIECES[token] for token in dataset.examples[0].prompt[:6]] == ["▁a", "<eod>", "▁b", "<eod>", "▁c", "▁c"]
    assert [dataset.place(index) for index in (0, 4)] == [f"{tmp_path}/a.txt line 1", f"{tmp_path}/b.txt line 12"]


def test_shuffling_moves_whole_documents_by_the_seed(plm, caplog):
    # Sixteen documents of three tokens, so each of the two streams takes two steps.
    words = [(first, second) for first in "abcd" for second in "abcd"]
    rows = [{"text": text} for pair in words for text in (*pair, "")]

    def documents(*overrides):
        _, dataset = read(plm("train.batch_size=2", "objective.bi_data=false", *overrides), rows)
        text = [PIECES[token][1:] for index in (0, 2, 1, 3) for token in dataset.examples[index].prompt[:12]]
        found = list(zip(text[::3], text[1::3], strict=True))
        assert dataset.place(1) == f"train_data row {3 * words.index(found[8])}"
        return found

    shuffled = documents("data.shuffle=true")
    assert documents() == words == sorted(shuffled)
    assert words != shuffled != documents("data.shuffle=true", "train.seed=1")
    read(plm("data.shuffle=true"), [{"text": "a b c"}] * 20)
    assert "data.shuffle has nothing to reorder" in caplog.text


def test_each_host_builds_its_own_rows_and_each_stream_has_one(plm):
    job, dataset = read(plm("train.batch_size=6"))
    examples = dataset.examples[:6]
    hosts = [job.objective.collate(examples, MicrobatchShape(4, 24, own)).microbatches for own in [(0, 1), (2, 3)]]
    rows = np.stack([np.concatenate([part.rows.input_ids for part in parts]) for parts in zip(*hosts, strict=True)], 1)
    assert rows.reshape(8, 24).tolist() == [example.prompt.tolist() for example in examples] + [[0] * 24] * 2


def test_the_defaults_are_those_of_xlnet(xlnet):
    config = load_config({"model": {"name": xlnet}, "objective": {"name": "plm"}})
    assert config.objective.sizes(config.data.max_length) == (256, 384, 85)


def test_the_most_targets_are_all_but_sep_and_cls_of_the_new_part(plm):
    plm("objective.num_predict=19")
    with pytest.raises(UserError, match=r"objective\.num_predict is 20, but a row of max_length 24 has room for 19"):
        plm("objective.num_predict=20")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective.perm_size=5", "objective.perm_size is 5, which does not divide the reused part, of 12 tokens"),
        ("objective.perm_size=24", "objective.perm_size is 24, which is larger than the reused part"),
        ("data.max_length=25", "objective.perm_size is 6, which does not divide the new part, of 13 tokens"),
        ("objective.reuse_len=20", "objective.reuse_len takes 20 of it"),
        ("train.batch_size=3", "objective.bi_data reverses half of the streams"),
        ("train.batch_size=64", r"train_data is too short for one batch: it has \d+ tokens.* need 672"),
        ("data.packing=false", "data.packing has no effect on plm"),
    ],
)
def test_bad_settings_are_refused_at_the_start(plm, override, message):
    with pytest.raises(UserError, match=message):
        read(plm(override))


@pytest.mark.parametrize("token", ["sep_token", "cls_token"])
def test_a_tokenizer_without_sep_or_cls_is_refused(plm, tmp_path, token):
    path = tiny_xlnet.write_model(tmp_path) / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "TokenizersBackend", token: None}))
    with pytest.raises(UserError, match=f"has no {token}"):
        read(plm(f"model.name={tmp_path}"))


def test_messages_and_other_architectures_are_refused(plm, model_dir):
    with pytest.raises(UserError, match="row 0, field 'text': plm trains on plain text"):
        read(plm(), [{"text": [tiny.user("a")]}])
    with pytest.raises(UserError, match="cannot train a llama model"):
        read(plm(f"model.name={model_dir}"))


@pytest.mark.slow
def test_the_recipe_learns_more_than_the_frequencies_of_tokens_even_without_memory(tmp_path, monkeypatch):
    text = tmp_path / "text.txt"
    text.write_text("the quick brown fox jumps over the lazy dog\n" * 400)
    monkeypatch.setattr(sys, "argv", ["make_xlnet.py", str(text), str(tmp_path / "start"), "--pieces=40"])
    runpy.run_path(ROOT / "configs" / "data" / "make_xlnet.py", run_name="__main__")
    path = tmp_path / "start" / "config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"d_model": 32, "d_head": 8, "d_inner": 32, "n_layer": 1})
    )
    paths = [f"output_dir={tmp_path / 'run'}", f"model.name={tmp_path / 'start'}", f"data.train={text}"]
    smaller = ["mesh.fsdp=1", "train.steps=300", "train.batch_size=8", "train.eval_every=null", "data.max_length=24"]
    config = load_config(
        ROOT / "configs" / "plm.yaml", [*paths, *smaller, "optimizer.learning_rate=1e-2", "objective.mem_len=0"]
    )
    ids = Job(config, jax.devices()).pretrained.tokenizer(text.read_text()[:44], add_special_tokens=False).input_ids
    shares = np.unique(ids, return_counts=True)[1] / len(ids)
    assert jaxrl.train(config).metrics["eval/perplexity"] < 0.7 * np.exp(-(shares * np.log(shares)).sum())


def test_the_picture_in_the_manual_is_current():
    assert plm_mask.PICTURE.read_text() == plm_mask.render()


@pytest.mark.tpu_compiler
def test_a_step_compiles_for_tpu_from_config_json_alone(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "xlnet", "n_layer": 2, "d_model": 256, "n_head": 4})
    )
    config = load_config({"model": {"name": tmp_path}, "objective": {"name": "plm"}}, ["data.max_length=128"])
    assert plan(config, "v5e-4").fits
