"""Damaged input gives a result or a clear error: a few seeded inputs, and the smallest of each kind of failure."""

import io
import json
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from jaxrl import UserError
from tests.damaged import calls, configs, files, shards
from tests.damaged.runner import LONGEST_MESSAGE
from tests.tiny import assistant, user

RUN = 100_000
DEEP = '[{"a":' * 300 + "0" + "}]" * 300
CHAT = {"messages": [user("Q"), assistant("A")]}


@pytest.fixture(autouse=True)
def _no_hang():
    """The long inputs below would take minutes if the time grew with their square."""
    before = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("over the time limit"))
    signal.setitimer(signal.ITIMER_PROF, 10)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)


def refusal(read, *arguments):
    with pytest.raises(UserError) as caught:
        read(*arguments)
    assert len(str(caught.value)) <= LONGEST_MESSAGE
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory needs Linux")
def test_no_seeded_input_fails():
    command = [sys.executable, "-m", "tests.damaged", "--count", "10"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def calling(arguments):
    return {"messages": [user("Q"), assistant("") | {"tool_calls": [{"name": "f", "arguments": arguments}]}]}


RECORDS = {
    "a surrogate in a call": ("sft", calling({"a": "\ud800"}), "half of a surrogate pair"),
    "a surrogate in a tool": ("sft", CHAT | {"tools": [{"name": "\ud800"}]}, "half of a surrogate pair"),
    "deep text": ("sft", CHAT | {"chat_template_kwargs": f'{{"a": {DEEP}}}'}, "over 64 levels"),
    "a tuple as a key": ("sft", {"messages": "[{'role': 'tool', 'content': {(1,): 2}}]"}, "starts like a list"),
    "a long name": ("dpo", {"a" * RUN: 1}, "'chosen': it is missing"),
    "a long number": ("kto", CHAT | {"label": "1" * RUN + "x"}, "Write true or 1"),
}


@pytest.mark.parametrize("case", RECORDS)
def test_an_odd_record_is_refused_by_its_line(tmp_path, case):
    objective, row, expected = RECORDS[case]
    message = refusal(files.read_file, tmp_path / "a.jsonl", json.dumps(row).encode(), objective)
    assert "a.jsonl line 1" in message
    assert expected in message


def test_a_header_may_have_any_number_of_cells(tmp_path):
    assert len(files.read_file(tmp_path / "a.csv", b"text" + b"," * 60_000 + b"\nab\n", "sft")) == 1


def test_a_date_past_the_year_9999_is_refused(tmp_path):
    pa.parquet.write_table(pa.table({"day": pa.array([2**30], pa.date32())}), file := io.BytesIO())
    assert "has a date" in refusal(files.read_file, tmp_path / "a.parquet", file.getvalue(), "sft")


def test_a_tfrecord_with_sound_checksums_may_still_be_damaged(tmp_path):
    _, (first, second), read = shards.prepared(tmp_path, "tfrecord")
    assert "row 0: it does not match" in refusal(read, shards.as_tfrecord([first[:-1], second]))
    assert "cut short or damaged" in refusal(read, shards.with_checksum(struct.pack("<Q", 2**63)))


CONFIGS = {
    "!!bool maybe": "not valid YAML",
    "!!set [a]": "not valid YAML",
    "!!binary /w==": "not valid YAML",
    '"\\U7fffffff"': "not valid YAML",
    '"\\ud800"': "not valid Unicode",
    configs.MERGES: "must hold sections",
    "a" * RUN: "model is a section",
}


@pytest.mark.parametrize("value", CONFIGS, ids=range(len(CONFIGS)))
def test_an_odd_value_in_a_config_file_is_refused(tmp_path, value):
    assert CONFIGS[value] in refusal(configs.read_yaml, tmp_path / "a.yaml", f"model: {value}".encode())


OVERRIDES = {
    b"train.steps=" + b"[" * RUN: "too deeply nested",
    b"train.steps=" + configs.ALIASES.encode(): "too large",
    b"data.chat_template_kwargs={a: &x [*x]}": "too deeply nested",
    b"data.chat_template_kwargs" + b".a" * 2000 + b"=1": "not an override",
    b"train.steps=[!!bool maybe]": "cannot read",
    b"data.chat_template_kwargs.a=\xff": "not valid Unicode",
    b"objective.name=" + b"a" * RUN: "Choose from",
}


@pytest.mark.parametrize("override", OVERRIDES, ids=range(len(OVERRIDES)))
def test_an_odd_override_is_refused(override):
    assert OVERRIDES[override] in refusal(configs.read_override, override)


@pytest.mark.parametrize(
    ("dialect", "turn", "arguments"),
    [
        ("qwen3-coder", " " * RUN + ".", []),
        ("qwen3-coder", "<tool_call><function=f><parameter=a>" + " " * RUN + "</tool_call>", [{}]),
        ("qwen3-coder", "<tool_call><function=f>" + "<parameter=a>" * (RUN // 10) + "</tool_call>", [{}]),
        ("olmo-3", "<function_calls>f(" + "a" * RUN + ")</function_calls>", [{}]),
        ("olmo-3", "<function_calls>f(" + "a=" * (RUN // 2) + '")</function_calls>', []),
        ("olmo-3", '<function_calls>f(a="x)</function_calls>', []),
    ],
    ids=range(6),
)
def test_a_turn_that_runs_on_is_read_in_time(dialect, turn, arguments):
    message = calls.reader_of(dialect)(f"{turn}</s>")
    assert [call["function"]["arguments"] for call in message.get("tool_calls", ())] == arguments
