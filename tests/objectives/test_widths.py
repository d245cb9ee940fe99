"""Row widths change the work of a run, and never its result."""

import logging
import random

import jax
import pytest

import jaxrl
from jaxrl.devices.costs import microbatch_overhead
from jaxrl.training import geometry
from jaxrl.training.filling import emptiness_warnings
from jaxrl.training.job import Job
from jaxrl.training.step import Programs
from tests import tiny, tiny_vision
from tests.devices.chips import chips_of
from tests.training.runs import assert_same_run


def uneven_pairs(count, longest=90):
    rng = random.Random(0)
    return [row | {"prompt": "x" * rng.randint(1, longest)} for row in tiny.text_pairs(count)]


@pytest.fixture
def many_widths(monkeypatch):
    """No tiny model repays a second compilation."""
    return lambda: monkeypatch.setattr(geometry, "_WORTH_A_COMPILATION", 0)


@pytest.fixture
def watch(monkeypatch):
    """The widths that steps were given. Tracing after the first of them fails."""
    widths, add_batch, accumulate = set(), Programs.add_batch, Programs._accumulate

    def watched(self, accumulator, state, frozen, batch, step):
        widths.update(microbatch.rows.tokens.shape[1] for microbatch in batch.microbatches)
        return add_batch(self, accumulator, state, frozen, batch, step)

    def traced(*arguments):
        assert not widths
        return accumulate(*arguments)

    monkeypatch.setattr(Programs, "add_batch", watched)
    monkeypatch.setattr(Programs, "_accumulate", traced)
    return widths


@pytest.mark.slow
def test_one_width_and_four_on_one_device_and_eight(configure, tmp_path, many_widths, watch):
    rows = uneven_pairs(41)
    settings = "data.max_length=128", "train.batch_size=10", "train.steps=12", "optimizer.adam_epsilon=1e-3"
    jaxrl.train(configure(*settings), train_data=rows)
    assert len(watch) == 1
    many_widths()
    for devices in (1, 8):
        watch.clear()
        folder = tmp_path / str(devices)
        jaxrl.train(configure(*settings, f"mesh.fsdp={devices}", f"output_dir={folder}"), train_data=rows)
        assert len(watch) == 4
        assert_same_run(folder, tmp_path / "run", tolerance=1e-4)


@pytest.mark.slow
def test_groups_with_a_frozen_towers_features_take_several_widths(configure, tmp_path, many_widths, watch):
    model = tiny_vision.write_model(tmp_path / "llava", "llava")
    grpo = "objective={name: grpo, num_generations: 2, max_completion_length: 4}"
    settings = f"model.name={model}", "model.freeze_vision=true", grpo, "data.max_length=128", "train.steps=4"
    rows = [tiny_vision.pair([tiny_vision.noise(9, 9)], "x" * length) for length in (1, 70, 3, 30)]
    arguments = {"train_data": rows, "reward_funcs": lambda completion_ids: list(map(sum, completion_ids))}
    jaxrl.train(configure(*settings, "train.batch_size=1"), **arguments)
    many_widths()
    watch.clear()
    jaxrl.train(configure(*settings, "train.batch_size=1", f"output_dir={tmp_path / 'many'}"), **arguments)
    assert len(watch) > 1
    losses = [[line["grad_norm"] for line in tiny.read_metrics(tmp_path / name)] for name in ("many", "run")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_a_microbatch_on_v6e_costs_what_the_compilers_gathers_come_to(configure):
    overheads = [microbatch_overhead(Job(configure(f"mesh.fsdp={n}"), chips_of(f"v6e-{n}")).mesh) for n in (1, 8)]
    assert overheads[1] - overheads[0] == pytest.approx(1100, rel=0.05)


@pytest.mark.parametrize("layout", ["shared_prompt", "concatenated"])
def test_the_cures_that_a_warning_names_do_fill_the_rows(configure, layout):
    # With BOS and two EOS, a pair is 128 tokens.
    rows = [{"prompt": "x" * 123, "chosen": "c", "rejected": "d"}] * 64

    def warnings(tpu, batch_size):
        settings = f"objective.layout={layout}", "data.max_length=128", "mesh.fsdp=-1", f"train.batch_size={batch_size}"
        job = Job(configure(*settings), chips_of(tpu))
        train = job.read("train", train_data=rows)["train"]
        return emptiness_warnings(job, train, job.whole_shape(train))

    (warning,) = warnings("v5e-16", 4)
    assert "At most 25% of the slots" in warning
    assert "set train.batch_size=16, or use v5litepod-4" in warning
    assert warnings("v5e-16", 16) == warnings("v5e-4", 4) == []


@pytest.mark.slow
def test_a_run_warns_of_idle_devices(configure, caplog):
    caplog.set_level(logging.WARNING)
    jaxrl.train(configure("train.steps=1", "train.batch_size=1", f"mesh.fsdp={jax.device_count()}"))
    assert "a batch of 1 is too small for 8 rows at once" in caplog.text
