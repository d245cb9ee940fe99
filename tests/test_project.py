"""Imports point one way."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PLUMBING = ["errors", "settings", "interrupts", "user_files", "storage"]
LAYERS = [*PLUMBING, "losses", "collate", "models", "data", "objectives", "training", "cli"]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_up_the_list(layer):
    files = [*ROOT.glob(f"jaxrl/{layer}/**/*.py"), *ROOT.glob(f"jaxrl/{layer}.py")]
    source = "\n".join(path.read_text() for path in files)
    assert files
    assert set(re.findall(r"^\s*from jaxrl\.(\w+)", source, re.MULTILINE)) <= set(LAYERS[: LAYERS.index(layer) + 1])
    assert not re.findall(r"^\s*(?:from|import) (torch|trl|peft)\b", source, re.MULTILINE)
