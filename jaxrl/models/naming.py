"""How a model's weights are named in transformers' files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

Rules = tuple[tuple[str, str], ...]
"""Patterns with their replacements. They are applied in order."""
_NOTHING = "(?!)"


@dataclass(frozen=True)
class Naming:
    """The rules between a model's weights and the tensors in its files."""

    rules: Rules = ()
    """From a weight's dotted path, with the layer's index after `layers.`, to its name in transformers."""
    older: Rules = ()
    """From the spellings that files also have, to that name."""
    exported: Rules = ()
    """From that name to the spelling of an export, where transformers itself saves an older one."""
    copies: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Tied tensors, each with its original. A file may hold either, or both: equal, unless the model has both."""
    ignored: str = _NOTHING
    """Tensors that follow from the config."""
    zeros: str = _NOTHING
    """Tensors that we have no place for, and that must be all 0."""
    unused: str = _NOTHING
    """Tensors that never reach the output. An export copies them, since transformers expects them."""
    expert_matrices: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    """For files with tensors for each expert: each of our fused weights, and the matrices that it has of an expert."""
    exports_fused: bool = False
    """Whether an export has the fused weights all the same."""
    transposed: str = _NOTHING
    """Fused experts that some files hold with their last two axes swapped."""

    def then(self, other: "Naming") -> "Naming":
        """Both namings, with these rules applied first."""
        return Naming(
            self.rules + other.rules,
            self.older + other.older,
            self.exported + other.exported,
            {**self.copies, **other.copies},
            _either(self.ignored, other.ignored),
            _either(self.zeros, other.zeros),
            _either(self.unused, other.unused),
            {**self.expert_matrices, **other.expert_matrices},
            self.exports_fused or other.exports_fused,
            _either(self.transposed, other.transposed),
        )

    def of(self, path: str) -> str:
        """The name in transformers of the weight at `path`."""
        return _rewrite(path, self.rules)

    def exported_tensors(self, name: str, weight: np.ndarray) -> dict[str, np.ndarray]:
        """What an export holds of the tensor `name`, as views of `weight`: all of it, or each expert's matrices."""
        module, _, last = _rewrite(name, self.exported).rpartition(".")
        is_split = module.endswith(".experts") and not self.exports_fused and not re.search(self.unused, name)
        if not is_split or not (matrices := self.expert_matrices.get(last)):
            return {_rewrite(name, self.exported): weight}
        return {
            f"{module}.{number}.{matrix}.weight": values
            for number, expert in enumerate(weight)
            for matrix, values in zip(matrices, np.split(expert, len(matrices)), strict=True)
        }

    def current(self, stored_name: str) -> str:
        """The name in transformers of a tensor that a file holds."""
        return _rewrite(stored_name, self.older)


def _rewrite(name: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def _either(*patterns: str) -> str:
    return "|".join(pattern for pattern in patterns if pattern != _NOTHING) or _NOTHING


def respelt(*spellings: tuple[str, str]) -> Naming:
    """For files that spell part of a name otherwise than transformers' modules do: each part, and that spelling."""
    return Naming(
        older=tuple((_literal(stored), name.lstrip("^")) for name, stored in spellings),
        exported=tuple((_literal(name), stored.lstrip("^")) for name, stored in spellings),
    )


def expert_by_expert(gate: str, up: str, down: str) -> Naming:
    """For files that hold each expert's three matrices apart, under these names."""
    return Naming(expert_matrices={"gate_up_proj": (gate, up), "down_proj": (down,)})


def _literal(part: str) -> str:
    """A pattern for `part`, which may start with `^`."""
    return part.replace(".", r"\.")
