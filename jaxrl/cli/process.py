"""What a command does to its process: messages on the terminal, and the exit status."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from jaxrl.cli.terminal import show_messages
from jaxrl.errors import RunError, TransientError, UserError
from jaxrl.storage import reading
from jaxrl.training.wording import plain


@contextmanager
def as_a_command() -> Iterator[None]:
    """Shows jaxrl's messages, and turns its errors into one message and an exit status."""
    # Otherwise transformers says that it has found no torch, which we do not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Imports and tracing make millions of objects that stay, and by default are searched for garbage again and again.
    gc.set_threshold(100_000)
    show_messages()
    try:
        with reading():
            yield
    except (UserError, RunError) as error:
        print(f"error: {plain(str(error))}", file=sys.stderr, flush=True)
        status = os.EX_TEMPFAIL if isinstance(error, TransientError) else 2 if isinstance(error, UserError) else 1
        if status != 2:
            from jaxrl.training.hosts import exit_at_once

            exit_at_once(status)
        sys.exit(status)
