"""A profiler trace of a window of steps."""

from collections.abc import Callable
from tempfile import TemporaryDirectory

import jax
from etils import epath

from jaxrl.devices import stopping
from jaxrl.harmless import harmless
from jaxrl.storage import copy_files
from jaxrl.training.callbacks.base import BuiltIn, Run


class Profiler(BuiltIn):
    """Each host traces itself. The trace is made locally, since the profiler has its own idea of remote paths."""

    def __init__(self, folder: epath.Path, window: tuple[int, int], wait_for_steps: Callable[[], object]) -> None:
        self._folder, self._wait_for_steps = folder, wait_for_steps
        self._steps = range(window[0], window[1] + 1)
        self._scratch: TemporaryDirectory[str] | None = None

    def before_step(self, run: Run) -> None:
        """Starts or ends the trace, once the work of earlier steps is done."""
        if (run.step + 1 in self._steps) == (self._scratch is not None):
            return
        self._wait_for_steps()
        if self._scratch:
            self.close()
        else:
            self._scratch = TemporaryDirectory()
            with harmless("Starting the profiler"):
                jax.profiler.start_trace(self._scratch.name)

    def before_export(self, run: Run) -> None:
        self.close()

    def close(self) -> None:
        if scratch := self._scratch:
            self._scratch = None
            with harmless("Saving the profile"), scratch as local:
                jax.profiler.stop_trace()
                stopping.anywhere(lambda: copy_files(epath.Path(local), self._folder))
