"""Tools and environments on the host, with a script in place of the model."""

import asyncio
import json
import sqlite3
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from jaxrl import UserError
from jaxrl.data.config import DataConfig
from jaxrl.data.records.record import Record
from jaxrl.data.text.encoding import Encoder
from jaxrl.errors import TransientError
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.turns.episodes import Episodes
from jaxrl.objectives.grpo.turns.toolbox import open_toolbox
from jaxrl.objectives.setup import Setup
from tests import tiny
from tests.data.chats import tokenizer_with
from tests.objectives.grpo.turns.scripted import HERMES, call, multiply, play

TOKENIZER = tokenizer_with(HERMES)
ROW = {"prompt": [tiny.user("Go.")]}


class Run:
    """Draws from scripts, each a list of turns, which make one group for the record `row`."""

    def __init__(self, tools=None, environment=None, data=None, **keys):
        self.config = GRPOConfig(**{"name": "grpo", "max_completion_length": 400} | keys)
        data, pretrained = DataConfig(**data or {}), SimpleNamespace(tokenizer=TOKENIZER, stop_ids=(tiny.EOS,))
        self.toolbox = open_toolbox(
            self.config, Setup(None, pretrained, data, 1, tools=tools, environment_factory=environment)
        )
        self.encoder, self.warnings = Encoder(TOKENIZER, data), []

    def start(self, group, row=ROW):
        self.toolbox.complete(record := Record(row, 1, "line 1"))
        example = self.encoder.finish(self.toolbox.encode(self.encoder, record))
        return Episodes(self.config, self.toolbox, self.encoder, [example], group, [0], self.warnings.append)

    def draw(self, *scripts, row=ROW):
        episodes = self.start(len(scripts), row)
        ids = [[TOKENIZER(f"{turn}</s>", add_special_tokens=False).input_ids for turn in each] for each in scripts]
        drawn = play(episodes, [ids], self.config.max_completion_length)
        outcomes = []
        for member, length in enumerate(drawn.lengths[0]):
            episode, tokens = episodes.group(0)[member], drawn.tokens[0, member, :length].tolist()
            messages = episode.messages(tokens)
            outcomes.append(
                SimpleNamespace(
                    prompt=TOKENIZER.decode(episodes.prompts[0][member].prompt),
                    text=TOKENIZER.decode(tokens),
                    messages=messages,
                    results=[message["content"] for message in messages if message["role"] == "tool"],
                    counts=episode.counts,
                    environment=episode.environment and episode.environment.instance,
                )
            )
        episodes.close()
        return outcomes


def tool(function):
    function.__doc__ = "A tool."
    return function


def test_the_model_reads_the_schema_and_the_results_and_goes_on():
    first, second = call("multiply", a=3, b=4), call("multiply", a=12, b=2)
    (outcome,) = Run([multiply]).draw([f"Well.{first}", second, "24"])
    assert outcome.prompt.startswith("<turn>system\nTools:\nmultiply(a, b): Multiplies.</s>")
    between = "</s>\n<turn>tool\n{}</s>\n<turn>assistant\n".format
    assert outcome.text == f"Well.{first}{between(12)}{second}{between(24)}24</s>"
    assert [message["role"] for message in outcome.messages] == ["assistant", "tool"] * 2 + ["assistant"]
    assert outcome.messages[1] == {"role": "tool", "name": "multiply", "content": "12"}
    assert outcome.counts == (2, 0, 0)


@pytest.mark.parametrize("limit", [0, 1])
def test_the_call_after_the_last_iteration_is_not_run(limit):
    (outcome,) = Run([multiply], max_tool_calling_iterations=limit).draw([call("multiply", a=3, b=4)] * 3)
    assert outcome.results == ["12"] * limit
    assert outcome.messages[-1]["tool_calls"]
    assert outcome.counts.calls == limit


@pytest.mark.parametrize(("room", "results"), [(0, []), (1, ["12"])])
def test_a_result_that_leaves_no_room_ends_the_completion(room, results):
    turn = call("multiply", a=3, b=4)
    taken = len(TOKENIZER(f"{turn}</s>\n<turn>tool\n12</s>\n<turn>assistant\n", add_special_tokens=False).input_ids)
    (outcome,) = Run([multiply], max_completion_length=taken + room).draw([turn, "12"])
    assert outcome.results == results
    assert outcome.messages[-1]["content"] == "1" * room
    assert outcome.counts == (1, 0, 1 - room)


def test_whatever_a_tool_does_the_model_reads_an_error():
    release = threading.Event()

    class Unspeakable:
        def __str__(self):
            raise RuntimeError("no words")

    async def async_exits():
        sys.exit(4)

    async def async_hangs():
        await asyncio.sleep(60)

    def interrupts():
        raise KeyboardInterrupt

    functions = {
        "divides": (lambda: 1 / 0, "division by zero"),
        "exits": (lambda: sys.exit(3), "SystemExit(3)"),
        "hangs": (lambda: release.wait(), "no result within 1 s"),
        "unspeakable": (lambda: Unspeakable(), "no words"),
        "interrupts": (interrupts, "KeyboardInterrupt()"),
        "async_exits": (async_exits, "SystemExit(4)"),
        "async_hangs": (async_hangs, "no result within 1 s"),
    }
    for name, (function, _) in functions.items():
        tool(function).__name__ = name
    run = Run([multiply, *(function for function, _ in functions.values())], tool_timeout=1)
    errors = {name: error for name, (_, error) in functions.items()} | {"absent": "Tool absent not found."}
    errors["multiply"] = "multiply() missing 2 required positional arguments: 'a' and 'b'"
    outcomes = run.draw(*([call(name), "Oh."] for name in errors))
    release.set()
    assert [outcome.results for outcome in outcomes] == [[str({"error": error})] for error in errors.values()]
    assert {(outcome.counts, outcome.messages[-1]["content"]) for outcome in outcomes} == {((1, 1, 0), "Oh.")}
    assert sum("The tool divides raised ZeroDivisionError" in warning for warning in run.warnings) == 1


@pytest.mark.parametrize(
    ("size", "keys", "kept"), [(10**7, {}, 200), (250, {}, 250), (9, {"max_tool_result_length": 8}, 8)]
)
def test_a_flood_is_cut(size, keys, kept):
    @tool
    def flood():
        return "\ud800" + "x" * (size - 1)

    (outcome,) = Run([flood], **keys).draw([call("flood"), "Oh."])
    assert outcome.results == ["?" + "x" * (kept - 1) + (" [cut]" if kept < size else "")]
    assert outcome.counts == (1, 0, kept < size)


def test_calls_overlap_and_their_results_keep_their_order():
    members, both = threading.Barrier(2), asyncio.Barrier(4)

    @tool
    def plain():
        members.wait(20)
        return "plain"

    @tool
    async def awaited():
        await both.wait()
        return [{"type": "text", "text": "awaited"}]

    script = [call("awaited") + call("plain") + call("awaited"), "Done."]
    for outcome in Run([plain, awaited], tool_timeout=20).draw(script, script):
        assert outcome.results == ["awaited", "plain", "awaited"]


@pytest.mark.slow
def test_a_tool_that_hangs_does_not_hold_up_the_exit():
    program = """
import asyncio, time
from tests.objectives.grpo.turns.test_episodes import Run, call, tool
def plain(): time.sleep(600)
async def awaited(): await asyncio.to_thread(time.sleep, 600)
(outcome,) = Run([tool(plain), tool(awaited)], tool_timeout=0.2).draw([call("awaited") + call("plain"), "Oh."])
assert outcome.counts == (2, 2, 0)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)


class Ledger:
    """SQLite refuses a connection on any thread but the one that made it."""

    def __init__(self):
        self._connection = sqlite3.connect(":memory:")

    def reset(self, start=0):
        self._connection.executescript(f"DROP TABLE IF EXISTS t; CREATE TABLE t AS SELECT {start} AS x")
        return f" You have {start}."

    def add(self, x: int):
        """Adds.

        Args:
            x: How much.
        """
        self._connection.execute("INSERT INTO t VALUES (?)", [x])
        return self.get_reward()

    def get_reward(self):
        return self._connection.execute("SELECT sum(x) FROM t").fetchone()[0]


@pytest.mark.parametrize("factory", [Ledger, lambda: Ledger()])
def test_each_completion_has_an_environment_of_its_own_which_is_used_again(factory):
    run = Run([multiply], factory)
    scripts = [call("add", x=1), call("add", x=2), "Done."], [call("add", x=10), call("get_reward"), "Done."]
    first = run.draw(*scripts, row=ROW | {"start": 5, "unused": 0})
    assert first[0].prompt.endswith("\nadd(x): Adds.</s>\n<turn>user\nGo. You have 5.</s>\n<turn>assistant\n")
    assert [outcome.results for outcome in first] == [["6", "8"], ["15", "{'error': 'Tool get_reward not found.'}"]]
    ((name, reward),) = run.toolbox.rewards
    assert (name, reward([outcome.environment for outcome in first])) == ("Ledger", [8, 15])

    second = run.draw(*scripts, row={"start": 0})
    assert second[0].prompt.endswith("<turn>user\n You have 0.</s>\n<turn>assistant\n")
    assert second[0].results == ["1", "3"]
    assert {outcome.environment for outcome in first} == {outcome.environment for outcome in second}


def test_an_environment_that_hung_still_answers_and_is_not_used_again():
    release = threading.Event()

    class Slow(Ledger):
        @tool
        def hang(self):
            release.wait()

        @tool
        def ping(self):
            return "pong"

    run = Run(environment=Slow, tool_timeout=1)
    (first,) = run.draw([call("hang") + call("ping"), "Oh."])
    release.set()
    assert first.results[1] == "pong"
    assert run.draw(["No."])[0].environment is not first.environment


def test_a_record_chooses_among_several_environments():
    class Quiet:
        async def reset(self, **row):
            return json.dumps(sorted(row))

        async def get_reward(self):
            return 7

    run = Run(environment={"ledger": Ledger, "quiet": Quiet})
    (outcome,) = run.draw([call("add", x=1), "Done."], row=ROW | {"environment": "ledger"})
    quiet = run.start(1, ROW | {"environment": "quiet"})
    assert TOKENIZER.decode(quiet.prompts[0][0].prompt) == '<turn>user\nGo.["prompt"]</s>\n<turn>assistant\n'
    environments, rewards = [outcome.environment, quiet.group(0)[0].environment.instance], dict(run.toolbox.rewards)
    assert (rewards["Ledger"](environments), asyncio.run(rewards["Quiet"](environments))) == ([1, None], [None, 7])
    with pytest.raises(UserError, match=r"line 1, field 'environment'.*Did you mean 'ledger'"):
        run.start(1, ROW | {"environment": "leger"})


def resetting_with(reset):
    return type("Game", (), {"reset": lambda self: reset()})


def test_an_observation_is_held_to_the_prompts_limit():
    run = Run(environment=resetting_with(lambda: "x" * 100), data={"max_prompt_length": 40})
    assert len(run.start(1).prompts[0][0].prompt) == 40
    assert "Raise data.max_prompt_length" in run.warnings[0]
    run = Run(environment=resetting_with(lambda: "x" * 100), data={"max_prompt_length": 40, "if_too_long": "refuse"})
    with pytest.raises(UserError, match=r"line 1: it has 12\d tokens"):
        run.start(1)


def unreachable():
    raise ConnectionError


@pytest.mark.parametrize(
    ("reset", "error", "message"),
    [
        (lambda: {}["x"], UserError, r"reset raised KeyError.*test_episodes.py line \d+\) on line 1. Mend it"),
        (unreachable, TransientError, "ConnectionError.*Check what it depends on"),
        (lambda: 3, UserError, "returned 3 on line 1. Return text, images or None"),
    ],
)
def test_a_reset_that_fails_names_the_record(reset, error, message):
    with pytest.raises(error, match=message):
        Run(environment=resetting_with(reset)).start(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tools": [lambda x: x]}, "has no schema.*docstring"),
        ({"tools": [print]}, "not a Python function"),
        ({"tools": [multiply, multiply]}, "Two tools are named multiply"),
        ({"environment": dict}, "dict has no reset"),
        ({"environment": resetting_with(None)()}, "Give the class"),
        ({"tool_timeout": 5}, "tool_timeout has no effect without tools"),
        ({"tools": [multiply], "data": {"chat_template_kwargs": {"tools": []}}}, "take their place"),
    ],
)
def test_bad_tools_are_refused_when_they_are_loaded(arguments, message):
    with pytest.raises(UserError, match=message):
        Run(**arguments)


def test_a_prompt_of_plain_text_is_refused():
    with pytest.raises(UserError, match=r"line 1, field 'prompt'.*need a conversation"):
        Run([multiply]).start(1, {"prompt": "Go."})
