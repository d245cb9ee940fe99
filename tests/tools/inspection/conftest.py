import json

import jax
import pytest

from tests import tiny


@pytest.fixture(autouse=True)
def _start_jax():
    """If `inspect` were the first to start it, every later test would have only the devices of that one's mesh."""
    jax.devices()


@pytest.fixture
def inspected(command, config_path, tmp_path):
    """What `jaxrl inspect --json` says of the small DPO run, with these records in place of its own."""

    def run(*arguments, records=None, status=0):
        if records is not None:
            tiny.write_lines(tmp_path / "train.jsonl", records)
        return json.loads(command("inspect", config_path, "--json", *arguments, status=status).out)

    return run
