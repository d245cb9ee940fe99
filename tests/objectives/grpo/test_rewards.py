import asyncio
import functools
import sys
from fractions import Fraction

import numpy as np
import pytest

from jaxrl import UserError
from jaxrl.data.records.record import Record
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.rewards.answers import final_number
from jaxrl.objectives.grpo.rewards.scoring import Rewards
from jaxrl.objectives.rollout import pass_at
from jaxrl.training.config import resume_settings
from tests.tiny import assistant

PLACES = ["f line 1"] * 2 + ["f line 7"] * 2
COLUMNS = {
    "prompts": ["p"] * 4,
    "completions": ["It is 1,200.", " 1200 ", [assistant("-3")], "x"],
    "completion_ids": [[1], [1, 2], [1, 2, 3], [1, 2, 3, 4]],
    "answer": [1200, 1200.0, "-3", None],
}


def rewards(*functions, **settings):
    return Rewards(GRPOConfig(name="grpo", max_completion_length=4, **settings), functions)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 boxes of 6 = <<3*6=18>>18.\n#### 1,234,567", 1234567),
        ("#### -10\nCheck: 5 + 5", -10),
        ("She pays $1,200.50.", Fraction("1200.5")),
        ("a loss of -$5", -5),
        ("10-3", 3),
        ("x = \u22127", -7),
        ("1,2,3", 3),
        ("18.00", 18),
        ("only .5", Fraction(1, 2)),
        ("3/4 of it", Fraction(3, 4)),
        (r"\boxed{42}", 42),
        ("no idea", None),
        ("1/0", None),
        pytest.param("9" * 5000, None, id="endless"),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


def test_a_numbered_name_does_not_replace_a_reward_that_has_it():
    def score_3(completions):
        return [3] * len(completions)

    def score(completions):
        return [1] * len(completions)

    chosen = rewards(score_3, score, score)
    assert chosen.names == ["score_3", "score", "score_3_3"]
    assert chosen(COLUMNS, PLACES, None)[0] == [[3] * 4, [1] * 4, [1] * 4]


def test_built_in_rewards():
    chosen = [
        "final_number",
        "exact_match",
        {"name": "regex", "pattern": r"^\s*\d"},
        {"name": "length", "target_length": 2},
    ]
    assert rewards(rewards=chosen)(COLUMNS, PLACES, None)[0] == [
        [1, 1, 1, None],
        [0, 1, 1, None],
        [0, 1, 0, 0],
        [0.75, 1, 0.75, 0.5],
    ]


def test_the_soft_overlong_punishment_is_dapos_equation_13():
    punishment = rewards(rewards={"name": "soft_overlong_punishment", "soft_punish_cache": 2})
    assert punishment(COLUMNS, PLACES, None)[0] == [[0, 0, -0.5, -1]]


WITH_OPTIONS = """
def scaled(completion_ids, factor, **kwargs): return [factor * len(ids) for ids in completion_ids]
def make(factor=5): return lambda completion_ids: scaled(completion_ids, factor)
def makes_nothing(factor): return 1 / factor
class Scaled:
    def __init__(self, factor, **kwargs): self.factor = factor
    def __call__(self, completion_ids): return scaled(completion_ids, self.factor)
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (tmp_path / "our_rewards").mkdir()
    (tmp_path / "our_rewards" / "lengths.py").write_text(WITH_OPTIONS)
    (tmp_path / "our_rewards" / "broken.py").write_text("import not_installed")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("our_rewards", "our_rewards.lengths"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["scaled", "make", "Scaled"])
def test_a_reward_in_a_module_takes_options_or_is_made_from_them(installed, name):
    chosen = rewards(rewards={"name": f"our_rewards.lengths:{name}", "options": {"factor": 2}})
    chosen.check_columns(["answer"])
    assert (list(chosen.functions), chosen(COLUMNS, PLACES, None)[0]) == ([name], [[2, 4, 6, 8]])


@pytest.mark.parametrize(
    ("name", "options", "columns", "message"),
    [
        ("lengths:scaled", {"factr": 2}, [], "no parameter 'factr'. Did you mean 'factor'"),
        ("lengths:scaled", None, [], "scaled needs factor, which is neither a column"),
        ("lengths:scaled", {"factor": 2}, ["factor"], "the data has that column"),
        ("lengths:makes_nothing", {"factor": 2}, [], "returned 0.5 for its options"),
        ("lengths:makes_nothing", {"factor": 0}, [], "raised ZeroDivisionError.*Check its options"),
        ("absent:f", None, [], "there is no module our_rewards.absent"),
        ("broken:f", None, [], "loading our_rewards.broken raised ModuleNotFoundError.*not_installed"),
    ],
)
def test_a_reward_that_cannot_be_called_is_refused_before_any_completion(installed, name, options, columns, message):
    with pytest.raises(UserError, match=message):
        rewards(rewards={"name": f"our_rewards.{name}", "options": options}).check_columns(columns)


def test_a_resume_compares_the_options(configure):
    def settings(factor):
        objective = f"objective={{name: grpo, max_completion_length: 4, rewards: [{{name: 'a:b', options: {factor}}}]}}"
        return resume_settings(configure(objective))

    assert settings({"factor": 1}) == settings({"factor": 1}) != settings({"factor": 2})


def test_asynchronous_rewards_overlap_even_inside_a_running_event_loop():
    met = asyncio.Barrier(2)

    async def waits(value, completions, **kwargs):
        await asyncio.wait_for(met.wait(), 30)
        return np.full(len(completions), value)

    both = rewards(functools.partial(waits, 1), functools.partial(waits, 2))

    async def notebook():
        return both(COLUMNS, PLACES, None)[0]

    assert asyncio.run(notebook()) == [[1] * 4, [2] * 4]
    assert list(both.functions) == ["waits", "waits_2"]


def test_a_reward_cannot_edit_the_data():
    def edits(completion_ids, **kwargs):
        return [ids.pop() for ids in completion_ids]

    assert rewards(edits, edits)(COLUMNS, PLACES, None)[0] == [[1, 2, 3, 4]] * 2


def test_a_reward_file_may_import_its_neighbour(tmp_path):
    (tmp_path / "reward_neighbour.py").write_text("VALUE = 3")
    (file := tmp_path / "r.py").write_text("from reward_neighbour import VALUE\ndef f(prompts): return [VALUE] * 4")
    assert rewards(rewards=f"{file}:f")(COLUMNS, PLACES, None)[0] == [[3] * 4]
    with pytest.raises(UserError, match=r"has no function ff\. Did you mean 'f'"):
        rewards(rewards=f"{file}:ff")
    file.write_text("def f(:")
    with pytest.raises(UserError, match="raised SyntaxError"):
        rewards(rewards=f"{file}:f")
    with pytest.raises(UserError, match="there is no file"):
        rewards(rewards=f"{tmp_path}/other.py:f")


async def fails_late(answer, **kwargs):
    return [abs(x) for x in answer]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda answer, **_: [x + 1 for x in answer],
            r"<lambda> raised TypeError.*test_rewards.py line \d+\) on f line 7",
        ),
        (fails_late, "fails_late raised TypeError.* on f line 7"),
        (lambda **_: [1, 2, 3], "returned 3 values for the 4 completions of the batch that starts with f line 1"),
        (lambda **_: 1.0, "returned 1.0 for the 4 completions"),
        (lambda **_: [0, 0, np.nan, 0], "returned nan on f line 7"),
        (lambda **_: [-np.inf, 0, 0, 0], "returned -inf on f line 1"),
        (lambda **_: [0, 0, 0, "1"], "returned '1' on f line 7"),
    ],
)
def test_a_bad_reward_is_named_with_its_row(function, message):
    with pytest.raises(UserError, match=message):
        rewards(function)(COLUMNS, PLACES, None)[0]


@pytest.mark.parametrize(
    ("fields", "message"), [({}, "final_number needs it"), ({"answer": "none"}, "finds no number")]
)
def test_a_record_that_a_built_in_cannot_score_is_refused_before_training(fields, message):
    with pytest.raises(UserError, match=f"line 3, field 'answer': .*{message}"):
        rewards(rewards="final_number").check(Record(fields, 3, "line 3"))


def test_pass_at_k_on_a_worked_example():
    assert [pass_at(k, passed=1, sampled=4) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert pass_at(2, passed=2, sampled=4) == pytest.approx(5 / 6)
