"""The run folder: what it holds, and keeping other runs and other people's files apart from it."""

import json
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any

import jax
from etils import epath

from jaxrl.devices.hosts import from_every_host, from_leader
from jaxrl.errors import RunError, TransientError, UserError
from jaxrl.runs.checkpoints import refuse_a_newer_format
from jaxrl.runs.lock import locked
from jaxrl.runs.log import LOG_FILES
from jaxrl.storage import Outage, is_remote, locate, publish_text, reading

_MANIFEST, _PROBE = "run.json", ".probe"
_PROBE_SECONDS = 10


class RunFolder:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.path = locate(name)
        self.config = self.path / "config.yaml"
        self.data_report = self.path / "data_report.json"
        self.loggers = self.path / "loggers.json"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.best = self.path / "best"
        self.cache = self.path / "cache"
        self.base = self.path / "base"
        """The starting model's config and tokenizer, so that a run can be exported without that model."""
        self.written_manifest: dict[str, Any] = {}
        """What this process last wrote there, for a reader that must not wait for a bucket."""
        self._lock_lost = threading.Event()

    def shared_cache(self, cache_dir: str | None) -> epath.Path | None:
        """Only process 0 writes compiled programs, and a preempted VM loses its disk, so such runs keep their own."""
        is_shared = is_remote(self.path) or jax.process_count() > 1
        return self.cache if is_shared and not cache_dir else None

    def is_same_as(self, other: "RunFolder") -> bool:
        """Whether the two are one folder, perhaps through a link."""
        return os.path.realpath(self.path) == os.path.realpath(other.path)

    def has_manifest(self) -> bool:
        return (self.path / _MANIFEST).exists()

    def manifest(self) -> dict[str, Any]:
        path = self.path / _MANIFEST
        try:
            with reading(path):
                contents = path.read_bytes()
        except PermissionError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check the permissions.") from error
        except OSError as error:
            is_inside = self.path.parent.name == "checkpoints" or self.path.name in ("best", "model", "adapter")
            remedy = "Name a run's output_dir" + (", and its checkpoint with --step." if is_inside else ".")
            raise UserError(f"{self.path} is not a run folder: it has no {_MANIFEST}. {remedy}") from error
        try:
            manifest = json.loads(contents)
        except ValueError as error:
            raise UserError(f"{path} is damaged. Restore it from a copy, or choose another output_dir.") from error
        if not isinstance(manifest, dict) or not isinstance(manifest.get("format_version"), int):
            raise UserError(f"{path} was not written by jaxrl. Choose another folder.")
        refuse_a_newer_format(manifest["format_version"], self.path)
        return manifest

    def start_time(self) -> str:
        """When the run first started, which for a new one is now."""
        return self.manifest()["started"] if self.has_manifest() else datetime.now().isoformat()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Makes the folder if need be, and keeps other runs out of it."""
        with ExitStack() as stack:

            def take() -> None:
                try:
                    # A bucket needs no folders, and gcsfs can mistake an empty one for a missing one.
                    if not is_remote(self.path):
                        self.path.mkdir(parents=True, exist_ok=True)
                    self._refuse_foreign_files()
                    self._lock_lost = stack.enter_context(locked(self.path))
                except Outage as error:
                    raise TransientError(f"Cannot open {self.path}: {error.strerror}. Try again.") from error
                except OSError as error:
                    raise UserError(
                        f"output_dir: cannot write to {self.path} ({error.strerror or error}). Choose another folder."
                    ) from error

            from_leader(take)
            self._require_shared()
            yield

    @property
    def is_held(self) -> bool:
        return not self._lock_lost.is_set()

    def require_lock(self) -> None:
        if not self.is_held:
            raise RunError(f"Another run took over {self.path} while this one was cut off from it. Let that one go on.")

    def update_manifest(self, **changes: object) -> None:
        self.write_manifest(self.manifest() | changes)

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        publish_text(self.path / _MANIFEST, json.dumps(manifest, indent=2) + "\n")
        self.written_manifest = manifest

    def _refuse_foreign_files(self) -> None:
        if self.has_manifest():
            return
        files = self.config, *(self.path / name for name in LOG_FILES), self.data_report, self.loggers
        folders = self.checkpoints, self.model, self.adapter, self.best, self.base
        if clashes := [path.name for path in (*files, *folders) if path.exists()]:
            raise UserError(
                f"output_dir: {self.path} is not a run folder, and a run would overwrite its {clashes[0]}. "
                "Choose an empty or new folder."
            )

    def _require_shared(self) -> None:
        """Each host writes its own shards of a checkpoint, so hosts with their own disks would each hold a part."""
        if jax.process_count() == 1:
            return

        def leave_token() -> str:
            publish_text(self.path / _PROBE, token := os.urandom(8).hex())
            return token

        def sees(token: str) -> bool:
            deadline = time.monotonic() + (0 if is_remote(self.path) else _PROBE_SECONDS)
            # A network file system may take a moment to show a new file.
            while not (seen := (self.path / _PROBE).exists() and (self.path / _PROBE).read_text() == token):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.2)
            return seen

        token = from_leader(leave_token)
        seen = from_every_host(lambda: sees(token))
        from_leader((self.path / _PROBE).unlink)
        if not all(seen):
            raise UserError(
                f"output_dir: host {seen.index(False)} does not see what host 0 wrote to {self.path}. "
                "Several hosts need a folder that they share, such as gs://bucket/run."
            )


def had_tower(manifest: Mapping[str, Any]) -> bool:
    """Whether a run of a model with an optional vision tower loaded it. None did before `model.vision` existed."""
    return bool(manifest["config"]["model"].get("vision"))
