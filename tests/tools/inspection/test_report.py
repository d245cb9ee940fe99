"""`report.html`."""

import re
from types import SimpleNamespace

import pytest

import jaxrl
from jaxrl.training.callbacks import report
from tests import tiny
from tests.tools.inspection.reading import HOSTILE, SPELT, Page
from tests.training.runs import interrupted

pytestmark = pytest.mark.shares_programs


def read_report(tmp_path):
    return Page((tmp_path / "run" / "report.html").read_text())


@pytest.mark.slow
def test_it_is_written_at_each_save_at_a_stop_and_at_the_end(configure, tmp_path, monkeypatch):
    pages, publish = [], report.publish_text
    monkeypatch.setattr(report, "publish_text", lambda path, text: pages.append(Page(text)) or publish(path, text))
    config = configure("train.save_every=2", f"data.eval={tmp_path / 'train.jsonl'}")
    interrupted(config, after=3)
    result = jaxrl.train(config)
    assert [len(page.all("polyline")[0]["points"].split()) for page in pages] == [2, 3, 4, 5, 5]

    text = read_report(tmp_path).text
    assert f"eval {result.metrics['eval/loss']:.4g}" in text
    assert all(x in text for x in ("5 of 5", "10 of 10 records kept", "max_length48", "not the model's output"))
    assert any(pair["rejected"] + "</s>" in text for pair in tiny.text_pairs(10))


def test_its_curves_are_drawn_without_reading_the_metrics_again(configure, tmp_path):
    class Eraser(jaxrl.Callback):
        def on_log(self, run, metrics):
            (tmp_path / "run" / "metrics.jsonl").write_text("")

    jaxrl.train(configure(), callbacks=[Eraser()])
    assert len(read_report(tmp_path).all("polyline")[0]["points"].split()) == 5


@pytest.mark.slow
def test_a_report_that_cannot_be_written_costs_only_a_warning(configure, tmp_path, caplog):
    interrupted(configure(), after=1)
    (tmp_path / "run" / "report.html").unlink()
    (tmp_path / "run" / "report.html").mkdir()
    assert jaxrl.train(configure()).metrics["step"] == 5
    assert "Writing report.html failed" in caplog.text
    assert (tmp_path / "run" / "model" / "model.safetensors").exists()


def test_someone_else_s_report_is_not_overwritten(configure, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "report.html").write_text("mine")
    with pytest.raises(jaxrl.UserError, match=r"would overwrite its report\.html"):
        jaxrl.train(configure())


def test_generated_text_is_shown_and_stays_text(configure, tmp_path, monkeypatch):
    def page_with(name, step, lines):
        for stale in ("completions", "eval_completions", "answers"):
            (tmp_path / "run" / f"{stale}.jsonl").unlink(missing_ok=True)
        tiny.write_lines(tmp_path / "run" / name, lines)
        writers[0].on_save(SimpleNamespace(step=step, config=configure(), output_dir=tmp_path / "run"))
        return read_report(tmp_path)

    writers = []
    monkeypatch.setattr(report.ReportWriter, "after_steps", lambda self, run: writers.append(self))
    jaxrl.train(configure())
    line = {"source": HOSTILE, "prompt": [tiny.user(HOSTILE)], "completion": HOSTILE + "\ud800", "finished": False}
    page = page_with("completions.jsonl", 1, [line | {"step": 1, "reward": None}, line | {"step": 2, "reward": 0.25}])
    assert page.text.count(SPELT) == 6
    assert all(x in page.text for x in ("reward 0.25, unfinished", "no reward", r"\ud800"))
    page = page_with("eval_completions.jsonl", 2, [line | {"step": 2, "reward": 1, "eval_set": HOSTILE}])
    assert page.text.count(SPELT) == 4
    page = page_with("answers.jsonl", 2, [{"step": 0, "prompt": [{"role": HOSTILE}], "answer": HOSTILE}])
    assert page.text.count(SPELT) == 2
    keys = ["place", "source", "target", "prediction", "eval_set"]
    page = page_with("predictions.jsonl", 2, [dict.fromkeys(keys, HOSTILE)])
    assert page.text.count(SPELT) == 5
    assert "not the model's output" not in page.text

    best = {"metric": HOSTILE, "step": 1, "value": 0.5}
    writers[0].folder.written_manifest = {"forked_from": {"run": HOSTILE, "step": 1}, "best": best}
    assert page_with("predictions.jsonl", 2, []).text.count(SPELT) == 2


@pytest.mark.slow
def test_it_shows_named_sets_step_0_the_best_step_and_the_answers(configure, tmp_path):
    held_out = tiny.write_lines(tmp_path / "eval.jsonl", tiny.text_pairs(4, seed=1))
    sets = f"data.eval={{seen: {tmp_path / 'train.jsonl'}, unseen: {held_out}}}"
    best = "train.metric_for_best_model=eval/unseen/loss"
    settings = configure(sets, best, "train.eval_on_start=true", "train.eval_every=2").model_dump()
    settings["train"] |= {"sample_prompts": [HOSTILE], "sample_max_new_tokens": 4}
    jaxrl.train(settings)

    page = read_report(tmp_path)
    losses = {x["step"]: x["eval/unseen/loss"] for x in tiny.read_metrics(tmp_path / "run") if "eval/seen/loss" in x}
    step = min(losses, key=losses.get)
    assert f"best eval/unseen/loss{losses[step]:.4g} at step {step}" in page.text
    assert f"unseen {losses[5]:.4g}" in page.text
    steps = [[float(point.split(",")[0]) / 20 for point in x["points"].split()] for x in page.all("polyline")[:3]]
    assert steps == [[1, 2, 3, 4, 5], [0, 2, 4, 5], [0, 2, 4, 5]]
    assert [x["cx"] for x in page.all("circle") if x.get("class") == "best"] == [f"{20.0 * step}%"]
    assert re.findall(r"^step (\d)", page.text.partition(f"prompt{SPELT}")[2], re.MULTILINE) == ["0", "2", "4", "5"]


@pytest.mark.slow
def test_a_fork_names_its_source_and_its_curves_start_there(configure, tmp_path):
    jaxrl.train(configure("train.steps=3", f"output_dir={tmp_path / 'source'}"))
    jaxrl.train(configure(f"train.resume_from_checkpoint={tmp_path / 'source'}"))
    page = read_report(tmp_path)
    assert f"Forked from {tmp_path / 'source'} at step 3." in page.text
    assert [point.split(",")[0] for point in page.all("polyline")[0]["points"].split()] == ["50", "100"]
