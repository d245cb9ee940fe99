"""From what the user gave as a callback to one that is known to be well formed."""

import inspect
from collections.abc import Sequence
from typing import NamedTuple

from jaxrl.errors import UserError, suggest
from jaxrl.training.callbacks.base import Callback
from jaxrl.training.config import TrainConfig
from jaxrl.user_code import Unavailable, describe, is_mistake

CallbackLike = Callback | type[Callback]

HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_TRL_PERIODIC = ("on_step", "on_substep", "on_epoch", "on_optimizer_step", "on_pre_optimizer_step")


class UserCallback(NamedTuple):
    callback: Callback
    is_from_config: bool

    @property
    def name(self) -> str:
        return type(self.callback).__name__

    def defines(self, hook: str) -> bool:
        method = getattr(self.callback, hook)
        return getattr(method, "__func__", method) is not getattr(Callback, hook)

    def call(self, hook: str, *arguments: object) -> None:
        """A caller in Python gets the callback's own exception, and the command a message."""
        try:
            getattr(self.callback, hook)(*arguments)
        except (Exception, SystemExit) as error:
            # An exit must not pass for the end of a finished run.
            if not (self.is_from_config or isinstance(error, SystemExit)):
                error.add_note(f"It was raised in the callback {self.name}.{hook}.")
                raise
            problem = f"The callback {self.name}.{hook} raised {describe(error)}."
            if isinstance(error, SystemExit):
                raise UserError(f"{problem} To end a run, call run.stop().") from error
            if is_mistake(error):
                raise UserError(f"{problem} Mend it.") from error
            raise Unavailable(f"{problem} Check what it depends on.") from error


def load_callbacks(config: TrainConfig, given: Sequence[CallbackLike]) -> list[UserCallback]:
    """The config's callbacks, and then those that were given from Python."""
    callbacks = [UserCallback(_instance(code.load(), code.key), is_from_config=True) for code in config.user_code]
    callbacks += [UserCallback(_instance(each, "callbacks"), is_from_config=False) for each in given]
    for each in callbacks:
        _check_hooks(each)
    return callbacks


def _instance(given: object, key: str) -> Callback:
    if isinstance(given, Callback):
        return given
    if isinstance(given, str):
        raise UserError(f"{key}: {given!r} is text. Pass the callback itself, or name it in train.callbacks.")
    if not (isinstance(given, type) and issubclass(given, Callback)):
        name = getattr(given, "__name__", type(given).__name__)
        raise UserError(f"{key}: {name} is not a jaxrl.Callback. Write a subclass of that, with some of {HOOKS}.")
    try:
        return given()
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: {given.__name__}() raised {describe(error)}. It must need no arguments.") from error


def _check_hooks(user: UserCallback) -> None:
    for name in dir(user.callback):
        if name.startswith("on_") and name not in HOOKS and inspect.isroutine(getattr(user.callback, name)):
            hint = "Use on_log, with train.log_every." if name.startswith(_TRL_PERIODIC) else suggest(name, HOOKS)
            raise UserError(f"The callback {user.name} has {name}, which nothing would call. {hint}")
    for hook in HOOKS:
        method, expected = getattr(user.callback, hook), list(inspect.signature(getattr(Callback, hook)).parameters)
        try:
            inspect.signature(method).bind(*expected[1:])
        except TypeError:
            raise UserError(f"The callback {user.name}.{hook} must take ({', '.join(expected)}). Mend it.") from None
        if inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method):
            raise UserError(f"The callback {user.name}.{hook} would never run. Write it with no async and no yield.")
