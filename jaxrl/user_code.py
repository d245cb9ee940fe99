"""The functions and classes that a config names as `file.py:name`: loading them, calling them, and their errors."""

import hashlib
import inspect
import json
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from jaxrl.errors import TransientError, UserError, suggest
from jaxrl.user_files import import_file

_BUGS = (ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, NameError, SyntaxError, TypeError)
_MISTAKES = (*_BUGS, ValueError, FileNotFoundError, NotImplementedError, RecursionError, SystemExit)
_LIBRARIES = [
    f"{folder}{os.sep}" for folder in (Path(__file__).parent, *map(sysconfig.get_path, ("stdlib", "purelib")))
]


class Unavailable(TransientError, UserError):
    """The user's code failed as a service does. Callers that catch `UserError` for such code get this too."""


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
            problem = f"{self.key}: loading {self.path} raised {describe(error)}."
            if is_mistake(error):
                raise UserError(f"{problem} Mend that file.") from error
            raise Unavailable(f"{problem} Check what it depends on.") from error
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
    """`name`, and a short hash of the function's source if it is the user's and can be found.

    Of a file that a config names, the whole is hashed, since its constants and helpers decide the result too.
    """
    function = getattr(function, "func", function)
    with suppress(OSError, TypeError, SyntaxError):
        if not (module := getattr(function, "__module__", "")).startswith("jaxrl.objectives"):
            code = function if inspect.isroutine(function) else type(function)
            source = inspect.getsource(sys.modules[module] if module.startswith(import_file.__module__) else code)
            return f"{name} (source {hashlib.sha256(json.dumps(source).encode()).hexdigest()[:8]})"
    return name


def is_mistake(error: BaseException) -> bool:
    """Whether `error` is of a kind that code raises. Clients of services raise `OSError`, or kinds of their own."""
    return isinstance(error, _MISTAKES)


def describe(error: BaseException) -> str:
    """The error, with the last line of the user's own that led to it."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(("<", *_LIBRARIES)):
            return f"{error!r:.300} ({frame.filename} line {frame.lineno})"
    return f"{error!r:.300}"
