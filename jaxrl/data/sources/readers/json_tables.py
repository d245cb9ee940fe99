"""A JSON file that is one object, and holds a whole table: under a key, by columns, or as pandas writes it."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from jaxrl.data.records.columns import plain_name
from jaxrl.data.records.limits import MAX_CHARACTERS
from jaxrl.data.sources.base import NumberedRows, Remark
from jaxrl.data.sources.file import File
from jaxrl.data.sources.readers.json_text import RowTooLong, Window
from jaxrl.errors import UserError

_AS_LINES = "Write one record to a line, as pandas does with to_json(orient='records', lines=True)."


def json_table(file: File, names: Collection[str]) -> Callable[[], NumberedRows] | None:
    """The reader of the file's table, or None if its objects are the records. `names` are those of known fields."""
    if not file.opening.lstrip("\ufeff").lstrip().startswith("{") or "\n{" in file.opening.strip():
        return None
    try:
        document, is_whole = _only_object(file), True
    except RowTooLong:
        document, is_whole = _beginning(file), False
    except UserError:
        # The reader of records names the fault.
        return None
    if key := _key_of_records(document, names):
        return partial(_wrapped_rows, file, key, names)
    if is_whole and (to_records := _orientation(document, names)):
        return lambda: enumerate(to_records(file, _only_object(file)))
    if not is_whole and _starts_as_columns(file):
        raise UserError(f"{file.name} is one object of over {MAX_CHARACTERS:,} characters, not a list. {_AS_LINES}")
    return None


def _only_object(file: File) -> dict[str, Any]:
    """The file's object, or an empty one if anything follows it."""
    with file.text() as text:
        window = Window(file, text)
        _, document = window.value()
        return document if isinstance(document, dict) and not window.peek() else {}


def _beginning(file: File) -> dict[str, Any]:
    """The members of an object that is too long to hold, as far as the first item of its first list of objects."""
    members: dict[str, Any] = {}
    with file.text() as text, suppress(UserError):
        window = Window(file, text)
        for key in window.keys():  # noqa: SIM118
            if not window.is_at(r"\[\s*\{"):
                members[key] = window.value()[1]
                continue
            members[key] = [next(window.items())[1]]
            break
    return members


def _starts_as_columns(file: File) -> bool:
    with file.text() as text, suppress(UserError, StopIteration):
        window = Window(file, text)
        next(window.keys())
        return window.is_at(r'\{\s*"\d+"|\[\s*["\[]')
    return False


def _has_a_field(value: Any, names: Collection[str]) -> bool:
    return isinstance(value, dict) and any(plain_name(key) in names for key in value)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(x, dict) and ("role" in x or "from" in x) for x in value[:1])


def _holds_records(value: Any, names: Collection[str]) -> bool:
    return isinstance(value, list) and bool(value) and _has_a_field(value[0], names) and not _is_conversation(value)


def _key_of_records(document: dict[str, Any], names: Collection[str]) -> str | None:
    """As in `{"version": 2, "data": [...]}`. Beside a known field, such a list is only a part of one record."""
    lists = [key for key, value in document.items() if _holds_records(value, names)]
    if not lists or _has_a_field({key: None for key in document if key not in lists}, names):
        return None
    return lists[0]


def _wrapped_rows(file: File, key: str, names: Collection[str]) -> NumberedRows:
    several = f"{file.name} holds more than the list {key!r}. Save each list of records in a file of its own."
    others = []
    with file.text() as text:
        window = Window(file, text)
        for name in window.keys():  # noqa: SIM118
            if name == key:
                yield from enumerate(row for _, row in window.items())
            elif _holds_records(window.value()[1], names):
                raise UserError(several)
            else:
                others.append(name)
        if window.peek():
            raise UserError(several)
    if others:
        yield 0, Remark(f"the records are those under {key!r}, and these keys are not read: {others!r:.200}")


def _orientation(
    document: dict[str, Any], names: Collection[str]
) -> Callable[[File, dict[str, Any]], list[Any]] | None:
    """What makes records of the document, if it is a table in one of pandas' orientations."""
    values = document.values()
    if document.keys() - {"index"} == {"columns", "data"} and all(isinstance(value, list) for value in values):
        return _split
    if not _has_a_field(document, names):
        return _by_index if values and all(_has_a_field(value, names) for value in values) else None
    if all(isinstance(value, dict) and value and all(map(str.isdigit, value)) for value in values):
        return _by_labelled_columns
    if all(isinstance(value, list) and not _is_conversation(value) for value in values):
        return _by_columns
    return None


def _by_index(_: File, document: dict[str, Any]) -> list[Any]:
    return list(document.values())


def _by_labelled_columns(_: File, columns: dict[str, Any]) -> list[Any]:
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    return [{name: column.get(label) for name, column in columns.items()} for label in labels]


def _by_columns(file: File, columns: dict[str, Any]) -> list[Any]:
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise UserError(f"{file.name} holds columns of different lengths: {lengths!r:.200}. Fill the shorter ones.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _split(file: File, document: dict[str, Any]) -> list[Any]:
    names = [str(name) for name in document["columns"]]
    for number, row in enumerate(document["data"]):
        if not isinstance(row, list) or len(row) != len(set(names)) or len(row) != len(names):
            raise UserError(f"{file.name} row {number} does not have one value for each of {names!r:.200}. {_AS_LINES}")
    return [dict(zip(names, row, strict=True)) for row in document["data"]]
