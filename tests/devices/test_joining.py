import fcntl
import socket

import jax
import pytest
from jax._src.clusters import cloud_tpu_cluster

from jaxrl import UserError
from jaxrl.devices import joining
from jaxrl.devices.joining import DistributedConfig, join_hosts
from tests.training.processes import finish, hosts, logged_steps, wait_until

POD = {"agent-worker-number": "1", "worker-network-endpoints": "a:0:127.0.0.1,b:1:127.0.0.2", "tpu-env": ""}


@pytest.fixture
def vm(tmp_path, monkeypatch):
    """Makes this machine a TPU VM with that metadata, and returns where it would join."""

    def join(metadata, device="0x0063", platforms=""):
        def get_metadata(key):
            if metadata is None:
                raise ConnectionError
            return metadata.get(key, ""), 200 if key in metadata else 404

        (card := tmp_path / "pci" / "0000:00:04.0").mkdir(parents=True)
        (card / "vendor").write_text("0x1ae0\n")
        (card / "device").write_text(f"{device}\n")
        calls = []
        monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", get_metadata)
        monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
        monkeypatch.setattr(jax.distributed, "initialize", lambda *place, **_: calls.append(place))
        monkeypatch.setattr(type(jax.config), "jax_platforms", platforms)
        monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
        monkeypatch.delenv("TPU_WORKER_HOSTNAMES")
        join_hosts(DistributedConfig())
        return calls

    monkeypatch.setattr(joining, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(joining, "LOCKS", tmp_path)
    joining._claim.cache_clear()
    return join


@pytest.mark.parametrize(
    ("metadata", "options", "place"),
    [
        (POD, {}, ("127.0.0.1:8483", 2, 1)),
        (POD, {"device": "0x0076"}, ("127.0.0.1:8483", 2, 1)),
        (
            POD | {"tpu-env": "MEGASCALE_NUM_SLICES: '2'\nMEGASCALE_SLICE_ID: '1'"},
            {},
            ("127.0.0.1:8483", 4, 3),
        ),
        (POD, {"platforms": "cpu"}, None),
        (POD, {"device": "0x0042"}, None),
        (POD | {"agent-worker-number": "0", "worker-network-endpoints": "a:0:127.0.0.1"}, {}, None),
        ({}, {}, None),
        (None, {}, None),
    ],
    ids=["pod", "tpu7x", "multislice", "cpu", "no tpu", "one host", "no cluster", "no metadata"],
)
def test_hosts_join_by_themselves_only_on_a_slice_of_several(vm, metadata, options, place):
    assert vm(metadata, **options) == ([place] if place else [])


def test_a_second_command_is_refused_before_it_touches_the_tpu_or_the_coordinator(vm, tmp_path):
    with (tmp_path / "jaxrl-tpu.lock").open("w") as run:
        fcntl.flock(run, fcntl.LOCK_EX)
        with pytest.raises(UserError, match=r"Another jaxrl command has this machine's TPU.*JAX_PLATFORMS=cpu"):
            vm(POD)


@pytest.mark.slow
def test_a_second_command_with_the_run_s_config_leaves_it_running(config_path, tmp_path, command):
    settings = "train.steps=100000", "mesh.fsdp=2", "optimizer.learning_rate=1e-6"
    with hosts(config_path, *settings, count=2) as processes:
        wait_until(lambda: logged_steps(tmp_path / "run"), processes)
        for process in processes:
            assert "Another jaxrl command" in command("eval", config_path, process.args[-1], status=2).err
        start = logged_steps(tmp_path / "run")
        wait_until(lambda: logged_steps(tmp_path / "run") > start + 2, processes)
        processes[0].terminate()
        finish(processes, 143, 143)


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, 1])
def test_a_host_that_never_comes_is_a_passing_failure(config_path, number):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"localhost:{probe.getsockname()[1]}"
    section = f"{{coordinator_address: '{address}', num_processes: 2, process_id: {number}, initialization_timeout: 1}}"
    with hosts(config_path, f"distributed={section}") as processes:
        assert f"Not all 2 hosts reached {address}" in finish(processes, 75)[0]
