"""From a Hugging Face folder to a model that runs, and back."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.devices.platform import platform_of
from jaxrl.errors import UserError, suggest
from jaxrl.hub.config import LoraConfig, ModelConfig
from jaxrl.hub.export import require_empty, write_model
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.loading import load_weights
from jaxrl.inference.loaded import LoadedModel, ModelHandle, unpack
from jaxrl.inference.meshes import as_auto_mesh, outside_explicit_mesh, to_set_mesh
from jaxrl.models.base import Model, Params, Spec, merge
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.mesh_checks import require_expert_axis_fits
from jaxrl.storage import locate, reading


@reading()
def load_model(
    name: str | os.PathLike[str],
    *,
    mesh: Mesh | Mapping[str, int] | None = None,
    dtype: str = "auto",
    param_dtype: str = "float32",
    adapter: str | os.PathLike[str] | None = None,
    lora: Mapping[str, Any] | None = None,
    revision: str | None = None,
    vision: bool | None = None,
) -> LoadedModel:
    """Reads a Hugging Face model straight into each device's shards. Every host calls it.

    Args:
        name: A hub id, or a folder (local or `gs://`).
        mesh: The sizes of the axes `data`, `fsdp` and `tensor`, or a `jax.sharding.Mesh` with some of them. By default
            the weights are split over all devices. If `jax.set_mesh` has set this mesh, they are arrays on it.
        dtype: What the model computes in. `auto` is float32 on CPU and bfloat16 elsewhere.
        param_dtype: What it holds its weights in: float32 or bfloat16.
        adapter: A PEFT LoRA adapter to add, by hub id or folder.
        lora: Starts a LoRA adapter, in float32, with the keys of a config's `model.lora`. `{}` takes the defaults.
        revision: A branch, tag or commit on the hub.
        vision: Whether to load the tower of Gemma 3, Gemma 4 or Qwen3.5, so that `generate` takes images.

    Returns:
        The model, with its weights and its tokenizer.
    """
    _check_dtype("param_dtype", param_dtype)
    config = ModelConfig.of(
        name=name, dtype=dtype, adapter=adapter, lora=_read_lora(lora), revision=revision, vision=vision
    )
    return _load(Pretrained(config, head="stored"), mesh, param_dtype)


def _load(pretrained: Pretrained, mesh: Mesh | Mapping[str, int] | None, param_dtype: str) -> LoadedModel:
    own_mesh = as_auto_mesh(mesh) if isinstance(mesh, Mesh) else make_mesh(MeshConfig.of(**mesh or {}), jax.devices())
    with outside_explicit_mesh():
        model = pretrained.model(platform_of(own_mesh))
        require_expert_axis_fits(model, own_mesh)
        abstract = model.abstract_params(own_mesh, jnp.dtype(param_dtype))
        if pretrained.config.lora:
            # In bfloat16, most updates would be lost to rounding.
            trainable, _ = model.split(model.abstract_params(own_mesh, jnp.float32))
            abstract = merge(abstract, trainable)
        params = load_weights(pretrained, model, abstract)
    if isinstance(mesh, Mesh):
        params = to_set_mesh(params, mesh)
    return LoadedModel(ModelHandle(pretrained, model, own_mesh), params)


@reading()
def load_for_answers(name: str, adapter: str | None = None, *, has_images: bool = False) -> LoadedModel:
    """Loads a model to answer a few prompts. With so few rows, only tensor parallelism keeps every device busy."""
    param_dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    pretrained = Pretrained(ModelConfig.of(name=name, adapter=adapter), key="MODEL", tower=has_images or None)
    return _load(pretrained, {"fsdp": 1, "tensor": -1}, param_dtype)


@reading()
def save_model(
    model: LoadedModel, folder: str | os.PathLike[str], *, params: Params | None = None, dtype: str = "float32"
) -> None:
    """Writes a folder that transformers loads, with a model card and with any adapter merged in. Every host calls it.

    Args:
        model: What `load_model` returned.
        folder: A new or empty folder, local or `gs://`.
        params: The weights to write; by default `model.params`.
        dtype: What to write them in: float32 or bfloat16.
    """
    _check_dtype("dtype", dtype)
    with outside_explicit_mesh():
        handle, params = unpack(model, params)
        path = locate(folder)
        require_empty(path, "another folder")
        write_model(path, handle.pretrained, handle.model, params, dtype, start=handle.pretrained)


def frozen_decoder(pretrained: Pretrained, policy: Model[Spec], length: int) -> LanguageModel:
    """A decoder that runs beside `policy`, in its compute type and with its kernels. No weights are read.

    `length` is the policy's limit on a sequence, which chooses LongRoPE's factors.
    """
    model = pretrained.model("cpu", remat="none")
    assert isinstance(model, LanguageModel)
    return replace(model, dtype=policy.dtype, kernel=policy.kernel).for_length(length)


def _read_lora(lora: Mapping[str, Any] | None) -> LoraConfig | None:
    if lora is None:
        return None
    if not isinstance(lora, Mapping):
        raise UserError(f'lora is {lora!r}. Give a dict, such as {{"rank": 16}}, or {{}} for the defaults.')
    for key in lora:
        if key not in LoraConfig.model_fields:
            raise UserError(f"lora has the unknown key {key!r}. {suggest(key, LoraConfig.model_fields)}")
    return LoraConfig.of(**lora)


def _check_dtype(name: str, dtype: str) -> None:
    if dtype not in ("float32", "bfloat16"):
        raise UserError(f"{name} is {dtype!r}. Choose 'float32' or 'bfloat16'.")
