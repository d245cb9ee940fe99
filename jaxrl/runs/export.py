"""A run's weights as a folder that transformers loads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory

import jax
from etils import epath
from jax.sharding import Mesh

from jaxrl.devices.hosts import from_leader, leader_logger
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.devices.runtime import start_runtime
from jaxrl.errors import UserError
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.export import Target, require_empty, write_adapter, write_model
from jaxrl.hub.folder import CONFIG
from jaxrl.hub.names import may_be_hub_id
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.upload import Upload, check_destination, require_model
from jaxrl.hub.weights.digests import identify_weights
from jaxrl.hub.weights.saving import needs_starting_weights
from jaxrl.models.base import Model, Spec
from jaxrl.models.lora import Lora
from jaxrl.runs.card import base_on_the_hub, card_of
from jaxrl.runs.checkpoints import Restored, require_checkpoint, restore, restore_newest
from jaxrl.runs.folder import RunFolder, had_tower
from jaxrl.runs.log import lines_of
from jaxrl.storage import copy_files, list_folder, locate

logger = leader_logger(__name__)

_ANOTHER_FOLDER = "another folder with --output-dir"


@contextmanager
def description_of(run: RunFolder) -> Iterator[Pretrained]:
    """The config and tokenizer that `run` started from."""
    tower = had_tower(run.manifest())
    if CONFIG not in list_folder(run.base):
        raise UserError(f"{run.base} is missing. Copy the starting model's config and tokenizer files there.")
    with TemporaryDirectory() as local:
        copy_files(run.base, epath.Path(local))
        yield Pretrained(ModelConfig(name=local), tower=tower, head="stored")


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
    if step is None and (newest := restore_newest(run.checkpoints, abstract)):
        return newest
    return restore(run.checkpoints, step, abstract)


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

    With `adapter`, it is a PEFT folder. `base` says where the starting model is, if it has moved. With `push`, the
    files go to that repository on the hub instead, which is private unless `public`, and its URL is returned.
    """
    if public and push is None:
        raise UserError("--public has no effect without --push. Name a repository with --push, or leave it out.")
    if output and push is not None:
        raise UserError("--push keeps no folder, so --output-dir has no effect. For both, export twice.")
    run = RunFolder(run_dir)
    start_runtime()
    model = model_of(run)
    if adapter and not model.lora:
        raise UserError(f"{run_dir} did not use LoRA, so it has no adapter. Leave --adapter-only out.")
    if base and not needs_starting_weights(model):
        raise UserError(f"{run_dir} holds all of its weights, so --base has no effect. Leave it out.")
    upload = None if push is None else _open_upload(run, push, public, adapter, base)
    from_leader(lambda: require_checkpoint(run.checkpoints, step))
    if output:
        require_empty(locate(output), _ANOTHER_FOLDER)
    start = _starting_model(run, base) if needs_starting_weights(model) and not adapter else None
    if upload:
        from_leader(upload.create)
    restored = restore_weights(run, model, make_mesh(MeshConfig(), jax.devices()), step)
    card = card_of(run.manifest(), from_leader(lambda: lines_of(run.path, restored.step))[0], base)
    target: Target
    if upload:
        target, card, named_base = upload, replace(card, repo=upload.repo), (card.base, card.revision)
    else:
        name = f"{'adapter' if adapter else 'model'}-{restored.step}" + ("" if dtype == "float32" else f"-{dtype}")
        target, named_base = locate(output) if output else run.path / name, _place_of_base(run, base)
        require_empty(target, _ANOTHER_FOLDER)
    with description_of(run) as description:
        if adapter:
            write_adapter(target, description, model, restored.trees["params"], *named_base, dtype, card=card)
        else:
            write_model(target, description, model, restored.trees["params"], dtype, start=start, card=card)
    return target.url if isinstance(target, Upload) else os.fspath(target)


def _open_upload(run: RunFolder, name: str, public: bool, adapter: bool, base: str | None) -> Upload:
    """Checks a push, and what base a pushed adapter will name. Nothing on the hub changes yet."""
    if adapter and base and not may_be_hub_id(base):
        raise UserError(f"--base: an adapter on the hub cannot name the folder {base}. Give a hub id, or leave it out.")
    repo = from_leader(lambda: check_destination(name, public))
    if adapter:
        named, _ = base_on_the_hub(run.manifest(), base)
        if base:
            from_leader(lambda: require_model(base, "--base"))
        if named is None:
            logger.warning(
                "The base model is a folder, and its path is not uploaded: the adapter names no base, so whoever loads "
                "it must give one. If that model is on the hub, name it with --base."
            )
        elif named.lower() == repo.lower():
            raise UserError(f"--push: {repo} is the adapter's base model, which it would replace. Name another.")
    return Upload(repo, public)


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
        config = ModelConfig(name=name, revision=revision, from_scratch=settings["from_scratch"])
        start = Pretrained(config, head="stored")
        identify_weights(start, manifest["config"]["train"]["cache_dir"])
        digest = start.base_digest
    except UserError as error:
        raise UserError(f"{run.path} needs the frozen weights of {name}. {remedy}\n{error}") from error
    if digest != manifest["digests"]["base_model"]:
        raise UserError(f"{run.path} needs the frozen weights that it started from, but {name} has others. {remedy}")
    return start
