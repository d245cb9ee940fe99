"""The user's environments: one object for each completion, which is reset, called and then used again."""

import asyncio
import inspect
import weakref
from typing import Any

from jaxrl.errors import UserError
from jaxrl.objectives.grpo.threads import DaemonPool
from jaxrl.objectives.setup import EnvironmentFactory, RewardFunction
from jaxrl.user_code import Unavailable, describe, is_mistake

_NOT_TOOLS = ("reset", "get_reward")
# Rewards get the user's own objects. This leads from the id of one back to its thread.
_owners: weakref.WeakValueDictionary[int, "Environment"] = weakref.WeakValueDictionary()


class Environment:
    """One of the user's objects. It is made and called on one thread, since connections often bind to theirs."""

    def __init__(self, factory: EnvironmentFactory) -> None:
        self._factory, self._thread = factory, DaemonPool(1)
        self.instance: Any = None
        """The object, which the first call makes."""
        self.is_reusable = True

    def call(self, method: str, /, **arguments: Any) -> Any:
        """Calls a method of the object, and waits for it."""
        return self._thread.submit(lambda: getattr(self._made(), method)(**arguments)).result()

    def make(self) -> None:
        """Makes the object ahead of its first call."""
        self._thread.submit(self._made).result()

    def abandon_call(self) -> None:
        """Leaves behind a call that hangs. It may yet change the object, which so serves no further completion."""
        self._thread, self.is_reusable = DaemonPool(1), False

    def _made(self) -> Any:
        if self.instance is None:
            self.instance = self._factory()
            _owners[id(self.instance)] = self
        return self.instance


class EnvironmentPool:
    """The objects of one factory. No more are made than are in use at once."""

    def __init__(self, factory: EnvironmentFactory) -> None:
        if not callable(factory):
            raise UserError(
                f"environment_factory is {factory!r:.60}. Give the class, or a function that makes an object of it."
            )
        self._factory = factory
        self._free: list[Environment] = []
        self.kind: type[Any] = factory if isinstance(factory, type) else self._kind_of_a_first_object()
        self.methods = dict(inspect.getmembers(self.kind, inspect.isfunction))
        if "reset" not in self.methods:
            raise UserError(f"The environment {self.kind.__name__} has no reset. Add def reset(self, **row).")
        self.tools = {name: x for name, x in self.methods.items() if name not in _NOT_TOOLS and name[0] != "_"}

    def take(self) -> Environment:
        return self._free.pop() if self._free else Environment(self._factory)

    def give_back(self, environment: Environment) -> None:
        if environment.is_reusable:
            self._free.append(environment)

    def reward(self) -> RewardFunction:
        """`get_reward` as a reward function. It does not apply to the completions of other environments."""

        def get_reward(environments: list[Any]) -> list[Any]:
            return [_owners[id(x)].call("get_reward") if type(x) is self.kind else None for x in environments]

        async def await_reward(environments: list[Any]) -> list[Any]:
            own = [x.get_reward() if type(x) is self.kind else asyncio.sleep(0) for x in environments]
            return await asyncio.gather(*own)

        return await_reward if inspect.iscoroutinefunction(self.methods["get_reward"]) else get_reward

    def _kind_of_a_first_object(self) -> type:
        environment = self.take()
        try:
            environment.make()
        except (Exception, SystemExit) as error:
            raise environment_error("environment_factory", error) from error
        self.give_back(environment)
        return type(environment.instance)


def environment_error(what: str, error: BaseException, place: str = "") -> UserError:
    """The error that ends a run whose environment could not be made or reset."""
    problem = f"{what} raised {describe(error)}{place and f' on {place}'}."
    if is_mistake(error):
        return UserError(f"{problem} Mend it.")
    return Unavailable(f"{problem} Check what it depends on, or raise objective.tool_timeout.")
