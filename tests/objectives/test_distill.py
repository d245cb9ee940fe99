"""Distillation. `tests/parity/distill` compares it with TRL."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.special

import jaxrl
from jaxrl.devices.slices import parse_slice
from jaxrl.models.vision.model import VisionLanguageModel
from jaxrl.tools.inspection.inspector import inspect
from jaxrl.tools.plan import blueprint as blueprints
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job
from tests import tiny, tiny_seq2seq, tiny_vision
from tests.models.families import write_random, write_random_weights
from tests.objectives.gradients import assert_same, first_batch
from tests.training.runs import assert_same_run, interrupted

ROWS = [{"prompt": x["prompt"], "completion": x["chosen"]} for x in tiny.text_pairs(6)]
ON_POLICY, OFF_POLICY = "objective.max_completion_length=6", "objective.on_policy=false"


@pytest.fixture(scope="module")
def teacher_dir(tmp_path_factory):
    """Of another family and width, with capped logits, and with rows of padding that the student lacks."""
    return write_random(tmp_path_factory.mktemp("teacher"), "gemma2", hidden_size=48, vocab_size=272)


@pytest.fixture
def distill(configure, teacher_dir):
    return lambda *overrides: configure(f"objective={{name: distill, teacher: {teacher_dir}}}", *overrides)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def answer_probabilities(folder):
    """The distribution at each token of the completions of `ROWS`, from the whole logits of unpacked rows."""
    model = jaxrl.load_model(folder, mesh={"fsdp": 1})
    ids, is_answer = np.zeros((len(ROWS), 48), int), np.zeros((len(ROWS), 48), bool)
    for number, row in enumerate(ROWS):
        prompt, whole = (model.tokenizer(text).input_ids for text in (row["prompt"], "".join(row.values()) + "</s>"))
        ids[number, : len(whole)] = whole
        is_answer[number, len(prompt) - 1 : len(whole) - 1] = True
    logits = np.asarray(jax.jit(model.apply)(model.params, ids), float)
    return scipy.special.softmax(logits[is_answer][:, :264] / 2, axis=-1)


@pytest.mark.slow
def test_the_loss_is_the_mean_divergence_of_the_answers_however_the_batch_is_split(distill, model_dir, teacher_dir):
    def outcome(*overrides):
        settings = OFF_POLICY, "objective.beta=0.25", "objective.temperature=2", "train.batch_size=6"
        return first_batch(distill(*settings, *overrides), ROWS, prepare=lambda params: params)

    packed = outcome("data.row_length=192")
    p, q = answer_probabilities(model_dir), answer_probabilities(teacher_dir)
    m = 0.25 * q + 0.75 * p
    divergences = 0.25 * scipy.special.rel_entr(q, m).sum(1) + 0.75 * scipy.special.rel_entr(p, m).sum(1)
    assert packed.loss == pytest.approx(divergences.mean(), rel=1e-4)
    assert packed.metrics["entropy"] == pytest.approx(scipy.special.entr(p).sum(1).mean(), rel=1e-5)

    split = outcome("data.packing=false", "mesh={data: 2, fsdp: 2, tensor: 2}")
    assert (packed.microbatches, split.microbatches) == (1, 2)
    assert_same(split, packed)


@pytest.mark.slow
def test_on_policy_it_learns_logs_and_resumes_exactly(distill, tmp_path, caplog):
    def train(name, *overrides, run=jaxrl.train, **arguments):
        best = "train={steps: 4, batch_size: 4, eval_on_start: true, eval_every: 2, metric_for_best_model: loss}"
        config = distill(ON_POLICY, best, "optimizer.learning_rate=1e-2", f"output_dir={tmp_path / name}", *overrides)
        return run(config, train_data=ROWS[:4], eval_data=ROWS[4:], **arguments)

    train("unbroken")
    lines = tiny.read_metrics(tmp_path / "unbroken")
    before, *_, after = (line["eval/loss"] for line in lines if "eval/loss" in line)
    assert after < 0.8 * before
    assert {"entropy", "completions/clipped_ratio", "eval/completions/mean_length", "sampling_time"} <= set(lines[-1])
    assert not {"reward", "reward_time"} & set(lines[-1])
    assert "not used: 'completion'" in caplog.text
    logged = read_lines(tmp_path / "unbroken" / "completions.jsonl")
    assert sorted(line["prompt"] for line in logged if line["step"] == 4) == sorted(row["prompt"] for row in ROWS[:4])
    assert len(read_lines(tmp_path / "unbroken" / "eval_completions.jsonl")) == 3 * 2
    assert "unfinished" in (tmp_path / "unbroken" / "report.html").read_text()
    assert "teacher: (not shown)" in (tmp_path / "unbroken" / "model" / "README.md").read_text()

    train("run", run=interrupted, after=3)
    with pytest.raises(jaxrl.UserError, match=r"objective\.teacher was"):
        train("run", f"objective.teacher={tiny.write_model(tmp_path / 'other', seed=1)}")
    train("run")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_a_student_with_more_padding_samples_only_what_the_teacher_can_read(distill, tmp_path, caplog):
    student = write_random(tmp_path / "student", "mixtral", vocab_size=2048)
    teacher = tiny.write_model(tmp_path / "teacher")
    lora = "model.lora={rank: 2, trainable_token_indices: [70, 2000]}"
    config = distill(ON_POLICY, f"model.name={student}", f"objective.teacher={teacher}", lora, "train.steps=1")
    metrics = jaxrl.train(config, train_data=ROWS).metrics
    # Seven in eight of the student's tokens are padding, which has no text.
    assert sum(len(line["completion"]) for line in read_lines(tmp_path / "run" / "completions.jsonl")) > 4 * 4
    assert metrics["aux_loss"] > 0
    before, after = (tiny.read_weights(folder)["lm_head.weight"] for folder in (student, tmp_path / "run" / "model"))
    assert np.flatnonzero((before != after).any(1)).tolist() == [70]

    tiny.write_model(teacher, seed=1)
    jaxrl.train(config, train_data=ROWS)
    assert "The teacher weights were" in caplog.text


@pytest.mark.slow
def test_an_adapter_teaches_as_its_merged_model_does(configure, distill, tmp_path):
    tuning = "objective.name=sft", "model.lora={rank: 2}", "train.steps=1", "optimizer.learning_rate=0.05"
    jaxrl.train(configure(*tuning), train_data=ROWS)
    adapted, merged = (
        jaxrl.evaluate(distill(OFF_POLICY, f"objective.teacher={tmp_path / 'run' / name}"), eval_data=ROWS)["loss"]
        for name in ("adapter", "model")
    )
    assert adapted == pytest.approx(merged, rel=1e-3)
    assert merged > 0.01


@pytest.mark.slow
def test_with_images_each_model_runs_its_own_tower(distill, tmp_path):
    student = tiny_vision.write_model(tmp_path / "student", "idefics3")
    rows = [{"prompt": row["prompt"], "images": row["images"]} for row in tiny_vision.mixed_pairs()]
    # The student but for its tower, so that only images part the two.
    teacher = shutil.copytree(student, tmp_path / "teacher")
    settings = json.loads((teacher / "config.json").read_text())
    settings["vision_config"] |= {"hidden_size": 24, "num_hidden_layers": 1}
    (teacher / "config.json").write_text(json.dumps(settings))
    weights = tiny.read_weights(
        write_random_weights(teacher, VisionLanguageModel(VisionLanguageModel.read_spec(settings)))
    )
    weights |= {name: x for name, x in tiny.read_weights(student).items() if not re.search("vision|connector", name)}
    safetensors.numpy.save_file(weights, teacher / "model.safetensors", {"format": "pt"})

    models = f"model={{name: {student}, freeze_vision: true}}", f"objective.teacher={teacher}"
    config = distill(ON_POLICY, *models, "data.max_length=128")
    metrics = jaxrl.evaluate(config, eval_data={"text": rows[1:2], "images": rows[:1] + rows[2:]})
    assert abs(metrics["text/loss"]) < 1e-5 < 1e-2 < metrics["images/loss"]


def test_the_step_holds_no_array_as_wide_as_the_vocabulary_and_a_plan_counts_the_teacher(
    distill, tmp_path, monkeypatch
):
    # A plan needs no tokenizer and no weights.
    for name, width in [("student", 32), ("teacher", 48)]:
        (tmp_path / name).mkdir()
        settings = tiny.SETTINGS | {"vocab_size": 20_011, "hidden_size": width}
        (tmp_path / name / "config.json").write_text(json.dumps(settings))
    monkeypatch.setattr(blueprints, "slice_devices", lambda tpu: jax.devices()[:1])
    config = distill(ON_POLICY, f"model.name={tmp_path / 'student'}", f"objective.teacher={tmp_path / 'teacher'}")
    blueprint = blueprints.Blueprint(config, parse_slice("v5e-1"))
    step = next(lowered for name, lowered, _ in blueprint.lowered() if name == "accumulate")
    assert set(re.findall(r"tensor<([\dx]*20011[\dx]*)x\w+>", step.as_text())) == {"20011x32", "20011x48"}
    assert blueprint.resident()["teacher"] == pytest.approx(2 * 20_011 * 48 * 4, rel=0.02)


def test_a_teacher_leaves_the_compiler_free_to_skip_roundings(distill, monkeypatch):
    job, given = Job(distill(ON_POLICY, "model.dtype=bfloat16"), jax.devices()), {}
    monkeypatch.setattr(jax, "jit", lambda function, **options: given.update({function.__name__: options}))
    job.programs()
    assert not given["_accumulate"].get("compiler_options")


def test_inspect_shows_room_for_one_completion(distill):
    found = inspect(distill(ON_POLICY))
    assert sum(part.count("sampled") for row in found.rows for part in row.parts) == 4 * 6
    assert "at full length" in found.scope_of_padding


def with_a_renamed_token(folder):
    path = tiny.write_model(folder) / "tokenizer.json"
    path.write_text(path.read_text().replace("<turn>", "<role>"))
    return folder


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (with_a_renamed_token, "another vocabulary.*'<turn>' is no token for the teacher, and token 3 for the student"),
        (lambda folder: tiny.write_model(folder, vocab_size=260), "rows for 260 tokens, fewer than the 263"),
        (lambda folder: tiny.write_model(folder, max_position_embeddings=40), "only 40 positions"),
        (lambda folder: tiny_seq2seq.write_model(folder, "flan"), "is a t5 model. Name a decoder"),
        (lambda folder: folder.mkdir() or folder, "has no config.json"),
    ],
)
def test_a_teacher_that_cannot_read_the_students_rows_is_refused(distill, tmp_path, write, message):
    with pytest.raises(jaxrl.UserError, match=f"objective.teacher: .*{message}"):
        Job(distill(ON_POLICY, f"objective.teacher={write(tmp_path / 'teacher')}"), jax.devices())


def test_the_student_is_no_teacher_of_its_own_unless_it_starts_from_scratch(distill, model_dir):
    config = distill(ON_POLICY, f"objective.teacher={model_dir}/")
    with pytest.raises(jaxrl.UserError, match="is the student itself"):
        Job(config, jax.devices())
    assert Job(load_config(config, ["model.from_scratch=true"]), jax.devices()).programs().abstract_frozen.auxiliary


def test_a_student_with_a_tower_needs_a_teacher_that_reads_the_same_pixels(distill, tmp_path, model_dir):
    student = tiny_vision.write_description(tmp_path / "student", "idefics3")

    def job(teacher, *overrides):
        return Job(
            distill(ON_POLICY, f"model.name={student}", f"objective.teacher={teacher}", *overrides), jax.devices()
        )

    with pytest.raises(jaxrl.UserError, match="takes no images"):
        job(model_dir)
    for family, options in [("llava", {}), ("idefics3", {"patch": 2})]:
        with pytest.raises(jaxrl.UserError, match="makes other tokens of an image"):
            job(tiny_vision.write_description(tmp_path / family, family, **options))
    path = shutil.copytree(student, tmp_path / "larger") / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"size": {"longest_edge": 64}}))
    with pytest.raises(jaxrl.UserError, match=r"its size is .*64.*data\.processor_kwargs\.size"):
        job(path.parent)
    job(path.parent, "data.processor_kwargs.size={longest_edge: 32}")


@pytest.mark.parametrize("has_tower", [False, True])
def test_a_teachers_optional_tower_is_loaded_with_the_students(distill, tmp_path, has_tower):
    student, teacher = (tiny_vision.write_newer_description(tmp_path / name, "gemma3") for name in "ab")
    config = distill(ON_POLICY, f"model={{name: {student}, vision: {has_tower}}}", f"objective.teacher={teacher}")
    assert ("vision" in Job(config, jax.devices()).programs().abstract_frozen.auxiliary["teacher"]) == has_tower


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([OFF_POLICY, "objective.top_p=0.9"], "top_p has no effect with on_policy=false"),
        ([ON_POLICY, "objective.beta=1.5"], "objective.beta"),
        ([ON_POLICY, "objective.teacher_model_revision=v2"], "teacher_model_revision applies to the hub"),
        (["objective={name: distill}"], "objective.teacher"),
        ([], "cannot hold a prompt of 1 and a completion of 512"),
        ([OFF_POLICY], r"line 1: objective\.on_policy=false needs the fields 'prompt' and 'completion'"),
    ],
)
def test_settings_and_data_that_do_not_suit_are_refused(distill, overrides, message):
    with pytest.raises(jaxrl.UserError, match=message):
        jaxrl.train(distill(*overrides))
