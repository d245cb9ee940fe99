"""The charts of a run's report."""

import math

import pytest

from jaxrl.pages.run_charts import run_charts
from jaxrl.runs.history import History


def results(lines, last_step, first_step=0, best=None):
    return run_charts(History(lines), first_step, last_step, best).results


def labels(charts):
    return {chart.name: [curve.series.label for curve in chart.curves] for chart in charts}


def test_a_curve_puts_each_value_at_its_tick_and_leaves_out_what_is_not_finite():
    lines = [{"step": n, "loss": x} for n, x in [(1, 4.0), (2, None), (3, math.inf), (4, 0.0)]]
    (chart,) = results([*lines, {"step": 2, "eval/loss": 3.0, "epoch": 1.0}], 4)
    assert chart.y_ticks == [(100, "0"), (75, "1"), (50, "2"), (25, "3"), (0, "4")]
    drawn = [(x.series.label, x.line, x.series.summary) for x in chart.curves]
    assert drawn == [("train", "25,0 100,100", "0"), ("eval", "50,25", "3")]


def test_a_run_that_has_diverged_does_not_show_an_older_value_as_its_newest():
    (chart,) = results([{"step": 1, "loss": 1.0, "kl": None}, {"step": 2, "loss": None}], 2)
    assert chart.curves[0].series.summary == "not finite"


@pytest.mark.parametrize("values", [[0.0], [1e-6] * 3, [-300.4, -300.9], [0.69314, 0.69315], [1e-30, 1e30], [-5, -5]])
def test_any_range_gets_distinct_ticks_that_hold_it(values):
    (chart,) = results(({"step": n, "x": x} for n, x in enumerate(values, 1)), len(values))
    ticks = [float(label.replace(",", "")) for _, label in chart.y_ticks]
    assert 2 <= len(set(ticks)) == len(ticks) <= 6
    assert ticks[0] <= min(values) <= max(values) <= ticks[-1]


def test_a_long_run_is_thinned_without_losing_a_spike():
    (chart,) = results(({"step": n, "loss": 100.0 * (n == 777)} for n in range(1, 20_001)), 20_000)
    (curve,) = chart.curves
    assert len(curve.line.split()) == 200
    assert min(float(point.split(",")[1]) for point in curve.band.split()) == 0


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["eval/loss", "eval/rewards/chosen"], {"loss": ["eval"], "rewards/chosen": ["eval"]}),
        (
            ["loss", "eval/a/loss", "eval/a/rewards/chosen", "eval/rewards/loss", "eval/rewards/rewards/chosen"],
            {"loss": ["train", "a", "rewards"], "rewards/chosen": ["a", "rewards"]},
        ),
        (["eval/greedy/reward", "reward"], {"reward": ["train", "greedy"]}),
        (["judge/loss", "eval/judge/loss"], {"judge/loss": ["train", "eval"]}),
        (["loss", "eval/train/loss"], {"loss": ["train", "eval/train"]}),
    ],
)
def test_each_evaluation_set_is_a_curve_of_the_metric_s_chart(keys, expected):
    assert labels(results([{"step": 1} | dict.fromkeys(keys, 1.0)], 1)) == expected


def test_an_evaluation_before_any_step_is_drawn():
    (chart,) = results([{"step": 0, "eval/loss": 2.0}], 0, best=("eval/loss", 0))
    assert chart.curves[0].dots == [chart.curves[0].best] == [(0, 50)]


def test_a_fork_s_axis_starts_at_its_step_and_the_chosen_metric_comes_first_with_a_ring():
    lines = [{"step": n, "eval/loss": x, "eval/bleu": x} for n, x in [(100_000, 4.0), (100_002, 0.0), (100_004, 1.0)]]
    bleu, loss = results(lines, 100_004, first_step=100_000, best=("eval/bleu", 100_002))
    assert loss.x_ticks == [(25 * n, f"100,00{n}") for n in range(5)]
    assert (bleu.name, bleu.curves[0].best, loss.curves[0].best) == ("bleu", (50, 100), None)


def test_a_step_s_time_is_split_into_shares_without_the_compilation():
    def line(step, sampling, reward, update):
        parts = {"sampling_time": sampling, "reward_time": reward, "update_time": update}
        return {"step": step, "step_time": sampling + reward + update} | parts

    charts = run_charts(History([line(1, 50, 0, 90), line(2, 6, 1, 1.5), line(3, 0, 0, 1.5)]), 0, 3)
    assert charts.results == []
    whole, parts = charts.about_the_run
    assert whole.name == "step_time"
    shares = [(curve.series.label, curve.series.summary) for curve in parts.curves]
    assert shares == [("sampling", "60%"), ("rewards", "10%"), ("update", "30%")]

    unjudged = History([{"step": 1, "step_time": 4, "sampling_time": 3, "update_time": 1}])
    assert [curve.series.label for curve in run_charts(unjudged, 0, 1).about_the_run[1].curves] == [
        "sampling",
        "update",
    ]
