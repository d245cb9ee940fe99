"""What KTO makes of records and batches before any weights load."""

import csv
import json
import re

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxrl import UserError
from jaxrl.objectives.formats.base import blank_example
from jaxrl.objectives.kto import objective
from jaxrl.objectives.kto.sequences import partners
from jaxrl.training.job import Job
from tests import tiny, tiny_vision
from tests.tiny import assistant, user


@pytest.fixture
def read(configure):
    def read(*overrides, rows=None):
        job = Job(configure("objective.name=kto", *overrides), jax.devices())
        return job, job.read("train", train_data=rows)["train"]

    return read


def answers(*labels):
    return [{"prompt": f"{number}?", "completion": "c", "label": label} for number, label in enumerate(labels)]


def spelt(job, dataset):
    decode = job.pretrained.tokenizer.decode
    return [(decode(x.prompt), decode(x.answers[0]), bool(x.extras["label"])) for x in dataset.examples]


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([[name.title() for name in rows[0]], *(row.values() for row in rows)])
    else:
        tiny.write_lines(path, rows)
    return f"data.train={path}"


@pytest.mark.parametrize(
    ("suffix", "labels"),
    [
        (".jsonl", [True, False, 1, 0, 1.0, 0.0, "true", "False", "1", " 0 "]),
        (".csv", ["TRUE", "FALSE", "True", "false", 1, 0, 1.0, 0.0]),
        (".parquet", [True, False]),
        (".parquet", [1, 0]),
        (".parquet", [1.0, 0.0]),
        (".csv", ["1.00", "0,00", "1E+00", "0.0"]),
        (None, [np.True_, np.False_, np.int8(1), np.float32(0)]),
    ],
)
def test_labels_as_people_spell_them(read, tmp_path, suffix, labels):
    rows = answers(*labels)
    job, dataset = read(write(tmp_path / f"data{suffix}", rows)) if suffix else read(rows=rows)
    assert [label for *_, label in spelt(job, dataset)] == [True, False] * (len(labels) // 2)
    assert not list(dataset.report.warnings())


@pytest.mark.parametrize(
    ("suffix", "label", "message"),
    [
        (".jsonl", -1, "line 2, field 'label': found -1. Write true or 1"),
        (".jsonl", 0.5, "line 2, field 'label': found 0.5"),
        (".jsonl", [True], r"line 2, field 'label': found \[True\]"),
        (".jsonl", None, "line 2, field 'label': found nothing"),
        (".csv", "good", "line 3, field 'label': found 'good'"),
        (".csv", "", "line 3, field 'label': found nothing"),
        (".parquet", 2, "row 1, field 'label': found 2"),
    ],
)
def test_any_other_label_is_refused_with_its_line(read, tmp_path, suffix, label, message):
    source = write(tmp_path / f"data{suffix}", answers(1, label, 0))
    with pytest.raises(UserError, match=message):
        read(source)
    assert len(read(source, "data.skip_bad_rows=true")[1].examples) == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, r"field 'label': it is missing.*\{label: NAME\}"),
        ({"text": "a", "label": 1}, "KTO needs the fields"),
        ({"completion": "b", "label": 1}, "field 'prompt': it is missing"),
        ({"prompt": "a", "chosen": "b"}, "field 'rejected': it is missing"),
        ({"messages": [user("a"), assistant("b"), user("c")], "label": 1}, "must end with the answer"),
        ({"prompt": "a", "completion": "b", "label": 1, "kto_tag": 0}, "it or 'kto_tag' could be meant"),
    ],
)
def test_a_record_that_lacks_a_part_is_refused(read, row, message):
    with pytest.raises(UserError, match=message):
        read(rows=[row])


def test_every_shape_gives_the_same_examples(read):
    prompt, good, bad = [user("a"), assistant("b"), user("c")], [assistant("d")], [assistant("E")]
    opening = "<s><turn>user\na</s>\n<turn>assistant\nb</s>\n<turn>user\nc</s>\n<turn>assistant\n"
    shapes = [
        [{"prompt": prompt, "completion": good, "label": True}, {"prompt": prompt, "completion": bad, "label": False}],
        [{"messages": prompt + good, "label": True}, {"conversations": prompt + bad, "kto_tag": False}],
        [{"prompt": prompt, "chosen": good, "rejected": bad}],
        [{"chosen": prompt + good, "rejected": prompt + bad}],
        [{"messages": prompt + good, "rejected_response": "E"}],
    ]
    job, dataset = read("data.max_length=64", rows=[row for shape in shapes for row in shape])
    assert spelt(job, dataset) == [(opening, "d</s>\n", True), (opening, "E</s>\n", False)] * len(shapes)
    assert not list(dataset.report.warnings())

    renamed = read("data.columns={label: thumbs}", rows=[{"prompt": "a", "completion": "c", "thumbs": 0, "label": "x"}])
    assert spelt(*renamed) == [("<s>a", "c</s>", False)]


def test_a_pair_counts_twice_and_its_halves_are_shuffled_and_held_out_together(read):
    job, dataset = read("data.eval_fraction=0.2")
    order = job.order(dataset)
    assert (len(dataset.examples), order.steps_per_epoch) == (16, 4)
    epochs = [[index for step in range(first, first + 4) for index in order[step]] for first in (0, 4)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(16))
    assert epochs[0] != epochs[1]
    assert (dataset.numbers[epochs[1][::2]] == dataset.numbers[epochs[1][1::2]]).all()


def test_records_that_start_on_one_line_are_still_shuffled(read, tmp_path):
    (tmp_path / "data.json").write_text("[\n" + json.dumps(answers(*[1, 0] * 5))[1:])
    job, dataset = read(f"data.train={tmp_path / 'data.json'}", "train.batch_size=10")
    assert sorted(job.order(dataset)[0]) == list(range(10)) != job.order(dataset)[0]


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        ([1, 2, 3], {0: 2, 1: 0, 2: 1}),
        ([1, 1, 2, 2, 3, 3], {0: 4, 1: 5, 2: 0, 3: 1, 4: 2, 5: 3}),
        ([1, 1, 2], {0: 2, 2: 1}),
        ([1, 1], {}),
        ([1], {}),
    ],
)
def test_an_answer_is_only_ever_mismatched_with_another_prompt(prompts, expected):
    assert partners([blank_example(length, 1) for length in prompts]) == expected


def test_each_pass_holds_a_prompt_once_and_a_mismatch_is_cut_to_the_limit(read):
    rows = [{"prompt": "c" * 9, "chosen": "d", "rejected": "ee"}, {"prompt": "f", "chosen": "g" * 9, "rejected": "hhh"}]
    job, dataset = read("data.max_length=16", rows=rows)
    batch = job.objective.collate(dataset.examples[:], job.microbatch_shape(dataset))

    def tokens(microbatches):
        return sum((rows.example >= 0).sum() for rows in microbatches)

    # With BOS and EOS. The longest answer, of 10, keeps 6 after the longer prompt.
    prompts, own, mismatched = 10 + 2, 2 + 3 + 10 + 4, 2 + 3 + 6 + 4
    assert tokens(rows for rows, _ in batch.microbatches) == prompts + own
    assert tokens(batch.passes["mismatched_logps"]) == prompts + mismatched
    assert tokens(batch.passes["reference_logps"]) == prompts + own + mismatched
    assert (batch.stats.tokens, batch.stats.used_slots) == (2 * prompts + own, 3 * prompts + 2 * (own + mismatched))

    job, dataset = read("objective.loss_type=apo_zero_unpaired", rows=rows)
    assert not job.objective.collate(dataset.examples[:], job.microbatch_shape(dataset)).passes
    assert not job.programs().passes.programs


def test_a_row_has_room_for_the_longest_prompt_with_the_longest_answer(read):
    rows = [{"prompt": "c" * 99, "completion": "d", "label": 1}, {"prompt": "c", "completion": "d" * 99, "label": 0}]
    job, dataset = read("data.max_length=256", "data.packing=false", rows=rows)
    assert job.microbatch_shape(dataset).length >= 200


def test_a_row_has_room_for_the_images_of_prompts_that_get_shorter_answers(read, tmp_path):
    model = f"model.name={tiny_vision.write_model(tmp_path / 'vision', 'llava')}"
    rows = []
    for number in range(4):
        images, prompt = [tiny_vision.noise(16, 16, number)], [user("?")]
        rows.append({"images": images, "prompt": prompt, "completion": [assistant("c" * 200)], "label": 1})
        rows.append({"prompt": prompt, "completion": [assistant("D")], "label": 0})
    job, dataset = read(model, "train.batch_size=8", "data.max_length=256", "data.row_length=256", rows=rows)
    batch = job.objective.collate(dataset.examples[:], job.microbatch_shape(dataset))
    assert max(rows.image_inputs.filled.max() for rows, _ in batch.microbatches) == 1
    assert max(rows.image_inputs.filled.max() for rows in batch.passes["mismatched_logps"]) == 4


@pytest.mark.parametrize(
    ("good", "bad", "overrides", "message"),
    [
        (6, 6, [], None),
        (8, 6, [], None),
        (2, 6, ["objective.desirable_weight=3.5"], None),
        (2, 6, [], "2 good and 6 bad.*desirable_weight from 3 to 4, or else objective.undesirable_weight from 0.25 to"),
        (6, 6, ["objective.desirable_weight=2"], "desirable_weight from 1 to 1.33, or else.* from 1.5 to 2"),
        (3, 0, [], "3 good and 0 bad answers, so KTO can push only one way"),
    ],
)
def test_classes_out_of_balance_get_the_papers_weights(read, good, bad, overrides, message):
    job, dataset = read(*overrides, rows=answers(*[1] * good, *[0] * bad))
    warnings = job.objective.data_warnings(dataset)
    assert [bool(re.search(message, warning)) for warning in warnings] == ([True] if message else [])


def test_of_large_data_a_random_sample_is_counted(read, monkeypatch):
    monkeypatch.setattr(objective, "_MOST_COUNTED", 50)
    job, dataset = read(rows=answers(*[1] * 50, *[0] * 450))
    good = re.search(r"has (\d+) good and \d+ bad answers in a sample of 50", job.objective.data_warnings(dataset)[0])
    assert 0 < int(good[1]) < 12


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.batch_size=1"], "batch_size is 1, but the KL estimate"),
        (["objective.precompute_ref_log_probs=true"], "cannot go with the loss kto"),
        (["objective.desirable_weight=0", "objective.undesirable_weight=0"], "both 0"),
        (["data.split_long_text=true"], "has no effect on kto"),
    ],
)
def test_settings_that_cannot_work_are_refused(read, overrides, message):
    with pytest.raises(UserError, match=message):
        read(*overrides)


def test_inspect_shows_each_label_under_one_prompt_with_its_cut_and_the_warnings(command, config_path, tmp_path):
    jax.devices()
    tiny.write_lines(tmp_path / "train.jsonl", [{"prompt": "c?", "chosen": "d", "rejected": "E" * 60}])
    shown = json.loads(command("inspect", config_path, "objective.name=kto", "train.batch_size=2", "--json").out)
    (entry,) = shown["rows"][0]["entries"]
    assert shown["flagged_rows"][0]["entries"] == [entry]
    has_cut = {part["name"]: any(token["kind"] == "cut" for token in part["tokens"]) for part in entry["parts"][:3]}
    assert has_cut == {"prompt": False, "good": False, "bad": True}
    assert "a batch of 2 that holds a pair has only one prompt" in shown["splits"][0]["remarks"][-1]
