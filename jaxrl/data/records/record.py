"""A row of the user's data, which knows where it came from and checks its own fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from etils import epath

from jaxrl.data.records.messages import Message, read_message
from jaxrl.errors import UserError

Messages = list[Message]
Content = str | Messages
"""Plain text, or a conversation."""

IMAGE_FIELDS = ("image", "images")


class Dropped(Exception):
    """A record that is well formed but cannot be trained on. The message is the reason, for the report."""


class NoRoom(Dropped):
    """A record that no cut can bring within the length limits."""


class JsonFloat(float):
    """A JSON number that remembers its spelling, for where text is expected: `3.50` is not `3.5`."""

    __slots__ = ("text",)
    text: str

    @classmethod
    def parse(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number


class ImageInfo(NamedTuple):
    """An image that has been checked, and is decoded again when it is needed."""

    path: str
    digest: str
    width: int
    height: int
    tiling: int = 0
    """0 for the processor's own tiles, and from 1 for ever fewer."""
    tiles: int = 0
    tokens: int = 0
    contents: bytes | None = None
    """Those of its file, if it is held in memory and has no path, as a tool's image is."""


@dataclass
class Record:
    """One row of the user's data, with its origin and the findings about it."""

    fields: Mapping[str, Any]
    number: int
    place: str
    """Such as `train.jsonl line 212`."""
    folder: epath.Path | None = None
    """Where its images' paths start: at `image_root`, or else where its data file lies."""
    notes: set[str] = field(default_factory=set)
    """What was cut from it, or is suspicious about it."""
    used: set[str] = field(default_factory=set)
    images: list[ImageInfo] = field(default_factory=list)
    """Once they are checked, in the order in which they stand in the text."""
    has_image_parts: bool = False
    """Whether any of the messages that have been taken has an image."""

    @property
    def has_images(self) -> bool:
        """Whether it gives any, good or bad, in a field or in the messages that have been taken."""
        return self.has_image_parts or any(images_in(self.fields[name]) for name in IMAGE_FIELDS if name in self.fields)

    def has(self, name: str) -> bool:
        """Whether the field is there, and not null."""
        return self.fields.get(name) is not None

    def take(self, name: str) -> Any:
        """A field's value or None. The field is then not reported as unused."""
        self.used.add(name)
        return self.fields.get(name)

    def error(self, name: str, problem: str) -> UserError:
        """The error for a problem with a field, which names the file and the line."""
        return UserError(f"{self.place}, field {name!r}: {problem}")

    def content(self, name: str) -> Content:
        """Takes a field as text or as checked messages.

        Args:
            name: The field.

        Returns:
            Its text, or its messages in the form of `messages.py`.

        Raises:
            Dropped: If it is null.
        """
        if name not in self.fields:
            remedy = f"Add it, or name one of {list(self.fields)} in data.columns: {{{name}: NAME}}."
            raise self.error(name, f"it is missing. {remedy}")
        value = self.take(name)
        if value is None:
            raise Dropped(f"{name} is null")
        if isinstance(value, list | tuple):
            return [self._message(f"{name}[{index}]", message) for index, message in enumerate(value)]
        return self.text(name, value, "text or a list of messages")

    def text(self, name: str, value: Any, expected: str = "text") -> str:
        """`value`, which stands in that field, as text that can be tokenised."""
        if isinstance(value, int) and not isinstance(value, bool):
            return str(value)
        if not isinstance(value, str):
            raise self.error(name, f"expected {expected}, but found {value!r:.60}. Write it as a string, in quotes.")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise self.error(name, f"character {error.start + 1} is half of a surrogate pair. Remove it.") from error
        return value

    def _message(self, name: str, given: Any) -> Message:
        if (message := read_message(self, name, given)) is None:
            raise Dropped("a message's content is null")
        if any("text" not in part for part in message.get("parts", ())):
            self.has_image_parts = True
        return message


def images_in(value: Any) -> list[Any]:
    """The images in a field. For none, a table has an empty cell and pandas NaN."""
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    blank = (str, float, type(None))
    return [x for x in (value if is_list else [value]) if not isinstance(x, blank) or (x and x == x)]
