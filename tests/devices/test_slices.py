import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies

from jaxrl.devices.slices import chip_of, larger_slices, parse_slice
from jaxrl.errors import UserError

# Name, shape, chips and VMs, as Google lists them.
SLICES = [
    ("v4-8", "v4:2x2x1", 4, 1),
    ("v4-32", "v4:2x2x4", 16, 4),
    ("v4-4096", "v4:8x16x16", 2048, 512),
    ("v5litepod-1", "v5e:1x1", 1, 1),
    ("v5litepod-4", "v5e:2x2", 4, 1),
    ("v5litepod-8", "v5e:2x4", 8, 1),
    ("v5litepod-16", "v5e:4x4", 16, 4),
    ("v5litepod-256", "v5e:16x16", 256, 64),
    ("v5p-8", "v5p:2x2x1", 4, 1),
    ("v5p-16", "v5p:2x2x2", 8, 2),
    ("v5p-64", "v5p:2x4x4", 32, 8),
    ("v5p-128", "v5p:4x4x4", 64, 16),
    ("v5p-384", "v5p:4x4x12", 192, 48),
    ("v5p-512", "v5p:4x8x8", 256, 64),
    ("v5p-2048", "v5p:8x8x16", 1024, 256),
    ("v5p-12288", "v5p:16x16x24", 6144, 1536),
    ("v6e-1", "v6e:1x1", 1, 1),
    ("v6e-8", "v6e:2x4", 8, 1),
    ("v6e-32", "v6e:4x8", 32, 8),
    ("v6e-256", "v6e:16x16", 256, 64),
]


def devices_of(tpu):
    return topologies.get_topology_desc(tpu.topology, platform="tpu", **tpu.topology_kwargs).devices


@pytest.mark.parametrize(("name", "topology", "chips", "hosts"), SLICES)
def test_a_name_gives_the_listed_slice(name, topology, chips, hosts):
    tpu = parse_slice(name)
    assert (tpu.name, tpu.topology, tpu.chips, tpu.hosts) == (name, topology, chips, hosts)


def test_v5e_is_another_name_for_v5litepod():
    assert len({parse_slice("v5e-16"), parse_slice("V5E-16"), parse_slice("v5litepod-16")}) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("v5e-12", r"counts chips.*v5e-8 or v5e-16\?"),
        ("v6e-512", r"mean v6e-256\?"),
        ("v4-4", r"counts cores.*mean v4-8\?"),
        ("v5p-192", r"v5p-128 or v5p-256\?"),
        ("v5lite-8", "Did you mean 'v5litepod'"),
        ("h100-8", "Choose from: v4, v5e, v5p, v6e"),
        ("v5e", "such as v5e-16"),
    ],
)
def test_a_slice_that_does_not_exist_is_refused_with_the_nearest(name, message):
    with pytest.raises(UserError, match=message):
        parse_slice(name)


@pytest.mark.parametrize(
    ("name", "larger"),
    [("v6e-64", ["v6e-128", "v6e-256"]), ("v6e-256", []), ("v5p-3072", ["v5p-4096", "v5p-8192"])],
)
def test_larger_slices_double_up_to_a_pod(name, larger):
    assert [tpu.name for tpu in larger_slices(parse_slice(name))] == larger


def test_a_device_kind_matches_whole():
    kinds = ["TPU v5", "TPU v5 lite", "TPU v4 lite", "cpu"]
    assert [chip_of(kind) for kind in kinds] == [parse_slice("v5p-8").chip, parse_slice("v5e-8").chip, None, None]


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("name", [name for name, *_ in SLICES])
def test_the_compiler_sees_one_device_a_chip_and_one_process_a_host(name):
    tpu = parse_slice(name)
    devices = devices_of(tpu)
    assert len(devices) == len({tuple(device.coords) for device in devices}) == tpu.chips
    assert len({device.process_index for device in devices}) == tpu.hosts
    assert chip_of(devices[0].device_kind) == tpu.chip


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("name", ["v4-8", "v5e-1", "v5p-8", "v6e-1"])
def test_usable_memory_is_where_the_compiler_starts_to_refuse(name):
    tpu = parse_slice(name)
    sharding = jax.sharding.SingleDeviceSharding(devices_of(tpu)[0])

    def compile_with(mebibytes):
        array = jax.ShapeDtypeStruct((mebibytes, 256, 1024), jnp.float32, sharding=sharding)
        jax.jit(jnp.negative, donate_argnums=0).lower(array).compile()

    # The margin allows for what other libtpu releases reserve.
    usable, margin = tpu.chip.usable_hbm_bytes // 2**20, 8
    compile_with(usable - margin)
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        compile_with(usable + margin)
