"""The run folder: what it holds, and when a run may start, resume or must leave it alone."""

import dataclasses
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from typing import Any

import jax

from jaxrl.data.store.dataset import Dataset
from jaxrl.devices.hosts import from_every_host, from_leader, leader_logger
from jaxrl.errors import RunError, TransientError, UserError
from jaxrl.runs.checkpoints import FORMAT_VERSION, refuse_a_newer_format, saved_steps
from jaxrl.runs.lock import locked
from jaxrl.runs.log import COMPLETIONS, METRICS, PREDICTIONS
from jaxrl.storage import Outage, is_remote, locate, publish_text, reading
from jaxrl.tools.pages.report import REPORT
from jaxrl.training.config_file import dump_config
from jaxrl.training.job import Job
from jaxrl.training.resuming import compare, digests_of, sampling_of

_MANIFEST, _DATA_REPORT, _PROBE = "run.json", "data_report.json", ".probe"
_PROBE_SECONDS = 10

logger = leader_logger(__name__)


class RunFolder:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.path = locate(name)
        self.config = self.path / "config.yaml"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.cache = self.path / "cache"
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

    def begin(self, job: Job, datasets: dict[str, Dataset], started: datetime) -> bool:
        """Records a new run, or checks that this one continues the old. False if that has already finished."""
        config, pretrained, lora = job.config, job.pretrained, job.model.lora
        new = {
            "format_version": FORMAT_VERSION,
            "started": started.isoformat(),
            "finished": False,
            "digests": digests_of(job, datasets["train"]),
            "sampling": sampling_of(job),
            "base_model": pretrained.address,
            "base_revision": pretrained.files.revision,
            "lora": lora and dataclasses.asdict(lora),
            "config": config.model_dump(mode="json", exclude={"distributed"}),
        }
        if (self.path / _MANIFEST).exists():
            old = self.manifest()
            # Without a checkpoint nothing can be lost, so a run that failed early may restart with other settings.
            if old["finished"] or saved_steps(self.checkpoints):
                self._check_changes(old, new, datasets["train"])
            if old["finished"]:
                return False
        self._write_manifest(new)
        publish_text(self.config, dump_config(config))
        report = {split: dataclasses.asdict(dataset.report) for split, dataset in datasets.items()}
        publish_text(self.path / _DATA_REPORT, json.dumps(report) + "\n")
        pretrained.save_description(self.base, "float32")
        return True

    def set_finished(self, finished: bool = True) -> None:
        self._write_manifest(self.manifest() | {"finished": finished})

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        publish_text(self.path / _MANIFEST, json.dumps(manifest, indent=2) + "\n")

    def _check_changes(self, old: dict[str, Any], new: dict[str, Any], train: Dataset) -> None:
        changes = compare(old, new, lambda: self._records_read(old) == train.records_read)
        if changes.refused:
            if old["finished"]:
                state, remedy = "a finished run", f"To train its model further, also set model.name={self.model}."
            else:
                state, remedy = "an unfinished run", "To resume it, undo these changes."
            lines = [f"{self.path} holds {state} with other settings:", *(f"  {change}" for change in changes.refused)]
            raise UserError("\n".join([*lines, f"Choose another output_dir. {remedy}"]))
        outcome = "The run has finished, and is not trained again" if old["finished"] else "The run goes on"
        for change in changes.allowed:
            logger.warning(f"{change} {outcome}; to start afresh, choose another output_dir.")

    def _records_read(self, manifest: dict[str, Any]) -> int | None:
        """How many records the run found in its training sources, held-out ones included."""
        splits = ("train", "eval") if manifest["config"]["data"]["eval_fraction"] else ("train",)
        with suppress(FileNotFoundError, ValueError, KeyError), reading(self.path / _DATA_REPORT):
            reports = json.loads((self.path / _DATA_REPORT).read_bytes())
            return sum(reports[split]["read"] for split in splits)
        return None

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
