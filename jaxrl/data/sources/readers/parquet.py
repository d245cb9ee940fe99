"""Parquet, a few rows at a time."""

from jaxrl.data.sources.base import NumberedRows
from jaxrl.data.sources.file import File
from jaxrl.data.sources.readers.floats import with_short_floats
from jaxrl.errors import UserError

_ROWS_AT_ONCE = 64


def parquet_rows(file: File) -> NumberedRows:
    """Reads the rows of a Parquet file, numbered from 0."""
    import pyarrow
    import pyarrow.parquet

    with file.open() as contents:
        try:
            # With a buffer, a row group of gigabytes is streamed too.
            table = pyarrow.parquet.ParquetFile(contents, buffer_size=2**20, pre_buffer=False)
            names = table.schema_arrow.names
            if repeated := next((name for name in names if names.count(name) > 1), None):
                raise UserError(f"{file.name}: the column {repeated!r} appears twice. Rename one.")
            batches = table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            yield from enumerate(with_short_floats(rows, table.schema_arrow))
        except (pyarrow.ArrowException, OSError, UnicodeError, KeyError) as error:
            raise UserError(f"{file.name}: not a whole Parquet file ({error}). Copy or write it again.") from error
