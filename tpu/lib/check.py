"""The Python half of check.sh. It starts no device and fetches no weights.

Buckets are asked through gcloud, since the user's machine may have no other credentials.
"""

import argparse
import glob
import logging
import os
import subprocess
import symtable
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxrl.cli.process import as_a_command
from jaxrl.data.sources import open_sources
from jaxrl.errors import UserError, suggest
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.pretrained import Pretrained
from jaxrl.objectives import objective_class
from jaxrl.storage import is_remote
from jaxrl.training.config import Config
from jaxrl.training.config_file import load_config
from jaxrl.user_code import UserCode

logger = logging.getLogger("jaxrl.check")


def check_config(config: Config, copies: Sequence[str], zone: str) -> None:
    """Raises `UserError` for what would stop the run on workers that have only `copies` of the files here."""
    if not is_remote(config.output_dir or ""):
        raise UserError("output_dir: a TPU's disks are lost with it. Add output_dir=gs://BUCKET/FOLDER.")
    if not config.data.train:
        raise UserError("data.train is required. Set it to a data file.")
    check_bucket(str(config.output_dir), zone)
    for key, path in named_paths(config):
        if is_remote(path):
            ask_storage(key, "ls", path)
        else:
            check_copied(key, path, copies)
    for role in ("train", "eval"):
        for source in getattr(config.data, role) or ():
            if is_here(source.path):
                open_sources(source, role)
    for code in user_code(config):
        if is_here(code.path):
            check_defined(code)
    check_model(config.model, config.objective.name)


def named_paths(config: Config) -> Iterator[tuple[str, str]]:
    """Each key that names files to read, with its path."""
    for key, name in (("model.name", config.model.name), ("model.adapter", config.model.adapter)):
        if name and not is_hub_id(name):
            yield key, name
    if config.model.chat_template_path:
        yield "model.chat_template_path", config.model.chat_template_path
    for role in ("train", "eval"):
        for source in getattr(config.data, role) or ():
            if not source.path.startswith(("tfds:", "hf:")):
                yield f"data.{role}", source.path
            elif source.path.startswith("tfds:") and source.data_dir and is_here(source.data_dir):
                yield f"data.{role}.data_dir", source.data_dir
    for code in user_code(config):
        yield code.key, code.path


def user_code(config: Config) -> list[UserCode]:
    """The user's own rewards, losses and callbacks."""
    return [*config.objective.user_code, *config.train.user_code]


def is_hub_id(name: str) -> bool:
    return not os.path.isdir(name) and not name.startswith(("/", "~", "gs://"))


def matches(path: str) -> list[str]:
    """What a path or a glob names on this machine."""
    path = os.path.expanduser(path)
    return [path] if os.path.exists(path) else glob.glob(path, recursive=True)


def is_here(path: str) -> bool:
    return bool(matches(path))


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
            if not any(Path(file).is_relative_to(copy) for copy in copies):
                raise UserError(f"{key}: the workers will not have {file}. Add --copy {match}.")


def top_level_names(path: str) -> list[str]:
    """The names that a Python file uses at its top level. It is not run, as its packages may be on the workers only."""
    try:
        return list(symtable.symtable(Path(path).read_bytes(), path, "exec").get_identifiers())
    except SyntaxError as error:
        raise UserError(f"{path} line {error.lineno}: {error.msg}. Mend that line.") from error


def check_defined(code: UserCode) -> None:
    names = top_level_names(code.path)
    if code.name not in names and b"import *" not in Path(code.path).read_bytes():
        raise UserError(f"{code.key}: {code.path} has no {code.kind} {code.name}. {suggest(code.name, names)}")


def check_model(model: ModelConfig, objective: str) -> None:
    """Refuses a family that jaxrl lacks, or that the objective cannot train."""
    with tempfile.TemporaryDirectory() as folder:
        if model.adapter and not (is_hub_id(model.adapter) or is_here(model.adapter)):
            model = model.model_copy(update={"adapter": None})
        if is_remote(model.name):
            # An adapter's folder has no config.json.
            settings = gcloud_storage("cat", f"{model.name.rstrip('/')}/config.json")
            if settings.returncode:
                logger.warning(f"model.name: cannot read config.json in {model.name}, so its family is not checked.")
                return
            Path(folder, "config.json").write_text(settings.stdout)
            model = model.model_copy(update={"name": folder})
        if is_hub_id(model.name) or is_here(model.name):
            pretrained = Pretrained(model)
            objective_class(objective, pretrained)
            pretrained.model("tpu")


def check_bucket(output_dir: str, zone: str) -> None:
    bucket = "gs://" + output_dir.removeprefix("gs://").split("/")[0]
    location = ask_storage("output_dir", "buckets", "describe", "--format=value(location)", bucket).lower()
    region = zone.rpartition("-")[0]
    if location and location != region:
        logger.warning(f"{bucket} is in {location} and the TPU in {region}, so Google may bill each checkpoint's trip.")


def gcloud_storage(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["gcloud", "storage", *arguments], capture_output=True, text=True)


def ask_storage(key: str, *arguments: str) -> str:
    """gcloud's answer about the address that comes last. A refusal only warns, as the TPU has another account."""
    answer, address = gcloud_storage(*arguments), arguments[-1]
    if "not found: 404" in answer.stderr or "matched no objects" in answer.stderr:
        raise UserError(f"{key}: there is no {address}. Check the address, or create it.")
    if answer.returncode:
        logger.warning(f"{key}: {address} is not checked. {answer.stderr.strip()}")
    return answer.stdout.strip()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zone", required=True)
    parser.add_argument("--copy", action="append", default=[])
    parser.add_argument("program")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args(arguments)
    with as_a_command():
        if options.program.endswith(".py"):
            top_level_names(options.program)
            logger.warning("Only a driver's syntax is checked. See that its output_dir is a gs:// folder.")
        else:
            check_config(load_config(options.program, options.overrides), options.copy, options.zone)


if __name__ == "__main__":
    main()
