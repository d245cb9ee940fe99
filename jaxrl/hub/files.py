"""The files of a Hugging Face model: in a folder, in Cloud Storage or on the hub.

The small ones that describe the model are always on the local disk. Weights stay where they are.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from etils import epath

from jaxrl.errors import UserError
from jaxrl.hub.folder import TEMPLATES, is_description, names_in
from jaxrl.hub.repository import Repository
from jaxrl.hub.weights.weight_file import BucketFile, LocalFile, WeightFile
from jaxrl.storage import is_remote, list_objects, locate, publish_bytes


class Files:
    """The files of one model or adapter, wherever they lie."""

    def __init__(self, name: str, key: str, revision: str | None = None) -> None:
        """`key` is the setting that gave the name, for messages."""
        self.name, self.key, self.revision = name, key, revision
        self.folder = Path(name).expanduser()
        """A local folder that holds the description."""
        self.repository = None if is_remote(name) or self.folder.is_dir() else Repository(name, key, revision)
        self._objects: dict[str, BucketFile] = {}
        if self.repository:
            self.folder, self.names = self.repository.folder, self.repository.names
        elif revision:
            raise UserError(f"model.revision applies to the hub, but {name} is a folder. Leave it out.")
        elif is_remote(name):
            self.names = self._fetch_description(locate(name))
        else:
            self.names = [name for name in names_in(epath.Path(self.folder)) if (self.folder / name).exists()]

    def _fetch_description(self, source: epath.Path) -> list[str]:
        """Copies the small files from Cloud Storage to a folder that lasts as long as `self`. Returns all names."""
        self._copy = TemporaryDirectory()
        self.folder = Path(self._copy.name)
        entries = list_objects(source)
        if TEMPLATES in entries:
            entries |= {f"{TEMPLATES}/{name}": about for name, about in list_objects(source / TEMPLATES).items()}
        for name, about in entries.items():
            self._objects[name] = file = BucketFile(source / name, about)
            if is_description(name):
                publish_bytes(epath.Path(self.folder, name), file.read(0, file.size))
        return list(entries)

    @property
    def is_local(self) -> bool:
        return not self.repository and not is_remote(self.name)

    @property
    def for_transformers(self) -> dict[str, Any]:
        """Arguments with which `from_pretrained` reads the description. It would take an outage for a missing file."""
        # By its id, since transformers chooses some models' tokenizers by that.
        source = self.name if self.repository else self.folder
        return {
            "pretrained_model_name_or_path": source,
            "revision": self.repository.commit if self.repository else None,
            "local_files_only": True,
            "trust_remote_code": False,
        }

    def read_json(self, name: str) -> dict[str, Any] | None:
        """The object in the file `name`, or None if there is no such file."""
        if name not in self.names:
            return None
        place = f"{self.name.rstrip('/')}/{name}"
        try:
            contents = json.loads((self.folder / name).read_bytes())
        except ValueError as error:
            raise UserError(f"{place} is not valid JSON ({error}). Copy or download the model again.") from error
        if not isinstance(contents, dict):
            raise UserError(f"{place} should hold a JSON object. Copy or download the model again.")
        return contents

    def has(self, name: str) -> bool:
        """Whether the file exists. Unlike `names`, this also looks into the folders of a local model."""
        return name in self.names or (self.is_local and (self.folder / name).is_file())

    def open(self, names: Sequence[str]) -> list[WeightFile]:
        """These files of weights. None of their contents is fetched yet."""
        if self.repository:
            return self.repository.open(names)
        return [LocalFile(self.folder / name) if self.is_local else self._objects[name] for name in names]

    def cache_if_small(self, files: Sequence[WeightFile]) -> list[WeightFile]:
        """The same files, for reading all that they hold. A small model on the hub goes to the hub's cache first."""
        return self.repository.cache_if_small(files) if self.repository else list(files)
