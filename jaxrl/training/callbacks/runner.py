"""Calling the callbacks, so that all hosts stay of one mind whatever a user's code does on one of them."""

import base64
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jaxrl.data.records.record import Content
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_every_host, is_leader, share_failure
from jaxrl.errors import UserError
from jaxrl.inference.prompts import check_prompts
from jaxrl.runs.history import Metrics
from jaxrl.training.callbacks.base import BuiltIn
from jaxrl.training.callbacks.loading import HOOKS, UserCallback
from jaxrl.training.config import Config


class Trainer(Protocol):
    """What the callbacks need of the loop."""

    @property
    def step(self) -> int: ...

    def generator(self) -> Callable[..., list[str]]:
        """`jaxrl.generate` with the current weights. All hosts call this together."""

    def stop(self) -> None:
        """Makes the current step the last. All hosts call this together."""


class _Round(NamedTuple):
    """What the hosts have told each other."""

    requests: list[str]
    """The distinct requests to generate."""
    generate: Callable[..., list[str]] | None


class Callbacks:
    """Calls each hook of the built-in callbacks and then of the user's, and is the `run` that they get.

    A host that has finished a hook waits for the others, and meanwhile joins in whatever they generate.
    """

    def __init__(
        self,
        trainer: Trainer,
        config: Config,
        output_dir: str,
        built_in: Sequence[BuiltIn],
        users: Sequence[UserCallback],
    ) -> None:
        self.config, self.output_dir = config, output_dir
        self._trainer, self._built_in, self._users = trainer, built_in, users
        # A driver may give a callback to one host only.
        defined = from_every_host(lambda: [hook for hook in HOOKS if any(user.defines(hook) for user in users)])
        self.user_hooks = {hook for hooks in defined for hook in hooks}
        self._is_in_a_hook = self._wants_to_stop = False
        self._shared_failure: BaseException | None = None

    @property
    def step(self) -> int:
        return self._trainer.step

    @property
    def is_world_process_zero(self) -> bool:
        return is_leader()

    def generate(self, prompts: Sequence[Content], **options: Any) -> list[str]:
        self._require_a_hook("generate")
        check_prompts(prompts)
        # Not JSON, since a prompt may come with images. Only this run's own hosts read it.
        request = base64.b64encode(pickle.dumps((prompts, options))).decode()
        return self._serve(request)[request]

    def stop(self) -> None:
        self._require_a_hook("stop")
        self._wants_to_stop = True

    def call(self, hook: str, *metrics: Metrics) -> None:
        """Every host must call it."""
        self.call_built_in(hook, *metrics)
        if hook not in self.user_hooks:
            return
        try:
            stopping.anywhere(lambda: self._call_users(hook, metrics))
        except BaseException as error:
            # Another host's failure comes first: it is known to all, whatever a callback has made of it since.
            if self._shared_failure:
                raise self._shared_failure from None
            share_failure(error)
            raise

    def call_built_in(self, hook: str, *arguments: object) -> None:
        for callback in self._built_in:
            getattr(callback, hook)(self, *arguments)

    def close(self) -> None:
        for callback in self._built_in:
            callback.close()

    def _call_users(self, hook: str, metrics: Sequence[Metrics]) -> None:
        self._is_in_a_hook = True
        try:
            for user in self._users:
                user.call(hook, self, *map(dict, metrics))
        finally:
            self._is_in_a_hook = False
        while self._serve(None):
            pass

    def _serve(self, request: str | None) -> dict[str, list[str]]:
        """Tells the other hosts what this one wants, and answers every host's request."""
        requests, generate = stopping.sheltered(lambda: self._meet(request))
        answers = {}
        for each in requests:
            assert generate
            prompts, options = pickle.loads(base64.b64decode(each))
            answers[each] = generate(prompts, **options)
        return answers

    def _meet(self, request: str | None) -> _Round:
        if self._shared_failure:
            raise self._shared_failure
        try:
            wishes = from_every_host(lambda: (request, self._wants_to_stop))
            if any(wants_to_stop for _, wants_to_stop in wishes):
                self._trainer.stop()
        except BaseException as error:
            self._shared_failure = error
            raise
        requests = list(dict.fromkeys(each for each, _ in wishes if each))
        return _Round(requests, self._trainer.generator() if requests else None)

    def _require_a_hook(self, name: str) -> None:
        if not self._is_in_a_hook:
            raise UserError(f"run.{name}() works only while a callback's method is running. Call it from one.")
