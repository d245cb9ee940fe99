"""Imports inside `jaxrl.data`, wherever they stand: at the top, in a function or under `TYPE_CHECKING`."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import jaxrl

ROOT = Path(jaxrl.__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "jaxrl" / "data").rglob("*.py")
}


def imported_by(path):
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{module}.{alias.name}" if f"{module}.{alias.name}" in MODULES else module


@pytest.mark.parametrize("depth", [3, None], ids=["folders", "modules"])
def test_there_is_no_cycle(depth):
    def node(module):
        return ".".join(module.split(".")[:depth])

    graph = {}
    for module, path in MODULES.items():
        imported = {node(other) for other in imported_by(path) if other in MODULES}
        graph.setdefault(node(module), set()).update(imported - {node(module)})
    assert graph[node("jaxrl.data.example")] == {node("jaxrl.data.records.record")}
    TopologicalSorter(graph).prepare()
