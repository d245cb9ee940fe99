import json
import logging
import math
import os
import re
import shutil
import signal
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from tensorboardX.proto.event_pb2 import Event

import jaxrl
from jaxrl import RunError, UserError
from jaxrl.devices.slices import chip_of
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.runs.folder import RunFolder
from jaxrl.training import job, stepper
from jaxrl.training.evaluation import evaluate
from jaxrl.training.step import Programs
from tests import tiny
from tests.training.runs import assert_same_run, interrupted, snapshot

pytestmark = pytest.mark.shares_programs


@pytest.fixture
def with_eval(tmp_path):
    return f"data.eval={tiny.write_lines(tmp_path / 'eval.jsonl', tiny.text_pairs(6, seed=1))}"


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(job, "load_weights", lambda *_: pytest.fail("weights were loaded"))


def test_dpo_learns_the_preference_and_fills_the_run_folder(configure, with_eval, tmp_path, caplog):
    caplog.set_level(logging.INFO, "jaxrl")
    config = configure(
        with_eval, "train.steps=12", "train.eval_every=5", "train.save_every=3", "optimizer.learning_rate=1e-2"
    )
    result, run = jaxrl.train(config), tmp_path / "run"
    lines = tiny.read_metrics(run)
    assert [line["step"] for line in lines] == list(range(1, 13))
    assert [line["step"] for line in lines if "eval/loss" in line] == [5, 10, 12]
    assert lines[0]["loss"] == pytest.approx(math.log(2))
    assert (result.metrics, result.model_dir) == (lines[-1], str(run / "model"))
    assert result.metrics["eval/rewards/accuracies"] == 1
    assert result.metrics["epoch"] == 4
    assert re.search(
        r"on 10 examples for 12 steps\. A microbatch is 1 row of .* tokens, on 1 CPU device\.", caplog.text
    )
    assert re.findall(r"Evaluation at step (\d+): loss 0\.", caplog.text) == ["5", "10", "12"]
    per_epoch = sum(2 * (1 + len(x["prompt"]) + 1) + len(x["chosen"]) + len(x["rejected"]) for x in tiny.text_pairs(10))
    assert result.metrics["num_tokens"] == 4 * per_epoch
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["12", "9"]
    assert json.loads((run / "data_report.json").read_text())["eval"]["kept"] == 6
    assert evaluate(config, run=run)["loss"] == pytest.approx(result.metrics["eval/loss"], rel=1e-5)

    # A TensorBoard record is a length, a checksum, an event and another checksum.
    (events,) = (run / "tensorboard").iterdir()
    data, losses = events.read_bytes(), []
    while data:
        length = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        losses += [value.simple_value for value in event.summary.value if value.tag == "train/loss"]
    np.testing.assert_allclose(losses, [line["loss"] for line in lines], rtol=1e-6)


@pytest.mark.slow
def test_sft_with_adafactor_in_bfloat16_learns_from_rows_in_memory(configure, tmp_path):
    overrides = "objective.name=sft", "optimizer.name=adafactor", "model.dtype=bfloat16", "optimizer.learning_rate=2e-2"
    config = configure(*overrides, "train.steps=null", "train.epochs=7.5", "train.log_every=4", "data.train=null")
    jaxrl.train(config, train_data=[{"prompt": "say", "completion": " hello"}] * 5)
    lines = tiny.read_metrics(tmp_path / "run")
    assert [line["step"] for line in lines] == [4, 8, 12, 15]
    assert lines[-1]["loss"] < lines[0]["loss"] / 5
    assert {weight.dtype for weight in tiny.read_weights(tmp_path / "run" / "model").values()} == {np.dtype("float32")}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["shared_prompt", "concatenated"])
@pytest.mark.traces_anew
def test_each_program_compiles_once_whatever_the_lengths_and_after_a_resume(configure, with_eval, caplog, layout):
    config = configure(
        with_eval, "train.eval_every=1", "train.save_every=2", f"objective.layout={layout}", "mesh.fsdp=2"
    )
    for run in (lambda: interrupted(config, after=2), lambda: jaxrl.train(config)):
        caplog.clear()
        with jax.log_compiles():
            run()
        compiled = Counter(re.findall(r"Compiling jit\((\w+)\)", caplog.text))
        assert [compiled[name] for name in ("_accumulate", "_update", "_evaluate")] == [1, 1, 1]


@pytest.mark.traces_anew
def test_a_resumed_run_is_bit_identical_across_the_end_of_an_epoch(configure, with_eval, tmp_path):
    settings = with_eval, "train.steps=7", "optimizer.schedule=cosine", "optimizer.warmup_steps=2", "mesh.fsdp=2"
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'unbroken'}"))
    interrupted(configure(*settings), after=2)
    interrupted(configure(*settings), after=3, by=signal.SIGINT)
    jaxrl.train(configure(*settings))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_a_run_resumes_on_another_mesh_and_layout_and_from_a_moved_folder(configure, tmp_path):
    jaxrl.train(configure(f"output_dir={tmp_path / 'unbroken'}"))
    interrupted(configure(f"output_dir={tmp_path / 'old'}"), after=2)
    (tmp_path / "old").rename(tmp_path / "run")
    moved = shutil.copy(tmp_path / "train.jsonl", tmp_path / "moved.jsonl")
    jaxrl.train(configure("mesh.fsdp=4", "mesh.tensor=2", "objective.layout=concatenated", f"data.train={moved}"))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", tolerance=1e-4)


def test_resuming_with_another_meaning_is_refused_with_the_differences(configure, tmp_path, request):
    interrupted(configure(), after=2)
    before = snapshot(tmp_path / "run")
    request.getfixturevalue("no_weights")
    with pytest.raises(UserError, match=r"objective.beta was 0.1, and is now 0.2\n  train.seed was 0, and is now 1"):
        jaxrl.train(configure("objective.beta=0.2", "train.seed=1"))
    with pytest.raises(UserError, match="starting model's weights"):
        jaxrl.train(configure(f"model.name={tiny.write_model(tmp_path / 'other', seed=1)}"))
    tiny.write_lines(tmp_path / "train.jsonl", tiny.text_pairs(10, seed=2))
    with pytest.raises(UserError, match="training data differs"):
        jaxrl.train(configure())
    assert snapshot(tmp_path / "run") == before

    own = tmp_path / "run" / "config.yaml"
    own.write_text(own.read_text().replace("beta: 0.1", "beta: 5.0"))
    with pytest.raises(UserError, match=r"beta was 0\.1, and is now 5"):
        jaxrl.train(own)


@pytest.mark.slow
def test_a_run_whose_template_writes_the_time_resumes_later(configure, tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%f') }}" + tiny.TEMPLATE)
    rows = [{"chosen": [tiny.user("q"), tiny.assistant("a")], "rejected": [tiny.user("q"), tiny.assistant("b")]}]
    config = configure(f"model.chat_template_path={tmp_path / 'dated.jinja'}")
    interrupted(config, after=2, train_data=rows)
    assert jaxrl.train(config, train_data=rows).metrics["step"] == 5


def test_a_finished_run_is_never_overwritten(configure, tmp_path, request):
    result = jaxrl.train(configure())
    before = snapshot(tmp_path / "run")
    request.getfixturevalue("no_weights")
    assert jaxrl.train(configure()) == result
    with pytest.raises(UserError, match="holds a finished run"):
        jaxrl.train(configure("train.steps=9", "objective.beta=0.2"))
    assert snapshot(tmp_path / "run") == before

    manifest = tmp_path / "run" / "run.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 99'))
    with pytest.raises(UserError, match="Upgrade jaxrl"):
        jaxrl.train(configure())
    manifest.write_text('{"id": 1}')
    with pytest.raises(UserError, match="not written by jaxrl"):
        jaxrl.train(configure())


@pytest.mark.usefixtures("no_weights")
def test_two_runs_cannot_share_a_folder(configure, tmp_path):
    with RunFolder(tmp_path / "run").held(), pytest.raises(UserError, match="Another run is using"):
        jaxrl.train(configure())


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=null", r"data\.train is required"),
        ("data.eval=missing.jsonl", r"data\.eval: cannot read"),
        ("train.eval_every=2", "nothing to evaluate"),
        ("train.profile_steps=[8,9]", "after the last step"),
        ("model.name=/no/such/model", "there is no folder"),
        ("model.revision=v1", "is a folder"),
        ("model.chat_template_path=missing.jinja", "chat_template_path: cannot read"),
        ("output_dir=s3://bucket/run", "local path or a gs://"),
        ("output_dir={tmp_path}", r"would overwrite its config\.yaml"),
        ("output_dir={tmp_path}/train.jsonl/run", "output_dir: cannot write"),
    ],
)
def test_a_mistake_stops_the_run_before_weights_load_and_leaves_no_folder(configure, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        jaxrl.train(configure(override.format(tmp_path=tmp_path)))
    assert not (tmp_path / "run").exists()


def poison(monkeypatch, steps):
    """Makes the gradient of those steps infinite, while their loss stays finite."""
    add_batch, count = Programs.add_batch, iter(range(1, 100))

    def poisoned(*args):
        accumulator, losses = add_batch(*args)
        if next(count) in steps:
            accumulator.grads["norm"]["weight"] *= jnp.inf
        return accumulator, losses

    monkeypatch.setattr(Programs, "add_batch", poisoned)


@pytest.mark.slow
def test_a_non_finite_step_leaves_the_weights_as_they_were(configure, tmp_path, monkeypatch):
    jaxrl.train(configure("train.steps=2", f"output_dir={tmp_path / 'two'}"))
    poison(monkeypatch, {3, 4})
    jaxrl.train(configure("train.steps=4"))
    jax.tree.map(np.testing.assert_array_equal, *(tiny.read_weights(tmp_path / x / "model") for x in ("run", "two")))
    assert [(line["loss"], line["skipped_steps"]) for line in tiny.read_metrics(tmp_path / "run")[2:]] == [
        (None, 1)
    ] * 2


@pytest.mark.slow
def test_repeated_non_finite_steps_stop_the_run_which_can_then_resume(configure, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        poison(patch, {3, 4, 5})
        with pytest.raises(RunError, match="3 steps in a row, up to step 5"):
            jaxrl.train(configure("train.steps=9", "train.save_every=2"))
    assert not (tmp_path / "run" / "model").exists()
    assert math.isfinite(jaxrl.train(configure("train.steps=9")).metrics["loss"])


@pytest.mark.slow
def test_the_good_steps_before_a_divergence_are_saved(configure, tmp_path, monkeypatch, command):
    jaxrl.train(configure("train.steps=2", f"output_dir={tmp_path / 'two'}"))
    poison(monkeypatch, {3, 4, 5})
    with pytest.raises(RunError, match=r"(?s)3 steps in a row.*Step 5 is saved"):
        jaxrl.train(configure("train.steps=9"))
    command("export", tmp_path / "run")
    saved, expected = (tiny.read_weights(tmp_path / name) for name in ("run/model-5", "two/model"))
    jax.tree.map(np.testing.assert_array_equal, saved, expected)


def test_a_model_that_gives_nan_is_never_exported_and_a_mended_config_may_reuse_the_folder(configure, tmp_path):
    weights = tiny.read_weights(broken := tiny.write_model(tmp_path / "broken"))
    weights["model.norm.weight"][0] = np.nan
    safetensors.numpy.save_file(weights, broken / "model.safetensors")
    with pytest.raises(RunError, match="non-finite"):
        jaxrl.train(configure(f"model.name={broken}", "train.steps=2"))
    assert jaxrl.train(configure()).metrics["step"] == 5


@pytest.mark.slow
def test_precomputed_scores_hold_no_second_model_and_are_cached_by_all_that_they_depend_on(
    configure, tmp_path, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "jaxrl")
    references, add_batch = [], Programs.add_batch
    monkeypatch.setattr(
        Programs, "add_batch", lambda *args: references.append(args[3].auxiliary.get("reference")) or add_batch(*args)
    )

    def reads_the_cache(*overrides):
        caplog.clear()
        fresh = f"output_dir={tmp_path / os.urandom(4).hex()}", f"train.cache_dir={tmp_path / 'cache'}"
        result = jaxrl.train(configure("objective.precompute_ref_log_probs=true", "train.steps=1", *fresh, *overrides))
        assert result.metrics["loss"] == pytest.approx(math.log(2), abs=2e-3)
        return "from the cache" in caplog.text

    assert not reads_the_cache()
    assert reads_the_cache("objective.beta=0.5", "train.seed=3")
    assert not reads_the_cache("data.max_prompt_length=5")
    assert not reads_the_cache("model.dtype=bfloat16")
    assert not reads_the_cache(f"model.name={tiny.write_model(tmp_path / 'other', seed=1)}")
    for path in (tmp_path / "cache" / "reference").iterdir():
        path.write_text("[[1,")
    assert not reads_the_cache()
    assert set(references) == {None}


def test_the_host_reads_results_from_the_devices_only_at_logged_steps(configure, monkeypatch):
    array = type(jnp.zeros(()))
    steps, waits, add_batch = [], set(), Programs.add_batch
    monkeypatch.setattr(Programs, "add_batch", lambda *args: steps.append(None) or add_batch(*args))
    # Every way to read an array on the host goes through one of these.
    for name in ("__array__", "__float__", "__int__", "__bool__", "item", "tolist"):
        method = getattr(array, name)
        monkeypatch.setattr(array, name, lambda *a, method=method, **k: waits.add(len(steps)) or method(*a, **k))
    jaxrl.train(configure("train.steps=7", "train.log_every=3"))
    assert waits - {0} == {3, 6, 7}


@pytest.mark.slow
def test_mfu_is_the_model_flops_over_the_chips_peak_and_a_profile_is_written(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(stepper, "chip_of", lambda _: chip_of("TPU v5 lite"))
    monkeypatch.setattr(LanguageModel, "forward_flops", lambda *_: 10**9)
    jaxrl.train(configure("train.profile_steps=[2,3]", "mesh.fsdp=2"))
    first, second = tiny.read_metrics(tmp_path / "run")[:2]
    assert second["mfu"] == pytest.approx(4e9 / second["step_time"] / (2 * 197e12))
    assert second["tokens_per_second"] == pytest.approx(
        (second["num_tokens"] - first["num_tokens"]) / second["step_time"]
    )
    assert len(list((tmp_path / "run" / "tensorboard").rglob("*.xplane.pb"))) == 1
