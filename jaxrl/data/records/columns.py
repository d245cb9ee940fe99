"""The names of a record's fields, however a file spells them."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from jaxrl.data.records.limits import shortened
from jaxrl.data.records.literals import parse_cell
from jaxrl.data.records.messages import VIDEO_AND_AUDIO
from jaxrl.data.records.record import IMAGE_FIELDS, Record, images_in
from jaxrl.errors import suggest

QUESTIONS = ("prompt", "instruction", "question", "query", "problem")
MATERIALS = ("input", "context")
"""What an instruction is to be carried out on."""
SYSTEMS = ("system", "system_prompt")
ANSWERS = ("completion", "output", "response", "answer")
CONVERSATIONS = ("messages", "conversations", "conversation")
TEXT_FIELDS = frozenset(
    {*QUESTIONS, *MATERIALS, *SYSTEMS, *ANSWERS, *CONVERSATIONS, "chosen", "rejected", "text", "source", "target"}
)
_OF_OTHER_TOOLS = ("preferred_output", "non_preferred_output", "rejected_response", "rejected_messages", "functions")
LABELS = ("label", "kto_tag")
MARGIN = "margin"
_JUDGEMENTS = {*LABELS, MARGIN}
# Most runs read none of these, and a user's own columns may well have such a name.
_OCCASIONAL = {*_OF_OTHER_TOOLS, *_JUDGEMENTS}
FIELDS = TEXT_FIELDS | _OCCASIONAL | {*IMAGE_FIELDS, "history", "translation", "tools", "chat_template_kwargs"}


@functools.lru_cache(maxsize=4096)
def plain_name(column: object) -> str:
    """`" System Prompt"` as `system_prompt`."""
    visible = re.sub("[\ufeff\u200b]", "", unicodedata.normalize("NFKC", str(column)))
    return re.sub(r"[\s_-]+", "_", visible.strip()).casefold()


def first_repeated(names: Iterable[str]) -> str | None:
    """The first of the names that appears more than once."""
    return next((name for name, count in Counter(names).items() if count > 1), None)


def look_up(fields: Mapping[str, Any], column: str) -> Any:
    """Finds a column's value. Inside a null, all is null.

    Args:
        fields: A record's fields.
        column: A name, which may be nested: `reward_model.ground_truth`, or `answers.0` for an item of a list.

    Returns:
        The value.

    Raises:
        KeyError: If there is no such column.
    """
    if column in fields:
        return fields[column]
    value: Any = fields
    for step in column.split("."):
        if isinstance(value, str) and value.startswith(("{", "[")):
            value = parse_cell(value) or value
        if isinstance(value, Mapping):
            value = value[next((key for key in value if plain_name(key) == plain_name(step)), step)]
        elif isinstance(value, list | tuple | np.ndarray) and step.isdecimal():
            value = value[int(step)] if int(step) < len(value) else None
        elif value is None or (isinstance(value, str) and not value):
            return None
        else:
            raise KeyError(column)
    return value


def column_names(fields: Mapping[str, Any]) -> list[str]:
    """The columns to suggest, with the nested ones of the first level."""
    names = [str(name).strip() for name in fields]
    for name, value in fields.items():
        if isinstance(value, Mapping):
            names += [f"{name}.{key}" for key in value]
    return names


def video_or_audio_in(record: Record) -> str | None:
    """The name of a field that holds either."""
    named = (name for name in record.fields if plain_name(name) in VIDEO_AND_AUDIO)
    return next((name for name in named if _is_filled(record.fields[name])), None)


def _is_filled(value: Any) -> bool:
    """A table writes an empty list as text."""
    return value.strip() not in ("", "[]") if isinstance(value, str) else bool(images_in(value))


class Renaming:
    """Gives columns our names: as `data.columns` says, and else where only letter case or spaces differ."""

    def __init__(self, columns: Mapping[str, str | None], keeps_originals: bool) -> None:
        """Prepares the renaming of one source.

        Args:
            columns: `data.columns`: the column of each field, or None to leave the field out.
            keeps_originals: Whether columns also stay under the file's own names, for reward functions.
        """
        self._columns, self._keeps_originals = columns, keeps_originals
        self._wanted = {plain_name(column): field for field, column in columns.items() if column is not None}
        self._found: set[str] = set()
        self._seen: dict[str, None] = {}
        self._nested = [column for column in columns.values() if column and "." in column]
        self.names = FIELDS | set(self._wanted) | {_outermost(column) for column in self._nested}
        """The names by which a table's header is recognised."""
        self.mapped = frozenset(self._wanted.values())
        """The fields that the user has named, which win over their synonyms."""

    def __call__(self, record: Record) -> tuple[dict[str, Any], list[str]]:
        """The record's fields, and the columns that `data.columns` displaces."""
        fields: dict[str, Any] = {}
        origins: dict[str, str] = {}
        displaced = []
        for column, value in (self._unnested(record.fields) if self._nested else record.fields).items():
            plain, written = plain_name(column), str(column).strip()
            self._seen[written] = None
            if name := self._wanted.get(plain):
                self._found.add(name)
            elif (name := plain if self._is_a_field(plain, written, record) else written) in self._columns:
                if value is not None:
                    displaced.append(written)
                continue
            # Tables give every row every column, so a null conflicts with nothing.
            if value is not None and fields.get(name) is not None:
                raise record.error(column, f"it and {origins[name]!r} are both read as {name!r}. Remove one.")
            if fields.get(name) is None:
                fields[name], origins[name] = value, column
        if self._keeps_originals:
            spellings = {str(column).strip(): fields[name] for name, column in origins.items()}
            fields |= {name: value for name, value in spellings.items() if name not in fields.keys() | self._columns}
        return fields, displaced

    def _is_a_field(self, plain: str, written: str, record: Record) -> bool:
        """Whether a column is the field that its plain name spells. `Label` beside `label` is the user's own."""
        if plain not in _OCCASIONAL or plain == written:
            return plain in FIELDS
        if written in self._columns or (self._keeps_originals and plain in _JUDGEMENTS):
            return False
        return sum(plain_name(column) == plain for column in record.fields) == 1

    def _unnested(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """`fields`, and the nested ones that `data.columns` names."""
        self._seen |= dict.fromkeys(column_names(fields))
        flat, nested = {plain_name(column) for column in fields}, {}
        for column in self._nested:
            if plain_name(column) not in flat:
                with suppress(KeyError):
                    nested[column] = look_up(fields, column)
        if self._keeps_originals:
            return {**fields, **nested}
        # A column that was read in part is not reported as unused.
        opened = {_outermost(column) for column in nested} - FIELDS - self._wanted.keys()
        return {column: value for column, value in fields.items() if plain_name(column) not in opened} | nested

    def absent(self) -> str | None:
        """A sentence about a column that `data.columns` names, and that no record so far has had."""
        for field, column in self._columns.items():
            if column is not None and field not in self._found and self._seen:
                is_swapped = field in self._seen
                hint = f"The field comes first: {{{column}: {field}}}." if is_swapped else suggest(column, self._seen)
                return shortened(f"data.columns.{field}: there is no column {column!r}. {hint}")
        return None


def _outermost(column: str) -> str:
    return plain_name(column.partition(".")[0])
