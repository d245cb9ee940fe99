"""What pyproject.toml asks for, and what the constraints files pin."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LOCK = "constraints-tpu.txt"
LOCK_PYTHON = "3.11"
LOGGERS = ("wandb", "trackio", "mlflow")
LOCKED_EXTRAS = ("tpu", "math", "test", "parity", *LOGGERS)


def declared(*extras):
    lines = list(PROJECT["dependencies"])
    for extra in extras:
        lines += PROJECT["optional-dependencies"][extra]
    return [Requirement(line) for line in lines]


def pins(file, python=LOCK_PYTHON):
    """The version that `file` gives each package under that Python."""
    versions = {}
    for line in (ROOT / file).read_text().splitlines():
        if line.startswith("#"):
            continue
        requirement = Requirement(line)
        (pin,) = requirement.specifier
        assert pin.operator == "==", line
        assert "*" not in pin.version, line
        if requirement.marker is None or requirement.marker.evaluate({"python_version": python}):
            versions[canonicalize_name(requirement.name)] = pin.version
    return versions


def allows(requirement, versions):
    name = canonicalize_name(requirement.name)
    return name in versions and versions[name] in requirement.specifier


def lower_bounds(*extras):
    """Each requirement's lower bound, as a pin."""
    bounds = set()
    for requirement in declared(*extras):
        (version,) = [bound.version for bound in requirement.specifier if bound.operator == ">="]
        bounds.add(f"{requirement.name}=={version}")
    return sorted(bounds)


if __name__ == "__main__":
    print("\n".join(lower_bounds("math", "test", *LOGGERS)))
