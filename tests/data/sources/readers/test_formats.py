"""Tables, folders and columns as other tools lay them out, and the rows that must not be taken for records."""

import gzip
import io
import json
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from jaxrl import UserError
from jaxrl.data.images.files import ImageFiles
from jaxrl.data.records.limits import MAX_CHARACTERS
from jaxrl.data.sources import open_rows, open_sources
from jaxrl.data.sources.base import Remark
from jaxrl.data.sources.config import SourceConfig
from jaxrl.data.sources.readers import cells, json_tables, json_text
from tests import tiny, tiny_seq2seq
from tests.data.reading import fields_of, rows_of
from tests.data.sources.test_sources import ROWS, table


def remarks_of(path):
    sources = open_sources(SourceConfig(path=path))
    return " ".join(item.text for item in sources[0].with_remarks() if isinstance(item, Remark))


@pytest.mark.parametrize(
    "broken",
    [
        '"He said "hi" to me\nthen left, quickly\nand that was all",a2',
        '"He said "hi" to me",a2',
        '"A 5" nail\nwas long, and thin\nand that was all",a2',
        '"A 5" nail",a2',
        '"Hi" he said,a2',
        '"He said "hi" to me\nshe said "no", and left\nthen rain, and snow\nall",a2',
        '"He said "hi"\nshe left, quickly\n"Bye" he said\n"Yes", she said\nrain, snow\n",a2',
        '"He said "hi" to me","one\ntwo, three\nfour"',
        'q2,"He said "hi" to me\nthen left, quickly\nall"',
    ],
)
def test_no_line_of_a_broken_cell_becomes_a_record_and_no_sound_row_is_lost(save, broken):
    after = [{"question": "q3", "answer": "a3"}, {"question": "q4, or", "answer": 'a "4"\nand, more'}] * 2
    first, bad, *rest = rows_of(save("a.csv", f"question,answer\nq1,a1\n{broken}\n" + table(after).split("\n", 1)[1]))
    last_line = 3 + broken.count("\n")
    assert first == (2, {"question": "q1", "answer": "a1"})
    assert f"line 3: a quote that opens here is not closed properly by line {last_line}" in bad[1]
    assert rest == [(last_line + offset, row) for offset, row in zip([1, 2, 4, 5], after, strict=True)]


@pytest.mark.parametrize("row", ["q," + "a " * 200, 'q,"' + "a,b\n" * 100 + '"', "a," * 200, '"' + 'a""' * 99 + '",b'])
def test_no_part_of_a_row_that_is_too_long_becomes_a_record(save, monkeypatch, row):
    monkeypatch.setattr(cells, "MAX_CHARACTERS", 64)
    bad, good = rows_of(save("a.csv", f"question,answer\n{row}\nq,a\n"))
    assert "line 2: the row has over" in bad[1]
    assert good == (3 + row.count("\n"), {"question": "q", "answer": "a"})


def test_a_table_row_of_50_megabytes_is_refused_without_being_parsed(save):
    path = save("a.csv", "question,answer\nq," + "a," * 25_000_000 + "\n")
    tracemalloc.start()
    (message,) = fields_of(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "over 16,777,216 characters" in message
    assert peak < 4 * MAX_CHARACTERS


@pytest.mark.parametrize(
    ("rows", "source", "remark"),
    [
        ('"Yes, please."\tb', "Yes, please.", "line 2, may or may not be part of its text. They are taken for a"),
        ('"Yes, please."\tb\n"No," he said\tb', '"Yes, please."', "They are kept as text"),
        ('"Yes, please."\t"a ""b"""', "Yes, please.", ""),
        ('a\t"one\ntwo\tthree"', "a", "line 2, may or may not be part of its text. They are kept"),
        ('"No," he said\tb', '"No," he said', ""),
    ],
)
def test_a_tsv_whose_quotes_could_be_text_or_syntax_gets_a_remark(save, rows, source, remark):
    path = save("a.tsv", f"source\ttarget\n{rows}\n")
    assert fields_of(path)[0]["source"] == source
    assert remark in remarks_of(path) if remark else not remarks_of(path)


def test_data_named_like_a_licence_is_read_and_what_may_be_data_is_named(save, tmp_path):
    read = ["license-qa.jsonl", "licenses/a.jsonl", "notice-periods.jsonl", "readme.jsonl"]
    for name in [*read, "LICENSE.txt", "LICENSE-MIT.txt", "_old.jsonl", "more.xlsx", "_delta_log/0.json", "cat.png"]:
        save(name, json.dumps({"text": name}))
    assert fields_of(tmp_path) == [{"text": name} for name in read]
    assert remarks_of(tmp_path).endswith("are not read: LICENSE-MIT.txt, _old.jsonl, more.xlsx")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_table_in_one_json_object_gives_its_rows(save, indent):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(ROWS, index=[7, 3])
    texts = [frame.to_json(orient=orient, indent=indent) for orient in (None, "split", "index")]
    texts.append(frame.to_json(orient="table", index=False, indent=indent))
    texts += [json.dumps(x, indent=indent) for x in (frame.to_dict("list"), {"v": 2, "data": ROWS, "by": "us"})]
    for text in texts:
        assert rows_of(save("a.json", text)) == list(enumerate(ROWS)), text
    assert "these keys are not read: ['v', 'by']" in remarks_of(save("a.json", text))


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [tiny.user("a"), tiny.assistant("b")]},
        {"prompt": [tiny.user("a")], "answer": ["1"]},
        {"tests": [{"input": "1", "output": "2"}], "prompt": "p"},
        {"translation": {"en": "yes", "ro": "da"}},
        {"input_ids": [1, 2], "labels": [3, 4]},
    ],
)
def test_a_single_record_is_not_taken_for_a_table(save, record):
    assert rows_of(save("a.json", json.dumps(record))) == [(1, record)]


def test_a_list_under_a_key_may_have_any_length_and_other_tables_name_their_fault(save, monkeypatch):
    with pytest.raises(UserError, match=r"columns of different lengths: \{'prompt': 2, 'chosen': 1\}"):
        rows_of(save("a.json", json.dumps({"prompt": ["a", "b"], "chosen": ["c"]})))
    with pytest.raises(UserError, match="more than the list 'train'"):
        rows_of(save("a.json", json.dumps({"train": ROWS, "test": ROWS})))
    monkeypatch.setattr(json_text, "_BLOCK", 32)
    for module in (json_text, json_tables):
        monkeypatch.setattr(module, "MAX_CHARACTERS", 200)
    assert fields_of(save("a.json", json.dumps({"version": "2", "data": ROWS * 20}))) == ROWS * 20
    for column in (["text"] * 200, dict.fromkeys(range(200), "text")):
        with pytest.raises(UserError, match=r"one object of over 200 characters.*orient='records'"):
            rows_of(save("a.json", json.dumps({"text": column})))


def test_narrow_floats_are_the_numbers_that_were_stored(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [{"answer": 0.1, "half": 0.3, "model": {"truth": 2.7}}, {"answer": None, "half": None, "model": None}]
    single = pyarrow.float32()
    schema = pyarrow.schema({"answer": single, "half": pyarrow.float16(), "model": pyarrow.struct({"truth": single})})
    stored = pyarrow.Table.from_pylist(rows).cast(schema)
    pyarrow.parquet.write_table(stored, tmp_path / "a.parquet")
    assert fields_of(tmp_path / "a.parquet") == [row.fields for row in open_rows(datasets.Dataset(stored))] == rows


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("f4", 0, 1), ("f4", 0, 255), ("f4", -3, 3), ("i4", 0, 255), ("i4", 0, 1020), ("i4", 0, 65535), ("i4", 0, 2**30)],
)
def test_a_tiff_of_32_bits_runs_from_black_to_white(dtype, low, high):
    Image.fromarray(np.linspace(low, high, 6).astype(dtype)[None]).save(contents := io.BytesIO(), "TIFF")
    files = ImageFiles(max_pixels=9)
    shown = files.decode(files.check(contents.getvalue(), None))
    assert np.asarray(shown)[0].tolist() == [[shade] * 3 for shade in range(0, 256, 51)]


def test_a_nested_column_can_be_named_in_any_format(read, save, tmp_path):
    rows = [{"Info": {"question": f"q{n}", "id": n}, "answers": {"text": [f"a{n}", "b"]}} for n in range(2)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parquet := tmp_path / "a.parquet")
    columns = {"prompt": "info.question", "completion": "answers.text.0"}
    for source in (tuple(rows), parquet, save("a.csv", table(rows))):
        dataset = read(source, "sft", columns=columns)
        assert read.texts(dataset) == [["<s>q0", "a0</s>"], ["<s>q1", "a1</s>"]]
        assert dataset.report.unused_fields == []
    with pytest.raises(UserError, match=r"no column 'answers\.txet'\. Did you mean 'answers\.text'"):
        read(parquet, "sft", columns=columns | {"completion": "answers.txet"})


def test_files_named_for_their_languages_are_paired(read, save, tmp_path):
    rows, model = tiny_seq2seq.pairs(5), {"name": tiny_seq2seq.write_model(tmp_path / "t5", "t5")}

    def digest(source, **languages):
        return read(source, "seq2seq", model=model, **{"src_lang": "en_XX", "tgt_lang": "de"} | languages).digest

    for language, side in (("en", "source"), ("de", "target"), ("fr", "source")):
        save(f"d/train.{language}.gz", gzip.compress("\n".join(row[side] for row in rows).encode()))
        save(f"d/valid.{language}", rows[0][side])
    folder, expected = tmp_path / "d", digest(tuple(rows), src_lang=None, tgt_lang=None)
    assert digest(folder / "train.en.gz") == digest(folder / "train.[de]*") == digest(folder) == expected
    assert read.eval.place(0) == f"{folder}/valid.en line 1"
    swapped = tuple({"source": row["target"], "target": row["source"]} for row in rows)
    assert digest(folder, src_lang="de", tgt_lang="en") == digest(swapped, src_lang=None, tgt_lang=None)
    with pytest.raises(UserError, match=r"has no train\.ro\.gz beside it"):
        digest(folder / "train.en.gz", tgt_lang="ro")
    with pytest.raises(UserError, match="give the same records"):
        digest([folder / "train.en.gz", folder / "train.de.gz"])
    with pytest.raises(UserError, match=r"set data\.src_lang and data\.tgt_lang"):
        digest(folder, src_lang=None, tgt_lang=None)
