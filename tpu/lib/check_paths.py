"""Checks that the files that a config names will be on the workers."""

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxrl.errors import UserError
from jaxrl.objectives.distill.config import DistillConfig
from jaxrl.objectives.grpo.config import GRPOConfig, names_a_model
from jaxrl.objectives.reference import ReferenceKeys
from jaxrl.training.config import Config

logger = logging.getLogger("jaxrl.check")


def named_paths(config: Config) -> Iterator[tuple[str, str]]:
    """Each key that names a model, a checkpoint, data or its images, which may be in a bucket, with its path."""
    models = {"model.name": config.model.name, "model.adapter": config.model.adapter}
    if isinstance(config.objective, ReferenceKeys):
        models["objective.ref_model"] = config.objective.ref_model
    if isinstance(config.objective, DistillConfig):
        models["objective.teacher"] = config.objective.teacher
    rewards = [reward.name for reward in config.objective.rewards] if isinstance(config.objective, GRPOConfig) else []
    for key, name in [*models.items(), *(("objective.rewards", name) for name in filter(names_a_model, rewards))]:
        if name and not is_hub_id(name):
            yield key, name
    if source_run := config.train.resume_from_checkpoint:
        yield "train.resume_from_checkpoint", source_run
    if config.data.image_root:
        yield "data.image_root", config.data.image_root
    for dataset, sources in (config.data.sources_of("train") | config.data.sources_of("eval")).items():
        key = f"data.{dataset.replace('/', '.')}"
        for source in sources:
            if not source.path.startswith(("tfds:", "hf:")):
                yield key, source.path
            elif source.path.startswith("tfds:") and source.data_dir and is_here(source.data_dir):
                yield f"{key}.data_dir", source.data_dir
            if source.image_root:
                yield f"{key}.image_root", source.image_root


def is_hub_id(name: str) -> bool:
    return not os.path.isdir(name) and not name.startswith(("/", "~", "gs://"))


def matches(path: str) -> list[str]:
    """What a path or a glob names on this machine."""
    path = os.path.expanduser(path)
    return [path] if os.path.exists(path) else glob.glob(path, recursive=True)


def is_here(path: str) -> bool:
    return bool(matches(path))


def is_copied(file: str | Path, copies: Sequence[str]) -> bool:
    return os.path.exists(file) and any(Path(file).is_relative_to(copy) for copy in copies)


def check_copied(key: str, path: str, copies: Sequence[str]) -> None:
    """Refuses a path unless all the files that it names here reach the workers under the same names."""
    is_absolute = path.startswith(("/", "~"))
    if not is_here(path):
        if not is_absolute:
            raise UserError(f"{key}: there is no {path}. A relative path starts at the working directory.")
        logger.warning(f"{key}: {path} is not on this machine, and is not checked. Every worker must have it.")
        return
    if is_absolute or ".." in Path(path).parts:
        raise UserError(
            f"{key}: the workers will not have {path}. Give a path inside the working directory (a symlink will do) "
            "and --copy it, or use a bucket. If they do have it, give watch.sh --no-check."
        )
    for match in matches(path):
        files = glob.iglob(f"{glob.escape(match)}/**", recursive=True) if os.path.isdir(match) else [match]
        for file in filter(os.path.isfile, files):
            if not is_copied(file, copies):
                raise UserError(f"{key}: the workers will not have {file}. Add --copy {match}.")
