"""Running the calls of one turn. Whatever a tool does, the model gets text."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple

from jaxrl.interrupts import in_background
from jaxrl.objectives.grpo.rewards.calling import Call


class Result(NamedTuple):
    name: str
    text: str
    error: BaseException | None = None


def run_calls(
    calls: Sequence[Mapping[str, Any]],
    tools: Mapping[str, Callable[..., Any]],
    timeout: float,
    on_timeout: Callable[[str], None],
) -> list[Result]:
    """Calls tools by name, and waits for them. A plain one ends before the next starts; asynchronous ones overlap.

    Args:
        calls: Each call's `name` and `arguments`, as the model wrote them.
        tools: The functions by their names.
        timeout: The seconds that each call may take.
        on_timeout: Gets the name of a tool whose call is given up, and may still be running.

    Returns:
        The results, in the order of the calls.
    """

    def run(name: str, arguments: Any) -> Result:
        def call() -> str | Awaitable[str]:
            if name not in tools:
                raise ValueError(f"Tool {name} not found.")
            value = tools[name](**arguments)
            return _awaited_text(value) if inspect.isawaitable(value) else _as_text(value)

        try:
            return Result(_encodable(name), Call(call, {}, timeout).result())
        # No signal reaches this thread, so even a KeyboardInterrupt is the tool's own.
        except BaseException as error:
            if isinstance(error, TimeoutError):
                on_timeout(name)
            return Result(_encodable(name), _error_text(error), error)

    results: list[Future[Result]] = []
    for call in calls:
        results.append(in_background(partial(run, call["name"], call["arguments"])))
        if not inspect.iscoroutinefunction(tools.get(call["name"])):
            wait(results[-1:])
    return [result.result() for result in results]


def text_of_parts(value: Any) -> str | None:
    """The text of a message's content that is a list of text parts. None for any other value."""
    parts = value if isinstance(value, list) else []
    if parts and all(isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in parts):
        return "".join(str(part["text"]) for part in parts)
    return None


async def _awaited_text(value: Awaitable[Any]) -> str:
    return _as_text(await value)


def _as_text(value: Any) -> str:
    if isinstance(value, list) and any(isinstance(part, dict) and part.get("type") == "image" for part in value):
        raise ValueError("A tool's result cannot hold an image.")
    text = text_of_parts(value)
    return _encodable(str(value) if text is None else text)


def _error_text(error: BaseException) -> str:
    """TRL's result for a call that failed."""
    try:
        return str({"error": str(error) if isinstance(error, Exception) else repr(error)})
    except Exception:
        return str({"error": type(error).__name__})


def _encodable(text: str) -> str:
    """A tokenizer refuses half of a surrogate pair."""
    return text.encode(errors="replace").decode()
