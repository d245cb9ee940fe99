"""tpu/lib/run.py, which runs a config or a driver on each worker."""

import os
import subprocess
import sys

import pytest

from tests.tpu.cloud import TPU

POOL = """
import multiprocessing, sys
from check import SCALE  # Its neighbour, and not the file of that name beside run.py.

def scaled(x):
    return SCALE * int(x)

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(scaled, sys.argv[1:]))
    sys.exit()
"""


def run(folder, *arguments):
    """The process, and whether it marked the work as finished."""
    command = [sys.executable, TPU / "lib/run.py", folder / "finished", *arguments]
    environment = os.environ | {"PYTHONPATH": str(TPU.parent)}
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)
    return process, (folder / "finished").exists()


def test_a_driver_has_its_arguments_and_its_neighbours_and_can_spawn(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/driver.py").write_text(POOL)
    (tmp_path / "code/check.py").write_text("SCALE = 10\n")
    process, finished = run(tmp_path, "code/driver.py", "1", "2")
    assert (process.stdout, process.returncode, finished) == ("[10, 20]\n", 0, True), process.stderr


def test_a_driver_can_set_the_variables_that_libraries_read_on_import(tmp_path):
    lines = [
        "import os, sys, jaxrl",
        "assert not {'jax', 'numpy', 'huggingface_hub', 'transformers', 'fsspec'} & set(sys.modules)",
        "os.environ['JAX_DEFAULT_MATMUL_PRECISION'] = 'highest'",
        "from jaxrl import dpo_loss",
        "print(sys.modules['jax'].config.jax_default_matmul_precision)",
    ]
    (tmp_path / "driver.py").write_text("\n".join(lines))
    process, _ = run(tmp_path, "driver.py")
    assert process.stdout == "highest\n", process.stderr


@pytest.mark.parametrize(
    ("line", "status"),
    [("raise UserError('no')", 2), ("raise TransientError('later')", 75), ("sys.exit(143)", 143), ("os._exit(0)", 0)],
)
def test_a_driver_that_does_not_finish_ends_with_the_commands_statuses(tmp_path, line, status):
    (tmp_path / "driver.py").write_text(f"import os, sys\nfrom jaxrl.errors import *\n{line}\n")
    process, finished = run(tmp_path, "driver.py")
    assert (process.returncode, finished) == (status, False)
    assert "Traceback" not in process.stderr


@pytest.mark.slow
def test_a_config_is_trained_with_its_overrides(tmp_path, config_path):
    process, finished = run(tmp_path, config_path, "train.steps=1")
    assert (process.returncode, finished) == (0, True), process.stderr
    assert (tmp_path / "run/metrics.jsonl").read_text().count("\n") == 1
