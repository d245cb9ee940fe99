"""Asks about buckets through gcloud, since the user's machine may have no other credentials."""

import logging
import subprocess
from pathlib import Path

from jaxrl.errors import UserError
from jaxrl.hub.folder import TEMPLATES, is_description

logger = logging.getLogger("jaxrl.check")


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


def fetch_description(address: str, folder: Path) -> bool:
    """Copies a model's settings and tokenizer, and makes its other files empty. Returns whether that worked."""
    prefix = address.rstrip("/") + "/"
    listing = gcloud_storage("ls", prefix)
    names = [line.removeprefix(prefix) for line in listing.stdout.splitlines() if line != prefix]
    files = [name for name in names if name and "/" not in name]
    for name in files:
        (folder / name).touch()
    wanted = [prefix + name for name in names if name == f"{TEMPLATES}/" or is_description(name)]
    return bool(wanted) and not gcloud_storage("cp", "--recursive", *wanted, str(folder)).returncode
