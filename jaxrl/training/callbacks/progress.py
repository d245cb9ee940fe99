"""The progress bar of a run's steps, and a line for each evaluation."""

from contextlib import ExitStack

from jaxrl.devices.hosts import leader_logger
from jaxrl.devices.progress import progress_bar
from jaxrl.runs.best import greater_is_better
from jaxrl.runs.history import Metrics
from jaxrl.training.callbacks.base import BuiltIn, Run
from jaxrl.wording import plain

logger = leader_logger(__name__)


class ProgressBar(BuiltIn):
    def __init__(self, steps: int) -> None:
        self._steps, self._stack = steps, ExitStack()

    def on_start(self, run: Run) -> None:
        self._show = self._stack.enter_context(progress_bar("Training", self._steps, run.step))

    def on_log(self, run: Run, metrics: Metrics) -> None:
        self._show(run.step, " ".join(f"{name} {metrics[name]:.4f}" for name in ("loss", "reward") if name in metrics))

    def on_evaluate(self, run: Run, metrics: Metrics) -> None:
        """Logs the metrics that are better or worse, and so none such as a length."""
        scores = {name: value for name, value in metrics.items() if greater_is_better(name) is not None}
        if scores:
            text = ", ".join(f"{name.removeprefix('eval/')} {value:.4g}" for name, value in scores.items())
            logger.info(f"Evaluation at step {run.step}: {plain(text)}.")

    def before_export(self, run: Run) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()
