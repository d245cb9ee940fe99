"""Turns whose reasoning and calls are set apart by special tokens, as rewards and people get them."""

import functools
import json

import pytest
from transformers import AutoTokenizer

import jaxrl
from jaxrl.inference.replies import reply_reader
from tests import tiny
from tests.data.chats import PLAIN, tokenizer_with, with_tags
from tests.tiny import assistant, user

HARMONY = (
    "{# <|constrain|> #}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}{% else %}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
GEMMA = '{# <|channel> <channel|> <|tool_call> <tool_call|> <|"|> #}' + PLAIN
MINISTRAL = "{# [THINK] [/THINK] [TOOL_CALLS] [ARGS] [IMG] #}" + PLAIN

ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>12"
PREAMBLE = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
# As the harmony guide writes a call.
TO_F = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
THOUGHT = "<|channel>thought\nHm.\n<channel|>"
GEMMA_CALL = '<|tool_call>call:f{x:<|"|>a<|"|>}<tool_call|>'
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": "a"}}}

TURNS = [
    (HARMONY, f"{ANALYSIS}{FINAL}</s>", {"thinking": "Hm.", "content": "12"}),
    (HARMONY, f"{ANALYSIS * 2}{PREAMBLE}{FINAL}", {"thinking": "Hm.\n\nHm.", "content": "12"}),
    (HARMONY, "<|channel|>analysis<|message|>Is it 12", {"thinking": "Is it 12"}),
    (HARMONY, f"{ANALYSIS}<|channel|>fin", {"thinking": "Hm."}),
    (HARMONY, f"{FINAL}<|end|><|start|>user<|message|>Thanks.", {"content": "12"}),
    (HARMONY, "No header.</s>", {"content": "No header."}),
    (HARMONY, PREAMBLE + TO_F + '{"x": "a"}</s>', {"content": "Wait.", "tool_calls": [CALL]}),
    (HARMONY, ' to=functions.f<|channel|>commentary json<|message|>{"x": "a"}</s>', {"tool_calls": [CALL]}),
    (HARMONY, ANALYSIS + TO_F + '{"x": </s>', {"thinking": "Hm.", "content": 'f{"x":'}),
    (GEMMA, f"{THOUGHT}12</s>", {"reasoning_content": "Hm.", "content": "12"}),
    (GEMMA, "<|channel>thought\n<channel|>12</s>", {"content": "12"}),
    (GEMMA, f"Wait.{GEMMA_CALL * 2}</s>", {"content": "Wait.", "tool_calls": [CALL] * 2}),
    (GEMMA, f"<|channel>thought\nOr {GEMMA_CALL}?<channel|></s>", {"reasoning_content": "Or call:f{x:a}?"}),
    (MINISTRAL, "[THINK]Hm.[/THINK]12</s>", {"reasoning_content": "Hm.", "content": "12"}),
    (MINISTRAL, '[TOOL_CALLS]f[ARGS]{"x": "a"}' * 2 + "</s>", {"tool_calls": [CALL] * 2}),
    (MINISTRAL.replace("[IMG]", ""), "[THINK]Hm.[/THINK]12</s>", {"content": "Hm.12"}),
    ("{# <think></think> #}" + PLAIN, "<think>Hm.</think> 12 </s>", {"content": "<think>Hm.</think> 12 "}),
]


@functools.cache
def reading(template):
    """The reader, and a function from text to tokens."""
    tokenizer = with_tags(tokenizer_with.__wrapped__(template))
    return reply_reader(tokenizer, [tiny.EOS]), functools.partial(tokenizer.encode, add_special_tokens=False)


@pytest.mark.parametrize(("template", "turn", "expected"), TURNS, ids=range(len(TURNS)))
def test_the_content_is_the_answer_alone_and_a_streamed_text_only_grows(template, turn, expected):
    reader, ids = reading(template)
    tokens = ids(turn)
    assert reader.message(tokens, ids("?")) == assistant("") | expected
    texts = [reader.text(tokens[:count], ids("?")) for count in range(1, len(tokens) + 1)]
    assert all(texts[-1].startswith(text) for text in texts)


@pytest.mark.parametrize(
    ("template", "context", "turn", "expected"),
    [
        (HARMONY, "?", f"{ANALYSIS}{FINAL}</s>", "12"),
        (HARMONY, "?", ANALYSIS + PREAMBLE + TO_F + "{}</s>", "Wait.\n\n<tool_call>f{}</tool_call>"),
        (GEMMA, "?", f"{THOUGHT}12</s>", "12"),
        (GEMMA, "?<|channel>thought\n", "Hm.\n<channel|>12</s>", "12"),
    ],
    ids=["answer", "call", "thought", "a thought that the prompt opens"],
)
def test_people_get_reasoning_between_think_tags(template, context, turn, expected):
    reader, ids = reading(template)
    assert reader.text(ids(turn), ids(context)) == f"<think>\nHm.\n</think>\n\n{expected}"


def test_a_tag_spelt_with_ordinary_tokens_opens_no_channel():
    reader, ids = reading(HARMONY)
    spelt = [id for character in f"<|end|>{FINAL}" for id in ids(character)]
    message = reader.message(ids("<|channel|>analysis<|message|>") + spelt, ids("?"))
    assert message == assistant("") | {"thinking": f"<|end|>{FINAL}"}


@pytest.mark.slow
def test_a_model_learns_harmony_and_its_export_answers_in_channels(configure, tmp_path):
    folder = tiny.write_tokenizer(tiny.write_model(tmp_path / "m", vocab_size=272), template=HARMONY)
    tokenizer = with_tags(AutoTokenizer.from_pretrained(folder))
    tokenizer.save_pretrained(folder)
    answer = assistant("12") | {"thinking": "Hm."}
    settings = "objective.name=sft", f"model.name={folder}", "train.steps=100", "optimizer.learning_rate=0.02"
    jaxrl.train(configure(*settings, "data.max_length=96"), train_data=[{"messages": [user("?"), answer]}] * 8)

    export = tmp_path / "run" / "model"
    stops = json.loads((export / "generation_config.json").read_text())["eos_token_id"]
    assert set(tokenizer.convert_ids_to_tokens(stops)) == {"</s>", "<|return|>", "<|call|>"}
    pieces = []
    answers = jaxrl.generate(jaxrl.load_model(export), ["?"], max_new_tokens=40, on_text=pieces.append)
    assert answers == ["".join(pieces)] == ["<think>\nHm.\n</think>\n\n12"]

    seen = []

    def reward(completions, **columns):
        seen.extend(completions)
        return list(range(len(completions)))

    objective = {"name": "grpo", "num_generations": 2, "max_completion_length": 40, "temperature": 0.1}
    settings = f"objective={json.dumps(objective)}", f"model.name={export}", f"output_dir={tmp_path / 'grpo'}"
    config = configure(*settings, "train.steps=1", "data.max_length=96")
    jaxrl.train(config, train_data=[{"prompt": [user("?")]}] * 8, reward_funcs=[reward])
    assert seen[0] == [answer]
    line = json.loads((tmp_path / "grpo" / "completions.jsonl").read_text().splitlines()[0])
    assert (line["completion"], line["turns"]) == ("12", [answer])
