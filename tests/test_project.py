"""Imports point one way, and no folder grows into a grab-bag."""

import ast
import functools
import graphlib
from collections import Counter, defaultdict
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PLUMBING = ["errors", "wording", "settings", "interrupts", "user_files", "user_code", "storage", "harmless"]
NUMERICS = ["devices", "ops", "losses", "collate", "models"]
LAYERS = [*PLUMBING, *NUMERICS, "hub", "data", "inference", "objectives", "runs", "pages", "training", "tools", "cli"]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("jaxrl/**/*.py"))
}


def imports_in(source, package):
    """Each module that the source names in any form of import, at any depth, under `TYPE_CHECKING` too."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                base = resolve_name("." * level + (module or ""), package)
                wanted = [f"{base}.{alias.name}" for alias in names if alias.name != "__version__"]
                yield from (name if name in FILES else base for name in wanted)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[ast.Constant(value=str(text)), *_]):
                if name in ("import_module", "__import__"):
                    yield resolve_name(text, package)


@functools.cache
def imports_of(module):
    path = FILES[module]
    return set(imports_in(path.read_text(), ".".join(path.parent.relative_to(ROOT).parts)))


@pytest.mark.parametrize(
    "source",
    [
        "import jaxrl.cli.main",
        "import os, jaxrl.cli.main as main",
        "from jaxrl.cli import main",
        "from jaxrl.cli.main import app",
        "from ..cli import main",
        "def late():\n    from jaxrl.cli.main import app",
        "if TYPE_CHECKING:\n    from ..cli.main import app",
        "importlib.import_module('jaxrl.cli.main')",
        "__import__('jaxrl.cli.main')",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert "jaxrl.cli.main" in imports_in(source, "jaxrl.data")


def test_every_part_has_a_layer():
    assert {module.split(".")[1] for module in FILES if module != "jaxrl"} == {*LAYERS, "__main__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_up_the_list(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for module in FILES:
        if module.split(".")[1:2] == [layer]:
            for top, *below in (name.split(".") for name in imports_of(module)):
                assert top not in ("torch", "trl", "peft"), module
                assert top != "jaxrl" or (below and below[0] in allowed), f"{module} imports {top, *below}"


def test_no_module_is_in_an_import_cycle():
    graphlib.TopologicalSorter({module: imports_of(module) & FILES.keys() for module in FILES}).prepare()


def test_the_folders_of_the_data_package_form_no_cycle():
    graph = defaultdict(set)
    for module in FILES:
        for name in imports_of(module):
            own, other = (each.split(".")[1:3] for each in (module, name))
            if own[:1] == other[:1] == ["data"] and own != other:
                graph[own[-1]].add(other[-1])
    assert graph
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("objective", ["dpo", "grpo", "kto", "sft", "seq2seq", "plm", "reward", "distill"])
def test_only_the_list_of_objectives_imports_one(objective):
    own = {module for module in FILES if module.split(".")[1:3] == ["objectives", objective]}
    assert {module for module in FILES.keys() - own if imports_of(module) & own} == {"jaxrl.objectives"}


def test_no_folder_has_more_than_fifteen_modules():
    paths = [*FILES.values(), *ROOT.glob("tests/**/*.py")]
    counts = Counter(path.parent for path in paths if not path.name.startswith("__"))
    assert {folder: count for folder, count in counts.items() if count > 15} == {}
