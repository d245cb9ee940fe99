"""Damaged data files. Their records are followed on through the shapes, a chat template and the store."""

import csv
import functools
import gzip
import io
import json
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet
from PIL import ExifTags, Image

from jaxrl import UserError
from jaxrl.data.config import DataConfig
from jaxrl.data.images.files import FORMATS, BadImage, ImageFiles
from jaxrl.data.records.columns import FIELDS, Renaming
from jaxrl.data.seq2seq.encoding import Seq2SeqEncoder
from jaxrl.data.sources import open_rows, open_sources
from jaxrl.data.sources.config import SourceConfig
from jaxrl.data.sources.digests import hashed_into
from jaxrl.data.store.cache import uncached
from jaxrl.data.store.preparation import Preparation
from jaxrl.data.store.report import Report
from tests.damaged.mutations import altered, damaged
from tests.data.chats import TOOL_USE, WITH_TOOLS, preparation_of, schema, tokenizer_with
from tests.tiny import assistant, user

_PAIR = {"prompt": "The sky, 1", "chosen": ' is "blue".', "rejected": " is\ngreen."}
_TURNS = [user("2 + 2?"), assistant("4")]
_SHAREGPT = [{"from": "human", "value": "Figs?"}, {"from": "function_call", "value": '{"name": "stock"}'}]
_PARTS = [user([{"type": "text", "text": "Why?"}]), assistant("So.") | {"reasoning_content": "Hm.", "weight": 1}]
# Model-written records, each with an objective that reads it.
SAMPLES = [
    ("sft", {"text": "One line, 2 words."}),
    ("sft", {"instruction": "Add.", "input": "1 2", "output": "3", "system": "Be brief.", "history": [["a", "b"]]}),
    ("sft", {"messages": TOOL_USE, "tools": [schema("stock", item="string")]}),
    ("sft", {"conversations": _SHAREGPT, "tools": '[{"name": "stock"}]'}),
    ("sft", {"messages": _PARTS, "chat_template_kwargs": {"tone": 1}, "enable_thinking": "true"}),
    ("dpo", _PAIR),
    ("dpo", {"prompt": "2 + 2?", "chosen": _TURNS, "rejected": [_TURNS[0], assistant("5")]}),
    ("dpo", {"messages": _TURNS, "rejected_response": "5"}),
    ("dpo", {"input": {"messages": _TURNS[:1]}, "preferred_output": _TURNS[1:], "non_preferred_output": _TURNS[1]}),
    ("reward", _PAIR | {"margin": 1.5}),
    ("kto", {"messages": _TURNS, "label": True}),
    ("kto", {"prompt": "2 + 2?", "completion": "5", "label": "0"}),
    ("grpo", {"prompt": _TURNS[:1], "reward_model": {"truth": [4]}}),
    ("seq2seq", {"source": "Yes, 1.", "target": "Da, 1."}),
    ("seq2seq", {"input_ids": [5, 6, 2], "attention_mask": [1, 1, 0], "labels": [7, -100]}),
    ("translation", {"translation": {"en": "Yes, 1.", "ro": "Da, 1."}}),
]
_KEYS = [*sorted(FIELDS), "Prompt", "role", "content", "parts", "type", "name", "tool_calls", "arguments", "id"]
_KEYS += ["from", "value", "weight", "tool_call_id", "function", "input_ids", "labels", "video", "", "\ud800"]


@functools.cache
def _preparation(objective):
    tokenizer = tokenizer_with(WITH_TOOLS)
    if objective in ("seq2seq", "translation"):
        languages = {"src_lang": "en", "tgt_lang": "ro"} if objective == "translation" else {}
        encoder = Seq2SeqEncoder(tokenizer, DataConfig(**languages))
        return Preparation("seq2seq", encoder, encoder.pair, lambda example, _: example, len, True, "")
    return preparation_of(tokenizer, objective, {}, DataConfig(max_length=400, skip_bad_rows=True))


def warm_up():
    """Loads what the first record would, so that no input's time limit counts it."""
    for objective, row in SAMPLES:
        read([open_rows([row])], objective)


def read(sources, objective):
    """Prepares the sources as a run does. Bad rows are skipped so that all are tried, and the first is then raised."""
    columns = {"answer": "reward_model.truth.0"} if objective == "grpo" else {}
    renaming = Renaming(columns, keeps_originals=objective == "grpo")

    def write(writer):
        hashed = [hashed_into(writer.source_digest, source) for source in sources]
        return _preparation(objective).write(hashed, renaming, writer)

    store = uncached(write)
    list(Report.of("data", store.files).warnings())
    examples = [store[index] for index in range(min(len(store), 3))]
    if errors := store.files[0].errors:
        raise UserError(errors[0])
    return examples


def read_file(path, contents, objective):
    path.write_bytes(contents)
    return read(open_sources(SourceConfig(path=path)), objective)


def _as_lines(rows, _):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _as_document(rows, rng):
    """An array, or one of the tables in one object."""
    rows = [row if isinstance(row, dict) else {"text": row} for row in rows]
    columns = {name: [row.get(name) for row in rows] for name in rows[0]}
    labelled = {name: dict(enumerate(column)) for name, column in columns.items()}
    split = {"columns": list(columns), "data": [list(row.values()) for row in rows]}
    document = rng.choice([rows, rows, {"version": 2, "data": rows}, columns, labelled, split, dict(enumerate(rows))])
    return json.dumps(document, indent=rng.choice([None, 1])).encode()


def _as_table(delimiters, rows, rng):
    rows = [row if isinstance(row, dict) else {"text": row} for row in rows]
    spell = rng.choice([json.dumps, repr])
    writer = csv.writer(text := io.StringIO(), delimiter=rng.choice(delimiters))
    writer.writerow(rows[0])
    writer.writerows([cell if isinstance(cell, str) else spell(cell) for cell in row.values()] for row in rows)
    return text.getvalue().encode(errors="surrogatepass")


def _as_text(rows, _):
    return "\n".join(map(str, rows)).encode(errors="surrogatepass")


def _as_parquet(rows, rng):
    """Rows that Arrow cannot hold give way to a plain table, with a column of dates."""
    write = functools.partial(pa.parquet.write_table, compression=rng.choice(["none", "snappy", "zstd"]))
    try:
        write(pa.Table.from_pylist(rows[:1] * 2), file := io.BytesIO())
    except (pa.ArrowException, OverflowError, UnicodeError, AttributeError, TypeError):
        days = pa.array([0, rng.getrandbits(rng.choice([8, 8, 8, 31]))], pa.date32())
        write(pa.table({"text": ["a", "b"], "day": days}), file := io.BytesIO())
    return file.getvalue()


def _as_gzip(rows, rng):
    contents = rng.choice([_as_lines, _as_document, functools.partial(_as_table, ","), _as_parquet])(rows, rng)
    return gzip.compress(damaged(contents, rng) if rng.random() < 0.3 else contents, mtime=0)


def _files(name, write, folder):
    """Half of the files have a damaged record in sound syntax, and the others damaged bytes."""

    def make(rng):
        objective, row = rng.choice(SAMPLES)
        objective = rng.choice(SAMPLES)[0] if rng.random() < 0.1 else objective
        objective = "sft" if write is _as_text else objective
        if rng.random() < 0.5:
            return damaged(write([row, row], rng), rng), objective
        odd = row
        for _ in range(rng.choice([1, 1, 2, 3])):
            odd = altered(odd, rng, _KEYS)
        return write([odd, row], rng), objective

    return make, functools.partial(read_file, folder / name)


def _aligned_files(folder):
    (folder / "train.target").write_bytes(lines := b"Yes, 1.\nNo, 2.\n")
    return lambda rng: (damaged(lines, rng), "seq2seq"), functools.partial(read_file, folder / "train.source")


def _images(_):
    files, samples = ImageFiles(max_pixels=10**6), []
    gradient = Image.linear_gradient("L").resize((9, 7))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    for file_format in FORMATS:
        for mode in ("RGB", "P", "RGBA", "I;16", "F"):
            with suppress(OSError, ValueError):
                gradient.convert(mode).save(file := io.BytesIO(), file_format, exif=exif)
                samples.append(file.getvalue())

    def read_image(contents):
        try:
            return files.decode(files.hold(contents))
        except BadImage as problem:
            raise UserError(str(problem)) from problem

    return lambda rng: (damaged(rng.choice(samples), rng),), read_image


PARSERS = {
    "jsonl": functools.partial(_files, "data.jsonl", _as_lines),
    "json": functools.partial(_files, "data.json", _as_document),
    "csv": functools.partial(_files, "data.csv", functools.partial(_as_table, ",,;|")),
    "tsv": functools.partial(_files, "data.tsv", functools.partial(_as_table, "\t")),
    "text": functools.partial(_files, "data.txt", _as_text),
    "aligned": _aligned_files,
    "parquet": functools.partial(_files, "data.parquet", _as_parquet),
    "gzip": functools.partial(_files, "data.gz", _as_gzip),
    "images": _images,
}
