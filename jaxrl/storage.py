"""Paths on a local disk or in Cloud Storage."""

import errno
import functools
import importlib.util
import logging
import os
import re
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from etils import epath

from jaxrl.errors import RunError, TransientError, UserError

PARTIAL = r"\..+\.\d+\.partial"
"""The name of a local file that `publish` has not finished."""


class Outage(OSError):
    """Cloud Storage was busy, down or out of reach for as long as gcsfs tried again."""


def locate(name: str | os.PathLike[str]) -> epath.Path:
    """The absolute path for a user's local path or `gs://` address. An address is tried at once, with a request."""
    name = os.fspath(name)
    if "://" not in name:
        return epath.Path(os.path.abspath(os.path.expanduser(name)))
    if not is_remote(name):
        raise UserError(f"Cannot open {name}: give a local path or a gs:// address.")
    if importlib.util.find_spec("gcsfs") is None:
        raise UserError(f"Opening {name} needs gcsfs. Install it, or jaxrl's tpu extra.")
    _require_access(name)
    return epath.Path(name)


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


@functools.cache
def _cloud() -> Any:
    """The gcsfs client that epath, and so Orbax and JAX, use for every `gs://` path."""
    # Otherwise gcsfs reports its caller and the kind of machine with each request.
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    # gcsfs logs a traceback for an error that it then raises.
    logging.getLogger("gcsfs").addFilter(lambda record: record.funcName != "retry_request" or not record.exc_info)
    client = epath.backend.fsspec_backend.fs("gs://")
    # By default a listing is kept for ever, and hides what other hosts and TensorStore write afterwards.
    client.dircache.use_listings_cache = False
    client.invalidate_cache()
    return client


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """gcsfs lets out the errors of four libraries. These become an `OSError` with the service's own words."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "not found") from error
    except Exception as error:
        raise _os_error(error) from error


def _os_error(error: Exception) -> OSError:
    text = re.sub(r", \d{3}$", "", str(error).strip()) or type(error).__name__
    cause = text.splitlines()[-1].rstrip(".")
    if getattr(error, "code", None) == 401 or text.startswith("Forbidden"):
        return OSError(errno.EACCES, cause)
    return Outage(errno.EIO, cause) if _may_pass(error) else OSError(errno.EIO, cause)


def _may_pass(error: Exception) -> bool:
    from gcsfs.retry import is_retriable
    from google.auth.exceptions import RefreshError, TransportError

    # gcsfs also tries again with credentials that have been revoked.
    if isinstance(error, RefreshError):
        return error.retryable
    return is_retriable(error) or isinstance(error, TimeoutError | ConnectionError | TransportError)


def _explained(address: object, error: OSError) -> UserError | RunError:
    if isinstance(error, PermissionError):
        return UserError(
            f"Cannot open {address}: {error.strerror}. Give this account the Storage Object User role on the bucket; "
            "outside Google Cloud, first sign in with `gcloud auth application-default login`."
        )
    kind = TransientError if isinstance(error, Outage) else RunError
    return kind(f"Cannot open {address}: {error.strerror}. Check the address and the network, then try again.")


@contextmanager
def reading(address: object = "a gs:// address") -> Iterator[None]:
    """Turns a failure of Cloud Storage into a message. A missing file, and any other error, pass as they are."""
    try:
        yield
    except Exception as error:
        # Its errors share no type, so they are known by where they arose.
        packages = {frame.f_globals.get("__package__") for frame, _ in traceback.walk_tb(error.__traceback__)}
        if isinstance(error, FileNotFoundError) or "gcsfs" not in packages:
            raise
        raise _explained(address, _os_error(error)) from error


def _require_access(address: str) -> None:
    """Later on, gcsfs would make a missing bucket look like an empty folder, and a refusal like a missing file."""
    if not (bucket := address.removeprefix("gs://").split("/")[0]):
        raise UserError(f"{address} names no bucket. Write it as gs://bucket/path.")
    try:
        with suppress(FileNotFoundError), _as_os_errors():
            _cloud().info(address)
            return
        with _as_os_errors():
            _cloud().ls(bucket, max_results=1)
    except FileNotFoundError as error:
        raise UserError(
            f"Cannot open {address}: there is no bucket named {bucket}. Check the name, or create the bucket."
        ) from error
    except OSError as error:
        raise _explained(address, error) from error


def read_object(path: epath.Path) -> bytes | None:
    """An object's contents, if it exists. Unlike `read_bytes`, this is safe while another host replaces it."""
    with suppress(FileNotFoundError), _as_os_errors():
        return _cloud().cat_file(os.fspath(path))
    return None


def read_range(path: epath.Path, generation: str, start: int, stop: int) -> bytes:
    """Part of one version of an object. It is not found once the object has been replaced."""
    with reading(path):
        return _cloud().cat_file(os.fspath(path), start, stop, generation=generation)


def list_objects(folder: epath.Path) -> dict[str, dict[str, Any]]:
    """What Cloud Storage says about each object and folder directly in `folder`, by name."""
    try:
        with reading(folder):
            entries = _cloud().ls(os.fspath(folder), detail=True)
    except FileNotFoundError:
        return {}
    prefix = os.fspath(folder).removeprefix("gs://").rstrip("/") + "/"
    # The console's "Create folder" leaves an empty object, which gcsfs lists as a folder inside itself.
    return {entry["name"].removeprefix(prefix): entry for entry in entries if entry["name"].startswith(prefix)}


def list_folder(folder: epath.Path) -> list[str]:
    """The names of the files and folders directly in `folder`. A folder that does not exist has none."""
    if is_remote(folder):
        return sorted(list_objects(folder))
    return sorted(os.listdir(folder)) if folder.is_dir() else []


def write_object(path: epath.Path, contents: bytes | memoryview, metadata: Mapping[str, str] | None = None) -> None:
    with _as_os_errors():
        _cloud().pipe_file(os.fspath(path), contents, metadata=metadata)


def remove_object(path: epath.Path) -> None:
    with _as_os_errors():
        _cloud().rm_file(os.fspath(path))


def move_folder(source: epath.Path, target: epath.Path) -> None:
    """Moves a folder within one disk or bucket."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        if not is_remote(source):
            source.rename(target)
            return
        # epath's `rename` wants the target's parent to exist, and in a bucket an empty folder does not.
        with _as_os_errors():
            _cloud().mv(os.fspath(source), os.fspath(target), recursive=True)


def move_file(source: epath.Path, target: epath.Path) -> None:
    """Moves a file within one disk or bucket, in place of any that is there. An object keeps its metadata."""
    with writing(target):
        if is_remote(source):
            with _as_os_errors():
                _cloud().mv_file(os.fspath(source), os.fspath(target))
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(source, target)


@contextmanager
def writing(path: os.PathLike[str]) -> Iterator[None]:
    """Turns a failure to write under `path` into a message."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        remote, local = "Check the permissions and the network", "Free some space or mend the permissions"
        remedy = remote if is_remote(path) else local
        kind = TransientError if isinstance(error, Outage) else RunError
        raise kind(f"Cannot write {path}: {cause}. {remedy}, then run the same command again.") from error


def publish(path: epath.Path, write: Callable[[Path], object]) -> None:
    """Has `write` make a local file, which then appears at `path` whole or not at all."""
    with writing(path):
        if is_remote(path):
            with tempfile.TemporaryDirectory() as scratch:
                write(Path(scratch, path.name))
                # Not epath's `copy`, which on an error or Ctrl-C closes the object and so publishes a part of it.
                with _as_os_errors():
                    _cloud().put_file(os.path.join(scratch, path.name), os.fspath(path))
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(path.parent, f".{path.name}.{os.getpid()}.partial")
        try:
            write(partial)
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def publish_bytes(path: epath.Path, contents: bytes | memoryview, metadata: Mapping[str, str] | None = None) -> None:
    """Writes a file whole or not at all. An upload needs no local disk, and the object gets `metadata`."""
    if is_remote(path):
        with writing(path):
            write_object(path, contents, metadata)
    else:
        publish(path, lambda local: local.write_bytes(contents))


def publish_text(path: epath.Path, text: str) -> None:
    publish_bytes(path, text.encode())


def remove_file(path: epath.Path) -> None:
    """Removes a local file or an object, if it is there."""
    with writing(path), suppress(FileNotFoundError):
        if is_remote(path):
            remove_object(path)
        else:
            path.unlink()


def copy_files(source: epath.Path, target: epath.Path) -> None:
    """Copies a folder of files, each of which appears whole."""

    def fetch(path: epath.Path, local: Path) -> None:
        with reading(path):
            path.copy(local, overwrite=True)

    with reading(source):
        for name in list_folder(source):
            if (source / name).is_dir():
                copy_files(source / name, target / name)
            else:
                publish(target / name, functools.partial(fetch, source / name))


def cache_folder(configured: str | None) -> epath.Path:
    return locate(configured or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxrl"))
