"""What a record over the length limit keeps. The tiny tokenizer has a token for each character."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl import UserError
from jaxrl.data.text.encoding import Encoder
from tests import tiny_seq2seq
from tests.data.chats import PLAIN, SYSTEM, TOOL_USE, TOOL_USE_TEXT, prepare, result, trained_as
from tests.tiny import assistant, user

CHAT = [SYSTEM, user("1" * 30), assistant("one"), user("2" * 30), assistant("two"), user("3" * 30), assistant("three")]
OLD_TURNS = "the conversation lost its oldest turns to the length limit"
OLD_TEXT = "the prompt lost its oldest text to the length limit"


def rows_of(messages):
    """A conversation as each objective takes it."""
    prompt, answer = messages[:-1], messages[-1:]
    return {
        "sft": {"messages": messages},
        "dpo": {"prompt": prompt, "chosen": answer, "rejected": [assistant("x")]},
        "grpo": {"prompt": prompt, "answer": "a"},
    }


@pytest.mark.parametrize("objective", ["sft", "dpo", "grpo"])
@pytest.mark.parametrize("first", [3, 5])
def test_whole_old_turns_go_and_no_more_of_them_than_must(objective, first):
    shorter, texts = prepare([rows_of([SYSTEM, *CHAT[first:]])[objective]], objective=objective)
    example = shorter.examples[0]
    length = len(example.prompt) + max(map(len, example.answers), default=0)
    limit = {"max_prompt_length" if objective == "grpo" else "max_length": length}
    assert trained_as(rows_of(CHAT)[objective], objective=objective, **limit) == (texts[0], [OLD_TURNS])


def test_unscored_text_after_the_last_answer_costs_nothing():
    expected = trained_as({"messages": CHAT[:3]})[0]
    later = [user("more " * 99), assistant("unscored") | {"weight": 0}]
    assert trained_as({"messages": CHAT[:3] + later}, max_length=71)[0] == expected


def test_a_pair_is_dropped_if_the_cut_leaves_an_answer_nothing_to_score():
    late = [assistant("x" * 200) | {"weight": 0}, user("Again."), assistant("A")]
    rows = [{"prompt": [user("Q")], "chosen": chosen, "rejected": [assistant("B")]} for chosen in (late[2:], late)]
    dataset, texts = prepare(rows, objective="dpo", max_length=64)
    assert len(texts) == 1
    assert [rows for reason, rows in dataset.report.findings.items() if reason.startswith("dropped")] == [[1]]


def test_the_system_message_outlasts_the_oldest_text():
    text, findings = trained_as({"messages": [*CHAT[:5], user("0123456789" * 9), assistant("A")]}, max_length=48)
    assert text == "<turn>system:Be brief.</s><turn>user:0123456789</s><turn>assistant:«A</s>»"
    assert findings == [OLD_TURNS, OLD_TEXT]


def test_a_long_system_message_does_not_empty_the_question():
    text, findings = trained_as(
        {"messages": [SYSTEM | {"content": "s" * 900}, user("Why?"), assistant("A")]}, max_length=99
    )
    assert text.endswith("s</s><turn>user:Why?</s><turn>assistant:«A</s>»")
    assert "the system message lost text to the length limit" in findings


def test_tool_use_loses_its_last_rounds_and_not_its_question():
    row = {"messages": [*TOOL_USE[:2], result("r" * 200), TOOL_USE[3]]}
    text, findings = trained_as(row, max_length=100)
    assert text == TOOL_USE_TEXT[: TOOL_USE_TEXT.index("»") + 1]
    assert findings == ["the conversation lost its last turns to data.max_length"]


@settings(deadline=None, derandomize=True, database=None, max_examples=80)
@given(st.lists(st.integers(1, 80), min_size=3, max_size=9), st.integers(45, 300), st.sampled_from(["sft", "dpo"]))
def test_any_cut_fits_empties_no_turn_and_remembers_the_whole_length(sizes, limit, objective):
    sizes = sizes[: (len(sizes) - 1) // 2 * 2 + 1]
    roles = ["system", *["user", "assistant"] * 4]
    row = rows_of([{"role": roles[at], "content": "CDEFGHIJK"[at] * size} for at, size in enumerate(sizes)])[objective]
    whole = prepare([row], PLAIN, objective)[0].examples[0]
    dataset, (text,) = prepare([row], PLAIN, objective, max_length=limit)
    example = dataset.examples[0]
    assert len(example.prompt) + max(map(len, example.answers)) <= limit
    assert re.fullmatch(r"<turn>system:C+</s>(<turn>user:[A-Z]+</s><turn>assistant:«?[A-Z]+[</s>x»]*)+", text)
    assert "CDEFGHIJK"[len(sizes) - 1] in text
    assert len(example) + sum(len(cut.tokens) for cut in example.cuts) == len(whole)


@pytest.mark.parametrize("row", [{"messages": CHAT}, {"text": "t" * 90}, {"prompt": "p" * 90, "completion": "c"}])
def test_records_over_the_limit_can_be_dropped_or_refused(row):
    rows = [{"text": "short"}, row]
    dataset, texts = prepare(rows, max_length=80, if_too_long="drop")
    assert texts == ["<s>«short</s>»"]
    assert dataset.report.findings == {"dropped, because it is over the length limit": [1]}
    length = len(prepare([row])[0].examples[0])
    with pytest.raises(UserError, match=f"row 1: it has {length} tokens.* data.max_length is 80"):
        prepare(rows, max_length=80, if_too_long="refuse")
    assert len(prepare(rows, max_length=length, if_too_long="refuse")[1]) == 2


def test_a_record_that_no_cut_can_fit_is_refused_too():
    with pytest.raises(UserError, match=r"leave no room for the prompt, and data\.max_length is 9"):
        prepare([{"messages": CHAT}], max_length=9, if_too_long="refuse")


def test_an_encoder_decoder_drops_long_records_too(read, tmp_path):
    rows = ({"source": "a b", "target": "c"}, {"source": "a b " * 9, "target": "c"})
    model = {"name": tiny_seq2seq.write_model(tmp_path, "t5")}
    assert len(read(rows, "seq2seq", model=model, max_source_length=8, if_too_long="drop").examples) == 1


@pytest.mark.parametrize(
    ("post", "expected"),
    [("<s> $A", ["<s>«012»", "<s>«346»", "<s>«7</s>»"]), ("$A", ["0«123»", "3«467»", "7«</s>»"])],
)
def test_split_text_scores_each_token_once(post, expected):
    dataset, texts = prepare([{"text": "0123467"}], post=post, max_length=4, split_long_text=True, if_too_long="refuse")
    assert texts == expected
    assert (dataset.report.kept, dataset.report.findings) == (1, {"the text is split into several examples": [0]})


def test_the_pieces_of_a_text_are_held_out_together(read):
    rows = tuple({"text": letter * 20} for letter in "cdefghij")
    train = read(rows, "sft", max_length=8, split_long_text=True, eval_fraction=0.25)
    assert set(train.numbers).isdisjoint(read.eval.numbers)
    assert (train.report.kept, len(train.examples), len(read.eval.examples)) == (6, 18, 6)


@pytest.mark.parametrize(
    ("objective", "make"),
    [
        ("sft", lambda count: {"text": "0123456789" * count}),
        ("dpo", lambda count: {"prompt": "0123456789" * count, "chosen": "c", "rejected": "r"}),
        ("dpo", lambda count: rows_of([user("0123456789" * count), assistant("9876543210" * count)])["dpo"]),
        ("sft", lambda count: {"messages": [user("0123456789" * 50), assistant("A")] * (count // 50)}),
    ],
)
def test_a_vast_record_is_cut_like_a_long_one_without_being_tokenised_whole(monkeypatch, objective, make):
    expected = trained_as(make(100), objective=objective, max_length=64)[0]
    tokenize, sizes = Encoder.tokenize, []
    monkeypatch.setattr(Encoder, "tokenize", lambda self, x: sizes.append(sum(map(len, x))) or tokenize(self, x))
    text, findings = trained_as(make(700_000), objective=objective, max_length=64)
    assert text == expected
    assert any("far over the length limit" in finding for finding in findings)
    assert sum(sizes) < 700_000
