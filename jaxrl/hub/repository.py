"""One commit of a model on the Hugging Face hub: small files through the hub's cache, large ones by ranges."""

import json
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from etils import epath
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from jaxrl.errors import RunError, TransientError, UserError
from jaxrl.hub.folder import is_description, names_in
from jaxrl.hub.weights.weight_file import LocalFile, WeightFile, is_sha256, read_ahead
from jaxrl.storage import publish_text, writing

CACHED_SHARE = 0.25
"""Weights go to the hub's cache if they take at most this share of its free disk."""

_WAITS = (1, 2, 4, 8)
_TIMEOUT = 60

T = TypeVar("T")


def fits_the_cache(size: int, free_disk: int) -> bool:
    """Whether weights of this size are worth keeping in the hub's cache."""
    return size <= CACHED_SHARE * free_disk


class Repository:
    """A model on the hub, pinned to the commit that its revision names now."""

    def __init__(self, name: str, key: str, revision: str | None) -> None:
        """Fetches the model's description. `key` is the setting that gave the name, for messages."""
        self.name, self.key = name, key
        with self.explained("files"):
            self.commit = retried(partial(huggingface_hub.resolve_revision, name, revision=revision)).resolved
        cache = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
        self.folder = cache / "snapshots" / self.commit
        self.names = self._fetch_description()

    def _fetch_description(self) -> list[str]:
        """The names of all the files. They are kept, since a cache cannot tell an absent file from an unfetched one."""
        listing = Path(constants.HF_ASSETS_CACHE, "jaxrl", self.name, f"{self.commit}.json")
        with suppress(OSError, ValueError):
            names = json.loads(listing.read_bytes())
            if all((self.folder / name).is_file() for name in filter(is_description, names)):
                return names
        if huggingface_hub.is_offline_mode() and self.folder.is_dir():
            return names_in(epath.Path(self.folder))
        with self.explained("files"):
            about = retried(partial(huggingface_hub.model_info, self.name, revision=self.commit, timeout=_TIMEOUT))
        names = [file.rfilename for file in about.siblings or ()]
        self._download([name for name in names if is_description(name)])
        # The cache may be read-only.
        with suppress(RunError):
            publish_text(epath.Path(listing), json.dumps(names))
        return names

    def open(self, names: Sequence[str]) -> list[WeightFile]:
        """These files, from the cache where it has them. Nothing is downloaded."""

        def open_one(name: str) -> WeightFile:
            return LocalFile(self.folder / name) if (self.folder / name).is_file() else HubFile(self, name)

        return list(read_ahead(open_one, names))

    def cache_if_small(self, files: Sequence[WeightFile]) -> list[WeightFile]:
        """The same files, downloaded to the cache if that leaves most of the disk free."""
        missing = [file for file in files if isinstance(file, HubFile)]
        if not missing or not fits_the_cache(sum(file.size for file in missing), shutil.disk_usage(self.folder).free):
            return list(files)
        self._download([file.name for file in missing])
        return [LocalFile(self.folder / file.name) if isinstance(file, HubFile) else file for file in files]

    def _download(self, names: Sequence[str]) -> None:
        # One by one, so that a stop signal ends a download. The library itself tries again after a failure.
        for name in names:
            with writing(self.folder), self.explained(name):
                huggingface_hub.hf_hub_download(self.name, name, revision=self.commit)

    @contextmanager
    def explained(self, what: str) -> Iterator[None]:
        """Turns a failure to get `what` from the hub into a message."""
        try:
            yield
        except errors.HFValidationError as error:
            raise UserError(f"{self.key}: there is no folder {self.name}. Give a folder or a hub id.") from error
        except Exception as error:
            if outage := outage_behind(error):
                raise TransientError(
                    f"{self.key}: the hub did not supply the {what} of {self.name}. Check the network and run the "
                    f"same command again, or set HF_HUB_OFFLINE=1 to use just what is cached.\n{outage}"
                ) from error
            if not isinstance(error, _REFUSALS):
                raise
            raise UserError(
                f"{self.key}: {self.name} is not a folder, and the hub did not supply its {what}. Check the "
                f"spelling and any revision; for a gated or private model, set HF_TOKEN.\n{error}"
            ) from error


class HubFile(WeightFile):
    """A file of weights on the hub, read by byte ranges."""

    def __init__(self, repository: Repository, name: str) -> None:
        self.name, self.address, self._repository = name, f"{repository.name}/{name}", repository
        self._url = huggingface_hub.hf_hub_url(repository.name, name, revision=repository.commit)
        with repository.explained(name):
            self._about = retried(self._resolve)
            if self._about.size is None:
                raise errors.FileMetadataError("Its reply gives no size.")
        self.size = self._about.size

    def _resolve(self) -> huggingface_hub.HfFileMetadata:
        """Asks the hub for the file's size and its CDN address. The hub limits these requests; the CDN does not."""
        # By default the library asks for the file's place in Xet, and not for that address.
        return huggingface_hub.get_hf_file_metadata(self._url, headers={"Accept": "*/*"}, timeout=_TIMEOUT)

    def known_sha256(self) -> str | None:
        return self._about.etag if is_sha256(self._about.etag or "") else None

    def _read(self, start: int, stop: int) -> bytes:
        request = partial(self._request, start, stop)
        with self._repository.explained(self.name):
            try:
                return retried(request)
            except errors.HfHubHTTPError as error:
                if outage_behind(error):
                    raise
                # The CDN's address is signed for a limited time.
                self._about = retried(self._resolve)
                return retried(request)

    def _request(self, start: int, stop: int) -> bytes:
        location = self._about.location
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        # The token goes to the hub alone.
        if httpx.URL(location).netloc == httpx.URL(self._url).netloc:
            headers |= build_hf_headers()
        with huggingface_hub.get_session().stream("GET", location, headers=headers, timeout=_TIMEOUT) as response:
            if response.is_error:
                response.read()
                hf_raise_for_status(response)
            if response.status_code != httpx.codes.PARTIAL_CONTENT and stop - start != self.size:
                raise UserError(
                    f"{constants.ENDPOINT} does not serve parts of {self.address}. "
                    f"Fetch the model first, with `hf download {self._repository.name}`."
                )
            return response.read()


_REFUSALS = (
    errors.HfHubHTTPError,
    errors.EntryNotFoundError,
    errors.FileMetadataError,
    errors.OfflineModeIsEnabled,
    errors.RevisionResolutionError,
)


def outage_behind(error: BaseException | None) -> BaseException | None:
    """The failure that may pass, if `error` is one or was caused by one."""
    while error:
        if isinstance(error, errors.OfflineModeIsEnabled):
            return None
        # Downloads through Xet raise Python's own errors.
        if isinstance(error, httpx.TransportError | ConnectionError | TimeoutError):
            return error
        if isinstance(error, errors.HfHubHTTPError | httpx.HTTPStatusError):
            status = error.response.status_code
            return error if status in (408, 429) or status >= 500 else None
        error = error.__cause__
    return None


def retried(request: Callable[[], T]) -> T:
    """Calls `request`, and again after a wait whenever it meets an outage."""
    for seconds in _WAITS:
        try:
            return request()
        except Exception as error:
            if not outage_behind(error):
                raise
        time.sleep(seconds)
    return request()
