"""The rows that are shown are those that are trained on, for every objective."""

import json

import jax
import numpy as np
import pytest
import yaml

import jaxrl
from jaxrl.objectives.plm import objective as plm
from jaxrl.tools.inspection.inspector import inspect
from jaxrl.training.config_file import load_config
from tests import tiny, tiny_seq2seq, tiny_vision, tiny_xlnet
from tests.models.families import write_random
from tests.tools.inspection.reading import Page, parts, runs, tokens

PAIR = {"prompt": "pq", "chosen": "y", "rejected": "n"}


def shown(settings, records, folder, *overrides, **options):
    config = load_config(settings, [f"data.train={tiny.write_lines(folder / 'data.jsonl', records)}", *overrides])
    return json.loads(inspect(config, **options).as_json())


def test_a_pair_is_the_worked_example_of_the_architecture_page(inspected):
    (row,) = inspected("data.row_length=8", records=[PAIR])["rows"]
    assert parts(row) == {
        "prompt": [("prompt", "<s>pq")],
        "chosen": [("trained", "y</s>")],
        "rejected": [("trained", "n</s>")],
        "padding": [("padding", row["slots"] - 7)],
    }
    read = [x["input"] and (x["input"]["text"], x["position"]) for x in tokens(row)[:7]]
    assert read == [None, ("<s>", 0), ("p", 1), ("q", 2), ("y", 3), ("q", 2), ("n", 3)]
    assert row["mask"]["lines"] == ["p......", ".p.....", ".pp....", ".ttt...", ".tttt..", ".tt..t.", ".tt..tt"]


@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("gemma4_text", "In 3 of the 6 layers, a sliding window keeps only the last 5 positions"),
        ("qwen3_5_text", "In 4 of the 6 layers, a recurrent state"),
    ],
)
def test_a_mask_s_caption_counts_the_layers_that_read_otherwise(inspected, tmp_path, family, said):
    (row,) = inspected(f"model.name={write_random(tmp_path / family, family)}", records=[PAIR])["rows"]
    assert said in row["mask"]["caption"]


def test_the_concatenated_layout_gives_each_answer_a_row_with_its_own_cut(inspected):
    record = PAIR | {"rejected": "0123456789ABCDEF"}
    chosen, rejected = inspected("objective.layout=concatenated", "data.max_length=16", records=[record])["rows"]
    prompt = {"prompt": [("prompt", "<s>pq")]}
    assert parts(chosen) == prompt | {"chosen": [("trained", "y</s>")], "padding": [("padding", 11)]}
    assert parts(rejected) == prompt | {"rejected": [("trained", "0123456789ABC"), ("cut", "DEF</s>")]}


@pytest.mark.parametrize(("layout", "copies"), [("shared_prompt", []), ("concatenated", [[("prompt", "<s>pq")]])])
def test_orpo_also_trains_on_the_prompt_once(inspected, layout, copies):
    rows = inspected("objective.loss_type=orpo", f"objective.layout={layout}", records=[PAIR])["rows"]
    assert [parts(row)["prompt"] for row in rows] == [[("prompt", "<s>"), ("trained", "pq")], *copies]


def test_sft_trains_on_the_assistant_s_turns_alone(inspected):
    messages = [tiny.user("hi"), tiny.assistant("é語🙂"), tiny.user("so"), tiny.assistant("ok")]
    (row,) = inspected("objective.name=sft", "data.max_length=99", records=[{"messages": messages}])["rows"]
    assert parts(row)["answer"] == [
        ("trained", "é語🙂</s>\n"),
        ("prompt", "<turn>user\nso</s>\n<turn>assistant\n"),
        ("trained", "ok</s>\n"),
    ]
    assert [x["text"] for x in row["entries"][0]["parts"][1]["tokens"][:5]] == ["é", "", "語", "", ""]


def test_a_group_spills_as_in_training_and_a_long_cut_is_counted(inspected):
    objective = "objective={name: grpo, rewards: length, num_generations: 3, max_completion_length: 10}"
    limits = "data.max_length=16", "data.row_length=32"
    first, second = inspected(objective, *limits, records=[{"prompt": "x" * 300 + "12345"}])["rows"]
    prompt, completion = [("prompt", "<s>"), ("cut", "x" * 200), ("prompt", "12345")], [("sampled", 10)]
    assert list(parts(first).values()) == [prompt, completion, completion, [("padding", 6)]]
    assert list(parts(second).values()) == [prompt, completion, [("padding", 16)]]
    assert sum(x["count"] for x in tokens(first) if x["kind"] == "cut") == 300


@pytest.mark.parametrize("objective", ["{name: dpo}", "{name: dpo, layout: concatenated}", "{name: sft}", "grpo"])
def test_images_are_shown_where_their_tokens_lie(command, config_path, inspected, tmp_path, objective):
    tiny_vision.noise(40, 28).save(tmp_path / "a.png")
    record = tiny_vision.pair(["a.png"], "z" * 40 + "?")
    objective = objective.replace("grpo", "{name: grpo, rewards: length, max_completion_length: 4}")
    if "dpo" not in objective:
        record = {"images": ["a.png"], "prompt": record["prompt"], "completion": record["chosen"]}
    model = tiny_vision.write_description(tmp_path / "llava", "llava")
    overrides = f"model.name={model}", f"objective={objective}", "data.max_length=56"
    result = inspected(*overrides, "--html", tmp_path / "page.html", records=[record])

    row = result["rows"][0]
    (opening, image, cut, rest), (picture,) = parts(row)["prompt"], row["entries"][0]["images"]
    assert (opening, image) == (("prompt", "<s><turn>user\n"), ("image", 16))
    assert (cut[0], cut[1] + rest[1]) == ("cut", "z" * 40 + "?</s><turn>assistant\n")
    assert picture == {"path": str(tmp_path / "a.png"), "width": 40, "height": 28, "tiles": 1, "tokens": 16}
    assert Page((tmp_path / "page.html").read_text()).all("img")
    assert "[16 image tokens]" in " ".join(command("inspect", config_path, *overrides).out.split())

    def prompt_length(*more):
        return next(x["longest"] for x in inspected(*overrides, *more)["histograms"] if x["name"] == "prompt")

    assert (prompt_length(), prompt_length("data.image_length_mode=text_only")) == (7 + 16 + 41 + 12, 7 + 1 + 41 + 12)


def test_an_image_s_length_is_that_before_it_lost_tiles(inspected, tmp_path):
    tiny_vision.noise(40, 40).save(tmp_path / "a.png")
    model = f"model.name={tiny_vision.write_description(tmp_path / 'idefics3', 'idefics3')}"
    whole, tight = (inspected(model, f"data.max_length={n}", records=[tiny_vision.pair(["a.png"])]) for n in (256, 48))
    assert tight["flagged_rows"][0]["entries"][0]["images"][0]["tiles"] == 1
    kept = sum(x["count"] for x in whole["rows"][0]["entries"][0]["parts"][0]["tokens"])
    assert whole["histograms"][1]["longest"] == tight["histograms"][1]["longest"] == kept


@pytest.mark.parametrize(
    ("family", "inputs", "labels"),
    [
        ("t5", ["<pad>", " a", " b", " c"], [" a", " b", " c", "</s>"]),
        ("mbart25", ["ro_RO", " a", " b", "</s>"], [" a", " b", "</s>", "ro_RO"]),
    ],
)
def test_decoder_inputs_stand_beside_their_labels(command, tmp_path, family, inputs, labels):
    settings = tiny_seq2seq.settings(tmp_path, tiny_seq2seq.write_model(tmp_path / family, family), family)
    records = [{"source": "g h", "target": "a b c d e"}]
    result = shown(settings, records, tmp_path, "data.max_target_length=4")
    _, target = result["rows"][0]["entries"][0]["parts"]
    scored = [(x["input"]["text"], x["text"]) for x in target["tokens"] if x["kind"] == "trained"]
    assert scored == list(zip(inputs, labels, strict=True))
    assert runs(target)[1] == ("cut", " d e" if family == "t5" else " c d e")
    assert result["histograms"][1]["limit"] == {"key": "data.max_target_length", "value": 4, "over": 1}

    (tmp_path / "c.yaml").write_text(yaml.safe_dump(settings))
    lines = command("inspect", tmp_path / "c.yaml", f"data.train={tmp_path / 'data.jsonl'}").out.splitlines()
    above, below = (next(line for line in lines if line.split()[:1] == [name]) for name in ("input", "label"))
    assert (above.index(inputs[0]), above.index(" a ")) == (below.index("⟦ a"), below.index(" b "))


def test_an_encoder_decoder_s_answers_share_the_source_and_not_each_other(tmp_path):
    settings = tiny_seq2seq.settings(tmp_path, tiny_seq2seq.write_model(tmp_path / "t5", "t5"))
    (row,) = shown(settings, [{"prompt": "a", "chosen": "b", "rejected": "c"}], tmp_path, "objective={name: dpo}")[
        "rows"
    ]
    assert parts(row) == {
        "source": [("prompt", " a</s>"), ("padding", 14)],
        "chosen": [("trained", " b</s>"), ("padding", 10)],
        "rejected": [("trained", " c</s>"), ("padding", 10)],
    }
    assert row["mask"]["lines"] == ["pp....", "pp....", "ttt...", "tttt..", "tt..t.", "tt..tt"]


@pytest.mark.slow
def test_plm_shows_the_targets_and_the_mask_that_the_first_step_draws(tmp_path, monkeypatch):
    settings = {
        "output_dir": tmp_path / "run",
        "model": {"name": tiny_xlnet.write_model(tmp_path / "xlnet")},
        "objective": {"name": "plm", "num_predict": 6},
        "data": {"max_length": 24},
        "train": {"steps": 1, "batch_size": 4, "seed": 5},
        "mesh": {"fsdp": 1},
    }
    rows = shown(settings, tiny_xlnet.lines(24), tmp_path)["rows"]
    assert [row["title"] for row in rows] == ["Step 1, stream 1", "Step 1, stream 3, read backwards"]
    with pytest.raises(jaxrl.UserError, match="--line has no effect on plm"):
        shown(settings, tiny_xlnet.lines(24), tmp_path, lines=[1])

    seen, predict = [], plm.PermutationModel.predict

    def spy(self, params, batch, *others, **options):
        jax.debug.callback(seen.append, batch)
        return predict(self, params, batch, *others, **options)

    monkeypatch.setattr(plm.PermutationModel, "predict", spy)
    jaxrl.train(settings, train_data=tiny_xlnet.lines(24))
    for row, stream in zip(rows, (0, 2), strict=True):
        batch = {key: np.asarray(x)[stream] for key, x in seen[0].items()}
        assert [x["id"] for x in tokens(row)] == batch["input_ids"].tolist()
        assert [x["id"] for x in tokens(row) if x["kind"] == "trained"] == batch["labels"].tolist()
        assert [[x == "." for x in line] for line in row["mask"]["lines"]] == batch["perm_mask"].tolist()
    assert "read backwards" in Page((tmp_path / "run" / "report.html").read_text()).text
