"""What an adapter to a service provides."""

import json
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from jaxrl.training.loggers.spool import Entry, Phase, TableRows

Outcome = Literal["finished", "stopped", "failed"]

PHASES: tuple[Phase, ...] = ("train", "eval")


class RemoteRun(NamedTuple):
    id: str
    project: str
    name: str
    is_new: bool = False
    """Whether the service certainly has nothing of it."""


class Client(ABC):
    where: str
    """Tells the user where to look."""

    @abstractmethod
    def __init__(self, remote: RemoteRun, config: dict[str, Any]) -> None:
        """Opens the remote run, or makes it if the service lacks it, and sends the config."""

    @abstractmethod
    def last_steps(self) -> dict[Phase, int] | None:
        """The last step of each phase that the service holds, or None if it cannot be asked."""

    @abstractmethod
    def send(self, entries: Sequence[Entry]) -> None: ...

    @abstractmethod
    def finish(self, outcome: Outcome) -> None:
        """Returns when all is sent."""


@contextmanager
def tables_may_fail() -> Iterator[None]:
    """Tables go to another store than metrics do, which may need a package or a key of its own."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"The completions were not stored. {type(error).__name__}: {error}", stacklevel=1)


def as_table(rows: TableRows) -> tuple[list[str], list[list[Any]]]:
    """The columns and the cells. Messages and other nested values become JSON text."""
    columns = list(dict.fromkeys(key for row in rows for key in row))

    def cell(value: Any) -> Any:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value

    return columns, [[cell(row.get(column)) for column in columns] for row in rows]
