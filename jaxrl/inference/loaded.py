"""A pretrained model on a mesh, for use in other JAX code."""

import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh
from jaxtyping import Array, Float, Int, Shaped

from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.devices.platform import platform_of
from jaxrl.devices.sharding import MESH_AXES
from jaxrl.errors import UserError
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.export import require_empty, write_model
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.loading import load_weights
from jaxrl.models.base import Model, Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.layers import all_logits
from jaxrl.models.seq2seq.model import EncoderDecoder
from jaxrl.storage import locate, reading

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Engine:
    """All of a loaded model but its weights."""

    pretrained: Pretrained
    model: Any
    mesh: Mesh
    _programs: dict[Hashable, Any] = field(default_factory=dict)

    def program(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """A jitted function is kept, since a new one would compile again."""
        if key not in self._programs:
            self._programs[key] = make()
        return self._programs[key]


class LoadedModel:
    """What `load_model` returns."""

    def __init__(self, engine: Engine, params: Params) -> None:
        self._engine = engine
        self.params = params
        """A nested dict of sharded arrays. Assign to it, or pass other values to `generate` and `save_model`."""

    @property
    def mesh(self) -> Mesh:
        return self._engine.mesh

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._engine.pretrained.tokenizer

    def apply(
        self,
        params: Params,
        input_ids: Int[Array, "rows length"],
        attention_mask: Shaped[Array, "rows length"] | None = None,
        decoder_input_ids: Int[Array, "rows target"] | None = None,
    ) -> Float[Array, "rows length vocab"]:
        """The logits of rows of text, in float32. It is pure, and suits `concatenated_forward` as it is.

        Padding may lie on either side. An encoder-decoder needs `decoder_input_ids`, and gives their logits.
        It works under `jit`, `vmap` and `grad`, but has no second derivative.
        """
        meshes = jax.sharding.get_abstract_mesh(), jax.typeof(input_ids).sharding.mesh
        if any(kind != AxisType.Auto for mesh in meshes for kind in mesh.axis_types):
            raise UserError("apply cannot run on a mesh with explicit or manual axes. Use model.mesh in its place.")
        mask = jnp.ones_like(input_ids) if attention_mask is None else attention_mask
        model = self._engine.model
        logits = self._engine.program("logits", lambda: model.jit(partial(_logits, model), self.mesh))
        return logits(params, input_ids, mask, decoder_input_ids)


def unpack(loaded: LoadedModel, params: Params | None) -> tuple[Engine, Params]:
    """The model's engine, with `params` if they are this model's, or with none its own."""
    engine, params = loaded._engine, loaded.params if params is None else params
    if jax.tree.map(jnp.shape, params) != jax.tree.map(jnp.shape, engine.model.shapes):
        raise UserError("params has other names or shapes than the model's own. Pass a tree like model.params.")
    return engine, params


@reading()
def load_model(
    name: str | os.PathLike[str],
    *,
    mesh: Mesh | Mapping[str, int] | None = None,
    dtype: str = "auto",
    param_dtype: str = "float32",
    adapter: str | os.PathLike[str] | None = None,
    revision: str | None = None,
) -> LoadedModel:
    """Reads a Hugging Face model, from the hub or a folder, straight into each device's shards.

    `mesh` gives the sizes of the axes `data`, `fsdp` and `tensor`, or is a `jax.sharding.Mesh` with some of them.
    By default the weights are split over all devices. The model computes in `dtype`, which is float32 on CPU and
    bfloat16 elsewhere, and holds its weights in `param_dtype`. `adapter` is a PEFT LoRA adapter to add.
    """
    _check_dtype("param_dtype", param_dtype)
    pretrained = Pretrained(ModelConfig.of(name=name, dtype=dtype, adapter=adapter, revision=revision))
    mesh = _adopted(mesh) if isinstance(mesh, Mesh) else make_mesh(MeshConfig.of(**mesh or {}), jax.devices())
    model = pretrained.model(platform_of(mesh))
    params = load_weights(pretrained, model, model.abstract_params(mesh, jnp.dtype(param_dtype)))
    return LoadedModel(Engine(pretrained, model, mesh), params)


def load_for_answers(name: str, adapter: str | None = None) -> LoadedModel:
    """With so few rows, only splitting the layers themselves keeps every device busy."""
    param_dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return load_model(name, mesh={"fsdp": 1, "tensor": -1}, param_dtype=param_dtype, adapter=adapter)


@reading()
def save_model(
    model: LoadedModel, folder: str | os.PathLike[str], *, params: Params | None = None, dtype: str = "float32"
) -> None:
    """Writes a new folder, local or `gs://`, that transformers loads. An adapter is merged in. Every host calls it."""
    _check_dtype("dtype", dtype)
    engine, params = unpack(model, params)
    require_empty(path := locate(folder), "another folder")
    write_model(path, engine.pretrained, engine.model, params, dtype, start=engine.pretrained)


def _logits(model: Model[Any], params: Params, ids: Array, mask: Array, decoder_ids: Array | None) -> Array:
    if isinstance(model, EncoderDecoder) and decoder_ids is not None:
        batch = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": decoder_ids[:, None]}
        return all_logits(model.forward(params, batch)[:, 0], model.bind(params).unembedding)
    if not isinstance(model, LanguageModel) or decoder_ids is not None:
        raise UserError("apply takes a decoder without decoder_input_ids, or an encoder-decoder with them.")
    length = ids.shape[1]
    ids, real = (jnp.pad(x, ((0, 0), (0, -length % model.length_multiple))) for x in (ids, mask != 0))
    until = jnp.where(real, ids.shape[1], jnp.arange(ids.shape[1]) + 1)
    hidden, _ = model.forward(params, jnp.where(real, ids, 0), jnp.maximum(real.cumsum(1) - 1, 0), until)
    return model.logits(params, hidden[:, :length])


def _adopted(mesh: Mesh) -> Mesh:
    """The same devices in the same order, with all of our axes."""
    if mesh.axis_names != tuple(name for name in MESH_AXES if name in mesh.axis_names):
        raise UserError(f"mesh has the axes {mesh.axis_names}. Name them from {MESH_AXES}, in that order.")
    devices = mesh.devices.reshape([mesh.shape.get(name, 1) for name in MESH_AXES])
    return Mesh(devices, MESH_AXES, (AxisType.Auto,) * len(MESH_AXES))


def _check_dtype(name: str, dtype: str) -> None:
    if dtype not in ("float32", "bfloat16"):
        raise UserError(f"{name} is {dtype!r}. Choose 'float32' or 'bfloat16'.")
