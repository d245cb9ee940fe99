"""The errors that reach a user as a message, and help with wording them."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a config, a data file or a path. Its message names the cause and the remedy."""


class RunError(RuntimeError):
    """A run cannot go on, as when the disk is full or the loss diverges. Its checkpoints stay usable."""


class TransientError(RunError):
    """A failure that may pass by itself, such as an outage of the hub or a bucket. The same command is the remedy."""


class Stopped(BaseException):
    """A stop signal reached this host or another. Not an `Exception`, so that no handler takes it for a failure."""


def suggest(name: object, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `name`, or all of them when none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
