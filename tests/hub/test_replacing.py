"""An export that is written where there is one already, and cut short at every point."""

import errno
import itertools
import os
from contextlib import contextmanager
from functools import partial

import jax
import numpy as np
import pytest
from etils import epath

from jaxrl import RunError
from jaxrl.hub.card import Card
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.export import write_adapter, write_model
from jaxrl.hub.folder import is_whole
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights import saving
from jaxrl.storage import locate
from tests import tiny
from tests.runs.cloud_storage import failure
from tests.training.processes import finish, hosts

THEIRS = {"notes.txt": b"mine", "onnx/model.safetensors": b"mine too"}
STAGING = ".next-export/"


class Killed(BaseException):
    pass


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("start"))
    put(folder, {"chat_template.jinja": b"{{ messages }}", "additional_chat_templates/tool_use.jinja": b"{{ tools }}"})
    return Pretrained(ModelConfig(name=folder, lora={"rank": 2}))


def write(start, kind, value, folder):
    """An export of weights that are all `value`. That of 1 has three shards, and any other two."""
    model = start.model("cpu")
    params = jax.tree.map(lambda x: np.full(x.shape, value, "float32"), model.shapes)
    card, folder = Card(f"them/base-{value}"), locate(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "FILE_BYTES", 60_000 if value == 1 else 100_000)
        if kind == "adapter":
            write_adapter(folder, start, model, params, card.base, None, card=card)
        else:
            write_model(folder, start, model, params, start=None, card=card)


@pytest.fixture(params=["model", "adapter"])
def exports(request, start, tmp_path):
    """The files of an old export and of a new one, each written afresh, and the function that writes the new."""
    for value in (1, 2):
        write(start, request.param, value, tmp_path / str(value))
    return files_in(tmp_path / "1"), files_in(tmp_path / "2"), partial(write, start, request.param, 2)


def assert_one_is_whole(files, old, new):
    """The folder holds the old export or the new, or else it does not load and no file of the new is lost."""
    visible = {name: data for name, data in files.items() if not name.startswith(STAGING)}
    if visible not in (old | THEIRS, new | THEIRS):
        assert not {"config.json", "adapter_config.json"} & visible.keys()
        assert {name: files.get(STAGING + name, files.get(name)) for name in new | THEIRS} == new | THEIRS


@contextmanager
def failing_from(number, calls, error):
    """From that one on, these functions of `os` raise. So after a kill, nothing is cleaned up either."""
    counter = itertools.count()

    def call(function, *arguments, **options):
        if next(counter) >= number:
            raise error
        return function(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        for name in calls:
            patch.setattr(os, name, partial(call, getattr(os, name)))
        yield


@pytest.mark.slow
def test_a_kill_at_any_point_and_then_another_lose_nothing_and_the_retry_cleans_up(exports, tmp_path):
    old, new, write_new = exports
    for number in itertools.count():
        folder = put(tmp_path / f"killed-{number}", old | THEIRS)
        kills = 0
        for point in (number, number // 2):
            try:
                with failing_from(point, ["replace", "unlink", "rmdir", "mkdir"], Killed()):
                    write_new(folder)
            except Killed:
                kills += 1
                assert_one_is_whole(files := files_in(folder), old, new)
                assert not is_whole(epath.Path(folder)) or files in (old | THEIRS, new | THEIRS)
        write_new(folder)
        assert files_in(folder) == new | THEIRS
        assert not list(folder.glob(".*"))
        if kills < 2:
            break
    assert number > 3 * len(new)


def test_a_full_disk_leaves_the_old_export_and_frees_what_the_new_one_took(exports, tmp_path):
    old, new, write_new = exports
    folder = put(tmp_path / "full", old | THEIRS)
    for number in range(len(new) + 1):
        full = failing_from(number, ["fsync"], OSError(errno.ENOSPC, "No space left on device"))
        with full, pytest.raises(RunError, match=r"(?s)No space left.*is untouched"):
            write_new(folder)
        assert files_in(folder) == old | THEIRS
        assert is_whole(epath.Path(folder))


@pytest.mark.slow
@pytest.mark.parametrize("exports", ["model"], indirect=True)
def test_a_bucket_that_fails_at_any_point_loses_nothing_and_the_retry_cleans_up(exports, bucket, monkeypatch):
    old, new, write_new = exports
    # An upload that is still under way after a failure would race the retry, which a new process's does not.
    monkeypatch.setattr("jaxrl.hub.export.CONCURRENT_UPLOADS", 1)

    def refuse_from(number, counter, action, _name):
        return failure(403, "No.") if action in ("write", "delete") and next(counter) >= number else None

    for number in itertools.count():
        bucket.reset()
        for name, data in (old | THEIRS).items():
            bucket.put(f"model/{name}", data)
        bucket.intercept = partial(refuse_from, number, itertools.count())
        try:
            write_new("gs://bucket/model")
            break
        except RunError:
            assert_one_is_whole(bucket.files("model/"), old, new)
        bucket.intercept = lambda *_: None
        write_new("gs://bucket/model")
        assert bucket.files("model/") == new | THEIRS
        assert bucket.unknown_requests == []
    assert number > 3 * len(new)
    assert bucket.files("model/") == new | THEIRS
    assert all("jaxrl-sha256" in bucket.metadata(f"model/{name}") for name in new if name.endswith(".safetensors"))


def test_a_first_export_writes_each_file_once_and_in_place(exports, bucket):
    _, new, write_new = exports
    changes = set()
    bucket.intercept = lambda action, name: changes.add((action, name)) if action in ("write", "delete") else None
    write_new("gs://bucket/model")
    mark = "model/.unfinished-export"
    assert changes == {("write", f"model/{name}") for name in new} | {("write", mark), ("delete", mark)}


@pytest.mark.parametrize("exports", ["model"], indirect=True)
@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.parametrize(
    "edit", [lambda _: b"# Mine \xff", lambda card: card + b"More.\n", lambda card: card.replace(b"tags", b"labels")]
)
def test_a_card_that_a_person_wrote_or_edited_is_kept(exports, tmp_path, caplog, edit, is_damaged):
    old, new, write_new = exports
    mine = {"README.md": edit(old["README.md"])}
    folder = put(tmp_path / "edited", old | mine)
    if is_damaged:
        next(folder.glob("*.safetensors")).unlink()
    write_new(folder)
    assert files_in(folder) == new | mine
    assert caplog.text.count("so it is kept") == 1


@pytest.mark.slow
def test_two_hosts_replace_an_export_and_fail_together(config_path, model_dir, tmp_path):
    script = tmp_path / "twice.py"
    script.write_text(
        """
import os, sys
from etils import epath
import jax, jaxrl
from jaxrl.devices.runtime import start_runtime
from jaxrl.hub.export import write_model
from jaxrl.training.config_file import load_config

config = load_config(sys.argv[1], sys.argv[2:])
start_runtime(config.distributed)
loaded = jaxrl.load_model(config.model.name)
jaxrl.save_model(loaded, config.output_dir)
doubled = jax.tree.map(lambda x: 2 * x, loaded.params)
arguments = epath.Path(config.output_dir), loaded._handle.pretrained, loaded._handle.model, doubled

def full(_):
    raise OSError(28, "No space left on device")

os.fsync, fsync = lambda file: (full if os.fstat(file).st_size > 50_000 else fsync)(file), os.fsync
try:
    write_model(*arguments, start=None)
except jaxrl.RunError as error:
    print(error, file=sys.stderr)
os.fsync = fsync
write_model(*arguments, start=None)
"""
    )
    with hosts(config_path, count=2, command=(script,)) as processes:
        assert all("No space left" in output for output in finish(processes, 0, 0))
    expected = {name: 2 * weight for name, weight in tiny.read_weights(model_dir).items()}
    jax.tree.map(np.testing.assert_array_equal, tiny.read_weights(tmp_path / "run"), expected)
    assert not list((tmp_path / "run").glob(".*"))
