"""Importing the Python files that a config names.

Each becomes a submodule of this one, with its path in its name. So a fresh process, such as a worker of a `spawn`
pool, can import the file from the name alone, and two files that are both called `rewards.py` stay apart.
"""

import hashlib
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

__path__: list[str] = []


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.rpartition(".")
        if package != __name__:
            return None
        file = Path(os.fsdecode(bytes.fromhex(module.partition("_")[0])))
        # As when it is run as a script, the file may import its neighbours.
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        return importlib.util.spec_from_file_location(name, file)


sys.meta_path.append(_Finder)


def import_file(path: Path) -> ModuleType:
    """The module in the file at that absolute path. It runs once, and again only if its contents change."""
    contents = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return importlib.import_module(f"{__name__}.{bytes(path).hex()}_{contents}")
