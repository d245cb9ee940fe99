"""What the readers of messages and tools need of the record that holds them."""

from typing import Any, Protocol, runtime_checkable

from jaxrl.errors import UserError


@runtime_checkable
class Reporter(Protocol):
    """Takes findings about a record, and words errors with its file and line. `Record` is one."""

    notes: set[str]

    def error(self, name: str, problem: str) -> UserError:
        """The error for a problem with the field `name`."""

    def text(self, name: str, value: Any) -> str:
        """`value`, which stands in the field `name`, as text that can be tokenised."""
