"""A run's weights as a folder that transformers loads."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh

from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.devices.runtime import start_runtime
from jaxrl.errors import UserError
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.export import require_empty, write_adapter, write_model
from jaxrl.hub.folder import CONFIG
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.digests import identify_weights
from jaxrl.hub.weights.saving import needs_starting_weights
from jaxrl.models.base import Model, Params, Spec
from jaxrl.models.lora import Lora
from jaxrl.runs.checkpoints import Restored, restore, restore_newest
from jaxrl.runs.folder import RunFolder
from jaxrl.storage import copy_files, list_folder, locate


@contextmanager
def description_of(run: RunFolder) -> Iterator[Pretrained]:
    """The config and tokenizer that `run` started from."""
    run.manifest()
    if CONFIG not in list_folder(run.base):
        raise UserError(f"{run.base} is missing. Copy the starting model's config and tokenizer files there.")
    with TemporaryDirectory() as local:
        copy_files(run.base, epath.Path(local))
        yield Pretrained(ModelConfig(name=local))


def model_of(run: RunFolder) -> Model[Spec]:
    """The model that `run` trains, known from the run folder alone."""
    manifest = run.manifest()
    lora = manifest["lora"] and Lora.from_json(manifest["lora"])
    frozen_parts = ("vision",) if manifest["config"]["model"]["freeze_vision"] else ()
    with description_of(run) as description:
        return description.plain_model(lora, frozen_parts)


def restore_weights(run: RunFolder, model: Model[Spec], mesh: Mesh, step: int | None = None) -> Restored:
    """The trained weights of that step's checkpoint, or of the newest."""
    abstract = {"params": model.split(model.abstract_params(mesh))[0]}
    restored = restore_newest(run.checkpoints, abstract) if step is None else restore(run.checkpoints, step, abstract)
    if restored is None:
        raise UserError(f"{run.path} has no checkpoint yet. Let the run reach train.save_every steps.")
    return restored


def write_results(
    folder: RunFolder, pretrained: Pretrained, model: Model[Spec], params: Params, metrics: Mapping[str, Any]
) -> None:
    """Exports the trained weights to the run's `model/`, and under LoRA to its `adapter/`."""
    if model.lora:
        write_adapter(folder.adapter, pretrained, model, params, pretrained.address, pretrained.files.revision)
    write_model(folder.model, pretrained, model, params, start=pretrained)


def write_best(
    folder: RunFolder, pretrained: Pretrained, model: Model[Spec], params: Params, metrics: Mapping[str, Any]
) -> None:
    """Exports the best checkpoint's weights to the run's `best/`, with any adapter merged in."""
    write_model(folder.best, pretrained, model, params, start=pretrained)


def export(
    run_dir: str,
    output: str | None,
    step: int | None,
    dtype: str,
    *,
    adapter: bool = False,
    base: str | None = None,
    push: str | None = None,
    public: bool = False,
) -> str:
    """Writes a checkpoint as a Hugging Face folder, by default `model-STEP` in the run folder, and returns its path.

    With `adapter`, it is a PEFT folder. `base` says where the starting model is, if it has moved.
    """
    run = RunFolder(run_dir)
    start_runtime()
    model = model_of(run)
    if adapter and not model.lora:
        raise UserError(f"{run_dir} did not use LoRA, so it has no adapter. Leave --adapter-only out.")
    if base and not needs_starting_weights(model):
        raise UserError(f"{run_dir} holds all of its weights, so --base has no effect. Leave it out.")
    restored = restore_weights(run, model, make_mesh(MeshConfig(), jax.devices()), step)
    step, trees = restored.step, restored.trees
    name = f"{'adapter' if adapter else 'model'}-{step}" + ("" if dtype == "float32" else f"-{dtype}")
    folder = locate(output) if output else run.path / name
    require_empty(folder, "another folder with --output-dir")
    with description_of(run) as description:
        if adapter:
            write_adapter(folder, description, model, trees["params"], *_place_of_base(run, base), dtype)
        else:
            start = _starting_model(run, base) if needs_starting_weights(model) else None
            write_model(folder, description, model, trees["params"], dtype, start=start)
    return os.fspath(folder)


def _place_of_base(run: RunFolder, base: str | None) -> tuple[str, str | None]:
    """The starting model's name and revision."""
    return (base, None) if base else (run.manifest()["base_model"], run.manifest()["base_revision"])


def _starting_model(run: RunFolder, base: str | None) -> Pretrained:
    manifest, (name, revision) = run.manifest(), _place_of_base(run, base)
    settings = manifest["config"]["model"]
    remedy = "Give its place with --base" + (
        ", or export the adapter alone with --adapter-only." if manifest["lora"] else "."
    )
    try:
        start = Pretrained(ModelConfig(name=name, revision=revision, from_scratch=settings["from_scratch"]))
        identify_weights(start, manifest["config"]["train"]["cache_dir"])
        digest = start.base_digest
    except UserError as error:
        raise UserError(f"{run.path} needs the frozen weights of {name}. {remedy}\n{error}") from error
    if digest != manifest["digests"]["base_model"]:
        raise UserError(f"{run.path} needs the frozen weights that it started from, but {name} has others. {remedy}")
    return start
