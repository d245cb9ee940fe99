"""Templates that write a turn differently once another follows it, in the ways that Qwen3's and Mistral's do."""

from datetime import datetime

import pytest
from transformers import AutoTokenizer

from jaxrl.data.config import DataConfig
from jaxrl.data.records.record import Record
from jaxrl.data.text.encoding import Encoder
from tests import tiny
from tests.data.chats import PLAIN, TOOL_USE, TOOL_USE_TEXT, trained_as
from tests.tiny import assistant, user

FORGETS_REASONING = (
    "{% for m in messages %}<turn>{{ m.role }}:{{ m.content if loop.last else m.content.split('|')[-1] }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
FORGETS_THE_SYSTEM = (
    "<s>{% for m in messages[1:] %}{% if m.role == 'assistant' %}{{ m.content }}</s>"
    "{% else %}[{% if loop.last %}{{ messages[0].content }}:{% endif %}{{ m.content }}]{% endif %}{% endfor %}"
)
SYSTEM = {"role": "system", "content": "S"}


def encode(folder, template, messages, answers=None):
    """The example as text, with its scored tokens in braces, and the notes on it."""
    tokenizer = AutoTokenizer.from_pretrained(tiny.write_tokenizer(folder, template=template))
    encoder, record = Encoder(tokenizer, DataConfig(), datetime.now()), Record({}, 1, "line 1")
    draft = encoder.answers(record, messages, answers) if answers else encoder.conversation(record, messages)
    example = encoder.finish(draft)
    pieces = [tokenizer.decode([id]) for answer in example.answers for id in answer]
    marked = "".join(f"{{{piece}}}" if scored else piece for piece, scored in zip(pieces, example.trained, strict=True))
    return tokenizer.decode(example.prompt.tolist()) + marked.replace("}{", ""), record.notes


def test_every_answer_of_a_conversation_keeps_its_reasoning(tmp_path):
    messages = [user("Q1"), assistant("R1|A1"), user("Q2"), assistant("R2|A2"), user("Q3")]
    text, notes = encode(tmp_path, FORGETS_REASONING, messages)
    assert text == "<turn>user:Q1</s><turn>assistant:{R1|A1</s>}<turn>user:Q2</s><turn>assistant:{R2|A2</s>}"
    assert sorted(note.split(",")[0] for note in notes) == [
        "the chat template rewrites earlier turns",
        "the turns after the last scored answer are left out",
    ]


def test_an_earlier_answer_in_a_prompt_loses_its_reasoning_as_it_does_in_use(tmp_path):
    prompt = [user("Q1"), assistant("R1|A1"), user("Q2")]
    text, notes = encode(tmp_path, FORGETS_REASONING, prompt, {"completion": [assistant("R2|A2")]})
    assert text == "<turn>user:Q1</s><turn>assistant:A1</s><turn>user:Q2</s><turn>assistant:{R2|A2</s>}"
    assert notes == {"the chat template leaves out text of the assistant's that is not scored"}


def test_a_pair_keeps_its_system_message_and_scores_none_of_its_prompt(tmp_path):
    answers = {"chosen": [assistant("yes")], "rejected": [assistant("no")]}
    assert encode(tmp_path, FORGETS_THE_SYSTEM, [SYSTEM, user("Q")], answers)[0] == "<s>[S:Q]{yes</s>no</s>}"


def test_every_answer_of_a_conversation_follows_the_system_message(tmp_path):
    messages = [SYSTEM, user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
    assert encode(tmp_path, FORGETS_THE_SYSTEM, messages)[0] == "<s>[S:Q1]{A1</s>}[S:Q2]{A2</s>}"


def test_an_answer_that_does_not_follow_its_prompt_is_written_as_the_template_has_it_and_reported(tmp_path):
    template = FORGETS_REASONING.replace("assistant:", "assistant:<think>")
    text, notes = encode(tmp_path, template, [user("Q"), assistant("A")])
    assert text == "<turn>user:Q</s><turn>assistant:{A</s>}"
    assert notes == {"the chat template ends the prompt differently once it has an answer"}


def test_reasoning_that_the_template_drops_gets_the_familys_own_tags():
    row = {"messages": [user("Figs?"), assistant("12") | {"reasoning_content": "Hm."}]}
    text = "<turn>user:Figs?</s><turn>assistant:«[THINK]Hm.[/THINK]12</s>»"
    assert trained_as(row, "{# [THINK] [/THINK] [IMG] #}" + PLAIN) == (text, [])


@pytest.mark.parametrize(
    ("tag", "written"),
    [
        ("<tool_call>", '<tool_call>\n{"name": "stock", "arguments": {"item": "fig"}}\n</tool_call>'),
        ("<|tool_call|>", '<|tool_call|>[{"name": "stock", "arguments": {"item": "fig"}}]'),
    ],
    ids=["SmolLM3", "Granite"],
)
def test_calls_that_the_template_asks_for_but_does_not_write_are_written_as_it_asks(tag, written):
    text, findings = trained_as({"messages": TOOL_USE}, "{% if tools %}Use " + tag + ".{% endif %}" + PLAIN)
    assert (text, findings) == (TOOL_USE_TEXT.replace('[stock{"item": "fig"}]', written), [])
