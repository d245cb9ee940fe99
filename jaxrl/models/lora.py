"""Low-rank adaptation (Hu et al. 2021): a frozen weight `W` acts as `W + scale * B @ A`."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
from flax import nnx

from jaxrl.errors import UserError, suggest
from jaxrl.models.expert_linear import ExpertLinear
from jaxrl.models.layers import Embedding, Linear

PARTS = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", "token_rows": "token_adapter.trainable_tokens_delta"}
"""The weights that LoRA adds to a layer, each with its name in PEFT. That "delta" replaces rows, and is not added."""
EMBEDDING, HEAD = "embed_tokens", "lm_head"
_LIKE_AN_EXPERT = r"(^|\.)(experts|(gate|up|gate_up|down)_proj|w[123]|(in|out)put_linear)$"

M = TypeVar("M", bound=nnx.Module)


@dataclass(frozen=True)
class Lora:
    """The settings of an adapter."""

    rank: int
    alpha: float
    use_rslora: bool = False
    targets: tuple[str, ...] | None = None
    """The ends of the names of the layers to adapt, as in PEFT; None for every linear layer."""
    token_rows: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """`EMBEDDING` and `HEAD`, each with the ids of the tokens whose rows in it are trained."""
    parameters: tuple[str, ...] = ()
    """The ends of the names of the experts' weights to adapt."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, after JSON has made lists of the tuples."""
        targets = None if fields["targets"] is None else tuple(fields["targets"])
        token_rows = tuple((table, tuple(ids)) for table, ids in fields.get("token_rows", ()))
        parameters = tuple(fields.get("parameters", ()))
        return cls(fields["rank"], fields["alpha"], fields["use_rslora"], targets, token_rows, parameters)

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.use_rslora else self.rank)

    def attach(self, module: nnx.Module, name_of: Callable[[str], str | None]) -> None:
        """Adapts `module` in place. `name_of` gives a layer's name in transformers, or None to leave it alone."""
        layers, experts = named_layers(module, Linear, name_of), named_layers(module, ExpertLinear, name_of)
        self._require_targets(layers, experts)
        for name, layer in layers.items():
            if self.targets is None or any(_matches(target, name) for target in self.targets):
                layer.adapt(self.rank, self.scale)
        for name, weights in experts.items():
            if any(_matches(target, name) for target in self.parameters):
                weights.adapt(self.rank, self.scale)
        tables = {path[-1]: x for path, x in nnx.iter_graph(module) if isinstance(x, Embedding)}
        for table, ids in self.token_rows:
            if table not in tables:
                raise UserError(f"LoRA: the model has no {table} of its own whose rows could be trained.")
            tables[table].adapt(ids)

    def _require_targets(self, layers: Collection[str], experts: Collection[str]) -> None:
        for target in unknown_targets(self.targets or (), layers):
            if experts and re.search(_LIKE_AN_EXPERT, target):
                raise UserError(
                    f"LoRA: {target!r} belongs to the experts, which are not linear layers. "
                    "Adapt them with model.lora.target_parameters=[gate_up_proj,down_proj]."
                )
            raise UserError(f"LoRA: {target!r} is not a linear layer that can be adapted. {_suggest(target, layers)}")
        for target in unknown_targets(self.parameters, experts):
            remedy = _suggest(target, experts) if experts else "The model has no experts, so leave it out."
            raise UserError(f"LoRA: {target!r} in target_parameters is not a weight of the experts. {remedy}")

    def merge(
        self, name: str, weight: np.ndarray, parts: Mapping[str, np.ndarray], *, inputs_first: bool = False
    ) -> np.ndarray:
        """The tensor `name` with its layer's `PARTS` merged in, in float32. `inputs_first` is that of any experts."""
        merged = weight.astype(np.float32)
        if "token_rows" in parts:
            merged[list(self.trained_ids(name))] = parts["token_rows"]
        else:
            update = np.matmul(parts["lora_B"], parts["lora_A"], dtype=np.float32)
            update *= self.scale
            merged += update.swapaxes(1, 2) if inputs_first and update.ndim == 3 else update
        return merged

    def trained_ids(self, name: str) -> tuple[int, ...]:
        """The trained rows of the tensor `name`."""
        return dict(self.token_rows).get(table_of(name) or "", ())


def named_layers(module: nnx.Module, kind: type[M], name_of: Callable[[str], str | None]) -> dict[str, M]:
    """The layers of that `kind` in `module`, by the names that `name_of` gives their paths."""
    found = [(".".join(map(str, path)), x) for path, x in nnx.iter_graph(module) if isinstance(x, kind)]
    return {name: layer for path, layer in found if (name := name_of(path))}


def unknown_targets(targets: Iterable[str], names: Collection[str]) -> list[str]:
    """The `targets` that are the end of none of these layers' `names`."""
    return [target for target in targets if not any(_matches(target, name) for name in names)]


def _suggest(target: str, names: Collection[str]) -> str:
    return suggest(target, dict.fromkeys(name.rpartition(".")[2] for name in names))


def _matches(target: str, name: str) -> bool:
    """Layers are adapted alike, so the number of any stands for all."""
    target, name = (re.sub(r"\.\d+\.", ".0.", each, count=1) for each in (target, name))
    return re.search(rf"(^|\.){re.escape(target)}$", name) is not None


def is_factor(path: str) -> bool:
    """Whether this weight is LoRA's, and not the model's own."""
    return path.endswith(tuple(PARTS))


def table_of(name: str) -> str | None:
    """`EMBEDDING` or `HEAD`, if the tensor `name` is the weight of one of them."""
    return next((table for table in (EMBEDDING, HEAD) if _matches(f"{table}.weight", name)), None)


def part_name(weight_name: str, part: str) -> str:
    """PEFT's name for one of the `PARTS` of the layer that has this weight."""
    return f"{weight_name.removesuffix('.weight')}.{PARTS[part]}"
