"""What identifies a run, as `run.json` records it."""

import dataclasses
import hashlib
import json
import math
from contextlib import suppress
from typing import Any

import yaml

from jaxrl.data.store.dataset import Dataset
from jaxrl.objectives.base import REFERENCE
from jaxrl.runs.checkpoints import FORMAT_VERSION, saved_steps
from jaxrl.runs.folder import RunFolder
from jaxrl.storage import reading
from jaxrl.training.config import Config, flatten, resume_settings
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job

Manifest = dict[str, Any]
"""The contents of `run.json`."""


def manifest_of(job: Job, train: Dataset) -> Manifest:
    reference = job.objective.auxiliary_models().get(REFERENCE)
    return {
        "format_version": FORMAT_VERSION,
        "started": job.objective.setup.now.isoformat(),
        "finished": False,
        "stopped_at": None,
        "examples": len(train.examples),
        "digests": _digests_of(job, train),
        "objective": job.objective.resume_facts(),
        "base_model": job.pretrained.address,
        "base_revision": job.pretrained.files.revision,
        "ref_model": reference.pretrained.given_address if reference and job.reference_digest else None,
        "lora": job.model.lora and dataclasses.asdict(job.model.lora),
        "config": job.config.model_dump(mode="json", exclude={"distributed"}),
    }


def manifest_to_resume(folder: RunFolder) -> Manifest | None:
    """The manifest of a run that has steps to lose. One that failed early may start afresh, with other settings."""
    if not folder.has_manifest():
        return None
    manifest = folder.manifest()
    return manifest if manifest["finished"] or saved_steps(folder.checkpoints) else None


def changed_settings(old: Manifest, new: Manifest) -> dict[str, str]:
    """A sentence for each differing key that decides what is learnt."""
    # Not from config.yaml, which the user may have edited and passed back to us.
    configs = load_config(old["config"]), load_config(new["config"])
    before, after = map(resume_settings, configs)
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    was, now = map(_as_written, configs, (before, after))
    return {key: f"{key} was {was.get(key, 'null')}, and is now {now.get(key, 'null')}" for key in keys}


def changed_digests(old: Manifest, new: Manifest) -> set[str]:
    """Format 1 has fewer digests, and no reference but the starting model."""
    return {key for key, digest in ({"reference": None} | old["digests"]).items() if digest != new["digests"][key]}


def changed_facts(old: Manifest, new: Manifest) -> list[str]:
    """A sentence for each change outside the config, as in a reward's code."""
    # Format 1 recorded none.
    if "objective" not in old:
        return []
    before, after = old["objective"], new["objective"]
    changes = []
    for key in before | after:
        if before.get(key) != after.get(key):
            was, now = (", ".join(map(str, facts.get(key, ()))) or "none" for facts in (before, after))
            changes.append(f"the {key.replace('_', ' ')} were {was}, and are now {now}")
    return changes


def records_read(folder: RunFolder, manifest: Manifest) -> int | None:
    """How many records the run found in its training sources, held-out ones included."""
    splits = ("train", "eval") if manifest["config"]["data"]["eval_fraction"] else ("train",)
    with suppress(FileNotFoundError, ValueError, KeyError), reading(folder.data_report):
        reports = json.loads(folder.data_report.read_bytes())
        return sum(reports[split]["read"] for split in splits)
    return None


def _as_written(config: Config, settings: dict[str, Any]) -> dict[str, str]:
    """Each value as it would be in an override. The sections in a list, such as rewards, show only what is set."""
    chosen = flatten(config.model_dump(mode="json", exclude_defaults=True))
    options: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "allow_unicode": True, "width": math.inf}
    # Inside a list, since a lone value would be followed by an end-of-document mark.
    return {key: yaml.safe_dump([chosen.get(key) or value], **options)[1:-2] for key, value in settings.items()}


def _digests_of(job: Job, train: Dataset) -> dict[str, str | None]:
    """Hashes of what a run starts from. `data` is of the tokens, which a correction to jaxrl can change."""
    tokenizer = job.pretrained.tokenizer
    vocabulary = [tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token]
    return {
        "model": job.pretrained.digest,
        "base_model": job.pretrained.base_digest,
        "reference": job.reference_digest,
        "data": train.digest,
        "sources": train.source_digest,
        "tokenizer": hashlib.sha256(json.dumps(vocabulary, sort_keys=True).encode()).hexdigest(),
    }
