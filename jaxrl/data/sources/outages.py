"""Telling an outage from a mistake, when a named dataset cannot be fetched."""

import re
import socket
from collections.abc import Iterator

from jaxrl.errors import TransientError

# httpx's and requests' own, by name: which of these libraries is installed depends on huggingface_hub's version.
_NO_ANSWER = {"TransportError", "ConnectionError", "Timeout", "RetryError", "ChunkedEncodingError"}
# TFDS gives a status only in its message.
_STATUS_IN_TEXT = re.compile(r"HTTP code: (\d{3})")


def raise_if_outage(error: BaseException, dataset: str) -> None:
    """Raises `TransientError` if `error` goes back to a server that is down, busy or out of reach."""
    for cause in _causes(error):
        if status := _status(cause):
            if status < 500 and status not in (408, 429):
                return
            problem = f"the server answers {status}"
        elif isinstance(cause, TimeoutError | socket.gaierror) or _NO_ANSWER & {x.__name__ for x in type(cause).mro()}:
            problem = "the server is down or out of reach"
        else:
            continue
        raise TransientError(f"Cannot fetch {dataset}: {problem}. Check the network, then try again.") from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error` and all that led to it, newest first. `datasets` hides the first under a `FileNotFoundError`."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _status(error: BaseException) -> int | None:
    if written := _STATUS_IN_TEXT.search(str(error)):
        return int(written[1])
    return getattr(getattr(error, "response", None), "status_code", None)
