"""One set of conversations through every chat template in TRL's package, and through its training templates."""

import collections
import functools
import itertools
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from jaxrl import UserError
from jaxrl.data.config import DataConfig
from jaxrl.data.records.record import Record
from jaxrl.data.text.encoding import Encoder
from tests.data.chats import shown, tokenizer_with
from tests.tiny import assistant, user

pytestmark = pytest.mark.parity
if (TRL := find_spec("trl")) is None:
    pytest.skip("needs TRL", allow_module_level=True)
TEMPLATES = {path.stem: path.read_text() for path in Path(TRL.origin).with_name("chat_templates").glob("*.jinja")}

# Each piece of text is a word of its own. Say, Why and Arg are to be scored, and the others are not.
CHAT = [user("Ask1"), assistant("Say1"), user("Ask2"), assistant("Say2")]
CALL = {"type": "function", "function": {"name": "stock", "arguments": {"item": "Arg1"}}, "id": "abcde1234"}
RESULT = {"role": "tool", "content": "Result1", "name": "stock", "tool_call_id": "abcde1234"}
TOOL_USE = [user("Ask1"), assistant("") | {"tool_calls": [CALL]}, RESULT, *CHAT[1:]]
ITEM = {"type": "object", "properties": {"item": {"type": "string", "description": "What."}}, "required": ["item"]}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Tool1", "parameters": ITEM}}]


def reasoned(write):
    return [write(x, x["content"].replace("Say", "Why")) if x["role"] == "assistant" else x for x in CHAT]


RECORDS = {
    "turns": {"messages": CHAT},
    "system": {"messages": [{"role": "system", "content": "System1"}, *CHAT]},
    "tagged reasoning": {"messages": reasoned(lambda x, why: assistant(f"<think>\n{why}\n</think>\n\n{x['content']}"))},
    "keyed reasoning": {"messages": reasoned(lambda x, why: x | {"reasoning_content": why})},
    "calls": {"messages": TOOL_USE},
    "tools": {"messages": TOOL_USE, "tools": TOOLS},
    "untrained": {"messages": [CHAT[0], assistant("Wrong1") | {"weight": 0}, *CHAT[2:]]},
}

# Where the scored texts differ although both have every word, by the start of the template's name.
DIFFERENCES = {
    "olmo3_instruct": "TRL ends the last answer with <|im_end|>, and the model's template with EOS",
    "deepseekv4_1": "TRL does not score the </think> of an earlier answer, and writes tagged reasoning after one",
    "diffusion_gemma": "the header after a tool's result is not in the prompt, and so is scored",
    "laguna_v4": "TRL writes tagged reasoning after an empty block",
    "qwen3_8": "TRL writes tagged reasoning after an empty block",
}


def words(text):
    return set(re.findall(r"(?:Ask|Say|Why|Arg|Result|Tool|System|Wrong)\d", text))


def targets(text):
    return {word for word in words(text) if word.startswith(("Say", "Why", "Arg"))}


@functools.cache
def ours(name, case, as_completion):
    """The example as text and the notes on it, or else the refusal."""
    tokenizer = tokenizer_with("")
    tokenizer.chat_template = TEMPLATES[name]
    encoder, record = Encoder(tokenizer, DataConfig(max_length=20_000)), Record(RECORDS[case], 1, "line 1")
    messages = record.content("messages")
    first = [message["role"] for message in messages].index("assistant")
    try:
        if as_completion:
            draft = encoder.answers(record, messages[:first], {"completion": messages[first:]})
        else:
            draft = encoder.conversation(record, messages)
        return shown(encoder.finish(draft), tokenizer), record.notes
    except UserError as error:
        return None, str(error)


def theirs(name, case, messages=None, **options):
    """What transformers makes of the record, or its error."""
    record = RECORDS[case]
    try:
        return tokenizer_with("").apply_chat_template(
            messages or record["messages"], record.get("tools"), chat_template=TEMPLATES[name], **options
        )
    except Exception as error:
        return error


def scored(text):
    return re.findall("«(.*?)»", text, re.DOTALL)


@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_all_text_is_read_and_just_the_answers_are_scored_or_the_refusal_is_true(name):
    # A training template differs from its original in its marks, which only `messages` uses.
    for case, as_completion in itertools.product(RECORDS, [False] if name.endswith("_training") else [False, True]):
        (text, notes), given = ours(name, case, as_completion), str(RECORDS[case])
        if text is not None:
            assert words("".join(scored(text))) == targets(given), (case, text)
            if lost := words(given) - words(text):
                assert lost == {"System1"}
                assert any("leaves out text of the system" in note for note in notes)
        elif "refuses these messages" in notes:
            starts = (RECORDS[case]["messages"][:end] for end in range(1, 7))
            assert any(f"({theirs(name, case, start, tokenize=False)})" in notes for start in starts), case
        else:
            word = {"tools": "Tool1", "tool_calls": "Arg1", "tools' results": "Result1"}
            left_out = re.search("leaves out its (tools' results|tools|tool_calls)", notes)[1]
            assert word[left_out] in words(given) - words(str(theirs(name, case, tokenize=False))), (case, notes)


def compared(name, case):
    """How our scored text stands to that of TRL's training template."""
    text, _ = ours(name, case, False)
    if text is None:
        return "refused"
    encoded = theirs(f"{name}_training", case, return_assistant_tokens_mask=True)
    if isinstance(encoded, Exception):
        return "TRL fails"
    runs = itertools.groupby(zip(encoded["input_ids"], encoded["assistant_masks"], strict=True), lambda x: x[1])
    expected = [tokenizer_with("").decode([id for id, _ in run]) for is_scored, run in runs if is_scored]
    # TRL knows no weights.
    expected = [turn for turn in expected if "Wrong1" not in turn]
    if scored(text) == expected:
        return "equal"
    if words("".join(expected)) < targets(str(RECORDS[case])):
        return "TRL loses text"
    if list(map(str.strip, scored(text))) == list(map(str.strip, expected)):
        return "equal but for white space"
    assert name.startswith(tuple(DIFFERENCES)), (name, case, scored(text), expected)
    return "a listed difference"


def test_the_scored_text_is_that_of_trls_training_templates():
    names = [name for name in TEMPLATES if f"{name}_training" in TEMPLATES]
    counts = collections.Counter(compared(name, case) for name in names for case in RECORDS)
    refused = sum(ours(name, case, False)[0] is None for name in TEMPLATES for case in RECORDS)
    print(f"{len(TEMPLATES)} templates, {refused} refusals; {len(names)} with a training template: {dict(counts)}")
    assert counts["equal"] > counts.total() / 2
