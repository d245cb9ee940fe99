"""Every tool's way of writing a conversation gives the same example."""

import csv
import json
import random

import datasets
import pandas
import pyarrow.parquet
import pytest

from jaxrl import UserError
from tests import tiny
from tests.data.chats import (
    PLAIN,
    SYSTEM,
    TOOL_USE,
    TOOL_USE_TEXT,
    WITH_TOOLS,
    call,
    calling,
    prepare,
    result,
    schema,
    trained_as,
)
from tests.tiny import assistant, user

CALL_TEXT = '{"name": "stock", "arguments": {"item": "fig"}}'
AS_TEXT = {"name": "stock", "arguments": '{"item":"fig"}'}
PAIR_TEXT = "<turn>user:Q</s><turn>assistant:«yes</s>no</s>»"


def said(speaker, text, **others):
    return {"from": speaker, "value": text, **others}


def by(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TOOL_USE},
        {"messages": json.dumps(TOOL_USE)},
        {"messages": repr(TOOL_USE)},
        {"prompt": TOOL_USE[:1], "completion": TOOL_USE[1:]},
        {"messages": [TOOL_USE[0], calling({"id": "7", "function": AS_TEXT}), *TOOL_USE[2:]]},
        *(
            {"messages": [TOOL_USE[0], calling({"name": "stock", key: {"item": "fig"}, "type": kind}), *TOOL_USE[2:]]}
            for key, kind in [("parameters", "function"), ("args", "tool_call"), ("input", "tool_use")]
        ),
        {"messages": [TOOL_USE[0], assistant("") | {"tool_calls": f"[{CALL_TEXT}]"}, result(12), TOOL_USE[3]]},
        {"messages": [TOOL_USE[0], assistant(None) | {"function_call": AS_TEXT}, by("function", "12"), TOOL_USE[3]]},
        {"messages": [TOOL_USE[0], by("tool_call", CALL_TEXT), by("tool_response", "12"), by("model", "A dozen.")]},
        {"messages": [*TOOL_USE[:2], by("ipython", "12"), assistant("A dozen.") | {"tool_calls": []}]},
        {"messages": [user([{"type": "text", "value": "Figs?"}]), *TOOL_USE[1:]]},
        {"messages": [*TOOL_USE[:3], {"role": "model", "parts": [{"text": "A "}, {"text": "dozen."}]}]},
        {
            "conversations": [
                said("human", "Figs?", weight=0.0),
                said("function_call", CALL_TEXT),
                said("observation", "12"),
                said("gpt", "A dozen.", weight=1.0),
            ]
        },
        {"conversations": [said("human", "Figs?"), said("gpt", "", tool_calls=[call(item="fig")]), *TOOL_USE[2:]]},
    ],
)
def test_each_spelling_of_a_tool_call_scores_the_assistants_turns_alone(row):
    dataset, texts = prepare([row])
    assert texts == [TOOL_USE_TEXT]
    assert not dataset.report.findings
    assert not dataset.report.unused_fields


@pytest.mark.parametrize(
    "row",
    [
        {
            "input": {"messages": [user("Q")]},
            "preferred_output": [assistant("yes")],
            "non_preferred_output": [assistant("no")],
        },
        {"messages": [user("Q"), assistant("yes")], "rejected_response": "no"},
        {"messages": [user("Q"), assistant("yes")], "rejected_messages": [user("Q"), assistant("no")]},
        {"query": "Q", "response": "yes", "rejected_response": "no"},
        {
            "conversations": json.dumps([said("human", "Q")]),
            "chosen": json.dumps(said("gpt", "yes")),
            "rejected": json.dumps(said("gpt", "no")),
        },
        {
            "prompt": json.dumps([user("Q")]),
            "chosen": json.dumps([assistant("yes")]),
            "rejected": str([assistant("no")]),
        },
    ],
)
def test_each_layout_of_a_pair_is_read(row):
    dataset, texts = prepare([row], objective="dpo")
    assert texts == [PAIR_TEXT]
    assert not dataset.report.unused_fields


def test_a_pair_scores_no_tool_result():
    row = {"prompt": TOOL_USE[:1], "chosen": TOOL_USE[1:], "rejected": [assistant("None.")]}
    assert trained_as(row, objective="dpo") == (TOOL_USE_TEXT.removesuffix("»") + "None.</s>»", [])


def test_calls_in_messages_of_their_own_join_the_turn_before_them():
    row = {"messages": [user("Q"), assistant("Wait."), by("tool_call", CALL_TEXT), by("tool_call", CALL_TEXT)]}
    assert trained_as(row)[0].endswith('«Wait.[stock{"item": "fig"}stock{"item": "fig"}]</s>»')


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_sharegpt_keeps_its_reasoning(key):
    row = {"conversations": [said("human", "Q"), said("gpt", "A", **{key: "Hm."})]}
    assert trained_as(row) == ("<turn>user:Q</s><turn>assistant:«(Hm.)A</s>»", [])


@pytest.mark.parametrize(
    ("given", "text"), [({"é": [1, 2.5]}, '{"é": [1, 2.5]}'), ([1, "a"], '[1, "a"]'), (0.5, "0.5")]
)
def test_a_result_that_is_not_text_is_written_as_json(given, text):
    assert f"<turn>tool:{text}</s>" in trained_as({"messages": [*TOOL_USE[:2], result(given), TOOL_USE[3]]})[0]


@pytest.mark.parametrize("field", ["tools", "functions"])
def test_a_bare_schema_is_the_same_tool_as_a_wrapped_one(field):
    tool = schema("stock", item="string")
    text, _ = trained_as({"messages": TOOL_USE, field: json.dumps([tool["function"]])})
    assert text == f"<turn>tools:{json.dumps([tool])}</s>{TOOL_USE_TEXT}"


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"loss": False}, {"train": "false"}, {"training": 0}, {"masked": True}]
)
def test_a_turn_that_is_marked_so_is_read_but_not_scored(flag):
    messages = [user("Q"), assistant("Wrong.") | flag, user("No."), assistant("Right.") | {"weight": 1}]
    expected = "<turn>user:Q</s><turn>assistant:Wrong.</s><turn>user:No.</s><turn>assistant:«Right.</s>»"
    marked = PLAIN.replace(
        "{{ m.content }}</s>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>{% endgeneration %}"
        "{% else %}{{ m.content }}</s>{% endif %}",
    )
    for template in (PLAIN, marked):
        assert trained_as({"messages": messages}, template) == (expected, [])
    assert trained_as({"prompt": messages[:1], "completion": messages[1:]}) == (expected, [])


@pytest.mark.parametrize(
    ("row", "finding"),
    [
        ({"messages": [user("Q"), assistant("A") | {"score": 3}]}, "a message has the key 'score', which nothing"),
        ({"messages": [user("Q") | {"name": "Ada"}, assistant("A")]}, "a message has the key 'name', which nothing"),
        ({"messages": [user("Q") | {"weight": 1}, assistant("A")]}, "a turn is marked for training, but only"),
        ({"messages": [user("Q"), assistant("A") | {"weight": 0}]}, "dropped, because no assistant turn is marked"),
        ({"messages": [assistant("Hi"), user("Q"), assistant("A")]}, "the assistant speaks first"),
        ({"messages": [user("Q"), assistant("A"), user("Bye")]}, "the turns after the last scored answer"),
        ({"messages": [user("Q"), calling(call(a=None))]}, "nulls in tools, calls or results are left out"),
        ({"messages": [*TOOL_USE[:2], result({"a": None}), TOOL_USE[3]]}, "nulls in tools, calls or results"),
        ({"messages": [user("Q"), calling({"name": "f", "kwargs": {"a": 1}})]}, "a call has the key 'kwargs'"),
        ({"messages": [user([{"type": "text", "text": "Q", "tone": 1}]), assistant("A")]}, "a part of a message has"),
        ({"instruction": "Write a chat.", "output": json.dumps(TOOL_USE)}, "output spells a whole conversation"),
        ({"messages": TOOL_USE, "label": 0}, "label marks the answer as bad"),
        ({"messages": [user("Q"), calling({"name": "f", "arguments": "{a"})]}, "a call's arguments are not a JSON"),
        ({"messages": TOOL_USE, "label": False}, "label marks the answer as bad, but SFT trains on it: remove"),
        ({"messages": TOOL_USE, "Label": "FALSE"}, "label marks the answer as bad"),
        ({"messages": TOOL_USE, "kto_tag": 0}, "kto_tag marks the answer as bad"),
        ({"messages": TOOL_USE, "chat_template_kwargs": {"mood": 1}}, "the chat template does not read 'mood'"),
    ],
)
def test_what_is_not_trained_as_it_was_written_is_reported(row, finding):
    report = prepare([{"messages": TOOL_USE, "label": True}, row])[0].report
    assert [(reason[: len(finding)], rows) for reason, rows in report.findings.items()] == [(finding, [1])]


def test_a_key_that_the_template_reads_is_not_reported():
    row = {"messages": [user("Q") | {"name": "Ada"}, assistant("A")]}
    text = "<turn>userAda:Q</s><turn>assistant:«A</s>»"
    assert trained_as(row, PLAIN.replace("{{ m.role }}", "{{ m.role }}{{ m.name }}")) == (text, [])


def test_a_conversation_that_a_task_is_about_stays_text():
    chat = json.dumps([user("Hi"), assistant("Hello")])
    text, findings = trained_as({"instruction": "Summarise.", "input": chat, "output": "Greetings."})
    assert chat in text.partition("«")[0]
    assert (text.partition("«")[2], findings) == ("Greetings.</s>»", [])


def test_a_null_in_arguments_that_are_json_text_is_kept():
    row = {"messages": [user("Q"), calling({"name": "f", "arguments": '{"a": null}'})]}
    assert trained_as(row) == ('<turn>user:Q</s><turn>assistant:«[f{"a": null}]</s>»', [])


@pytest.mark.parametrize("answer", ['[{"role": "CEO", "content": "Ada"}]', '[{"value": 3}]', "[{ not JSON"])
def test_an_answer_that_is_a_list_but_no_conversation_stays_text(answer):
    assert trained_as({"prompt": "Q", "completion": answer})[0] == f"<s>Q«{answer}</s>»"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user("Q"), assistant("A") | {"weight": 0.5}]}, r"messages\[1\].weight': expected 0, 1"),
        ({"messages": [user("Q"), assistant("A") | {"weight": 0, "loss": True}]}, "loss and weight contradict"),
        ({"messages": [user("Q"), assistant("A") | {"thinking": "a", "reasoning": "b"}]}, "different texts"),
        ({"messages": [user("Q"), by("function_call", "stock(fig)")]}, "tool_calls': not valid JSON"),
        ({"prompt": '[{"role": "user", "content": "Q"', "completion": "A"}, "starts like a list of messages"),
        ({"messages": [user("Q"), assistant([{"type": "text", "text": "A", "weight": 0}])]}, "Only a whole turn"),
        ({"messages": TOOL_USE, "tools": "[1]"}, "field 'tools': expected a list of objects"),
    ],
)
def test_a_malformed_conversation_is_refused_with_its_field(row, message):
    with pytest.raises(UserError, match=f"row 0.*{message}"):
        prepare([row])


def random_record(rng):
    def text():
        return (
            "".join(rng.choices(["a", "é", " ", "\n", '"', "'", ",", "\\", "天", "[{", "7"], k=rng.randint(1, 9))) + "z"
        )

    # Arrow keeps one order of keys for a column, so each tool has keys of its own.
    tools = {"stock": {"item": text()}, "add": {"a": rng.randint(0, 9), "b": [1, 2]}, "move": {"to": {"x": True}}}
    used = rng.sample(sorted(tools), rng.randint(0, 2))
    messages = [SYSTEM] if rng.random() < 0.5 else []
    for name in [*used, None]:
        messages.append(user(text()))
        if name:
            messages += [calling(call(name, **tools[name]), content=rng.choice([None, text()])), result(text())]
        extra = rng.choice([{}, {"reasoning_content": text()}, {"weight": int(not name)}])
        messages.append(assistant(text()) | extra)
    return {"messages": messages, "tools": [schema(name, **dict.fromkeys(tools[name], "any")) for name in used]}


@pytest.mark.parametrize("seed", range(2))
def test_random_conversations_give_the_same_tokens_from_every_format(read, tmp_path, seed):
    rng = random.Random(seed)
    rows = [random_record(rng) for _ in range(40)]
    as_text = [{key: json.dumps(value) for key, value in row.items()} for row in rows]
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["messages", "tools"])
        writer.writeheader()
        writer.writerows(as_text)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(as_text), tmp_path / "text.parquet")
    pandas.DataFrame(rows).to_csv(tmp_path / "pandas.csv", index=False)
    sources = [tiny.write_lines(tmp_path / "a.jsonl", rows), tiny.write_lines(tmp_path / "text.jsonl", as_text)]
    sources += [tmp_path / name for name in ("a.csv", "pandas.csv", "a.parquet", "text.parquet")]
    sources += [tuple(datasets.Dataset.from_list(rows)), tuple(datasets.Dataset(pyarrow.Table.from_pylist(rows)))]
    (template := tmp_path / "template.jinja").write_text(WITH_TOOLS)
    expected, texts = prepare(rows, max_length=2000)
    assert not any("null" in text for text in texts)
    model = {"name": tiny.write_model(tmp_path / "model", max_position_embeddings=2000)}
    for source in sources:
        dataset = read(source, "sft", model=model | {"chat_template_path": template}, max_length=2000)
        assert dataset.digest == expected.digest, source
