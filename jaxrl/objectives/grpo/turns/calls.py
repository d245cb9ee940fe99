"""Running the calls of one turn. Whatever a tool does, the model gets a result."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple

from jaxrl.interrupts import in_background
from jaxrl.objectives.grpo.calling import Call
from jaxrl.objectives.grpo.turns.images import Pieces, ToolImages, has_image


class Result(NamedTuple):
    name: str
    pieces: Pieces
    error: BaseException | None = None


def run_calls(
    calls: Sequence[Mapping[str, Any]],
    tools: Mapping[str, Callable[..., Any]],
    images: ToolImages,
    timeout: float,
    on_timeout: Callable[[str], None],
) -> list[Result]:
    """Calls tools by name, and waits for them. A plain one ends before the next starts; asynchronous ones overlap.

    Args:
        calls: Each call's `name` and `arguments`, as the model wrote them.
        tools: The functions by their names.
        images: Takes in the results that hold images.
        timeout: The seconds that each call may take.
        on_timeout: Gets the name of a tool whose call is given up, and may still be running.

    Returns:
        The results, in the order of the calls.
    """

    def read(value: Any) -> Pieces:
        return images.pieces(value) if has_image(value) else (_as_text(value),)

    async def read_awaited(value: Awaitable[Any]) -> Pieces:
        # Encoding an image would hold up the other calls on the loop.
        return await asyncio.to_thread(read, await value)

    def run(name: str, arguments: Any) -> Result:
        def call() -> Pieces | Awaitable[Pieces]:
            if name not in tools:
                raise ValueError(f"Tool {name} not found.")
            value = tools[name](**arguments)
            return read_awaited(value) if inspect.isawaitable(value) else read(value)

        try:
            return Result(_encodable(name), Call(call, {}, timeout).result())
        # No signal reaches this thread, so even a KeyboardInterrupt is the tool's own.
        except BaseException as error:
            if isinstance(error, TimeoutError):
                on_timeout(name)
            return Result(_encodable(name), (_error_text(error),), error)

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


def _as_text(value: Any) -> str:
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
