"""How a model's weights are named in transformers' files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

Rules = tuple[tuple[str, str], ...]
"""Patterns with their replacements. They are applied in order."""


@dataclass(frozen=True)
class Naming:
    """The rules between a model's weights and the tensors in its files."""

    rules: Rules
    """From a weight's dotted path, with the layer's index after `layers.`, to its name in transformers."""
    older: Rules = ()
    """From the spellings that files also have, to that name."""
    exported: Rules = ()
    """From that name to the spelling of an export, where transformers itself saves an older one."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """Tied tensors, each with its original. A file may hold either, or both: equal, unless the model has both."""
    ignored: str = "(?!)"
    """Tensors that follow from the config."""
    zeros: str = "(?!)"
    """Tensors that we have no place for, and that must be all 0."""
    unused: str = "(?!)"
    """Tensors that never reach the output. An export copies them, since transformers expects them."""

    def of(self, path: str) -> str:
        """The name in transformers of the weight at `path`."""
        return _rewrite(path, self.rules)

    def for_export(self, name: str) -> str:
        """The spelling of `name` in an export."""
        return _rewrite(name, self.exported)

    def current(self, stored_name: str) -> str:
        """The name in transformers of a tensor that a file holds."""
        return _rewrite(stored_name, self.older)


def _rewrite(name: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
