"""The functions and classes that a config names as `file.py:name`: loading them, calling them, and their errors."""

import hashlib
import inspect
import json
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from jaxrl.errors import UserError, suggest
from jaxrl.user_files import import_file

_BUGS = (ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, NameError, SyntaxError, TypeError)
_MISTAKES = (*_BUGS, ValueError, FileNotFoundError, NotImplementedError, RecursionError, SystemExit)
_PACKAGE = Path(__file__).parent


def names_user_code(text: str) -> bool:
    return ".py:" in text


class UserCode(NamedTuple):
    """A function or a class in one of the user's files."""

    key: str
    """The config key that names it."""
    path: str
    name: str
    kind: str = "function"

    @classmethod
    def parse(cls, key: str, text: str, kind: str = "function") -> Self:
        path, _, name = text.rpartition(":")
        return cls(key, path, name, kind)

    def load(self) -> Callable[..., Any]:
        path = Path(self.path).expanduser().resolve()
        if not path.is_file():
            raise UserError(
                f"{self.key}: there is no file {self.path}. A relative path starts at the working directory."
            )
        try:
            module = import_file(path)
        except (Exception, SystemExit) as error:
            raise UserError(f"{self.key}: loading {self.path} raised {error!r}. Mend that file.") from error
        callables = {name: value for name, value in vars(module).items() if callable(value)}
        if self.name not in callables:
            raise UserError(f"{self.key}: {self.path} has no {self.kind} {self.name}. {suggest(self.name, callables)}")
        return callables[self.name]


def accepted_by(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the keyword arguments that `function` takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def with_source_hash(name: str, function: Callable[..., Any]) -> str:
    """`name`, and a short hash of the function's source if it is the user's and can be found."""
    function = getattr(function, "func", function)
    with suppress(OSError, TypeError, SyntaxError):
        if not getattr(function, "__module__", "").startswith("jaxrl.objectives"):
            source = inspect.getsource(function if inspect.isroutine(function) else type(function))
            return f"{name} (source {hashlib.sha256(json.dumps(source).encode()).hexdigest()[:8]})"
    return name


def is_mistake(error: BaseException) -> bool:
    """Whether `error` is of a kind that code raises. Clients of services raise `OSError`, or kinds of their own."""
    return isinstance(error, _MISTAKES)


def describe(error: BaseException) -> str:
    """The error, with the line that raised it unless that is jaxrl's own."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    if Path(frames[-1].filename).is_relative_to(_PACKAGE):
        return f"{error!r:.300}"
    return f"{error!r:.300} ({frames[-1].filename} line {frames[-1].lineno})"
