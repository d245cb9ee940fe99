"""The built-in rewards that compare a completion with its record's answer."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from jaxrl import UserError
from jaxrl.data.records.record import Dropped, Record
from jaxrl.interrupts import within
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.rewards import math_verifier
from jaxrl.objectives.grpo.rewards.answers import final_number
from jaxrl.objectives.grpo.rewards.scoring import Rewards
from tests import tiny
from tests.data.reading import Reader


def reward(name):
    return Rewards(GRPOConfig(name="grpo", rewards=name, reward_retries=0), None)


def score(rewards, pairs):
    answers, completions = map(list, zip(*pairs, strict=True))
    return rewards({"completions": completions, "answer": answers}, ["line 1"] * len(pairs), None)[0][0]


def grpo(rewards):
    return {"name": "grpo", "rewards": rewards, "max_completion_length": 4}


@pytest.fixture
def read(model_dir):
    return Reader(model_dir)


@pytest.fixture(scope="module")
def math():
    pytest.importorskip("math_verify")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(math_verifier, "CPU_SECONDS", 1.5)
        patch.setattr(math_verifier, "_MOST_WORKERS", 2)
        yield reward("math")


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (r"\frac{3}{2}", Fraction(3, 2)),
        (r"So $x = -\dfrac{1}{2}$.", Fraction(-1, 2)),
        (r"\boxed{\frac{-1}{4}}", Fraction(-1, 4)),
        (r"\frac12", Fraction(1, 2)),
        ("70{,}000", 70000),
        (r"\boxed{\$70,\!000} after 3 years", 70000),
        (r"It is \(12 \text{ cm}^2\).", 12),
        (r"\boxed{90^\circ}", 90),
        ("about 2.5e3", 2500),
        ("The total is **18**.", 18),
        ("#### Step 1", None),
        ("#### Step 1: add\n2 + 3 = 5\n#### Step 2\nDouble it: 10", 10),
        ("#### 1. Add them\nThat gives 5.", 5),
        ("#### The cost of 3 apples\nEach is 2, so 6", 6),
        ("#### Final answer\n3 + 4 = 7", 7),
        ("#### She has 42 apples", 42),
        ("#### 18 dollars\nQuestion: 5", 18),
        ("<think>#### 3</think><answer>4</answer> 5", 4),
        (r"2\sqrt{3}", None),
        (r"We get \frac{\pi}{2}", None),
        (r"We get \frac{2}{\pi}", None),
        (r"We get 2\frac{1}{2}", None),
        (r"the area is 4\pi", None),
        (r"\boxed{x + 1}", None),
        ("that is 2^{10}", None),
        ("at 3:45", None),
        ("It costs $2.5 million.", 2_500_000),
        (r"\boxed{3 \text{ Thousand}}", 3000),
        ("It is 3 or 4.", None),
        (r"\boxed{x = 2, y = 3}", None),
        ("<think>\\boxed{3}, or is it?</think>So it is 4.", 4),
    ],
)
def test_a_final_number_is_right_or_none(text, number):
    assert final_number(text) == number


@pytest.mark.parametrize("answer", [r"2\sqrt{3}", "x+1", "(1, 2)", "2x", "1,5", "2 1/2", r"So \boxed{3i}", np.inf])
def test_final_number_refuses_an_answer_that_is_no_plain_number(answer):
    with pytest.raises(UserError, match=r"line 3, field 'answer': .* Use the reward math"):
        reward("final_number").check(Record({"answer": answer}, 3, "line 3"))


def test_final_number_tells_fractions_apart():
    half = r"\frac{1}{2}"
    pairs = [(half, r"\frac{3}{2}"), (half, "0.5"), (half, "2"), ("0", "70{,}000"), ("3", r"2\sqrt{3}")]
    assert score(reward("final_number"), pairs) == [0, 1, 0, 0, 0]


def test_a_float_matches_however_it_is_spelt_and_text_only_as_it_is():
    pairs = [(3.50, "3.50"), (2.0, "2.0"), (2.0, "2"), (np.float32(0.1), "0.1"), (3.5, "3.51"), ("3.0", "3"), (7, "07")]
    assert score(reward("exact_match"), pairs) == [1, 1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("name", ["exact_match", "final_number"])
def test_a_record_with_an_empty_answer_is_dropped_and_reported(read, tmp_path, name):
    (path := tmp_path / "a.csv").write_text("question,answer\na,3.0\nb, \nc,\n")
    assert read(path, grpo(name)).report.findings == {"dropped, because answer is empty": [3, 4]}
    rows = tuple({"prompt": "p", "answer": answer} for answer in (0, np.nan, np.float32("nan")))
    assert read(rows, grpo(name)).report.findings == {"dropped, because answer is empty": [1, 2]}


def test_a_nested_answer_can_be_named_as_a_column_or_by_the_reward(read, tmp_path):
    rows = [{"prompt": [tiny.user("q")], "reward_model": {"style": "rule", "ground_truth": "72"}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "verl.parquet")
    nested = "reward_model.ground_truth"
    for name, columns in [({"name": "final_number", "column": nested}, {}), ("final_number", {"answer": nested})]:
        fields = read(path, grpo(name), columns=columns).examples[0].record.fields
        given = {key: [value] * 2 for key, value in fields.items()} | {"completions": ["72", "7"]}
        assert read.job.objective.rewards(given, ["row 0"] * 2, None)[0] == [[1, 0]]
    with pytest.raises(UserError, match=f"Did you mean '{nested}'"):
        read(path, grpo({"name": "final_number", "column": "reward_model.truth"}))


@pytest.mark.slow
def test_math_compares_formulas(math):
    half, root = r"\frac{1}{2}", r"2\sqrt{3}"
    right = [
        (half, r"So \boxed{0.5}."),
        (half, "<answer>1/2</answer>"),
        (root, r"It is $\sqrt{12}$."),
        (root, r"The answer is 2\sqrt{3}."),
        (r"Thus $\boxed{(x+1)^2}$.", r"\boxed{1} no, \boxed{x^2 + 2x + 1}"),
        ("48 + 24 = 72 clips.\n#### 70,000", "She has 70{,}000 dollars, so\n#### 70{,}000 dollars"),
        (3.5, "She pays $3.50 in all."),
        (r"\{1, 2\}", r"\boxed{\{2, 1\}}"),
        (r"\text{Evelyn}", r"\boxed{\text{Evelyn}}"),
        (r"5 \text{ cm}", "#### 5"),
        ("2ab", r"\boxed{2 b a}"),
        ("5", r"\boxed{5cm}"),
        ("2.5", "It is $2.5 m$ long."),
    ]
    wrong = [(half, r"\frac{3}{2}"), (root, "2"), (root, "3"), ("2", rf"So we get {root}."), ("1", "#### Step 1")]
    wrong += [
        ("1", ""),
        ("1", "\ud800\n\0"),
        ("(1, 2)", r"\boxed{[1, 2]}"),
        ("2ab", "2"),
        ("3", r"\boxed{3t}"),
        ("2a + c", "2"),
        (r"\pi r^2 h", r"\pi r^2"),
    ]
    assert score(math, [*right, *wrong, (None, "1")]) == [1] * len(right) + [0] * len(wrong) + [None]
    math.check(Record({"answer": root}, 1, "line 1"))
    with pytest.raises(Dropped, match="finds no answer"):
        math.check(Record({"answer": "The proof is left to the reader."}, 1, "line 1"))


def test_math_survives_an_endless_power_on_any_thread_and_leaves_the_run_alone(math, monkeypatch):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("the run was forked"))
    handlers = [signal.getsignal(number) for number in signal.Signals]
    columns = {"completions": [r"\boxed{9^{9^{9^9}}}", "9^9^9^9", "2", r"\boxed{4/2}"], "answer": ["2"] * 4}
    with ThreadPoolExecutor(1) as pool:
        rewards, notes = pool.submit(math, columns, ["line 1"] * 4, None).result()
    assert rewards == [[0, 0, 1, 1]]
    assert dict(notes.metrics)["rewards/math/timed_out"] >= 0.25
    assert [signal.getsignal(number) for number in signal.Signals] == handlers


def test_math_gives_no_stale_verdict_after_an_interruption(math):
    with pytest.raises(TimeoutError):
        within(0.2, lambda: math.functions["math"]([r"\boxed{9^{9^{9^9}}}"], answer=["2"], log_metric=print))
    assert score(math, [("2", "$1+1$")]) == [1]


def test_math_gives_each_of_many_threads_its_own_verdicts(math):
    with ThreadPoolExecutor(8) as pool:
        verdicts = pool.map(lambda n: score(math, [(str(n), f"${m}+0$") for m in range(8)]), range(8))
    assert list(verdicts) == [[n == m for m in range(8)] for n in range(8)]


def test_without_math_verify_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match="math extra"):
        reward("math")


def test_tokens_that_were_cached_under_other_rewards_do_not_skip_the_check_of_the_answers(read, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "p", "answer": "none"}))
    read(path, grpo("exact_match"))
    with pytest.raises(UserError, match="finds no number"):
        read(path, grpo("final_number"))
