import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from jaxrl import UserError
from tests import tiny
from tests.data.chats import encoded
from tests.tiny import assistant, user

GOOD = {"prompt": "p", "chosen": "c", "rejected": "r", "completion": "c"}


@pytest.fixture(scope="module")
def encode(tmp_path_factory):
    """Encodes rows, and gives the first as text, with the report."""
    tokenizers = {}

    def encode(*rows, objective="dpo", template=tiny.TEMPLATE, post="<s> $A", model=None, **limits):
        if (template, post) not in tokenizers:
            folder = tiny.write_tokenizer(tmp_path_factory.mktemp("tokenizer"), template=template, post=post)
            tokenizers[template, post] = AutoTokenizer.from_pretrained(folder)
        tokenizer = tokenizers[template, post]
        dataset = encoded(rows, tokenizer, objective, model or {}, **limits)
        encode.example, encode.report, encode.tokenizer = dataset.examples[0], dataset.report, tokenizer
        return [tokenizer.decode(ids.tolist()) for ids in (encode.example.prompt, *encode.example.answers)]

    return encode


def chat(prompt, chosen="yes", rejected="no"):
    return {"prompt": [user(prompt)], "chosen": [assistant(chosen)], "rejected": [assistant(rejected)]}


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one_and_no_second_end_token(encode):
    assert encode(chat("hi")) == ["<s><turn>user\nhi</s>\n<turn>assistant\n", "yes</s>\n", "no</s>\n"]
    assert encode.report.findings == {}


@pytest.mark.parametrize(
    ("post", "prompt", "expected"),
    [("<s> $A", "p", "<s>p"), ("<s> $A", "<s>p", "<s>p"), ("<s> $A </s>", "p", "<s>p"), ("$A", "p", "p")],
)
def test_plain_text_gets_one_bos_if_the_tokenizer_adds_one_and_one_eos(encode, post, prompt, expected):
    assert encode({"prompt": prompt, "chosen": "c", "rejected": "r</s>"}, post=post) == [expected, "c</s>", "r</s>"]


def test_an_end_token_that_is_also_the_pad_token_is_scored(encode):
    encode(GOOD)
    assert encode.tokenizer.pad_token_id == encode.example.answers[0][-1]
    assert encode.example.trained.all()


def test_tokens_that_merge_across_the_boundary_belong_to_the_answers(encode):
    assert encode({"prompt": "Cost: ", "chosen": "5", "rejected": "$5"}) == ["<s>Cost:", " 5</s>", " $5</s>"]
    assert encode({"prompt": "a", "chosen": "b", "rejected": "c"}, post="$A") == ["a", "b</s>", "c</s>"]


@pytest.mark.parametrize(
    ("start", "chosen", "rejected"),
    [
        ("\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:", " I can help", " I cannot"),
        ("\n\nHuman: a\n\nAssistant:", " x\n\nHuman: c\n\nAssistant: z", " y\n\nHuman: c\n\nAssistant: z"),
        ("The sky is", " blue", " black"),
        ("I", " can", " can't"),
        ("天是", "蓝的", "绿的"),
    ],
)
def test_an_implicit_prompt_ends_at_a_shared_marker_or_between_words(encode, start, chosen, rejected):
    texts = encode({"chosen": start + chosen, "rejected": start + rejected})
    assert texts == ["<s>" + start, chosen + "</s>", rejected + "</s>"]


def test_an_implicit_conversation_equals_the_explicit_one(encode):
    assert encode({"chosen": [user("hi"), assistant("yes")], "rejected": [user("hi"), assistant("no")]}) == encode(
        chat("hi")
    )


def test_suspicious_and_unusable_rows_are_reported_by_number(encode):
    rows = [
        GOOD | {"id": 7},
        GOOD | {"rejected": "c"},
        GOOD | {"chosen": "x" * 30 + "1", "rejected": "x" * 30 + "2"},
        GOOD | {"chosen": " "},
        GOOD | {"rejected": None},
        GOOD | {"chosen": None},
    ]
    encode(*rows, max_length=20)
    assert encode.report.findings == {
        "the answers are equal": [1],
        "an answer lost its end to data.max_length": [2],
        "the answers differ only after the cut": [2],
        "chosen is empty": [3],
        "dropped, because rejected is null": [4],
        "dropped, because chosen is null": [5],
    }
    assert (encode.report.read, encode.report.kept, encode.report.unused_fields) == (6, 4, ["completion", "id"])


def test_a_null_prompt_is_not_made_up_from_the_answers(encode):
    encode(GOOD, {"prompt": None, "chosen": "It is Paris", "rejected": "It is Rome"})
    assert encode.report.findings == {"dropped, because prompt is null": [1]}


def test_a_special_token_inside_a_message_is_reported(encode):
    encode(chat("say </s>"))
    assert list(encode.report.findings) == ["a message holds a special token, which the model reads as that token"]


def test_a_long_prompt_loses_its_oldest_text_and_keeps_the_header_and_the_answer(encode):
    row = chat("user" * 20 + "END")
    assert encode(row, max_length=32) == ["<s><turn>user\nuserEND</s>\n<turn>assistant\n", "yes</s>\n", "no</s>\n"]
    assert list(encode.report.findings) == ["the prompt lost its oldest text to the length limit"]
    assert encode(GOOD | {"prompt": "0123456789"}, max_prompt_length=4)[0] == "<s>789"


def test_a_row_whose_template_alone_is_too_long_is_dropped(encode):
    encode(GOOD, chat("hi"), max_length=16)
    assert encode.report.findings == {
        "dropped, because the chat template's own tokens leave no room for the prompt": [1]
    }


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 60), st.integers(23, 80))
def test_cutting_respects_the_limit_and_leaves_some_of_the_question_and_of_each_answer(encode, q, c, r, limit):
    prompt, chosen, rejected = encode(chat("q" * q, "c" * c, "r" * r), max_length=limit)
    assert prompt.startswith("<s><turn>user\nq")
    assert prompt.endswith("q</s>\n<turn>assistant\n")
    assert (chosen[0], rejected[0]) == ("c", "r")
    length, uncut = len(encode.example.prompt) + max(map(len, encode.example.answers)), 20 + q + max(c, r) + 2
    assert length == min(limit, uncut)
    assert (uncut > limit) == bool(encode.report.findings)


MARKED = tiny.TEMPLATE.replace(
    "{{ m.content | trim }}</s>{{ '\\n' }}",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>{% endgeneration %}"
    "{% else %}{{ m.content }}</s>{% endif %}{{ '\\n' }}",
)


@pytest.mark.parametrize(("template", "expected"), [(tiny.TEMPLATE, "A1</s>\nA2</s>\n"), (MARKED, "A1</s>A2</s>")])
def test_a_conversation_trains_on_the_assistants_turns_only(encode, template, expected):
    messages = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2"), user("Q3")]
    encode({"messages": messages}, objective="sft", template=template)
    assert encode.tokenizer.decode(encode.example.answers[0][encode.example.trained].tolist()) == expected


def test_sft_takes_text_or_a_prompt_and_completion(encode):
    assert encode({"text": "hello"}, objective="sft") == ["<s>", "hello</s>"]
    assert encode({"text": "hello"}, objective="sft", max_length=4) == ["<s>", "hel"]
    assert encode({"prompt": "1+1=", "completion": 2}, objective="sft") == ["<s>1+1=", "2</s>"]


def test_typed_text_parts_and_template_options_reach_the_template(encode):
    row = chat([{"type": "text", "text": "hi"}]) | {"chat_template_kwargs": '{"mood": "calm"}'}
    assert encode(row, template="{{ mood }}" + tiny.TEMPLATE)[0].startswith("calm<s><turn>user\nhi<")


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (GOOD | {"question": "q?"}, {}, "field 'prompt': it or 'question' could be meant"),
        ({"chosen": "yes", "rejected": "no"}, {}, "field 'prompt': it is missing"),
        ({"prompt": "p", "chosen": "c"}, {}, "field 'rejected': it is missing"),
        (GOOD | {"chosen": {"a": 1}}, {}, "field 'chosen': expected text"),
        (GOOD | {"chosen": "\ud800"}, {}, "field 'chosen'.*surrogate"),
        (GOOD | {"prompt": [user("hi")]}, {}, "field 'chosen'.*both be text"),
        (chat("hi") | {"chosen": [user("x")]}, {}, "field 'chosen': it starts with a user turn"),
        (chat("hi") | {"prompt": [{"from": "human"}]}, {}, r"field 'prompt\[0\]': expected"),
        (chat("hi") | {"prompt": [{"role": "usr", "content": "x"}]}, {}, "unknown role 'usr'"),
        (chat([{"type": "image"}]), {}, "reads text only"),
        (chat("hi") | {"tools": [{"type": "function"}]}, {}, "leaves out its tools"),
        (chat("hi") | {"chosen": [{"role": "assistant", "tool_calls": [{"id": 1}]}]}, {}, "tool_calls': expected"),
        (chat("hi") | {"chosen": [{"role": "assistant", "tool_calls": [{"name": "f"}]}]}, {}, "out its tool_calls"),
        (chat("hi"), {"template": None}, "no chat template"),
        (chat("hi"), {"template": "{{ raise_exception('Alternate') }}"}, r"refuses these messages \(Alternate\)"),
        (GOOD | {"prompt": "p" * 600}, {}, "has 603 tokens, but the model has 512 positions"),
        (GOOD | {"prompt": "ab"}, {"model": {"vocab_size": 260}}, "token 262, but the model has only 260"),
        ({"answer": "a"}, {"objective": "sft"}, "SFT needs the fields"),
        ({"instruction": "q", "text": "a"}, {"objective": "sft"}, "field 'instruction'"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(encode, row, options, message):
    with pytest.raises(UserError, match=f"train_data row 1.*{message}"):
        encode(GOOD, row, **options)


def test_data_with_nothing_usable_is_refused_with_the_reasons(encode):
    with pytest.raises(UserError, match=r"(?s)no usable records.*chosen is null"):
        encode(GOOD | {"chosen": None})
