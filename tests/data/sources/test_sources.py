import csv
import gzip
import io
import json
import os
import pickle
import tarfile
import threading
import time

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxrl import UserError
from jaxrl.data.records.limits import MAX_CHARACTERS
from jaxrl.data.sources import open_rows, open_sources
from jaxrl.data.sources.config import SourceConfig
from jaxrl.data.sources.readers import json_text
from tests import tiny
from tests.data.reading import fields_of, rows_of

ROWS = [
    {"prompt": 'Say "é\u2028ü", twice;\nthen stop', "chosen": "007", "rejected": "NA"},
    {"prompt": "1,5\f", "chosen": " 3.50", "rejected": ""},
]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def table(rows, delimiter=",", header=None, **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([header or list(rows[0]), *([row[name] for name in rows[0]] for row in rows)])
    return text.getvalue()


WRITERS = {
    "lines.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "lines.json": lambda rows: "\n \n".join(json.dumps(row) for row in rows),
    "compact.json": lambda rows: json.dumps(rows, ensure_ascii=False),
    "indented.jsonl": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "from-jq.json": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "json.txt": lambda rows: "\n".join(json.dumps(row) for row in rows),
    "commas.csv": table,
    "quoted.csv": lambda rows: table(rows, quoting=csv.QUOTE_ALL),
    "semicolons.CSV": lambda rows: "sep=;\n" + table(rows, ";") + ";;\n\n",
    "titled.csv": lambda rows: "Prompt, and two answers,\n,,\n" + table(rows),
    "tabs.tsv": lambda rows: table(rows, "\t"),
    "excel-unicode.txt": lambda rows: table(rows, "\t"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_encodings_line_ends_and_gzip_change_nothing(save, name):
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]:
        for newline in ["\n", "\r\n", "\r"]:
            contents = WRITERS[name](ROWS).replace("\n", newline).encode(encoding)
            assert fields_of(save(name, contents)) == ROWS, (encoding, newline)
    assert fields_of(save(f"{name}.gz", gzip.compress(contents))) == ROWS


cells = st.text(st.sampled_from('ab ,;"\t\n\\{}[]07.é\u2028\x85\f😀'), max_size=12)


@seeded
@given(st.lists(st.fixed_dictionaries({"prompt": cells.map("p{}".format), "chosen": cells}), min_size=1, max_size=5))
@example([{"prompt": "p", "chosen": "\n\t"}])
def test_any_text_comes_back_as_it_was_written(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("written")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_BLOCK", 7)
        for name, write in WRITERS.items():
            (folder / name).write_bytes(write(rows).encode())
            (source,) = open_sources(SourceConfig(path=folder / name))
            is_same = [getattr(row, "fields", None) for row in source] == rows
            assert is_same or "may or may not be part of its text" in str(list(source.with_remarks())), name
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet", row_group_size=2)
    assert rows_of(folder / "rows.parquet") == list(enumerate(rows))


@seeded
@given(st.sampled_from(list(WRITERS)), st.data())
def test_a_damaged_file_gives_rows_or_a_message_and_never_a_crash(tmp_path_factory, name, data):
    contents = WRITERS[name](ROWS).encode()
    start = data.draw(st.integers(0, len(contents)))
    end = data.draw(st.integers(start, len(contents)))
    path = tmp_path_factory.mktemp("damaged") / name
    path.write_bytes(contents[:start] + data.draw(st.binary(max_size=3)) + contents[end:])
    try:
        outcomes = fields_of(path)
    except UserError as error:
        outcomes = [str(error)]
    assert all(isinstance(outcome, dict) or name in outcome for outcome in outcomes)


@pytest.mark.parametrize(
    ("name", "numbers"),
    [("lines.json", [1, 3]), ("compact.json", [0, 1]), ("indented.jsonl", [2, 7]), ("titled.csv", [4, 6])],
)
def test_a_row_is_numbered_by_the_line_on_which_it_starts(save, name, numbers):
    assert [number for number, _ in rows_of(save(name, WRITERS[name](ROWS)))] == numbers


@pytest.mark.parametrize("quoted", ['"Hello," he said.', '"Hello"', '"Never closed', 'A 5" nail'])
def test_a_bare_tsv_keeps_its_quotes(save, quoted):
    path = save("bare.tsv", f"source\ttarget\n{quoted}\tb\nc\td\n")
    assert fields_of(path) == [{"source": quoted, "target": "b"}, {"source": "c", "target": "d"}]


@pytest.mark.parametrize("write", [json.dumps, repr], ids=["json", "pandas"])
def test_messages_in_a_cell_are_read_as_messages(save, write):
    messages = [tiny.user("it's"), tiny.assistant("so")]
    assert fields_of(save("chats.csv", table([{"messages": write(messages)}]))) == [{"messages": messages}]


@pytest.mark.parametrize(
    ("contents", "chosen"),
    [('prompt, chosen\na, "b, c"\n', "b, c"), ("prompt,chosen\na, b\n", " b"), ("prompt, chosen\na, b\na,c\n", " b")],
)
def test_a_space_after_a_separator_is_text_unless_the_whole_table_is_typed_so(save, contents, chosen):
    assert fields_of(save("typed.csv", contents))[0] == {"prompt": "a", "chosen": chosen}


def test_tables_that_were_joined_or_have_an_index_column_are_read(save):
    part = ",text,\n0,a,\n"
    assert fields_of(save("joined.csv", f"{part}\ufeff{part}")) == [{"column 1": "0", "text": "a"}] * 2


def test_plain_text_gives_each_line_that_is_not_blank_with_its_number(save):
    path = save("play.txt", "\ufeff[Enter]\r\n\r\n  A question, an answer\fmore\rstill\r\n \r\n007")
    expected = [(1, "[Enter]"), (3, "  A question, an answer\fmore\rstill"), (5, "007")]
    assert rows_of(path) == [(number, {"text": text}) for number, text in expected]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.jsonl", b'{"text": \n', "line 2: not valid JSON"),
        ("a.jsonl", b"```json\n", "a Markdown code fence"),
        ("a.jsonl", b"// a\n", "a comment"),
        ("a.jsonl", b"{'text': 'a'}\n", "a single quote"),
        ("a.jsonl", b'{"text": "a", }\n', "comma"),
        ("a.jsonl", b'{"text": "caf\xe9"}\n', "line 2: this is not UTF-8"),
        ("a.jsonl", b'["text"]\n', "line 2: expected one object"),
        ("a.jsonl", b'{"text": "a", "text": "b"}\n', "'text' appears twice"),
        ("a.jsonl", b"[" * 100_000 + b"\n", "line 2: the row is nested over 64"),
        ("a.jsonl", b'{"text":' + b"[" * 70 + b"]" * 70 + b"}\n", "line 2: the row is nested over 64"),
        ("a.csv", b"a,b,c\n", "line 3: the row has 3 cells, but the header names 2"),
        ("a.csv", b"a\n", "line 3: the row has 1 cells"),
        ("a.csv", b'"a" b,c\n', "line 3: a quote that opens here"),
        ("a.csv", b"caf\xe9,b\n", "line 3: this is not UTF-8"),
        ("a.csv", b"[{'role': 'user'} {}],b\n", "line 3: the column 'text' starts like a list"),
        ("a.txt", b"a\0b\0\n", "line 2: this holds a NUL"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_and_the_next_is_still_read(save, name, contents, message):
    header, good = {"a.jsonl": (b"", b'{"text": "ok"}\n'), "a.csv": (b"text,id\n", b"ok,1\n")}.get(
        name, (b"", b"okay\n")
    )
    first, bad, last = fields_of(save(name, header + good + contents + good))
    assert message in bad
    assert first == last


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"}', "line 3.*closing ] is missing"),
        ("a.json", b'[{"text": "a"}, {"text": b}]', "row 1: not valid JSON"),
        ("a.json", b"[" * 100_000, "nested over 64"),
        ("a.csv", b"en,ro\nyes,da\n", "'en,ro'.*data.columns"),
        ("a.csv", b"text,text\na,b\n", "line 1.*'text' appears twice"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "cut short or damaged"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("a.pkl", pickle.dumps(ROWS), "is a pickle"),
        ("a.xlsx", b"PK\x03\x04", "save the sheet as CSV"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(save, name, contents, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        rows_of(save(name, contents))


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.jsonl", '{"text": "%s"}'), ("a.json", '[{"text": "%s"}]'), ("a.csv", "text\n%s"), ("a", "%s")],
)
def test_a_huge_row_is_refused_quickly(save, name, form):
    path, start = save(name, form % ("a" * (MAX_CHARACTERS + 9))), time.process_time()
    try:
        message = fields_of(path)[0]
    except UserError as error:
        message = str(error)
    assert "over 16,777,216 characters" in message
    assert time.process_time() - start < 5


def test_a_row_that_holds_itself_is_refused():
    row = {"text": []}
    row["text"].append(row)
    assert "nested" in next(iter(open_rows([row]))).message


def test_aligned_files_pair_their_lines_however_they_were_saved(save, tmp_path):
    save("train.source", "\ufeffone\u2028\fstill one\r\ntwo\rstill two\r\n\r\n")
    save("train.target", "unu\ndoi".encode("utf-16"))
    for split in ("val", "test"):
        save(f"{split}.source.gz", gzip.compress(split.encode())), save(f"{split}.target.gz", gzip.compress(b"t"))
    expected = [
        (1, {"source": "one\u2028\fstill one", "target": "unu"}),
        (2, {"source": "two\rstill two", "target": "doi"}),
    ]
    assert rows_of(tmp_path) == rows_of(tmp_path / "train.source") == rows_of(tmp_path / "train.*") == expected
    assert fields_of(tmp_path, "eval") == [{"source": "val", "target": "t"}]
    assert fields_of(tmp_path, "eval", split="test") == [{"source": "test", "target": "t"}]


def test_aligned_files_are_refused_if_one_is_missing_or_shorter_and_an_empty_line_is_named(save, tmp_path):
    save("train.source", "a\nb\nc\n")
    with pytest.raises(UserError, match=r"has no train\.target beside it"):
        rows_of(tmp_path)
    save("train.target", "\nb\n")
    with pytest.raises(UserError, match=r"train\.source has 3 lines, but .*train\.target has 2"):
        rows_of(tmp_path)
    save("train.target", "a\n \n\n")
    assert [f"train.target line {n}: the line is empty" in row for n, row in rows_of(tmp_path)] == [False, True, True]


def test_a_glob_or_a_folder_gives_its_files_in_the_order_of_their_numbers(save, tmp_path):
    for name in ["part-10.jsonl", "part-2.jsonl", "sub/part-1.jsonl", ".hidden.jsonl", "README.txt", "notes.md"]:
        save(f"d/{name}", json.dumps({"text": name}))
    expected = [{"text": name} for name in ["part-2.jsonl", "part-10.jsonl", "sub/part-1.jsonl"]]
    assert fields_of(tmp_path / "d") == fields_of(tmp_path / "d/**/part-*") == expected
    assert fields_of(save("odd[1].jsonl", '{"text": "a"}')) == [{"text": "a"}]


def test_a_folder_with_splits_never_gives_its_test_data_for_training(save, tmp_path):
    for name in ["data/train-00000-of-00001.jsonl", "test/0.jsonl", "constraints.jsonl"]:
        save(name, json.dumps({"text": name[:4]}))
    assert (fields_of(tmp_path), fields_of(tmp_path, "eval")) == ([{"text": "data"}], [{"text": "test"}])
    with pytest.raises(UserError, match=r"has no val.* split, only train"):
        rows_of(tmp_path / "data", "eval")
    with pytest.raises(UserError, match="named for the split 'dev'"):
        rows_of(tmp_path, split="dev")


@pytest.mark.parametrize("name", ["missing.jsonl", "*.jsonl", "."])
def test_a_path_that_gives_no_file_names_its_key(tmp_path, name):
    with pytest.raises(UserError, match=r"data\.eval: cannot read"):
        rows_of(tmp_path / name, "eval")


def test_a_pipe_is_read(read):
    reader, writer = os.pipe()
    os.write(writer, b'{"text": "a"}')
    os.close(writer)
    assert read.texts(read(f"/dev/fd/{reader}", "sft")) == [["<s>", "a</s>"]]
    os.close(reader)


def test_a_dict_of_columns_is_not_taken_for_rows():
    with pytest.raises(UserError, match="sequence of dicts"):
        open_rows({"text": ["a"]})


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_archive_is_refused_and_text_that_resembles_its_mark_is_not(save, form):
    with pytest.raises(UserError, match="is a tar archive"):
        rows_of(save("a.tar", tarfile.TarInfo("a.txt").tobuf(form)))
    text = "." * 256 + "mustard"
    assert fields_of(save("a.txt", text)) == [{"text": text}]


def test_aligned_pipes_have_no_fingerprint_to_be_cached_under(tmp_path):
    for side in ("source", "target"):
        os.mkfifo(pipe := tmp_path / f"train.{side}")
        threading.Thread(target=pipe.write_text, args=[side], daemon=True).start()
    (source,) = open_sources(SourceConfig(path=tmp_path))
    assert source.fingerprint() is None
    assert [record.fields for record in source] == [{"source": "source", "target": "target"}]
