"""A profiler trace of a window of steps."""

from tempfile import TemporaryDirectory
from typing import Any

import jax
from etils import epath

from jaxrl.devices import stopping
from jaxrl.harmless import harmless
from jaxrl.storage import copy_files


class Profiler:
    """Each host traces itself. The trace is made locally, since the profiler has its own idea of remote paths."""

    def __init__(self, folder: epath.Path, window: tuple[int, int] | None) -> None:
        self._folder, self._steps = folder, range(window[0], window[1] + 1) if window else range(0)
        self._scratch: TemporaryDirectory[str] | None = None

    def reach(self, step: int, queued: Any) -> None:
        """Starts or ends the trace before `step`, once the `queued` work of earlier steps is done."""
        if (step in self._steps) == (self._scratch is not None):
            return
        jax.block_until_ready(queued)
        if self._scratch:
            self.close()
        else:
            self._scratch = TemporaryDirectory()
            with harmless("Starting the profiler"):
                jax.profiler.start_trace(self._scratch.name)

    def close(self) -> None:
        if scratch := self._scratch:
            self._scratch = None
            with harmless("Saving the profile"), scratch as local:
                jax.profiler.stop_trace()
                stopping.anywhere(lambda: copy_files(epath.Path(local), self._folder))
