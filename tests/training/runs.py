"""Stopping runs and comparing them."""

import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.training.metrics import Meter
from tests import tiny


def interrupted(config, after, by=signal.SIGTERM, **arguments):
    """Trains until a real signal arrives during that step."""
    add = Meter.add

    def signal_during(self, step, *results):
        if step == after:
            os.kill(os.getpid(), by)
        return add(self, step, *results)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Meter, "add", signal_during)
        with pytest.raises(KeyboardInterrupt if by == signal.SIGINT else SystemExit):
            jaxrl.train(config, **arguments)


def killed(config, at, **arguments):
    """Leaves the folder as `kill -9` would after that step, at which no checkpoint must be due: nothing is saved."""
    folder = Path(config.output_dir)

    class Kill(jaxrl.Callback):
        def on_save(self, run):
            """Makes each save whole before the next step, so that the copy is of a folder at rest."""

        def on_log(self, run, metrics):
            if run.step == at:
                shutil.copytree(folder, folder.with_name("killed"))
                raise InterruptedError

    with pytest.raises(InterruptedError):
        jaxrl.train(config, callbacks=[Kill], **arguments)
    shutil.rmtree(folder)
    folder.with_name("killed").rename(folder)


def saved(run):
    return sorted(int(path.name) for path in (run / "checkpoints").iterdir())


def assert_same_run(run, expected, tolerance=0.0, after=0):
    """The same weights and the same log `after` that step, with each step once. With no tolerance, bit for bit."""

    def contents(folder):
        varying = ("_time", "_per_second", "padding_fraction")
        lines = [line for line in tiny.read_metrics(folder) if line["step"] > after]
        log = [{key: value for key, value in line.items() if not key.endswith(varying)} for line in lines]
        return tiny.read_weights(folder / "model"), log

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), contents(run), contents(expected))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
