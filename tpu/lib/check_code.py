"""Checks the user's Python files. None is run, as the packages that it needs may be on the workers only."""

import ast
import symtable
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxrl.errors import UserError, suggest
from jaxrl.user_code import UserCode
from tpu.lib.check_paths import is_copied

# The workers have these, whatever lies beside a file.
_INSTALLED = {"jaxrl", *sys.stdlib_module_names}


def top_level_names(path: Path) -> list[str]:
    """The names that a Python file uses at its top level."""
    try:
        return list(symtable.symtable(path.read_bytes(), str(path), "exec").get_identifiers())
    except SyntaxError as error:
        raise UserError(f"{path} line {error.lineno}: {error.msg}. Mend that line.") from error


def check_defined(code: UserCode) -> None:
    names = top_level_names(Path(code.path))
    if code.name not in names and b"import *" not in Path(code.path).read_bytes():
        raise UserError(f"{code.key}: {code.path} has no {code.kind} {code.name}. {suggest(code.name, names)}")


def check_imports(path: Path, copies: Sequence[str]) -> None:
    """Refuses a file that imports a neighbour which the workers will not have, directly or through others."""
    # Here a symlink's neighbours are those of its target. A driver from elsewhere goes to the working directory.
    folder_here = path.resolve().parent
    folder_there = Path() if path.is_absolute() or ".." in path.parts else path.parent
    pending, seen = [(path, ())], {Path(path.name)}
    while pending:
        importer, package = pending.pop()
        for line, module in imported_modules(importer, package):
            for file in module_files(module):
                sent, original = folder_there / file, folder_here / file
                if file in seen or not (sent.is_file() or original.is_file()):
                    continue
                if not is_copied(sent, copies):
                    needed = folder_there / file.parts[0]
                    remedy = "Add" if sent.is_file() else f"Link {folder_here / file.parts[0]} to {needed}, and add"
                    raise UserError(
                        f"{importer} line {line} imports {file}, which the workers will not have. "
                        f"{remedy} --copy {needed}."
                    )
                seen.add(file)
                pending.append((sent, file.parent.parts))


def imported_modules(path: Path, package: tuple[str, ...]) -> Iterator[tuple[int, list[str]]]:
    """The line and the parts of each dotted name that a file of that package imports, in a function or not."""
    top_level_names(path)  # Explains a syntax error.
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield node.lineno, alias.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            for alias in node.names:
                yield node.lineno, [*start, *module, alias.name]


def module_files(module: list[str]) -> Iterator[Path]:
    """The files that importing this name would run, if they exist."""
    if module[0] not in _INSTALLED:
        for length in range(1, len(module) + 1):
            yield Path(*module[:length], "__init__.py")
            yield Path(*module[: length - 1], f"{module[length - 1]}.py")
