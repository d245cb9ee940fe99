"""Tools and environments beside TRL's `GRPOTrainer`, with the same scripted turns in place of both samplers."""

import json
import re
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

import jaxrl
from jaxrl.data.records.record import Record
from jaxrl.data.text.templates import Templates
from jaxrl.hub.tokenizer import turn_end_ids
from jaxrl.objectives.grpo.turns.chat import ToolChat
from jaxrl.objectives.sampling.sampler import GroupSampler
from tests import tiny
from tests.objectives.grpo.turns.scripted import call, multiply, play
from tests.parity.peer import trl_trainer

pytestmark = pytest.mark.parity
trl = pytest.importorskip("trl")

MARKERS = re.compile(r"<\|\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|tool_response)>")


def tokenizer_for(name, folder):
    """The tiny tokenizer, with one of the chat templates in TRL's package and the tokens that it writes."""
    template = (Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text()
    tokenizer = AutoTokenizer.from_pretrained(tiny.write_tokenizer(folder, template=template, pad="<pad>"))
    markers = sorted(set(MARKERS.findall(template)))
    tokenizer.add_tokens([AddedToken(x, special=x.startswith(("<|", "[")), normalized=False) for x in markers])
    (stop,) = turn_end_ids(tokenizer)
    tokenizer.eos_token = tokenizer.decode([stop])
    return tokenizer


@pytest.mark.parametrize(
    "name",
    ["qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_coder", "llama3_1", "llama3_2", "mistral_medium_3_5"],
)
def test_calls_and_results_are_those_of_trl(name, tmp_path):
    utils, tokenizer, schemas = trl.chat_template_utils, tokenizer_for(name, tmp_path), [get_json_schema(multiply)]
    template = Templates(tokenizer, {}, datetime.now()).of(Record({"tools": schemas}, 1, "line 1"))
    chat = ToolChat(tokenizer, template, [tokenizer.eos_token_id])
    keeps_prefix = utils.is_chat_template_prefix_preserving(tokenizer)
    trainer = SimpleNamespace(
        processing_class=tokenizer,
        _tokenizer=tokenizer,
        _is_vlm=False,
        chat_template=None if keeps_prefix else utils.get_training_chat_template(tokenizer),
        chat_template_kwargs={},
        eos_token_ids=[tokenizer.eos_token_id],
    )
    results = [{"role": "tool", "name": "multiply", "content": text} for text in ("12", ' a "b"\n')]
    assert chat.result_ids(results) == trl.GRPOTrainer._get_tool_suffix_ids(trainer, results)
    if name.startswith("mistral"):
        # TRL cannot parse its calls.
        return

    prompt = tokenizer.apply_chat_template([tiny.user("?")], add_generation_prompt=True, return_dict=False)
    turn = tokenizer(chat.example().call, add_special_tokens=False).input_ids
    theirs = utils.parse_response(utils.add_response_schema(tokenizer), turn, prompt, schemas)
    assert theirs["tool_calls"]
    assert chat.parse(turn, prompt) == theirs


class Tally:
    def reset(self, n, **row):
        self.total = n
        return f" From {n}." if n else None

    async def add(self, x: int) -> int:
        """Adds.

        Args:
            x: How much.
        """
        self.total += x
        return self.total

    def get_reward(self):
        return self.total / 10


PRODUCT, SUM = call("multiply", a=3, b=4), call("add", x=5)
SCRIPTS = [
    [
        ["No tool."],
        [f"<think>\nHm.\n</think>\n\nFirst:\n{PRODUCT}", "It is 12."],
        [f"{PRODUCT}\n{SUM}", SUM, "Both."],
        [call("multiply", a=3), call("absent"), "Two errors."],
    ],
    [
        [SUM, SUM, SUM],  # The last is past the limit on iterations.
        ["x" * 190 + PRODUCT],  # The result has no room.
        [PRODUCT, "y" * 300],  # The answer has none.
        ["<tool_call>{'name': 'add'}</tool_call>"],
    ],
]


def test_scripted_turns_give_the_token_ids_masks_and_steps_of_trl(configure, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    tokenizer = tokenizer_for("qwen3", tmp_path / "tokenizer")
    stop = tokenizer.eos_token_id
    folder = tiny.write_model(tmp_path / "m", vocab_size=272, max_position_embeddings=2048, eos_token_id=stop)
    tokenizer.save_pretrained(folder)
    scripts = [
        [[[*tokenizer(turn, add_special_tokens=False).input_ids, stop] for turn in turns] for turns in group]
        for group in SCRIPTS
    ]
    options = {"num_generations": 4, "max_completion_length": 256, "max_tool_calling_iterations": 2}
    options |= {"temperature": 0.7, "beta": 0.1}
    config = configure(
        f"objective={json.dumps({'name': 'grpo'} | options)}",
        f"model.name={folder}",
        *("data.shuffle=false", "data.max_length=1400", "train.steps=2", "train.batch_size=2"),
    )
    rows = [{"prompt": [tiny.user(f"Question {n}?")], "n": n} for n in range(2)]
    seen, ours, theirs = [], [], []

    def reward(prompts, completions, completion_ids, environments, **columns):
        totals = [environment.total for environment in environments]
        seen.extend(zip(prompts, completions, completion_ids, totals, strict=True))
        return [float(sum(ids) % 7) for ids in completion_ids]

    def draw(self, params, prompts, number, *, turns, on_group=None, **_):
        drawn = play(turns, scripts, 256, [stop])
        for group, member in np.ndindex(2, 4):
            example = prompts[group][member] if isinstance(prompts[group], list) else prompts[group]
            tokens, mask = (x[group, member, : drawn.lengths[group, member]] for x in (drawn.tokens, drawn.sampled))
            ours.append((example.prompt.tolist(), tokens.tolist(), mask.tolist()))
        for group in range(2 if on_group else 0):
            on_group(group, type(drawn)(*(array[group] for array in drawn)))
        return drawn

    monkeypatch.setattr(GroupSampler, "draw", draw)
    given = {"reward_funcs": [reward], "tools": [multiply], "environment_factory": Tally}
    jaxrl.train(config, train_data=rows, **given)
    seen_by_ours, seen[:] = seen[:], []

    def generate_turn(self, contexts, *_, **__):
        """The next turn of each script. After the first turns, a script is known by the tokens that it has led to."""
        if len(contexts) == 8:
            return [turns[0] for group in scripts for turns in group], None, None
        later = []
        for context in contexts:
            prompt, tokens, mask = next(x for x in ours if (x[0] + x[1])[: len(context)] == context)
            start = len(context) - len(prompt)
            later.append(tokens[start : [*mask, False].index(False, start)])
        return later, None, None

    generate = trl.GRPOTrainer._generate

    def remember(self, prompts):
        drawn = generate(self, prompts)
        theirs.extend(zip(*drawn[:3], strict=True))
        return drawn

    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", generate_turn)
    monkeypatch.setattr(trl.GRPOTrainer, "_generate", remember)
    trainer = trl_trainer("GRPO", config, rows, given, **options, per_device_train_batch_size=8, shuffle_dataset=False)
    trainer.train()
    assert ours == theirs
    assert sorted(seen_by_ours, key=lambda x: x[2]) == sorted(seen, key=lambda x: x[2])
    for line, expected in zip(tiny.read_metrics(tmp_path / "run"), trainer.state.log_history[:-1], strict=True):
        assert expected["tools/failure_frequency"] > 0
        for key in set(expected) - {"step_time", "epoch"}:
            np.testing.assert_allclose(line[key], expected[key], rtol=1e-3, atol=1e-4, err_msg=f"{key}, {line['step']}")
