"""The Python half of check.sh. It reads no records and no weights, and runs none of the user's files."""

import argparse
import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from jaxrl.cli.process import as_a_command
from jaxrl.data.config import DataConfig
from jaxrl.data.sources import Sides, implied_eval, open_sources
from jaxrl.devices.mesh import MeshConfig
from jaxrl.devices.slices import Slice, parse_slice
from jaxrl.errors import UserError
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.storage import is_remote
from jaxrl.training.checks import check_evaluation, check_schedule
from jaxrl.training.config import Config
from jaxrl.training.config_file import load_config
from jaxrl.training.optimizer import MOST_STEPS
from tpu.lib.check_buckets import ask_storage, check_bucket
from tpu.lib.check_code import check_defined, check_imports
from tpu.lib.check_job import check_job
from tpu.lib.check_paths import check_copied, is_here, named_paths
from tpu.lib.loggers import check_logger_variables

logger = logging.getLogger("jaxrl.check")


def check_config(
    config: Config, copies: Sequence[str], zone: str, tpu: Slice | None = None, packages: Sequence[str] = ()
) -> None:
    """Raises `UserError` for what would stop the run on workers that have only `copies` and the extra `packages`."""
    if not is_remote(config.output_dir or ""):
        raise UserError("output_dir: a TPU's disks are lost with it. Add output_dir=gs://BUCKET/FOLDER.")
    if not config.data.train:
        raise UserError("data.train is required. Set it to a data file.")
    if tpu:
        config.mesh.sizes(tpu.chips)
    elif config.mesh.model_dump() != MeshConfig().model_dump():
        logger.warning("mesh is not checked. Name the slice, as in --tpu v5e-16.")
    if isinstance(config.objective, GRPOConfig):
        check_rewards(config.objective, packages)
    check_logger_variables(config)
    check_bucket(str(config.output_dir), zone)
    check_files(config, copies)
    check_schedule(config, 0, config.train.steps or MOST_STEPS)
    check_evaluation(config, has_data=may_have_eval(config.data))
    check_job(config, tpu)


def check_rewards(objective: GRPOConfig, packages: Sequence[str]) -> None:
    names = [reward.name for reward in objective.rewards]
    objective.weights_of(names)
    if "math" in names and not re.search(r"math[-_.]verify|jaxrl\[.*math", "\n".join(packages), re.IGNORECASE):
        raise UserError("objective.rewards: math needs a package that the workers lack. Add --pip math-verify.")


def check_files(config: Config, copies: Sequence[str]) -> None:
    for key, path in named_paths(config):
        if is_remote(path):
            ask_storage(key, "ls", path)
        else:
            check_copied(key, path, copies)
    for role in ("train", "eval"):
        for source in itertools.chain(*config.data.sources_of(role).values()):
            if is_here(source.path):
                open_sources(source, role, languages=languages_of(config.data))
    if template := config.model.chat_template_path:
        check_local("model.chat_template_path", template, copies)
    for code in (*config.objective.user_code, *config.train.user_code):
        # A module need only be installed on the workers.
        if not code.is_file:
            continue
        check_local(code.key, code.path, copies)
        if is_here(code.path):
            check_defined(code)
            check_imports(Path(code.path), copies)


def check_local(key: str, path: str, copies: Sequence[str]) -> None:
    if is_remote(path):
        raise UserError(f"{key}: {path} cannot be read from a bucket. Name a local file, and --copy it.")
    check_copied(key, path, copies)


def languages_of(data: DataConfig) -> Sides | None:
    return Sides.of_languages(data.src_lang, data.tgt_lang)


def may_have_eval(data: DataConfig) -> bool:
    """A folder of line-aligned files may bring its own validation data, and only one that is here can be seen into."""
    if data.eval or data.eval_fraction:
        return True
    here = [source for source in data.train or () if is_here(source.path)]
    elsewhere = [source.path for source in data.train or () if source not in here and not source.split]
    may_be_folders = [path for path in elsewhere if not path.startswith(("tfds:", "hf:")) and not is_file_name(path)]
    return bool(may_be_folders or implied_eval(here, languages_of(data)))


def is_file_name(path: str) -> bool:
    return "*" in path or path.endswith((".jsonl", ".json", ".parquet", ".csv", ".tsv", ".txt", ".gz"))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zone", required=True)
    parser.add_argument("--tpu")
    for option in ("--copy", "--pip", "--requirements"):
        parser.add_argument(option, action="append", default=[])
    parser.add_argument("program")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args(arguments)
    with as_a_command():
        tpu = parse_slice(options.tpu) if options.tpu else None
        copies = [*options.copy, *options.requirements]
        if options.program.endswith(".py"):
            check_imports(Path(options.program), copies)
            logger.warning("Only a driver's syntax and imports are checked. See that its output_dir is a gs:// folder.")
        else:
            packages = [*options.pip, *(Path(file).read_text(errors="replace") for file in options.requirements)]
            check_config(load_config(options.program, options.overrides), copies, options.zone, tpu, packages)


if __name__ == "__main__":
    main()
