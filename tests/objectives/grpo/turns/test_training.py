"""Whole runs in which a tiny model's own samples call tools."""

import itertools
import json

import jax
import pytest

import jaxrl
from jaxrl import UserError
from jaxrl.training.job import Job
from tests import tiny
from tests.objectives.grpo.turns.scripted import multiply, write_model
from tests.training.processes import finish, hosts
from tests.training.runs import assert_same_run, interrupted

# Under this, whatever the model writes is a call.
ANY_TEXT_CALLS = {
    "start_anchor": "assistant\n",
    "fields": {
        "tool_calls": {
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "say", "arguments": {"text": "{content}"}}},
        }
    },
}
CODE = '''
class Echo:
    def reset(self, n):
        self.heard = 0
        return "!" * n

    def say(self, text: str):
        """Hears.

        Args:
            text: Any.
        """
        self.heard += sum(map(ord, text))
        return "<b>" if self.heard % 3 else 1 / 0

    def get_reward(self):
        return self.heard % 5


def agrees(completions, environments, **columns):
    calls = [[call for turn in turns[:-1] for call in turn.get("tool_calls", ())] for turns in completions]
    said = [sum(sum(map(ord, call["function"]["arguments"]["text"])) for call in own) for own in calls]
    return [float(total <= environment.heard) for total, environment in zip(said, environments)]
'''
# None is a character that the chat template writes.
STOPS = list(range(110, 190, 2))


@pytest.fixture
def settings(tmp_path, config_path):
    folder = write_model(tmp_path / "m")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"response_template": ANY_TEXT_CALLS}))
    (tmp_path / "echo.py").write_text(CODE)
    rows = tiny.write_lines(tmp_path / "train.jsonl", [{"question": f"{n}?", "n": n} for n in range(4)])
    objective = {"name": "grpo", "num_generations": 4, "max_completion_length": 80, "max_tool_calling_iterations": 2}
    objective |= {"environment": f"{tmp_path}/echo.py:Echo", "rewards": f"{tmp_path}/echo.py:agrees"}
    return (
        *(f"model.name={folder}", f"objective={json.dumps(objective)}", f"data.eval={rows}", "data.max_length=144"),
        *("train.batch_size=2", "train.steps=4", "objective.num_iterations=2"),
    )


@pytest.mark.slow
def test_a_run_with_an_environment_trains_on_its_samples_and_resumes_to_the_same_end(configure, settings, tmp_path):
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    final = jaxrl.train(configure(*settings, f"output_dir={unbroken}")).metrics
    first = tiny.read_metrics(unbroken)[-4]
    assert 1 < first["tools/call_frequency"] <= 2
    assert 0 < first["tools/failure_frequency"] < 1
    assert first["rewards/agrees/mean"] == 1
    assert first["grad_norm"] > 0
    assert first["sampling/sampling_logp_difference/max"] < 1e-4
    # A result alone has more tokens.
    assert first["completions/mean_length"] < 25

    lines = [json.loads(line) for line in (unbroken / "completions.jsonl").read_text().splitlines()]
    assert any([turn["role"] for turn in x["turns"]] == ["assistant", "tool"] * 2 + ["assistant"] for x in lines)
    assert {line["prompt"][0]["content"] for line in lines} == {"0?", "1?!", "2?!!", "3?!!!"}
    report = (unbroken / "report.html").read_text()
    assert "&lt;b&gt;" in report
    assert "say({" in report

    interrupted(configure(*settings), after=3)
    jaxrl.train(configure(*settings))
    assert_same_run(run, unbroken)
    assert (run / "completions.jsonl").read_text() == (unbroken / "completions.jsonl").read_text()
    scores = jaxrl.evaluate(configure(*settings), run=run)
    for name in ("reward", "tools/call_frequency"):
        assert scores[name] == final[f"eval/{name}"]


@pytest.mark.slow
def test_completions_with_prompts_of_their_own_are_scored_after_those(configure, settings):
    faces = itertools.count()

    class Dice:
        def __init__(self):
            self.face = next(faces) % 7

        def reset(self):
            return "ab"[self.face % 2] * self.face

    def length(prompts, environments, completion_ids, **columns):
        assert [len(prompt[0]["content"]) - 2 for prompt in prompts] == [each.face for each in environments]
        return [len(ids) for ids in completion_ids]

    config = configure(*settings, "train.steps=1", "data.eval=null")
    metrics = jaxrl.train(config, reward_funcs=length, environment_factory=Dice).metrics
    assert next(faces) == 8
    assert metrics["grad_norm"] > 0
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.slow
@pytest.mark.long
def test_two_hosts_share_the_tools_and_learn_as_one_process_does(config_path, configure, settings, tmp_path):
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'alone'}"))
    with hosts(config_path, *settings, "mesh.fsdp=2", count=2) as processes:
        finish(processes, 0, 0)
    assert_same_run(tmp_path / "run", tmp_path / "alone", tolerance=1e-4)


def test_inspect_shows_the_schemas_and_a_turn(command, config_path, settings, tmp_path):
    shown = json.loads(command("inspect", config_path, *settings, "--json").out)
    assert "say(text): Hears." in "".join(x["text"] for x in shown["rows"][0]["entries"][0]["parts"][0]["tokens"])
    call = '<tool_call>{"name": "say", "arguments": {"key": "stand-in-value"}}</tool_call></s>'
    assert shown["tool_turns"] == [
        {"tools": ["say"], "call": call, "reply": "\n<turn>tool\nRESULT</s>\n<turn>assistant\n"}
    ]
    assert "<turn>tool↵RESULT" in command("inspect", config_path, *settings).out
    command("inspect", config_path, *settings, "--html", tmp_path / "page.html")
    assert "&lt;turn&gt;tool\nRESULT" in (tmp_path / "page.html").read_text()


def test_the_cached_tokens_and_the_facts_of_a_run_follow_its_tools(configure, settings):
    def product(a: int):
        """Other.

        Args:
            a: One.
        """

    jobs = [Job(configure(*settings, "data.max_length=200"), jax.devices(), tools=[x]) for x in (multiply, product)]
    prompts = [job.pretrained.tokenizer.decode(job.read("train")["train"].examples[0].prompt) for job in jobs]
    assert ["product(a): Other." in prompt for prompt in prompts] == [False, True]
    assert jobs[1].objective.resume_facts()["tools"][0].startswith("product (source ")


def test_tools_are_refused_where_they_would_be_ignored(configure, model_dir, settings):
    with pytest.raises(UserError, match="tools has no effect on dpo"):
        jaxrl.train(configure(), tools=[multiply])
    with pytest.raises(UserError, match="chat template leaves out the tools"):
        jaxrl.train(configure(*settings, f"model.name={model_dir}"))
