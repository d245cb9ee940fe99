"""A run's weights as a folder that transformers loads."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh

from jaxrl.errors import UserError
from jaxrl.models.adapter import adapter_settings
from jaxrl.models.base import Model, Params
from jaxrl.models.config import ModelConfig
from jaxrl.models.folder import (
    ADAPTER_CONFIG,
    CONFIG,
    as_json,
    begin_export,
    finish_export,
    is_free,
    replace_description,
)
from jaxrl.models.lora import Lora
from jaxrl.models.pretrained import Pretrained
from jaxrl.models.saving import (
    CONCURRENT_UPLOADS,
    File,
    adapter_file,
    needs_starting_weights,
    starting_tensors,
    weight_files,
)
from jaxrl.models.weights import tensors_of
from jaxrl.storage import copy_files, is_remote, list_folder, locate
from jaxrl.training.checkpoints import Restored, restore, restore_newest
from jaxrl.training.digests import identify_weights
from jaxrl.training.hosts import from_leader, is_leader, together
from jaxrl.training.mesh import MeshConfig, make_mesh
from jaxrl.training.run_folder import RunFolder
from jaxrl.training.runtime import start_runtime


def write_model(
    folder: epath.Path,
    description: Pretrained,
    model: Model[Any],
    params: Params,
    dtype: str = "float32",
    *,
    start: Pretrained | None,
) -> None:
    """Every host calls this, and the leader writes. `config.json` comes last, so half an export never loads.

    `start` supplies the weights that were frozen.
    """
    stored = together(lambda: starting_tensors(model, start))
    from_leader(partial(begin_export, folder))
    _write_files(folder, weight_files(model, params, jnp.dtype(dtype), stored, writes=is_leader()))
    from_leader(partial(description.save_description, folder, dtype))
    from_leader(partial(finish_export, folder))


def write_adapter(
    folder: epath.Path,
    description: Pretrained,
    model: Model[Any],
    params: Params,
    base: str,
    revision: str | None,
    dtype: str = "float32",
) -> None:
    """With the tokenizer, whose chat template may not be that of the `base`."""
    settings = as_json(adapter_settings(model, tensors_of(model, model.shapes), base, revision))
    from_leader(partial(begin_export, folder))
    _write_files(folder, [adapter_file(model, params, jnp.dtype(dtype), writes=is_leader())])
    from_leader(lambda: replace_description(folder, description.text_files() | {ADAPTER_CONFIG: settings}))
    from_leader(partial(finish_export, folder))


def require_empty(folder: epath.Path, remedy: str) -> None:
    """What an export left when it was cut short does not count."""
    if not from_leader(partial(is_free, folder)):
        raise UserError(f"{folder} already exists. Remove it, or choose {remedy}.")


def _write_files(folder: epath.Path, files: Iterable[File]) -> None:
    """A bucket takes several files at once, since one connection is far slower than the host's network."""
    pool = ThreadPoolExecutor(CONCURRENT_UPLOADS)
    uploads: deque[Future[object]] = deque()

    def wait_until_at_most(count: int) -> None:
        while len(uploads) > count:
            uploads.popleft().result()

    def start(file: File) -> None:
        name, write = file
        if is_remote(folder):
            wait_until_at_most(CONCURRENT_UPLOADS - 1)
            uploads.append(pool.submit(write, folder / name))
        else:
            write(folder / name)

    try:
        for file in files:
            from_leader(partial(start, file))
            # Or it would be held while the next is gathered.
            del file
        from_leader(partial(wait_until_at_most, 0))
    finally:
        pool.shutdown(wait=False)


@contextmanager
def description_of(run: RunFolder) -> Iterator[Pretrained]:
    """The config and tokenizer that `run` started from."""
    run.manifest()
    if CONFIG not in list_folder(run.base):
        raise UserError(f"{run.base} is missing. Copy the starting model's config and tokenizer files there.")
    with TemporaryDirectory() as local:
        copy_files(run.base, epath.Path(local))
        yield Pretrained(ModelConfig(name=local))


def model_of(run: RunFolder) -> Model[Any]:
    """The model that `run` trains, known from the run folder alone."""
    manifest = run.manifest()
    lora = manifest["lora"] and Lora.from_json(manifest["lora"])
    frozen_parts = ("vision",) * manifest["config"]["model"]["freeze_vision"]
    with description_of(run) as description:
        return description.model_class(description.spec, lora=lora, frozen_parts=frozen_parts)


def restore_weights(run: RunFolder, model: Model[Any], mesh: Mesh, step: int | None = None) -> Restored:
    """The trained weights of that step's checkpoint, or of the newest."""
    abstract = {"params": model.split(model.abstract_params(mesh))[0]}
    restored = restore_newest(run.checkpoints, abstract) if step is None else restore(run.checkpoints, step, abstract)
    if restored is None:
        raise UserError(f"{run.path} has no checkpoint yet. Let the run reach train.save_every steps.")
    return restored


def export(
    run_dir: str, output: str | None, step: int | None, dtype: str, *, adapter: bool = False, base: str | None = None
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
