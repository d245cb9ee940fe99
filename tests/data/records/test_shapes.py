import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl import UserError
from jaxrl.data.records.columns import FIELDS, Renaming
from jaxrl.data.records.record import Dropped, Record
from jaxrl.data.records.shapes import reshape
from tests import tiny, tiny_seq2seq
from tests.tiny import assistant, user

SYSTEM = {"role": "system", "content": "Be brief."}
ANSWERS = {"chosen": "yes", "rejected": "no"}
GRPO = {"name": "grpo", "rewards": "exact_match", "max_completion_length": 4}


def header(*turns):
    """What the tiny template writes for these turns, and then for the assistant."""
    return "<s>" + "".join(f"<turn>{x['role']}\n{x['content']}</s>\n" for x in turns) + "<turn>assistant\n"


def said(speaker, text):
    return {"from": speaker, "value": text}


def whole(*turns):
    return {name: [*turns, assistant(text)] for name, text in ANSWERS.items()}


@pytest.mark.parametrize(
    ("row", "turns", "shape"),
    [
        ({"prompt": [user("Q")], **whole()}, [user("Q")], "TRL (prompt, chosen, rejected)"),
        (whole(user("Q")), [user("Q")], "TRL (chosen, rejected)"),
        ({"prompt": np.array([SYSTEM, user("Q")]), "history": np.array([]), **whole()}, [SYSTEM, user("Q")], "TRL"),
        (whole({"role": "User ", "content": "Q"}), [user("Q")], "TRL (chosen, rejected)"),
        ({"instruction": "Q", "input": "I", **ANSWERS}, [user("Q\n\nI")], "Alpaca (instruction, input, chosen, rej"),
        ({"instruction": "Q", "input": "", **ANSWERS}, [user("Q")], "Alpaca (instruction, input, chosen, rej"),
        ({"instruction": "Q", "history": [["a", "b"]], **ANSWERS}, [user("a"), assistant("b"), user("Q")], "Alpaca"),
        ({"system": "Be brief.", "question": "Q", **ANSWERS}, [SYSTEM, user("Q")], "Orca (question, system, chosen"),
        ({"system": "", "question": "Q", **ANSWERS}, [user("Q")], "Orca"),
        ({"system": "Be brief.", "input": "Q", **ANSWERS}, [SYSTEM, user("Q")], "Orca"),
        ({"system": "Be brief.", "prompt": [user("Q")], **whole()}, [SYSTEM, user("Q")], "TRL"),
        ({"question": "Q", **ANSWERS}, [user("Q")], "Q&A"),
        ({"prompt": None, "conversation": [user("Q")], **ANSWERS}, [user("Q")], "TRL (conversation, chosen"),
        ({"prompt": "Q", **whole()}, [user("Q")], "Q&A"),
        ({"prompt": "Q\n", **whole(user("Q")), "messages": whole(user("Q"))["chosen"]}, [user("Q")], "UltraFeedback"),
        (
            {"conversations": [said("human", "Q")], "chosen": said("gpt", "yes"), "rejected": said("gpt", "no")},
            [user("Q")],
            "ShareGPT (conversations, chosen, rejected)",
        ),
        ({k: [said("Human", "Q"), said("gpt", v)] for k, v in ANSWERS.items()}, [user("Q")], "ShareGPT"),
        ({" Instruction": "Q", "CHOSEN ": "yes", "Rejected": "no", "prompt": None}, [user("Q")], "Alpaca"),
    ],
)
def test_each_shape_of_pair_gives_the_conversation_that_it_means(read, row, turns, shape):
    dataset = read((row,))
    assert read.texts(dataset) == [[header(*turns), "yes</s>\n", "no</s>\n"]]
    assert f"read as {shape}" in next(dataset.report.summary())
    assert dataset.report.unused_fields == ["messages"] * ("messages" in row)


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        ({"instruction": "Q", "input": "I", "output": "A"}, [user("Q\n\nI")]),
        ({"instruction": "Q", "input": "", "output": "A", "text": "### Task: Q ### Answer: A"}, [user("Q")]),
        ({"instruction": "Q", "context": "I", "response": "A"}, [user("Q\n\nI")]),
        ({"System Prompt": "Be brief.", "question": "Q", "response": "A"}, [SYSTEM, user("Q")]),
        ({"question": "Q", "answer": "A"}, [user("Q")]),
        ({"conversations": [said("system", "Be brief."), said("human", "Q"), said("gpt", "A")]}, [SYSTEM, user("Q")]),
        ({"system": "Be brief.", "messages": [user("Q"), assistant("A")], "prompt": "Q"}, [SYSTEM, user("Q")]),
        ({"messages": [user("Q")], "response": "A"}, [user("Q")]),
        ({"prompt": "", "completion": "", "messages": [user("Q"), assistant("A")]}, [user("Q")]),
        ({"prompt": None, "completion": None, "text": None, "messages": [user("Q"), assistant("A")]}, [user("Q")]),
    ],
)
def test_each_shape_of_demonstration_trains_on_its_answer(read, row, turns):
    assert read.texts(read((row,), "sft")) == [[header(*turns), "A</s>\n"]]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "Q"}, header(user("Q"))),
        ({"Instruction": "Q", "input": "I"}, header(user("Q\n\nI"))),
        ({"conversations": [said("human", "Q"), said("gpt", "A")]}, header(user("Q"))),
        ({"prompt": "Q", **whole(user("Q"))}, header(user("Q"))),
        (whole(user("Q")), header(user("Q"))),
        ({"prompt": "Q", "question": "other", "context": {"for": "rewards"}}, "<s>Q"),
    ],
)
def test_each_shape_of_prompt_keeps_its_fields_for_the_rewards(read, row, prompt):
    dataset = read((row | {"Answer": 2.5},), GRPO)
    assert read.texts(dataset) == [[prompt]]
    fields = dataset.examples[0].record.fields
    assert fields.keys() >= row.keys()
    assert fields["Answer"] == fields["answer"] == 2.5


def test_without_a_chat_template_the_parts_are_set_off_by_blank_lines(read, tmp_path):
    tiny.write_tokenizer(tiny.write_model(tmp_path), template=None)
    row = {"system": "S", "instruction": "Q", "input": "I", **ANSWERS}
    assert read.texts(read((row,), model={"name": tmp_path})) == [["<s>S\n\nQ\n\nI\n\n", "yes</s>", "no</s>"]]


@pytest.mark.parametrize("gap", ["\n\n", "\n"])
def test_transcripts_part_at_the_last_marker_that_they_share(read, gap):
    start = f"{gap}Human: Hi{gap}Assistant: Hello{gap}Human: Go on{gap}Assistant:"
    dataset = read(({"chosen": f"{start} It is so", "rejected": f"{start} It isn't"},))
    assert read.texts(dataset) == [[f"<s>{start}", " It is so</s>", " It isn't</s>"]]
    assert dataset.report.shapes == ["Human/Assistant transcript (chosen, rejected)"]


@pytest.mark.parametrize(
    ("objective", "row", "columns", "expected", "unused"),
    [
        ("dpo", {"prompt": "P", "question": "Q", **ANSWERS}, {"prompt": "prompt"}, "<s>P", "question"),
        ("dpo", {"prompt": "P", "question": "Q", **ANSWERS}, {"question": "question"}, header(user("Q")), "prompt"),
        ("dpo", {"prompt": "P", "question": "Q", **ANSWERS}, {"prompt": "question"}, "<s>Q", "prompt"),
        ("dpo", {"prompt": "P", "input": "I", **ANSWERS}, {"prompt": "prompt"}, "<s>P", "input"),
        ("dpo", {"prompt": "P", "input": "I", **ANSWERS}, {"instruction": "prompt"}, header(user("P\n\nI")), None),
        ("dpo", {"prompt": "P", **whole(user("Q"))}, {"prompt": None}, header(user("Q")), "prompt"),
        ("dpo", {"system": "S", **whole(SYSTEM, user("Q"))}, {"system": None}, header(SYSTEM, user("Q")), "system"),
        ("sft", {"question": "Q", "output": "A", "answer": "B"}, {"output": "output"}, header(user("Q")), "answer"),
        ("sft", {"query": "Q", "output": "A", "text": "T"}, {"output": "output"}, header(user("Q")), "text"),
        ("sft", {"query": "Q", "output": "A", "text": "T"}, {"text": "text"}, "<s>", "query"),
    ],
)
def test_two_readings_are_refused_until_the_columns_are_mapped(read, objective, row, columns, expected, unused):
    with pytest.raises(UserError, match=r"train_data row 0, field .* data\.columns to"):
        read((row,), objective)
    dataset = read((row,), objective, columns=columns)
    assert read.texts(dataset)[0][0] == expected
    assert unused in (dataset.report.unused_fields or [None])


def test_mapped_columns_find_the_header_and_may_swap_names(read, tmp_path):
    (path := tmp_path / "votes.csv").write_text("Votes of March\n\nFrage ;Rejected;Chosen\nQ;A;B\n")
    dataset = read(path, columns={"prompt": "frage", "chosen": "rejected", "rejected": "chosen"})
    assert read.texts(dataset) == [["<s>Q", "A</s>", "B</s>"]]
    assert list(dataset.report.warnings()) == [
        f"{path}: the header is on line 3, and what stands above it is not read."
    ]


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"frage": "Q", **ANSWERS}, {"prompt": "farge"}, "no column 'farge'. Did you mean 'frage'"),
        ({"frage": "Q", **ANSWERS}, {"frage": "prompt"}, "The field comes first: {prompt: frage}"),
        ({"prompt": "Q", **ANSWERS}, {"system": "rules"}, "no column 'rules'"),
        ({"prompt": "Q", "Prompt ": "R", **ANSWERS}, {}, "are both read as 'prompt'"),
        ({"messages": [user("Q"), assistant("A")]}, {}, "'chosen': it is missing.*objective.name=sft"),
        ({"instruction": ["Q"], "input": "I", **ANSWERS}, {}, "expected"),
        ({"instruction": "Q", "input": {"a": 1}, **ANSWERS}, {}, "field 'input': expected text"),
        ({"instruction": "Q", "history": "long ago", **ANSWERS}, {}, "field 'history': expected a list"),
        ({"conversations": [said("narrator", "Q")], **ANSWERS}, {}, "unknown role 'narrator'"),
        ({"prompt": "Q", "chosen": True, "rejected": "no"}, {}, "field 'chosen': expected text"),
    ],
)
def test_a_wrong_mapping_or_field_is_named(read, row, columns, message):
    with pytest.raises(UserError, match=message):
        read((row,), columns=columns)


@pytest.mark.parametrize(
    ("extra", "columns", "unused"),
    [
        ({"Label": "a", "label": "b"}, {}, ["Label", "label"]),
        (
            {"MARGIN": 1, "Margin": 2, "Functions": "f", "functions": "g"},
            {},
            ["Functions", "MARGIN", "Margin", "functions"],
        ),
        ({"Label": "a"}, {"Label": None}, ["Label"]),
    ],
)
def test_a_users_own_columns_may_differ_only_by_case_from_a_field_that_few_runs_read(read, extra, columns, unused):
    assert read(({"prompt": "Q", **ANSWERS, **extra},), columns=columns).report.unused_fields == unused


def test_rewards_get_a_label_under_its_own_name_alone(read):
    """A stored run's digest covers these fields."""
    row = {"Label": "a", "prompt": "Q", "Margin": 2, "answer": "A"}
    assert list(read((row,), GRPO).examples[0].record.fields.items()) == list(row.items())


def test_a_plain_prompt_is_said_to_miss_the_chat_template(read):
    assert read(({"prompt": "Q", **ANSWERS},)).report.shapes == [
        "TRL (prompt, chosen, rejected) without the chat template"
    ]


def test_a_number_stays_as_it_was_written_and_nan_is_a_null(read, tmp_path):
    lines = [
        '{"prompt": 7, "chosen": 3.50, "rejected": 1e3}',
        '{"question": 1.0, "chosen": [{"role": "assistant", "content": 0.10}], "rejected": 12}',
        json.dumps({"prompt": "p", "chosen": float("nan"), "rejected": "r"}),
    ]
    (path := tmp_path / "numbers.jsonl").write_text("\n".join(lines))
    dataset = read(path)
    assert read.texts(dataset) == [["<s>7", "3.50</s>", "1e3</s>"], [header(user("1.0")), "0.10</s>\n", "12</s>\n"]]
    assert dataset.report.findings == {"dropped, because chosen is null": [3]}


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"Source": "a b", "TARGET": "c"}, {}),
        ({"instruction": "a b", "input": "", "output": "c", "source": "the web"}, {}),
        ({"prompt": "a b", "completion": "c"}, {}),
        ({"question": "a b", "answer": "c"}, {}),
        ({"article": "a b", "highlights": "c"}, {"source": "article", "target": "highlights"}),
    ],
)
def test_each_shape_gives_an_encoder_decoder_its_source_and_target(read, tmp_path, row, columns):
    dataset = read((row,), "seq2seq", model={"name": tiny_seq2seq.write_model(tmp_path, "t5")}, columns=columns)
    assert read.texts(dataset) == [["a b</s>", "c</s>"]]


VALUES = [
    None,
    "",
    0,
    1.5,
    True,
    {},
    [],
    [None],
    [["a", "b"]],
    said("gpt", "A"),
    [user("Q")],
    [user("Q"), assistant("A")],
]


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(
    st.dictionaries(
        st.sampled_from(sorted(FIELDS)), st.sampled_from(VALUES) | st.none().map(lambda _: "own"), max_size=7
    ),
    st.sampled_from([{}, ANSWERS]),
    st.sampled_from(["preference", "sft", "prompt", "seq2seq", "text"]),
    st.booleans(),
    st.lists(st.sampled_from(sorted(FIELDS)), max_size=1),
)
def test_any_fields_are_read_reported_or_refused_and_none_vanishes(row, answers, kind, has_template, chosen):
    row = {name: f"<{name}>" if value == "own" else value for name, value in (answers | row).items()}
    renaming = Renaming({name: name for name in chosen}, kind == "prompt")
    try:
        record, shape = reshape(Record(row, 1, "row 1"), renaming, kind, has_template)
    except (UserError, Dropped):
        return
    for name, value in row.items():
        assert value != f"<{name}>" or value in repr(record.fields) or name in shape.ignored
