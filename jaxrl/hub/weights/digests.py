"""The SHA-256 of weights in a bucket, which Cloud Storage does not give: computed once, by all hosts together."""

from contextlib import suppress

import jax
from etils import epath

from jaxrl.devices.hosts import from_every_host
from jaxrl.errors import RunError
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.weight_file import BucketFile, is_sha256
from jaxrl.storage import cache_folder, publish_text, reading


def identify_weights(pretrained: Pretrained, cache_dir: str | None) -> None:
    """Has each host hash a share of the weight files. Every host calls this before it asks for `pretrained.digest`."""

    files: list[BucketFile] = []

    def hash_own_share() -> dict[str, str]:
        files.extend(x for x in pretrained.digested_files if isinstance(x, BucketFile) and not x.known_sha256())
        share = files[jax.process_index() :: jax.process_count()]
        return {file.fingerprint: _remembered_sha256(file, cache_folder(cache_dir) / "digests") for file in share}

    hashes = {key: sha256 for share in from_every_host(hash_own_share) for key, sha256 in share.items()}
    for file in files:
        if file.fingerprint in hashes:
            file.sha256 = hashes[file.fingerprint]


def _remembered_sha256(file: BucketFile, folder: epath.Path) -> str:
    path = folder / file.fingerprint
    with suppress(OSError, ValueError), reading(path):
        if is_sha256(remembered := path.read_text()):
            return remembered
    sha256 = file.sha256
    # The cache may be read-only.
    with suppress(RunError):
        publish_text(path, sha256)
    return sha256
