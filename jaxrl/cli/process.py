"""What a command does to its process: messages on the terminal, and the exit status."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from jaxrl.cli.terminal import Forgiving, show_messages
from jaxrl.errors import RunError, TransientError, UserError
from jaxrl.storage import reading
from jaxrl.wording import plain

_SECONDS_TO_EXIT, _SECONDS_TO_EXIT_AFTER_A_FAILURE = 120.0, 5.0


@contextmanager
def as_a_command(*, owns_process: bool = False) -> Iterator[None]:
    """Shows jaxrl's messages, and turns its errors into one message and an exit status.

    With `owns_process`, the process outlives its terminal, and ends after the block even if a thread hangs.
    """
    # Otherwise transformers says that it has found no torch, which we do not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Imports and tracing make millions of objects that stay, and by default are searched for garbage again and again.
    gc.set_threshold(100_000)
    show_messages()
    if owns_process:
        sys.stderr = Forgiving(sys.stderr)
        # A result that a full disk refuses must still be an error.
        sys.stdout = Forgiving(sys.stdout, BrokenPipeError)
    status = 1
    try:
        with reading():
            yield
        status = 0
    except (UserError, RunError) as error:
        # JAX notes on whatever is raised while it traces that it has shortened the traceback, which is not printed.
        notes = [note for note in getattr(error, "__notes__", ()) if "JAX_TRACEBACK_FILTERING" not in note]
        message = "\n".join([str(error), *notes])
        print(f"error: {plain(message)}", file=sys.stderr, flush=True)
        status = os.EX_TEMPFAIL if isinstance(error, TransientError) else 2 if isinstance(error, UserError) else 1
        sys.exit(status)
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        raise
    except KeyboardInterrupt:
        status = 130
        raise
    finally:
        if owns_process:
            _exit_in_time(status)


def _exit_in_time(status: int) -> None:
    """An orderly exit waits for a reward's threads, for the devices and for the other hosts, any of which may hang."""
    with suppress(OSError):
        sys.stdout.flush()
    if status > 128:
        from jaxrl.devices.hosts import exit_at_once

        # As the signal itself would have. JAX's clean-up would wait for a rollout that was abandoned.
        exit_at_once(status)
    timer = threading.Timer(_SECONDS_TO_EXIT_AFTER_A_FAILURE if status else _SECONDS_TO_EXIT, os._exit, [status])
    timer.daemon = True
    timer.start()
