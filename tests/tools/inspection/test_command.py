"""`jaxrl inspect`: its findings, its figures and its three outputs."""

import io
import json
import os
import re
import subprocess
import sys

import pytest
from rich.console import Console

import jaxrl
from jaxrl.cli.inspection import print_inspection
from jaxrl.data.store.store import Store
from jaxrl.tools.inspection import inspector
from jaxrl.wording import as_ranges
from tests import tiny, tiny_seq2seq
from tests.tools.inspection.reading import CONTROLS, HOSTILE, SPELT, Page, findings, parts

PAIR = {"prompt": "pq", "chosen": "y", "rejected": "n"}
CUT = "the prompt lost its oldest text to the length limit"
TROUBLED = [
    PAIR,
    PAIR | {"rejected": ""},
    PAIR | {"chosen": None},
    PAIR | {"prompt": "x" * 60},
    PAIR | {"rejected": " "},
]


@pytest.mark.slow
def test_it_needs_no_weights_leaves_no_run_folder_and_simulates_the_mesh(config_path, tmp_path):
    model = tiny.write_model(tmp_path / "model")
    (model / "model.safetensors").unlink()
    arguments = ["inspect", config_path, f"model.name={model}", "mesh={data: 2, fsdp: 8}", "--json"]
    out = subprocess.run([sys.executable, "-m", "jaxrl", *arguments], check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(out)["microbatch_rows"] == 16
    assert not (tmp_path / "run").exists()


def test_every_finding_has_its_file_and_lines_in_each_output(command, config_path, inspected, tmp_path):
    held_out = tiny.write_lines(tmp_path / "eval.jsonl", [PAIR, PAIR | {"chosen": "n", "score": 1}])
    overrides = f"data.eval={held_out}", "--html", tmp_path / "page.html"
    result = inspected(*overrides, records=TROUBLED)
    train, evaluated = result["splits"]
    assert (train["read"], train["kept"]) == (5, 4)
    assert findings(train) == {"dropped, because chosen is null": [3], "rejected is empty": [2, 5], CUT: [4]}
    assert [x["kept"] for x in train["findings"]] == [False, True, True]
    assert findings(evaluated) == {"the answers are equal": [2]}
    flagged = {row["title"]: row["entries"][0]["place"] for row in result["flagged_rows"]}
    assert flagged == {"rejected is empty": f"{train['source']} line 2", CUT: f"{train['source']} line 4"}

    printed = command("inspect", config_path, *overrides).out
    for text in (printed, Page((tmp_path / "page.html").read_text()).text):
        for expected in ("chosen is null", "train.jsonl line 2, 5", "eval.jsonl line 2", "not used: 'score'"):
            assert "".join(expected.split()) in "".join(text.split())


def test_a_malformed_record_is_shown_with_the_rest_and_sets_the_status(command, config_path, inspected, tmp_path):
    good = json.dumps(PAIR)
    (tmp_path / "train.jsonl").write_text("\n".join(["{oops", good, json.dumps(PAIR | {"chosen": {}}), good]))
    result = inspected(status=2)
    (finding,) = result["splits"][0]["findings"]
    assert finding["places"][0]["numbers"] == [1, 3]
    assert "line 3, field 'chosen'" in finding["errors"][1]
    assert result["rows"]
    assert result["refusal"] in command("train", config_path, status=2).err
    assert "Training would stop" in command("inspect", config_path, "--html", tmp_path / "a.html", status=2).err
    assert result["refusal"] in Page((tmp_path / "a.html").read_text()).text
    assert inspected("data.skip_bad_rows=true")["refusal"] is None

    (tmp_path / "train.jsonl").write_text("{oops")
    assert "line 1" in command("inspect", config_path, status=2).err


def test_lines_and_rows_choose_what_is_shown(command, config_path, inspected, tmp_path):
    fourth, first = inspected("--line", 4, "--line", 1, records=TROUBLED)["rows"]
    assert (fourth["title"], parts(fourth)["prompt"][1]) == (CUT, ("cut", "x" * 15))
    assert parts(first)["prompt"] == [("prompt", "<s>pq")]
    assert [len(inspected("data.packing=false", "--rows", count)["rows"]) for count in (0, 3, 9)] == [0, 3, 4]
    for arguments, message in [
        (("--line", 3), "dropped, because chosen is null"),
        (("--line", 6), "no training record"),
        (("--line", 1, "--rows", 1), "--rows has no effect"),
        (("--html", tmp_path), "is a folder"),
        (("data.train=null",), "data.train is required"),
    ]:
        assert message in command("inspect", config_path, *arguments, status=2).err


def test_lengths_are_those_before_the_cut_and_the_suggestion_cuts_what_it_says(inspected):
    # BOS, the prompt, one token of answer and EOS: from 4 to 102, and then 303.
    records = [PAIR | {"prompt": "x" * n} for n in [*range(1, 100), 300]]
    result = inspected(records=records)
    whole = result["histograms"][0]
    assert (whole["median"], whole["percentile_99"], whole["longest"], sum(whole["counts"])) == (53, 102, 303, 100)
    assert (whole["bin_width"], whole["counts"][:2], whole["counts"][-1]) == (8, [5, 8], 1)
    assert whole["limit"]["over"] == len(findings(result["splits"][0])[CUT]) == 55
    assert whole["suggested"] == {"key": "data.max_length", "value": 112, "over": 1}
    assert findings(inspected("data.max_length=112")["splits"][0]) == {CUT: [100]}
    assert [inspected(f"data.max_length={n}")["histograms"][0]["suggested"]["value"] for n in (200, 500)] == [200, 304]
    assert inspected(records=[PAIR | {"prompt": "x" * 900}])["histograms"][0]["suggested"]["value"] == 512


def test_the_padding_of_each_layout_is_what_its_overrides_give_and_training_logs(configure, inspected, tmp_path):
    layouts = inspected("data.row_length=96")["layouts"]
    assert [x["overrides"] for x in layouts[:2]] == [[], ["data.packing=false"]]
    for index, layout in enumerate(layouts):
        assert inspected("data.row_length=96", *layout["overrides"])["layouts"][index] == layout | {"overrides": []}
    own, *others = inspected()["layouts"]
    assert [inspected(*x["overrides"])["layouts"][n]["row_length"] for n, x in enumerate(others, 1)] == [
        x["row_length"] for x in others
    ]
    logged = jaxrl.train(configure("train.log_every=5")).metrics
    assert own["padding_fraction"] == pytest.approx(logged["padding_fraction"])


@pytest.mark.parametrize("samples", [True, False])
def test_padding_is_said_to_assume_full_completions_even_if_no_row_is_shown(command, config_path, tmp_path, samples):
    tiny.write_lines(tmp_path / "train.jsonl", [{"prompt": "a", "completion": "b"}])
    teacher = tiny.write_model(tmp_path / "teacher", seed=1)
    keys = "max_completion_length: 8" if samples else "on_policy: false"
    shown = command("inspect", config_path, "--rows", 0, f"objective={{name: distill, teacher: {teacher}, {keys}}}")
    assert ("at full length" in " ".join(shown.out.split())) == samples


def test_suggested_buckets_are_accepted_and_save_padding(inspected, tmp_path):
    model = f"model.name={tiny_seq2seq.write_model(tmp_path / 't5', 't5')}"
    overrides = model, "objective.name=seq2seq", f"data={{train: {tmp_path / 'train.jsonl'}}}"
    own, bucketed = inspected(*overrides, records=tiny_seq2seq.pairs(20))["layouts"]
    assert own["slots_per_step"] == 4 * (512 + 128)
    assert bucketed["slots_per_step"] <= 4 * (16 + 16)
    _, applied = inspected(*overrides, *bucketed["overrides"])["layouts"]
    assert applied["padding_fraction"] == bucketed["padding_fraction"]


def test_a_large_file_is_sampled(inspected, monkeypatch):
    reads, read = [], Store.__getitem__
    monkeypatch.setattr(Store, "__getitem__", lambda self, at: reads.append(at) or read(self, at))
    monkeypatch.setattr(inspector, "_MOST_MEASURED", 50)
    result = inspected(records=tiny.text_pairs(2000))
    assert (result["histograms"][0]["measured"], result["splits"][0]["read"]) == (50, 2000)
    assert len(reads) < 400


def test_text_from_data_stays_text(command, configure, config_path, inspected, tmp_path):
    name = os.fsdecode(b"<b>[red]\xe2\x80\xae\x1b.jsonl")
    path = tiny.write_lines(tmp_path / name, [PAIR | {"chosen": HOSTILE, HOSTILE: 1}, PAIR | {"chosen": [HOSTILE]}])
    overrides = f"data.train={tmp_path}/<b>*.jsonl", "data.max_length=200", "data.skip_bad_rows=true"
    result = inspected(*overrides, "--html", tmp_path / "page.html")
    assert parts(result["rows"][0])["chosen"] == [("trained", HOSTILE + "</s>")]
    assert result["splits"][0]["findings"][0]["places"][0]["file"] == str(path)

    page = Page((tmp_path / "page.html").read_text())
    assert not page.all("img")
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, color_system="256", no_color=False, width=400)
    print_inspection(inspector.inspect(configure(*overrides)), console)
    assert "\x1b[" in screen.getvalue()
    for text in (page.text, re.sub(r"\x1b\[[\d;]*m", "", screen.getvalue())):
        assert SPELT in text
        assert r"<b>[red]\u202e\x1b.jsonl" in text
        assert not CONTROLS & set(text)
    for output in (command("inspect", config_path, *overrides, *flag) for flag in [(), ("--json",)]):
        assert not CONTROLS & set(output.out + output.err)


def test_numbers_are_written_as_ranges():
    assert [as_ranges([3, 7, 8, 9, 12, 13], most) for most in (None, 2)] == ["3, 7-9, 12-13", "3, 7-9 and 2 more"]


@pytest.mark.parametrize(("encoding", "spelt"), [("latin-1", "é\\u5929"), ("ascii", "\\xe9\\u5929")])
def test_a_terminal_without_unicode_gets_what_it_lacks_spelt_out(configure, tmp_path, encoding, spelt):
    tiny.write_lines(tmp_path / "train.jsonl", [PAIR | {"chosen": "é天\n"}])
    terminal = io.TextIOWrapper(io.BytesIO(), encoding)
    print_inspection(inspector.inspect(configure()), Console(file=terminal))
    terminal.seek(0)
    assert f"[[{spelt}\\n</s>]]" in terminal.read()
