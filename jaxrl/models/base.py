"""A model as pure functions of a plain dict of weights, which is what `jax.jit`, Optax and Orbax want."""

import math
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from jaxtyping import Array, DTypeLike, Key

from jaxrl.devices.sharding import abstract_array
from jaxrl.models.decoder.score_head import is_score_head
from jaxrl.models.layers import Linear, axes_of
from jaxrl.models.lora import Lora, is_factor, named_layers
from jaxrl.models.naming import Naming
from jaxrl.ops.attention.attention import LENGTH_MULTIPLES, Kernel
from jaxrl.ops.remat import Remat

Params = dict[str, Any]


class Spec(Protocol):
    """What every architecture says about itself. A spec is a frozen dataclass."""

    @property
    def vocabulary(self) -> int: ...
    @property
    def max_positions(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...


S = TypeVar("S", bound=Spec, covariant=True)
T = TypeVar("T")


@dataclass(frozen=True)
class Model(ABC, Generic[S]):
    """A model's shape, and how it is to run. It holds no weights."""

    spec: S
    dtype: DTypeLike = jnp.float32
    remat: Remat = "none"
    kernel: Kernel = "xla"
    lora: Lora | None = None
    frozen_parts: tuple[str, ...] = ()
    """Top-level modules that are neither trained nor adapted."""

    peft_task: ClassVar[str | None] = None
    """The `task_type` of an adapter."""

    @classmethod
    @abstractmethod
    def read_spec(cls, settings: Mapping[str, Any]) -> S:
        """The architecture that the contents of a `config.json` describe."""

    @abstractmethod
    def build(self) -> nnx.Module:
        """The modules, for their shapes. Layers that are stacked sit in an attribute named `layers`."""

    @property
    @abstractmethod
    def naming(self) -> Naming: ...

    @classmethod
    def for_platform(cls, spec: Any, platform: str, dtype: str = "auto", remat: str = "auto", **options: Any) -> Self:
        """Makes the model, with the `auto` settings resolved for `platform`: cpu, gpu or tpu."""
        default_dtype, default_remat = ("float32", "elementwise") if platform == "cpu" else ("bfloat16", "full")
        return cls(
            spec,
            dtype=jnp.dtype(default_dtype if dtype == "auto" else dtype),
            remat=default_remat if remat == "auto" else remat,  # type: ignore[arg-type]
            kernel="pallas" if platform == "tpu" else "xla",
            **options,
        )

    @property
    def length_multiple(self) -> int:
        """Rows are rounded up to a multiple of this."""
        return LENGTH_MULTIPLES[self.kernel]

    @property
    def is_reward_model(self) -> bool:
        """Whether it gives scores in place of logits."""
        return False

    @property
    def warnings(self) -> list[str]:
        """Where training differs from what `config.json` asks for."""
        return []

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self._abstract[1]))

    @property
    def shapes(self) -> Params:
        """The shape of every weight, in float32."""
        return nnx.to_pure_dict(self._abstract[1], lambda param: jax.ShapeDtypeStruct(param.shape, jnp.float32))

    @property
    def linear_layers(self) -> list[str]:
        """The names in transformers of the layers that LoRA can adapt. The first of a stack stands for all."""
        return list(named_layers(nnx.merge(*self._abstract), Linear, self._layer_name))

    def abstract_params(self, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Params:
        """The shape, type and sharding of every weight, with nothing allocated."""
        return nnx.to_pure_dict(self._abstract[1], lambda param: abstract_param(param, mesh, dtype))

    def random_params(self, key: Key[Array, ""], abstract: Params, deviation: float) -> Params:
        """New values for the weights that `abstract` describes. They are the same on every mesh."""
        starts = flatten_dict(nnx.to_pure_dict(self._abstract[1], lambda param: param.get_metadata("start", "normal")))

        def draw(key: Key[Array, ""], path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> Array:
            key, start = jax.random.fold_in(key, zlib.crc32(dotted(path).encode())), starts[path]
            if start == "normal":
                return deviation * jax.random.normal(key, leaf.shape)
            if start == "fan_in":
                return jax.random.uniform(key, leaf.shape, minval=-1, maxval=1) / math.sqrt(leaf.shape[-1])
            if start == "log_rate":
                return jnp.log(jax.random.uniform(key, leaf.shape, minval=0.01, maxval=16))
            return jnp.full(leaf.shape, {"zeros": 0.0, "ones": 1.0, "lowest": -math.inf, "highest": math.inf}[start])

        def draw_all(key: Key[Array, ""]) -> Params:
            return unflatten_dict(
                {path: draw(key, path, x).astype(x.dtype) for path, x in flatten_dict(abstract).items()}
            )

        return jax.jit(draw_all, out_shardings=jax.tree.map(lambda leaf: leaf.sharding, abstract))(key)

    def for_length(self, length: int) -> Self:
        """The model for sequences of up to `length` tokens, if that changes what it computes."""
        return self

    def split(self, params: Params) -> tuple[Params, Params]:
        """The weights that are trained, and those that are frozen."""
        return select(params, self._is_trained), select(params, lambda path: not self._is_trained(path))

    def precompute(self, frozen: Params, rows: T) -> T:
        """Does the work on `rows` that needs frozen weights only, and so serves policy and reference alike."""
        return rows

    def jit(self, function: Callable[..., Any], mesh: Mesh, **options: Any) -> jax.stages.Wrapped:
        """`jax.jit` for a function that runs this model on `mesh`."""

        @wraps(function)
        def on_mesh(*args: Any) -> Any:
            # A TPU multiplies float32 in bfloat16 unless it is told otherwise.
            precision = "highest" if self.dtype == jnp.float32 else None
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.default_matmul_precision(precision):
                return function(*args)

        return jax.jit(on_mesh, **options)

    def bind(self, params: Params) -> Any:
        """What `build` makes, with these weights."""
        return nnx.merge(self._abstract[0], params)

    def bind_part(self, name: str, params: Params) -> Any:
        """One top-level module. `params` need hold no other's weights."""
        return nnx.merge(nnx.graphdef(getattr(nnx.merge(*self._abstract), name)), params[name])

    def _is_trained(self, path: str) -> bool:
        if self.lora:
            return is_factor(path) or is_score_head(path)
        return path.partition(".")[0] not in self.frozen_parts

    def _layer_name(self, path: str) -> str | None:
        """The name in transformers of the layer at `path`, or None if it is frozen."""
        if path.partition(".")[0] in self.frozen_parts:
            return None
        return self.naming.of(at_layer(f"{path}.weight", 0)).removesuffix(".weight")

    @cached_property
    def _abstract(self) -> tuple[nnx.GraphDef[Any], nnx.State]:
        def build() -> nnx.Module:
            module = self.build()
            if self.lora:
                self.lora.attach(module, self._layer_name)
            return module

        return nnx.split(jax.eval_shape(build))


def abstract_param(param: nnx.Variable, mesh: Mesh, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """A weight as it lies on `mesh`."""
    return abstract_array(mesh, param.shape, dtype, axes_of(param))


def dotted(path: tuple[Any, ...]) -> str:
    """Joins the keys of a weight's path with dots."""
    return ".".join(map(str, path))


def at_layer(path: str, layer: int) -> str:
    """The path of one layer of a stacked weight."""
    return re.sub(r"(^|\.)layers\.", rf"\1layers.{layer}.", path, count=1)


def select(params: Params, wanted: Callable[[str], bool]) -> Params:
    """The weights whose dotted paths are `wanted`."""
    return unflatten_dict({path: leaf for path, leaf in flatten_dict(params).items() if wanted(dotted(path))})


def merge(*parts: Params) -> Params:
    """Joins trees of weights. Where two have the same path, the later one wins."""
    return unflatten_dict({path: leaf for part in parts for path, leaf in flatten_dict(part).items()})
