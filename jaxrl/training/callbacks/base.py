"""What a callback may define, and what it is given."""

from collections.abc import Sequence
from typing import Any, Protocol

from jaxrl.data.records.record import Content
from jaxrl.runs.history import Metrics
from jaxrl.training.config import Config


class Run(Protocol):
    """A run in progress, as its callbacks see it."""

    @property
    def step(self) -> int:
        """The number of finished steps."""

    @property
    def config(self) -> Config: ...

    @property
    def output_dir(self) -> str: ...

    @property
    def is_world_process_zero(self) -> bool:
        """True on one host only, which is the one that should print and write files."""

    def generate(self, prompts: Sequence[Content], **options: Any) -> list[str]:
        """Answers the prompts with the current weights. Any host may call it: the others join in.

        Args:
            prompts: Each is a list of messages, or text.
            **options: Those of `jaxrl.generate`, such as `max_new_tokens`. The template's options and the languages
                are by default the run's.

        Returns:
            The text of each answer.
        """

    def stop(self) -> None:
        """Makes this step the last, on all hosts. The run saves, evaluates, writes its model and is finished."""


class Callback:
    """Subclass this, and define the methods that you need. Every host calls them.

    Each gets the `run`, which has `step`, `config`, `output_dir`, `is_world_process_zero`, `generate(prompts)` and
    `stop()`. A method that raises ends the run, with its last step saved.
    """

    def on_start(self, run: Run) -> None:
        """Called before the first step, and again whenever the run resumes."""

    def on_log(self, run: Run, metrics: Metrics) -> None:
        """Called with the metrics of each logged step, under their names in `metrics.jsonl`."""

    def on_evaluate(self, run: Run, metrics: Metrics) -> None:
        """Called with the metrics of each evaluation, whose names start with `eval/`."""

    def on_save(self, run: Run) -> None:
        """Called when the checkpoint of `run.step` is whole. If the run ends first, it is called on resuming."""

    def on_end(self, run: Run) -> None:
        """Called when the last step is done and the model is written."""


class BuiltIn(Callback):
    """One of jaxrl's own. It never raises, generates or stops, and its `on_save` does not wait for the disk."""

    def before_step(self, run: Run) -> None:
        """Called before each step is queued."""

    def with_completions(self, run: Run, split: str, completions: Sequence[dict[str, Any]]) -> None:
        """Called before `on_log` or `on_evaluate`, with what was sampled for `train`, `eval` or `eval/NAME`."""

    def after_steps(self, run: Run) -> None:
        """Called however the steps end, once the last is saved and while the log is still open."""

    def before_export(self, run: Run) -> None:
        """Called when the last step is done, before the model is written."""

    def close(self) -> None:
        """Releases what it holds."""
