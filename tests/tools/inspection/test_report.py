"""`report.html`."""

import json
import math
from types import SimpleNamespace

import pytest
from etils import epath

import jaxrl
from jaxrl.pages import samples
from jaxrl.pages.curves import charts
from jaxrl.runs.history import History
from jaxrl.training.callbacks import report
from tests import tiny
from tests.tools.inspection.reading import HOSTILE, SPELT, Page
from tests.training.runs import interrupted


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
        (tmp_path / "run" / "completions.jsonl").unlink(missing_ok=True)
        tiny.write_lines(tmp_path / "run" / name, lines)
        writers[0].on_save(SimpleNamespace(step=step, config=configure(), output_dir=tmp_path / "run"))
        return read_report(tmp_path)

    writers = []
    monkeypatch.setattr(report.Report, "after_steps", lambda self, run: writers.append(self))
    jaxrl.train(configure())
    line = {"source": HOSTILE, "prompt": [tiny.user(HOSTILE)], "completion": HOSTILE + "\ud800", "finished": False}
    page = page_with("completions.jsonl", 1, [line | {"step": 1, "reward": None}, line | {"step": 2, "reward": 0.25}])
    assert page.text.count(SPELT) == 6
    assert all(x in page.text for x in ("reward 0.25, unfinished", "no reward", r"\ud800"))
    page = page_with("predictions.jsonl", 2, [dict.fromkeys(["place", "source", "target", "prediction"], HOSTILE)])
    assert page.text.count(SPELT) == 4
    assert "not the model's output" not in page.text


def test_only_the_ends_of_a_long_file_of_completions_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_BYTES_AT_EACH_END", 500)
    line = {"source": "a", "prompt": "p", "reward": 1, "finished": True}
    lines = [json.dumps(line | {"step": step, "completion": f"c{step}"}) for step in range(1, 100)]
    (path := tmp_path / "completions.jsonl").write_text("\n".join([*lines, '{"step": 100, "sou']))
    assert [sample.texts[1][1] for sample in samples.completions(epath.Path(path))] == ["c99", "c1"]


def test_a_curve_puts_each_value_at_its_tick_and_leaves_out_what_is_not_finite():
    lines = [{"step": n, "loss": x} for n, x in [(1, 4.0), (2, None), (3, math.inf), (4, 0.0)]]
    (chart,) = charts(History([*lines, {"step": 2, "eval/loss": 3.0, "epoch": 1.0}]), steps=4)
    assert chart.y_ticks == [(100, "0"), (75, "1"), (50, "2"), (25, "3"), (0, "4")]
    assert [(x.split, x.line, x.last) for x in chart.curves] == [("train", "25,0 100,100", "0"), ("eval", "50,25", "3")]


@pytest.mark.parametrize("values", [[0.0], [1e-6] * 3, [-300.4, -300.9], [0.69314, 0.69315], [1e-30, 1e30], [-5, -5]])
def test_any_range_gets_distinct_ticks_that_hold_it(values):
    (chart,) = charts(History({"step": n, "x": x} for n, x in enumerate(values, 1)), len(values))
    labels = [float(label.replace(",", "")) for _, label in chart.y_ticks]
    assert 2 <= len(set(labels)) == len(labels) <= 6
    assert labels[0] <= min(values) <= max(values) <= labels[-1]


def test_a_long_run_is_thinned_without_losing_a_spike():
    (chart,) = charts(History({"step": n, "loss": 100.0 * (n == 777)} for n in range(1, 20_001)), 20_000)
    (curve,) = chart.curves
    assert len(curve.line.split()) == 200
    assert min(float(point.split(",")[1]) for point in curve.band.split()) == 0
