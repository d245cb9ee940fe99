"""Which reader a file needs, by its contents where they tell, and else by its name."""

import re
from collections.abc import Callable, Collection
from functools import partial

from jaxrl.data.sources.base import NumberedRows, Source
from jaxrl.data.sources.file import File
from jaxrl.data.sources.readers.json_tables import json_table
from jaxrl.data.sources.readers.json_text import json_rows, json_unit
from jaxrl.data.sources.readers.parquet import parquet_rows
from jaxrl.data.sources.readers.plain_text import text_rows
from jaxrl.data.sources.readers.tables import find_header, table_rows
from jaxrl.errors import UserError

_JSON, _TABLES = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv")
SUFFIXES = (*_JSON, *_TABLES, ".parquet", ".txt")

_STARTS_AS_JSON = re.compile(r'[\s\ufeff]*(\[\s*)?\{\s*"')
_NOT_READ = {
    rb"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV",
    rb"\x80[\x02-\x05]": "a pickle, which could run code when it is loaded. Save the rows as JSON Lines",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": "compressed, but not with gzip. Unpack it",
    rb"(?s).{257}ustar *\x00": "a tar archive. Unpack it",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file. Name its dataset's folder, or save the rows as Parquet",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
    rb"(?i)\s*<!doctype html": "a web page. Download the raw file",
}


def file_source(file: File, names: Collection[str]) -> Source:
    """The source that reads a file in its format. `names` are those by which a table's header is recognised."""
    for signature, what in _NOT_READ.items():
        if re.match(signature, file.head):
            raise UserError(f"{file.name} is {what}.")
    rows: Callable[[], NumberedRows]
    unit = "line"
    if file.head.startswith(b"PAR1") or file.suffix == ".parquet":
        unit, rows = "row", partial(parquet_rows, file)
    elif file.suffix in _JSON or _STARTS_AS_JSON.match(file.opening):
        table = json_table(file, names)
        unit, rows = ("row", table) if table else (json_unit(file), partial(json_rows, file))
    elif file.suffix in _TABLES or _starts_as_a_table(file, names):
        rows = partial(table_rows, file, names)
    else:
        rows = partial(text_rows, file)
    return Source(file.name, unit, rows, file.fingerprint, file.path.parent, file_digests=lambda: [file.digest()])


def _starts_as_a_table(file: File, names: Collection[str]) -> bool:
    """Excel saves "Unicode text" with tabs, as `.txt`. Prose may list two such words too, but hardly first."""
    header = find_header(file, names)
    if header is None or header.known < 2:
        return False
    return header.delimiter == "\t" or (header.line == 1 and not any(" " in cell.strip() for cell in header.cells))
