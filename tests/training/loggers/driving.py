"""Calls the loggers' hooks as the loop does, with no model."""

import json
import os
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

from jaxrl.runs.folder import RunFolder
from jaxrl.training.loggers import Loggers

ALL = "train.report_to=[wandb, trackio, mlflow]"


class Driver:
    def __init__(self, loggers, step):
        self.loggers, self.run = loggers, SimpleNamespace(step=step)

    def log(self, *steps, completions=()):
        for self.run.step in steps:
            self.loggers.with_completions(self.run, "train", completions)
            self.loggers.on_log(self.run, {"loss": self.run.step / 4})

    def evaluate(self, completions=()):
        self.loggers.with_completions(self.run, "eval/hard", completions)
        self.loggers.on_evaluate(self.run, {"eval/loss": self.run.step / 8, "eval/hard/loss": 3.0})

    def end(self):
        self.loggers.on_end(self.run)


@contextmanager
def started(config, step=0):
    # As `home` does for CI. pytest sets this anew once the fixtures have run.
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    folder = RunFolder(config.output_dir)
    with closing(Loggers(config, folder)) as loggers:
        driver = Driver(loggers, step)
        loggers.on_start(driver.run)
        yield driver


def leave_checkpoint(folder, step):
    """Makes the folder that of a run which has logged and saved so many steps."""
    (folder / "checkpoints" / str(step)).mkdir(parents=True, exist_ok=True)
    lines = [{"step": each, "loss": each / 4} for each in range(1, step + 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def processes_in(folder):
    """Those that the run has started: they share its working directory."""
    links = [link for link in Path("/proc").glob("[0-9]*/cwd") if os.path.realpath(link) == str(folder)]
    return [int(link.parent.name) for link in links if int(link.parent.name) != os.getpid()]
