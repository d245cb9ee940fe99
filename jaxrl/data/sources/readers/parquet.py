"""Parquet, a few rows at a time."""

from jaxrl.data.records.columns import first_repeated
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
            if (repeated := first_repeated(table.schema_arrow.names)) is not None:
                raise UserError(f"{file.name}: the column {repeated!r:.60} appears twice. Rename one.")
            batches = table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            yield from enumerate(with_short_floats(rows, table.schema_arrow))
        except OverflowError as error:
            raise UserError(f"{file.name} has a date that Python cannot hold ({error}). Remove that column.") from error
        except (pyarrow.ArrowException, OSError, UnicodeError, KeyError) as error:
            raise UserError(f"{file.name}: not a whole Parquet file ({error}). Copy or write it again.") from error
