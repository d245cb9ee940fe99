import functools
import importlib.metadata
import os

# Set before jax loads. With the TPU variables libtpu compiles offline and never asks for cloud metadata.
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-8",
    TPU_WORKER_HOSTNAMES="localhost",
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
)
# Where XLA is told not to optimise, its older code generator compiles in a third of the time. A jaxlib that no longer
# knows a flag aborts, so newer ones go without.
if os.environ.get("JAX_DISABLE_MOST_OPTIMIZATIONS") == "1" and importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

import gc
import logging
import signal
import threading
from pathlib import Path

import fsspec
import google.auth
import jax
import pytest
import yaml
from jax.experimental.compilation_cache import compilation_cache

from jaxrl.cli.main import main
from jaxrl.objectives.grpo.rewards import scoring as rewards
from jaxrl.runs import lock
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job
from tests import tiny, tiny_seq2seq
from tests.runs.cloud_storage import CloudStorage
from tests.shared_programs import shared_programs

# These have no tests, and need torch. Collected without it, a module would stay half imported.
collect_ignore = ["recorded", "parity/checkpoints/random_models.py"]

# As the command does. Tracing otherwise spends much of its time looking for garbage.
gc.set_threshold(100_000)

# Under nohup, the processes that tests start would ignore SIGHUP too. A handler, unlike that, is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Tests share compiled programs with each other, and never touch the user's cache."""
    # Under xdist, the workers' folders lie side by side.
    shared = tmp_path_factory.getbasetemp() / (".." if "PYTEST_XDIST_WORKER" in os.environ else ".") / "compiled"
    shared = Path(os.environ.get("JAXRL_TEST_CACHE", shared))
    jax.config.update("jax_compilation_cache_dir", str(shared.resolve()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(shared.resolve()))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def _forget_old_programs():
    """Each kernel that JAX keeps takes three memory maps, and Linux allows a process 65,530 of them."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _share_programs(request, monkeypatch):
    if request.node.get_closest_marker("shares_programs") and not request.node.get_closest_marker("traces_anew"):
        monkeypatch.setattr(Job, "programs", shared_programs)


@pytest.fixture(autouse=True)
def _undo_the_command_line_logging():
    yield
    logger = logging.getLogger("jaxrl")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(autouse=True)
def _retry_rewards_at_once(monkeypatch):
    monkeypatch.setattr(rewards, "FIRST_WAIT_SECONDS", 0.001)


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def config_path(tmp_path, model_dir):
    """A small DPO run on one device, in `tmp_path / "run"`: 10 pairs, so an epoch is 3 steps and ends short."""
    settings = {
        "output_dir": str(tmp_path / "run"),
        "model": {"name": str(model_dir)},
        "objective": {"name": "dpo"},
        "data": {"train": str(tiny.write_lines(tmp_path / "train.jsonl", tiny.text_pairs(10))), "max_length": 48},
        "optimizer": {"learning_rate": 1e-3},
        "train": {"steps": 5, "batch_size": 4},
        "mesh": {"fsdp": 1},
    }
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    return path


@pytest.fixture
def configure(config_path):
    """That run's config, with overrides."""
    return lambda *overrides: load_config(config_path, overrides)


@pytest.fixture
def command(capsys):
    """Runs the command line in this process, checks its exit status, and returns its output."""

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return output

    return run


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a tiny encoder-decoder, by its family."""
    return functools.cache(lambda family: tiny_seq2seq.write_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session", autouse=True)
def server():
    """A stand-in for Cloud Storage, and the only address that any test's Google clients know.

    One serves the whole process, since TensorStore and gcsfs read their address only once.
    """
    server = CloudStorage()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://{server.address}"
    environment = {
        "STORAGE_EMULATOR_HOST": url,
        "TENSORSTORE_GCS_HTTP_URL": url,
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "NO_GCE_CHECK": "true",
        "EPATH_USE_TF": "false",
    }
    # Should a client ask for metadata all the same, it asks the stand-in, and the test fails.
    environment |= {f"GCE_METADATA_{name}": server.address for name in ("HOST", "ROOT", "IP")}

    def no_credentials(*_, **__):
        raise google.auth.exceptions.DefaultCredentialsError("Tests have no credentials.")

    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "gcs", {"token": "anon", "endpoint_url": url})
        # With credentials Orbax would call the Storage Control API, which no variable redirects.
        patch.setattr(google.auth, "default", no_credentials)
        yield server


@pytest.fixture
def bucket(server, monkeypatch):
    """The stand-in's one bucket, empty."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.2)
    server.reset()
    yield server
    assert server.unknown_requests == []


@pytest.fixture
def unplaced_compilation_cache():
    """JAX opens its cache once, and the other tests share that one."""
    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = [getattr(jax.config, name) for name in names]

    def reopen(values):
        for name, value in zip(names, values, strict=True):
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    reopen([None, 0.0])
    yield
    reopen(before)
