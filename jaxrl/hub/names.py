"""Telling a name on the hub from a path, with no request."""

import os
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id


def may_be_hub_id(name: str) -> bool:
    """Whether `name` has the form of a hub id, and is nothing in the working directory."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return not os.path.exists(name)


def is_known_hub_id(name: str, kind: str = "model") -> bool:
    """Whether this machine has fetched that `model` or `dataset` from the hub.

    Its form alone does not tell: `runs/sft` may be a folder in the directory where a run was started.
    """
    return may_be_hub_id(name) and Path(constants.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}").is_dir()
