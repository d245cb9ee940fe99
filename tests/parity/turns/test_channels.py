"""The templates in TRL's package of the families that set reasoning and calls apart: what is scored, and read back."""

import functools
import itertools
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers.utils import get_json_schema

from jaxrl.data.config import DataConfig
from jaxrl.data.records.record import Record
from jaxrl.data.text.encoding import Encoder
from jaxrl.data.text.templates import Templates
from jaxrl.hub.tokenizer import turn_end_ids
from jaxrl.objectives.grpo.turns.chat import ToolChat
from tests.data.chats import call, calling, result, shown, tokenizer_with, with_tags
from tests.objectives.grpo.turns.scripted import multiply
from tests.tiny import assistant, user

pytestmark = pytest.mark.parity
trl = pytest.importorskip("trl")

SCHEMAS = [get_json_schema(multiply)]
PRODUCT = call("multiply", a=3, b=4)
THINKING = {"enable_thinking": True}


def source(name):
    return (Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text()


@functools.cache
def tokenizer_for(name):
    return with_tags(tokenizer_with.__wrapped__(source(name)))


def chat_for(name, options):
    tokenizer = tokenizer_for(name)
    template = Templates(tokenizer, options, datetime.now()).of(Record({"tools": SCHEMAS}, 1, "line 1"))
    return ToolChat(tokenizer, template, turn_end_ids(tokenizer))


def example(name, messages, options, *, as_answer=False, **fields):
    encoder = Encoder(tokenizer_for(name), DataConfig(max_length=9000, chat_template_kwargs=options))
    record = Record({"messages": messages, **fields}, 1, "line 1")
    read = record.content("messages")
    draft = encoder.answers(record, read[:1], {"chosen": read[1:]}) if as_answer else encoder.conversation(record, read)
    return encoder.finish(draft)


def theirs(name, turn, prompt):
    """The turn as TRL parses it."""
    utils = trl.chat_template_utils
    return utils.parse_response(utils.add_response_schema(tokenizer_for.__wrapped__(name)), turn, prompt, SCHEMAS)


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("gptoss", {"<|return|>", "<|call|>"}),
        ("gemma4_v10", {"<turn|>", "<|tool_response>"}),
        ("olmo3_instruct", {"</s>", "<|im_end|>"}),
        ("qwen3_6", {"<|im_end|>"}),
        ("phi4_mini", {"<|end|>"}),
    ],
)
def test_sampling_stops_after_an_answer_or_a_call_and_not_after_reasoning(name, stops):
    assert set(tokenizer_for(name).convert_ids_to_tokens(list(turn_end_ids(tokenizer_for(name))))) == stops


@pytest.mark.parametrize(
    ("name", "options", "reasoning_key", "reasoned"),
    [
        # TRL drops the reasoning before a call once an answer follows.
        ("gptoss", {}, "thinking", [3]),
        ("gemma4_v5", THINKING, "reasoning_content", [1, 3]),
        ("gemma4_v10", THINKING, "reasoning_content", [1, 3]),
        ("gemma4_v10", {}, None, []),
        ("qwen3_6", {}, "reasoning_content", [1, 3]),
        ("qwen3_5_nothink", {}, None, []),
    ],
)
def test_tool_use_has_the_ids_masks_and_messages_of_trl(name, options, reasoning_key, reasoned):
    tokenizer, outcome = tokenizer_for(name), result("12") | {"name": "multiply"}
    messages = [user("3 x 4?"), calling(PRODUCT, content=""), outcome, assistant("It is 12.")]
    for turn in reasoned:
        messages[turn] |= {reasoning_key: f"Thought {turn}."}
    expected = tokenizer.apply_chat_template(
        messages, SCHEMAS, chat_template=source(f"{name}_training"), return_assistant_tokens_mask=True, **options
    )
    for as_answer in (False, True):
        ours = example(name, messages, options, as_answer=as_answer, tools=SCHEMAS)
        ids, mask = [*ours.prompt.tolist(), *ours.answers[0].tolist()], [0] * len(ours.prompt) + list(ours.trained)
        assert (ids, mask) == (expected["input_ids"], expected["assistant_masks"])

    chat, stops = chat_for(name, options), turn_end_ids(tokenizer)
    starts = [position for position, pair in enumerate(itertools.pairwise(mask), 1) if pair == (0, 1)]
    ends = [next(end + 1 for end in range(start, len(ids)) if ids[end] in stops) for start in starts]
    for start, end, message in zip(starts, ends, messages[1::2], strict=True):
        assert chat.parse(ids[start:end], ids[:start]) == theirs(name, ids[start:end], ids[:start]) == message
    assert chat.result_ids([outcome]) == ids[ends[0] : starts[1]]


@pytest.mark.parametrize(("name", "options"), [("gptoss", {}), ("gemma4_v10", THINKING)])
def test_results_are_appended_as_by_trl(name, options):
    tokenizer, results = tokenizer_for(name), [result(' a "b"\n') | {"name": "multiply"}]
    settings = {"chat_template": None, "chat_template_kwargs": options, "eos_token_ids": turn_end_ids(tokenizer)}
    trainer = SimpleNamespace(processing_class=tokenizer, _tokenizer=tokenizer, _is_vlm=False, **settings)
    assert chat_for(name, options).result_ids(results) == trl.GRPOTrainer._get_tool_suffix_ids(trainer, results)


def test_a_call_as_the_harmony_guide_writes_it_is_read_although_trl_misses_it():
    ids = functools.partial(tokenizer_for("gptoss").encode, add_special_tokens=False)
    turn = ids('<|channel|>commentary to=functions.multiply <|constrain|>json<|message|>{"a": 3, "b": "4"}<|call|>')
    prompt = ids("<|start|>assistant")
    assert chat_for("gptoss", {}).parse(turn, prompt) == calling(PRODUCT, content="")
    assert "tool_calls" not in theirs("gptoss", turn, prompt)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5", "gemma4_v9", "gemma4_v10"])
def test_each_revision_of_gemma_4_scores_a_turn_as_it_is_sampled_and_names_each_result_for_its_call(name):
    messages = [user("?"), calling(call("f"), call("g"), content="Wait."), result("1"), result("2")]
    messages.append(assistant("Done.") | {"reasoning_content": "Hm."})
    text = shown(example(name, messages, {}), tokenizer_for(name))
    assert text.endswith(
        "«Wait.<|tool_call>call:f{}<tool_call|><|tool_call>call:g{}<tool_call|><|tool_response>»"
        'response:f{value:<|"|>1<|"|>}<tool_response|><|tool_response>response:g{value:<|"|>2<|"|>}<tool_response|>'
        "«<|channel>thought\nHm.\n<channel|>Done.<turn|>\n»"
    )
    prompt = tokenizer_for(name).apply_chat_template(messages[:1], add_generation_prompt=True, tokenize=False)
    assert text.partition("«")[0] == prompt


def test_olmos_calls_are_read_back_from_its_template():
    tokenizer, message = tokenizer_for("olmo3_instruct"), calling(PRODUCT, call("f", x=["a, b=1"]), content="")
    prompt, whole = (
        tokenizer.apply_chat_template(turns, SCHEMAS, add_generation_prompt=len(turns) == 1)["input_ids"]
        for turns in ([user("?")], [user("?"), message])
    )
    assert chat_for("olmo3_instruct", {}).parse(whole[len(prompt) :], prompt) == message
