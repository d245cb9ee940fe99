"""The run folder: what it holds, and when a run may start, resume or must leave it alone."""

import dataclasses
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any

import jax

from jaxrl.data.report import Report
from jaxrl.errors import RunError, UserError
from jaxrl.storage import is_remote, locate, publish_text, reading
from jaxrl.training.checkpoints import FORMAT_VERSION, refuse_a_newer_format, saved_steps
from jaxrl.training.config import Config, meaning
from jaxrl.training.config_file import dump_config, load_config
from jaxrl.training.hosts import from_every_host, from_leader
from jaxrl.training.job import Job
from jaxrl.training.lock import locked
from jaxrl.training.log import COMPLETIONS, METRICS, PREDICTIONS
from jaxrl.training.pages.report import REPORT

_MANIFEST, _DATA_REPORT, _PROBE = "run.json", "data_report.json", ".probe"
_PROBE_SECONDS = 10

_DIGESTS = {
    "model": "the starting model's weights or architecture differ",
    "data": "the training tokens differ: the data, the tokenizer, its chat template or a length limit changed",
}


class RunFolder:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.path = locate(name)
        self.config = self.path / "config.yaml"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.base = self.path / "base"
        """The starting model's config and tokenizer, so that a run can be exported without that model."""
        self._lock_lost = threading.Event()

    def manifest(self) -> dict[str, Any]:
        path = self.path / _MANIFEST
        try:
            with reading(path):
                contents = path.read_bytes()
        except OSError as error:
            raise UserError(
                f"{self.path} is not a run folder: it has no {_MANIFEST}. Name a run's output_dir."
            ) from error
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
        return self.manifest()["started"] if (self.path / _MANIFEST).exists() else datetime.now().isoformat()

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

    def begin(self, job: Job, data_digest: str, reports: dict[str, Report], started: datetime) -> bool:
        """Records a new run, or checks that this one continues the old. False if that has already finished."""
        config, pretrained, lora = job.config, job.pretrained, job.model.lora
        digests = {"model": pretrained.digest, "data": data_digest}
        if (self.path / _MANIFEST).exists():
            manifest = self.manifest()
            # Without a checkpoint nothing can be lost, so a run that failed early may restart with other settings.
            if manifest["finished"] or saved_steps(self.checkpoints):
                self._refuse_changes(manifest, config, digests)
            if manifest["finished"]:
                return False
        self._write_manifest(
            {
                "format_version": FORMAT_VERSION,
                "started": started.isoformat(),
                "finished": False,
                "digests": digests | {"base_model": pretrained.base_digest},
                "base_model": pretrained.address,
                "base_revision": pretrained.files.revision,
                "lora": lora and dataclasses.asdict(lora),
                "config": config.model_dump(mode="json", exclude={"distributed"}),
            }
        )
        publish_text(self.config, dump_config(config))
        report = {split: dataclasses.asdict(report) for split, report in reports.items()}
        publish_text(self.path / _DATA_REPORT, json.dumps(report) + "\n")
        pretrained.save_description(self.base, "float32")
        return True

    def set_finished(self, finished: bool = True) -> None:
        self._write_manifest(self.manifest() | {"finished": finished})

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        publish_text(self.path / _MANIFEST, json.dumps(manifest, indent=2) + "\n")

    def _refuse_changes(self, manifest: dict[str, Any], config: Config, digests: dict[str, str]) -> None:
        # Not from config.yaml, which the user may have edited and passed back to us.
        old, new = meaning(load_config(manifest["config"])), meaning(config)
        changes = [
            f"{key} was {old.get(key)}, and is now {new.get(key)}" for key in old | new if old.get(key) != new.get(key)
        ]
        changes += [change for key, change in _DIGESTS.items() if manifest["digests"][key] != digests[key]]
        if not changes:
            return
        if manifest["finished"]:
            state, remedy = "a finished run", f"To train its model further, also set model.name={self.model}."
        else:
            state, remedy = "an unfinished run", "To resume it, undo these changes."
        lines = [f"{self.path} holds {state} with other settings:", *(f"  {change}" for change in changes)]
        raise UserError("\n".join([*lines, f"Choose another output_dir. {remedy}"]))

    def _refuse_foreign_files(self) -> None:
        if (self.path / _MANIFEST).exists():
            return
        files = self.config.name, METRICS, COMPLETIONS, PREDICTIONS, REPORT, _DATA_REPORT
        ours = *files, *(folder.name for folder in (self.checkpoints, self.model, self.adapter, self.base))
        if clashes := [name for name in ours if (self.path / name).exists()]:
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
