"""Telling an outage from a mistake, when a named dataset cannot be fetched."""

import re
import socket
from collections.abc import Iterator

from jaxrl.errors import TransientError

# TFDS has one type for every failed download, and gives the status only in its message.
_STATUS_IN_TEXT = re.compile(r"HTTP code: (\d{3})")


def raise_if_outage(error: BaseException, dataset: str) -> None:
    """Raises `TransientError` if `error` goes back to a server that is down, busy or out of reach."""
    for cause in _causes(error):
        if status := _status(cause):
            if status < 500 and status not in (408, 429):
                return
            problem = f"the server answers {status}"
        elif _is_unanswered(cause):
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


def _is_unanswered(error: BaseException) -> bool:
    """Whether no answer came. The hub is reached through httpx, and TFDS's downloads go through requests."""
    from google.auth.exceptions import TransportError
    from huggingface_hub.utils import httpx
    from requests import exceptions

    of_requests = exceptions.ConnectionError, exceptions.Timeout, exceptions.RetryError, exceptions.ChunkedEncodingError
    of_python = ConnectionError, TimeoutError, socket.gaierror
    return isinstance(error, (*of_python, *of_requests, httpx.TransportError, TransportError))


def _status(error: BaseException) -> int | None:
    """The HTTP status with which a server refused, if that is what `error` is."""
    if response_status := getattr(getattr(error, "response", None), "status_code", None):
        return response_status
    written = _STATUS_IN_TEXT.search(str(error))
    return int(written[1]) if written else None
