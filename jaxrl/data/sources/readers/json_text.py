"""JSON, as one object to a line or as an array, read a row at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from jaxrl.data.records.columns import first_repeated
from jaxrl.data.records.limits import MAX_CHARACTERS, TOO_DEEP, TOO_LONG
from jaxrl.data.records.record import JsonFloat
from jaxrl.data.sources.base import Broken, NumberedRows
from jaxrl.data.sources.file import File
from jaxrl.errors import UserError

_BLOCK = 2**16
_UNCLOSED_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?\Z', re.DOTALL)
_SPACE = re.compile(r"[\s\ufeff]*")


class RowTooLong(UserError):
    """A JSON value of over `MAX_CHARACTERS` characters."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"the field {first_repeated(key for key, _ in pairs)!r:.60} appears twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=JsonFloat.parse)


def json_unit(file: File) -> str:
    """What records are numbered by: `line`, or `row` for an array on one line, whose items all have one line."""
    return "row" if re.match(r"[\s\ufeff]*\[[ \t]*\S", file.opening) else "line"


def json_rows(file: File) -> NumberedRows:
    """Reads JSON Lines or an array. The text tells which, since people use `.json` and `.jsonl` for either."""
    opening = file.opening.lstrip("\ufeff").lstrip()
    first, _, rest = opening.replace("\r", "\n").partition("\n")
    is_indented = first.rstrip().endswith(("{", "[", ",")) and not rest.lstrip("\n").startswith("{")
    return _values(file) if opening.startswith("[") or is_indented else _lines(file)


def _lines(file: File) -> NumberedRows:
    for number, line in file.lines():
        if isinstance(line, Broken):
            yield number, line
        elif line := line.strip():
            try:
                row = _DECODER.decode(line)
            except RecursionError:
                row = Broken(TOO_DEEP)
            except ValueError as error:
                cause = f"{_cause(error)} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                row = Broken(f"not valid JSON ({cause}). Each line must hold one whole JSON object.")
            yield number, row


def _cause(error: json.JSONDecodeError) -> str:
    """In plain words, for what people often leave in JSON."""
    before, at = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 3]
    if at == "```":
        return "a Markdown code fence"
    if at.startswith(("//", "/*", "#")):
        return "a comment"
    if at.startswith("'"):
        return "a single quote in place of a double one"
    if before.endswith(",") and at.startswith(("}", "]")):
        return "a comma after the last item"
    return error.msg.removesuffix(" at")


def _values(file: File) -> NumberedRows:
    """The items of an array, or objects that follow each other."""
    with file.text() as text:
        window = Window(file, text)
        while window.peek():
            if window.peek() == "[":
                yield from window.items()
            else:
                yield window.value()


class Window:
    """The unread text, of which little more than one value is held."""

    def __init__(self, file: File, text: IO[str]) -> None:
        self._file, self._text = file, text
        self._held = ""
        self._at = 0
        self._line = 1
        self._row = 0
        self._unit = json_unit(file)

    def peek(self) -> str:
        """The next character that is not white space."""
        while True:
            self._advance(_SPACE.match(self._held, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._widen():
                return self._held[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        """Consumes the character if it is next, and says whether it was."""
        found = self.peek() == character
        if found:
            self._at += 1
        return found

    def is_at(self, pattern: str) -> bool:
        """Whether the next value starts like this."""
        self.peek()
        if len(self._held) - self._at < _BLOCK:
            self._widen()
        return bool(re.compile(pattern).match(self._held, self._at))

    def items(self) -> NumberedRows:
        """The items of the array that is next."""
        self.take("[")
        while not self.take("]"):
            yield self.value()
            if not self.take(",") and self.peek() != "]":
                raise self.invalid("a comma or the closing ] is missing")

    def keys(self) -> Iterator[str]:
        """The keys of the object that is next. The caller reads each one's value."""
        self.take("{")
        while not self.take("}"):
            _, key = self.value()
            if not isinstance(key, str) or not self.take(":"):
                raise self.invalid("a key and its colon are missing")
            yield key
            if not self.take(",") and self.peek() != "}":
                raise self.invalid("a comma or the closing } is missing")

    def value(self) -> tuple[int, Any]:
        """The next value, with its row or the line on which it starts."""
        self.peek()
        number = self._number
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._at)
            except json.JSONDecodeError as error:
                # The value may only be cut short by the window: inside a string, or within a word such as `false`.
                is_cut = error.pos > len(self._held) - 16 or bool(_UNCLOSED_STRING.match(self._held, error.pos))
                if is_cut and len(self._held) - self._at > MAX_CHARACTERS:
                    raise RowTooLong(f"{self._place}: {TOO_LONG}") from error
                if is_cut and self._widen():
                    continue
                self._advance(error.pos)
                raise self.invalid(_cause(error)) from error
            except RecursionError as error:
                raise UserError(f"{self._place}: {TOO_DEEP}") from error
            except ValueError as error:
                raise self.invalid(str(error)) from error
            broken = self._file.check(self._held[self._at : end])
            self._advance(end)
            self._row += 1
            return number, broken or value

    def invalid(self, cause: str) -> UserError:
        """The error for broken syntax at the current line."""
        return UserError(f"{self._place}: not valid JSON ({cause}). Mend the file there.")

    @property
    def _number(self) -> int:
        return self._line if self._unit == "line" else self._row

    @property
    def _place(self) -> str:
        return f"{self._file.name} {self._unit} {self._number}"

    def _advance(self, to: int) -> None:
        self._line += self._held.count("\n", self._at, to)
        self._at = to

    def _widen(self) -> bool:
        # Doubling keeps the cost of a long value linear.
        if more := self._text.read(max(_BLOCK, len(self._held) - self._at)):
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)
