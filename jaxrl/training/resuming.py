"""What identifies a run, and which changes to it a resumed run may make."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from jaxrl.data.store.dataset import Dataset
from jaxrl.devices.hosts import leader_logger
from jaxrl.errors import UserError
from jaxrl.runs.checkpoints import FORMAT_VERSION, saved_steps
from jaxrl.runs.folder import RunFolder
from jaxrl.storage import publish_text, reading
from jaxrl.training.config import resume_settings
from jaxrl.training.config_file import dump_config, load_config
from jaxrl.training.job import Job

logger = leader_logger(__name__)

Manifest = dict[str, Any]
"""The contents of `run.json`."""

_REFUSED = {
    "model": "the starting model's weights or architecture differ",
    "sources": "the training data differs: a source, its weight or its columns changed",
    "tokenizer": "the tokenizer or its chat template differs",
}
_OTHER_TOKENS = "the training tokens differ: the data, the tokenizer, its chat template or a length limit changed"
_CORRECTED = "this version of jaxrl or of its libraries reads it differently"


class _Changes(NamedTuple):
    refused: list[str]
    allowed: list[str]
    """These are warned of."""


def begin(folder: RunFolder, job: Job, datasets: Mapping[str, Dataset]) -> Manifest:
    """Records a new run, or checks that this one continues the old. A finished run's folder is left as it is."""
    manifest = _manifest_of(job, datasets["train"])
    if folder.has_manifest():
        old = folder.manifest()
        # Without a checkpoint nothing can be lost, so a run that failed early may restart with other settings.
        if old["finished"] or saved_steps(folder.checkpoints):
            _check_changes(folder, old, manifest, datasets["train"])
            manifest |= {key: old[key] for key in ("stopped_at", "hooks_returned") if key in old}
        if old["finished"]:
            return old
    folder.write_manifest(manifest)
    publish_text(folder.config, dump_config(job.config))
    report = {split: dataclasses.asdict(dataset.report) for split, dataset in datasets.items()}
    publish_text(folder.data_report, json.dumps(report) + "\n")
    job.pretrained.save_description(folder.base, "float32")
    return manifest


def _manifest_of(job: Job, train: Dataset) -> Manifest:
    return {
        "format_version": FORMAT_VERSION,
        "started": job.objective.setup.now.isoformat(),
        "finished": False,
        "stopped_at": None,
        "digests": _digests_of(job, train),
        "objective": job.objective.resume_facts(),
        "base_model": job.pretrained.address,
        "base_revision": job.pretrained.files.revision,
        "lora": job.model.lora and dataclasses.asdict(job.model.lora),
        "config": job.config.model_dump(mode="json", exclude={"distributed"}),
    }


def _digests_of(job: Job, train: Dataset) -> dict[str, str]:
    """Hashes of what a run starts from. `data` is of the tokens, which a correction to jaxrl can change."""
    tokenizer = job.pretrained.tokenizer
    return {
        "model": job.pretrained.digest,
        "base_model": job.pretrained.base_digest,
        "data": train.digest,
        "sources": train.source_digest,
        "tokenizer": _hashed(
            [tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token]
        ),
    }


def _check_changes(folder: RunFolder, old: Manifest, new: Manifest, train: Dataset) -> None:
    changes = _compare(old, new, has_as_many_records=_records_read(folder, old) == train.records_read)
    if changes.refused:
        if old["finished"]:
            state, remedy = "a finished run", f"To train its model further, also set model.name={folder.model}."
        else:
            state, remedy = "an unfinished run", "To resume it, undo these changes."
        lines = [f"{folder.path} holds {state} with other settings:", *(f"  {change}" for change in changes.refused)]
        raise UserError("\n".join([*lines, f"Choose another output_dir. {remedy}"]))
    outcome = "The run has finished, and is not trained again" if old["finished"] else "The run goes on"
    for change in changes.allowed:
        logger.warning(f"{change} {outcome}; to start afresh, choose another output_dir.")


def _records_read(folder: RunFolder, manifest: Manifest) -> int | None:
    """How many records the run found in its training sources, held-out ones included."""
    splits = ("train", "eval") if manifest["config"]["data"]["eval_fraction"] else ("train",)
    with suppress(FileNotFoundError, ValueError, KeyError), reading(folder.data_report):
        reports = json.loads(folder.data_report.read_bytes())
        return sum(reports[split]["read"] for split in splits)
    return None


def _compare(old: Manifest, new: Manifest, has_as_many_records: bool) -> _Changes:
    # Not from config.yaml, which the user may have edited and passed back to us.
    before, after = resume_settings(load_config(old["config"])), resume_settings(load_config(new["config"]))
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    refused = [f"{key} was {before.get(key)}, and is now {after.get(key)}" for key in keys]
    differing = {key for key, digest in old["digests"].items() if digest != new["digests"][key]}
    # The same tokens are the same run, also from a file that was saved again in another format.
    if "data" not in differing:
        differing &= {"model"}
    refused += [change for key, change in _REFUSED.items() if key in differing]

    allowed = []
    if "data" in differing and "sources" in old["digests"]:
        allowed.append(f"The training data is unchanged, but its tokens differ: {_CORRECTED}.")
    elif "data" in differing and has_as_many_records:
        allowed.append(
            "The training data has as many records as before, but its tokens differ: "
            f"either the data, the tokenizer or its chat template was edited, or {_CORRECTED}."
        )
    elif "data" in differing:
        refused.append(_OTHER_TOKENS)
    # Not refused, since a reward that has failed must be mended.
    for key, was in old.get("objective", {}).items():
        if (now := new["objective"].get(key, was)) != was:
            allowed.append(f"The {key.replace('_', ' ')} were {was}, and are now {now}.")
    return _Changes(refused, allowed)


def _hashed(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
