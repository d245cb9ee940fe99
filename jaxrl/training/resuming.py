"""What identifies a run, and which changes to it a resumed run may make."""

import hashlib
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from jaxrl.data.store.dataset import Dataset
from jaxrl.objectives.grpo.objective import GRPO
from jaxrl.objectives.on_policy import RewardFunction
from jaxrl.training.config import resume_settings
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job

_REFUSED = {
    "model": "the starting model's weights or architecture differ",
    "sources": "the training data differs: a source, its weight or its columns changed",
    "tokenizer": "the tokenizer or its chat template differs",
}
_OTHER_TOKENS = "the training tokens differ: the data, the tokenizer, its chat template or a length limit changed"
_CORRECTED = "this version of jaxrl or of its libraries reads it differently"


class Changes(NamedTuple):
    refused: list[str]
    allowed: list[str]
    """These are warned of."""


def digests_of(job: Job, train: Dataset) -> dict[str, str]:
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


def sampling_of(job: Job) -> dict[str, Any] | None:
    """What decides a run's rollouts and their rewards, and is not in its config."""
    if not isinstance(job.objective, GRPO):
        return None
    rewards = [f"{name}{_version_of(function)}" for name, function in job.objective.rewards.functions.items()]
    return {"rewards": rewards, "stop_ids": list(job.pretrained.stop_ids)}


def compare(old: dict[str, Any], new: dict[str, Any], has_as_many_records: Callable[[], bool]) -> Changes:
    """How the run of the manifest `new` differs from that of `old`."""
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
    elif "data" in differing and has_as_many_records():
        allowed.append(
            "The training data has as many records as before, but its tokens differ: "
            f"either the data, the tokenizer or its chat template was edited, or {_CORRECTED}."
        )
    elif "data" in differing:
        refused.append(_OTHER_TOKENS)
    # Not refused, since a reward that has failed must be mended.
    for key, was in (old.get("sampling") or {}).items():
        if new["sampling"] and (now := new["sampling"][key]) != was:
            allowed.append(f"The {key.replace('_', ' ')} were {was}, and are now {now}.")
    return Changes(refused, allowed)


def _version_of(function: RewardFunction) -> str:
    """A short hash of a user's function, where its source can be found."""
    function = getattr(function, "func", function)
    with suppress(OSError, TypeError, SyntaxError):
        if not getattr(function, "__module__", "").startswith("jaxrl.objectives"):
            source = inspect.getsource(function if inspect.isroutine(function) else type(function))
            return f" (source {_hashed(source)[:8]})"
    return ""


def _hashed(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
