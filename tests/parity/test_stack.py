"""The comparisons run on the workers' stack, and the lock leaves nothing of that stack open."""

import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.requirements import LOCK, LOCK_PYTHON, allows, declared, pins

pytestmark = [pytest.mark.parity, pytest.mark.skipif(sys.platform != "linux", reason="the lock is made for Linux")]


def installed():
    # Without its local part, as in torch's 2.13.0+cpu.
    return {canonicalize_name(found.name): Version(found.version).public for found in metadata.distributions()}


def test_this_environment_has_the_locked_versions():
    assert sys.version.startswith(f"{LOCK_PYTHON}.")
    locked = pins(LOCK)
    assert {name: version for name, version in installed().items() if locked.get(name, version) != version} == {}


def test_the_lock_pins_all_that_a_worker_installs():
    locked = pins(LOCK)
    present = installed()
    waiting = declared("tpu", "math")
    seen = set()
    while waiting:
        requirement = waiting.pop()
        assert allows(requirement, locked), f"{LOCK} does not satisfy {requirement}. Run `make lock`."
        if requirement in seen or (requirement.name == "libtpu" and "libtpu" not in present):
            continue
        seen.add(requirement)
        for line in metadata.requires(requirement.name) or []:
            needed = Requirement(line)
            extras = ["", *requirement.extras]
            if needed.marker is None or any(needed.marker.evaluate({"extra": extra}) for extra in extras):
                waiting.append(needed)
    assert {"jaxlib", "tensorstore", "sympy"} <= {requirement.name for requirement in seen}
