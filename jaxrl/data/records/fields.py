"""A record's fields while its shape is recognised: which of several synonyms to read, and which were read."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from jaxrl.data.records.record import Dropped, Record
from jaxrl.data.records.turns import holds
from jaxrl.errors import UserError


@dataclass
class Fields:
    """Looking at a value leaves no trace. Taking it counts the field as read, so that none vanishes unreported."""

    record: Record
    """For errors, which name its file and line."""
    values: dict[str, Any]
    mapped: Collection[str]
    """The fields that `data.columns` names, which win over their synonyms."""
    taken: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    """The fields to which a synonym was preferred."""

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def is_filled(self, *names: str) -> bool:
        """Whether any of these has a value. A table leaves a cell empty where JSON leaves the field out."""
        return any(self.values.get(name) not in (None, "") for name in names)

    def take(self, name: str) -> Any:
        """The value of a field, which then counts as read."""
        if name not in self.taken:
            self.taken.append(name)
        return self.values[name]

    def take_text(self, name: str) -> str:
        """Takes a field that must be text or an integer. A null drops the record."""
        value = self.take(name)
        if value is None:
            raise Dropped(f"{name} is null")
        if not isinstance(value, str | int) or isinstance(value, bool):
            raise self.record.error(name, f"expected text, but found {value!r:.60}. Write it as a string, in quotes.")
        return str(value)

    def take_present(self, *names: str) -> dict[str, Any]:
        """Takes those of the fields that the record has, under their own names."""
        return {name: self.take(name) for name in names if name in self.values}

    def pick(self, synonyms: Iterable[str], trusted: str | None = None) -> str | None:
        """Chooses which of several fields with one meaning to read, and passes over the others.

        Args:
            synonyms: The fields, best first. One that is mapped goes before all, and a filled one before an empty one.
            trusted: A field that, like a mapped one, may differ from the others.

        Returns:
            The field's name, or None if the record has none of them.

        Raises:
            UserError: If another says something that the chosen one does not.
        """
        present = [name for name in synonyms if name in self.values]
        if len(present) < 2:
            return present[0] if present else None
        best, *others = sorted(present, key=lambda name: (name not in self.mapped, not self.is_filled(name)))
        if best not in self.mapped and best != trusted:
            for other in others:
                if not holds(self.values[best], self.values[other]):
                    raise self.ambiguous(best, other)
        self.passed_over += others
        return best

    def ambiguous(self, first: str, second: str, remedy: str | None = None) -> UserError:
        """The error for two fields of which either could be meant. `remedy` is a value for `data.columns`."""
        remedy = remedy or f"{{{first}: {first}}} or {{{second}: {second}}}"
        return self.record.error(first, f"it or {second!r} could be meant. Set data.columns to {remedy}.")
