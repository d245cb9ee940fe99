"""Uploading an export to the hub as one commit, with one file of weights on the local disk at a time."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub
from etils import epath
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, constants, errors
from huggingface_hub.utils import validate_repo_id

from jaxrl.devices.hosts import leader_logger
from jaxrl.errors import RunError, TransientError, UserError
from jaxrl.hub.card import is_unedited
from jaxrl.hub.folder import CARD, is_exported, names_in
from jaxrl.hub.repository import outage_behind, retried
from jaxrl.hub.weights.saving import OutputFile

logger = leader_logger(__name__)

_TOKEN = "Set HF_TOKEN to a token that may write there, or run `hf auth login`."
# In place of the repository's own `.gitignore`, whose files the client would leave out without a word.
_IGNORE_NOTHING = "# Nothing is ignored.\n"


def check_destination(name: str, public: bool) -> str:
    """Checks the id, the token and the visibility, and changes nothing. Returns the id with its owner."""
    try:
        validate_repo_id(name)
    except errors.HFValidationError as error:
        raise UserError(f"--push: {name!r} is not a hub id. Write it as owner/name.\n{error}") from error
    if huggingface_hub.is_offline_mode():
        raise UserError("--push needs the hub, but HF_HUB_OFFLINE is set. Unset it.")
    if not huggingface_hub.get_token():
        raise UserError(f"--push: there is no token for the hub. {_TOKEN}")
    api = HfApi()
    with _explained(name):
        user = retried(api.whoami)["name"]
        repo = name if "/" in name else f"{user}/{name}"
        if retried(partial(api.repo_exists, repo)):
            _head(api, repo, public)
    return repo


def require_model(name: str, key: str) -> None:
    """Refuses a hub id that names no model which this token can see."""
    with _explained(name):
        if not retried(partial(HfApi().repo_exists, name)):
            raise UserError(f"{key}: the hub has no model {name}. Check the spelling.")


class Upload:
    """One push to a repository, which shows nothing of it until `commit`. Only the leader calls the methods."""

    def __init__(self, repo: str, public: bool) -> None:
        self.repo, self.url, self._public = repo, f"{constants.ENDPOINT}/{repo}", public
        self._api = HfApi()
        self._additions: list[CommitOperationAdd] = []

    def create(self) -> None:
        """Makes the repository if it is new, and checks that the token may write to it."""
        with _explained(self.repo):
            retried(partial(self._api.create_repo, self.repo, private=not self._public, exist_ok=True))
            retried(partial(self._api.auth_check, self.repo, write=True))
            _head(self._api, self.repo, self._public)

    def add(self, file: OutputFile) -> None:
        """Writes a file to the local disk, sends it unless the hub has it already, and removes it."""
        name, write = file
        with TemporaryDirectory() as scratch:
            write(path := Path(scratch, name))
            logger.info(f"Uploading {name} ({path.stat().st_size / 1e6:,.0f} MB).")
            self._send(name, path)

    def commit(self, describe: Callable[[epath.Path], object], card: bytes, message: str) -> None:
        """Adds what `describe` writes and the card, and commits it all in place of any earlier export's files."""
        with TemporaryDirectory() as scratch:
            describe(folder := epath.Path(scratch))
            for name in filter(is_exported, names_in(folder)):
                self._send(name, Path(scratch, name))
        with _explained(self.repo):
            # Again, since an upload can take hours.
            head = _head(self._api, self.repo, self._public)
            present = retried(partial(self._api.list_repo_files, self.repo, revision=head))
            if CARD in present and not is_unedited(self._read(CARD, head)):
                logger.warning(
                    f"The {CARD} of {self.repo} was written or edited by hand, so it is kept, and may describe other "
                    "weights. To get a new card, delete it on the hub and push again."
                )
            else:
                self._additions.append(CommitOperationAdd(CARD, card))
            added = {addition.path_in_repo for addition in self._additions}
            stale = [name for name in present if is_exported(name) and name not in added]
            operations: list[CommitOperation] = [*self._additions, *map(CommitOperationDelete, stale)]
            self._api.create_commit(self.repo, operations, commit_message=message, parent_commit=head)
        if stale:
            logger.info(f"Removed the files of an earlier model, which stay in the history: {', '.join(stale)}.")
        logger.info(f"Pushed to {self.repo}, which is {'public' if self._public else 'private'}.")

    def _send(self, name: str, path: Path) -> None:
        addition = CommitOperationAdd(name, os.fspath(path))
        with _explained(self.repo):
            retried(partial(self._api.preupload_lfs_files, self.repo, [addition], gitignore_content=_IGNORE_NOTHING))
        # The client forgets the path of a file that it has sent. A small one travels inside the commit.
        if addition.path_or_fileobj:
            addition.path_or_fileobj = path.read_bytes()
        self._additions.append(addition)

    def _read(self, name: str, commit: str | None) -> bytes:
        with TemporaryDirectory() as scratch:
            path = retried(lambda: self._api.hf_hub_download(self.repo, name, revision=commit, cache_dir=scratch))
            return Path(path).read_bytes()


def _head(api: HfApi, repo: str, public: bool) -> str | None:
    """The repository's newest commit. One whose visibility is not the one asked for is refused, and never changed."""
    about = retried(partial(api.model_info, repo))
    if not about.private and not public:
        raise UserError(f"--push: {repo} exists and is public. Add --public to upload there, or name another.")
    if about.private and public:
        raise UserError(
            f"--public: {repo} exists and is private, and opening it would show its whole history. "
            "Make it public in its settings on the hub, or leave --public out."
        )
    return about.sha


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    """Turns a failure of the hub's client into a message."""
    try:
        yield
    except (UserError, RunError):
        raise
    # Xet and LFS report a failed transfer with Python's own errors.
    except Exception as error:
        if outage := outage_behind(error):
            raise TransientError(
                f"--push: the hub failed to serve {repo}. Check the network and run the same command again.\n{outage}"
            ) from error
        cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__ or error
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            raise UserError(f"--push: the hub refused access to {repo}. Check its owner. {_TOKEN}\n{cause}") from error
        raise RunError(f"--push: the upload to {repo} failed. Run the same command again.\n{cause}") from error
