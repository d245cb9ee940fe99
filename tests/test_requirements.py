"""pyproject.toml, the pinned versions and the imports agree. If the lock is behind, run `make lock`."""

import ast
import re
import sys
from importlib.metadata import packages_distributions

from packaging.utils import canonicalize_name

from tests.requirements import LOCK, LOCK_PYTHON, LOCKED_EXTRAS, LOGGERS, ROOT, allows, declared, pins


def test_the_lock_satisfies_pyproject():
    locked = pins(LOCK)
    assert [str(wanted) for wanted in declared(*LOCKED_EXTRAS) if not allows(wanted, locked)] == []


def test_the_lock_has_the_chosen_versions():
    chosen = pins("constraints.txt")
    locked = pins(LOCK)
    assert chosen.keys() - locked.keys() == {"mypy", "ruff", "uv"}
    assert {name for name in chosen.keys() & locked.keys() if chosen[name] != locked[name]} == set()


def test_the_lock_the_workers_and_the_figures_have_one_stack():
    locked = pins(LOCK)
    assert f"\nLOCK_PYTHON = {LOCK_PYTHON}\n" in (ROOT / "Makefile").read_text()
    assert f"python_version={LOCK_PYTHON} " in (ROOT / "tpu/lib/versions.sh").read_text()
    documented = re.search(r"Python (\S+), with jax (\S+) and libtpu (\S+)\.", (ROOT / "docs/tpu.md").read_text())
    assert documented.groups() == (LOCK_PYTHON, locked["jax"], locked["libtpu"])


def imported_modules():
    modules = set()
    for path in ROOT.glob("jaxrl/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    return {module.split(".")[0] for module in modules} - sys.stdlib_module_names - {"jaxrl"}


def test_whatever_jaxrl_imports_is_declared():
    names = {canonicalize_name(requirement.name) for requirement in declared("tpu", "math", *LOGGERS)}
    # pydantic pins its core exactly. `datasets` is imported only for a source that needs it, with advice if missing.
    names |= {"pydantic-core", "datasets"}
    providers = packages_distributions()
    undeclared = {
        module
        for module in imported_modules()
        if names.isdisjoint(canonicalize_name(name) for name in providers.get(module, [module]))
    }
    assert undeclared == set()
