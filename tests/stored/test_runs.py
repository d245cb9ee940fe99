"""Every later version opens the run folders that earlier ones wrote. If these fail, mend the code, not the folders."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from jaxrl.objectives import CONFIGS
from jaxrl.runs.checkpoints import FORMAT_VERSION
from tests import tiny
from tests.stored import weight_paths
from tests.training.runs import snapshot

STORED = Path(__file__).parent
RUNS = sorted(path.parent for path in STORED.glob("format-*/*/run.json"))
FORKED = ["format-1/full", "format-1/lora", "format-2/reward"]
# The padding follows from the widths of rows, which are no part of the format.
VARYING = ("_time", "_per_second", "padding_fraction")


@pytest.fixture(params=RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def run(request, tmp_path, monkeypatch):
    """A copy of a stored run, with its model and data in the working directory."""
    monkeypatch.chdir(shutil.copytree(request.param.parent, tmp_path / "copy"))
    return Path(request.param.name)


def assert_same_metrics(lines, expected_lines):
    for line, expected in zip(lines, expected_lines, strict=True):
        assert line.keys() >= expected.keys()
        for name in (name for name in expected if not name.endswith(VARYING)):
            assert line[name] == pytest.approx(expected[name], rel=1e-4, abs=2e-5), (line["step"], name)


def test_every_format_has_stored_runs_and_every_objective_has_one():
    assert {run.parent.name for run in RUNS} == {f"format-{number + 1}" for number in range(FORMAT_VERSION)}
    assert {run.name for run in RUNS} >= CONFIGS.keys()


def test_each_family_keeps_the_paths_and_shapes_of_its_weights():
    """No run is stored for most families, but users have theirs."""
    stored = weight_paths.stored()
    for name, kind, settings in weight_paths.models():
        assert name in stored, "Run python -m tests.stored.weight_paths."
        assert weight_paths.paths_of(kind, settings) == stored[name], name


@pytest.mark.slow
def test_a_stored_run_resumes_as_if_unbroken(run, command):
    before, unbroken = tiny.read_metrics(run), tiny.read_metrics("expected" / run)
    command("train", run / "config.yaml")
    after = tiny.read_metrics(run)
    # A run that started again would reach the same losses, but would not keep the old lines with their times.
    assert after[: len(before)] == before
    assert len(before) < len(after) == len(unbroken)
    assert_same_metrics(after, unbroken)
    exported = safetensors.numpy.load_file("expected" / run / "model.safetensors")
    assert tiny.read_weights(run / "model").keys() == exported.keys()


@pytest.mark.slow
@pytest.mark.parametrize("run", [STORED / x for x in FORKED], ids=FORKED, indirect=True)
def test_a_stored_run_can_be_forked_and_is_left_as_it_was(run, command):
    before, unbroken = snapshot(run), tiny.read_metrics("expected" / run)
    command("train", run / "config.yaml", "output_dir=fork", f"train.resume_from_checkpoint={run}")
    assert snapshot(run) == before
    lines = tiny.read_metrics(Path("fork"))
    assert len(tiny.read_metrics(run)) + len(lines) == len(unbroken)
    assert_same_metrics(lines, unbroken[-len(lines) :])


def test_a_stored_run_exports_the_weights_that_it_did(run, command):
    files = sorted(("expected" / run).glob("*.safetensors"))
    assert files
    for file in files:
        is_adapter = file.name.startswith("adapter")
        output = command("export", run, *(["--adapter-only"] if is_adapter else [])).out.strip()
        weights, expected = tiny.read_weights(Path(output)), safetensors.numpy.load_file(file)
        # Only merging an adapter does any arithmetic.
        tolerance = 1e-6 if len(files) > 1 and not is_adapter else 0
        assert weights.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(weights[name], expected[name], rtol=0, atol=tolerance, err_msg=name)
