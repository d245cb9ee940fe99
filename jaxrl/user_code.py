"""What a config names as `file.py:name` or `module:name`: loading it, calling it, and its errors."""

import hashlib
import importlib
import inspect
import json
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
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
    module, _, name = text.rpartition(":")
    return ".py:" in text or all(part.isidentifier() for part in (*module.split("."), name))


class UserCode(NamedTuple):
    """A function or a class in one of the user's files, or in a module that can be imported."""

    key: str
    """The config key that names it."""
    path: str
    """The file's path, or the module's name."""
    name: str
    kind: str = "function"

    @classmethod
    def parse(cls, key: str, text: str, kind: str = "function") -> Self:
        path, _, name = text.rpartition(":")
        return cls(key, path, name, kind)

    @property
    def is_file(self) -> bool:
        return self.path.endswith(".py")

    def load(self) -> Callable[..., Any]:
        if self.is_file and not Path(self.path).expanduser().is_file():
            raise UserError(
                f"{self.key}: there is no file {self.path}. A relative path starts at the working directory."
            )
        try:
            module = self._import()
            # A package may import its members only when they are asked for.
            found = getattr(module, self.name, None)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and self._is_within(error.name):
                raise UserError(
                    f"{self.key}: there is no module {self.path}. Install it, or name a file: file.py:{self.name}."
                ) from None
            problem = f"{self.key}: loading {self.path} raised {describe(error)}."
            if is_mistake(error):
                raise UserError(f"{problem} Mend that file.") from error
            raise Unavailable(f"{problem} Check what it depends on.") from error
        if not callable(found):
            callables = [name for name, value in vars(module).items() if callable(value)]
            raise UserError(f"{self.key}: {self.path} has no {self.kind} {self.name}. {suggest(self.name, callables)}")
        return found

    def _import(self) -> ModuleType:
        if self.is_file:
            return import_file(Path(self.path).expanduser().resolve())
        return importlib.import_module(self.path)

    def _is_within(self, package: str | None) -> bool:
        return not self.is_file and f"{self.path}.".startswith(f"{package}.")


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
