"""The progress bar of a run's steps."""

from contextlib import ExitStack

from jaxrl.devices.progress import progress_bar
from jaxrl.runs.history import Metrics
from jaxrl.training.callbacks.base import BuiltIn, Run


class ProgressBar(BuiltIn):
    def __init__(self, steps: int) -> None:
        self._steps, self._stack = steps, ExitStack()

    def on_start(self, run: Run) -> None:
        self._show = self._stack.enter_context(progress_bar("Training", self._steps, run.step))

    def on_log(self, run: Run, metrics: Metrics) -> None:
        self._show(run.step, " ".join(f"{name} {metrics[name]:.4f}" for name in ("loss", "reward") if name in metrics))

    def before_export(self, run: Run) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()
