"""A model that is large beside a disk quota, and a watch on that quota."""

import json
import shutil
import tempfile
from types import SimpleNamespace

import safetensors.numpy

from jaxrl.hub.weights import saving, weight_file
from tests import tiny

QUOTA = 100_000
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 8}


def write_sharded_model(folder, files=6, **changes):
    """Ten times `QUOTA`, unless `changes` say otherwise. Returns its weights."""
    weights = tiny.read_weights(tiny.write_model(folder, **_SIZES | changes))
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{n % files + 1:05d}-of-{files:05d}.safetensors" for n, name in enumerate(weights)}
    for file in set(places.values()):
        safetensors.numpy.save_file({x: weights[x] for x in weights if places[x] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return weights


class Disk:
    """Makes `folder` the place for temporary files, on a disk that says it has `QUOTA` bytes free."""

    def __init__(self, folder, monkeypatch):
        folder.mkdir(exist_ok=True)
        self.folder, self.peak = folder, 0
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=QUOTA))
        monkeypatch.setattr(weight_file, "BLOCK_BYTES", 20_000)
        monkeypatch.setattr(saving, "FILE_BYTES", 3 * QUOTA)

    def measure(self, *_):
        """For a stand-in to call at each request."""
        try:
            used = sum(path.lstat().st_size for path in self.folder.rglob("*") if not path.is_dir())
        except FileNotFoundError:
            return
        self.peak = max(self.peak, used)
