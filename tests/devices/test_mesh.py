import itertools
import math
from collections import defaultdict
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

from jaxrl.collate.rows import Packed, decoder_rows
from jaxrl.devices.costs import microbatch_overhead
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.devices.slices import parse_slice
from jaxrl.errors import UserError
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.pretrained import Pretrained
from jaxrl.inference.completions import Sampling
from jaxrl.models.mesh_checks import sharding_warnings
from jaxrl.models.sizes import expert_shares
from tests.devices.chips import chips_of
from tests.inference.engines import draw
from tests.models.loading import TOKENS, load

SHAPES = Path(__file__).parents[2] / "configs/tpu/shapes"
NAMES = [f"{name}-{2 * chips}" for name in ("v4", "v5p") for chips in (4, 8, 16, 32, 64, 128, 192, 256)]
NAMES += [f"{name}-{chips}" for name in ("v5e", "v6e") for chips in (1, 4, 8, 16, 32, 64, 128, 256)]


def compiler_chips_of(name):
    tpu = parse_slice(name)
    return topologies.get_topology_desc(tpu.topology, platform="tpu", **tpu.topology_kwargs).devices


def meshes_of(chips):
    for data, tensor in itertools.product((1, 2, 4), (1, 2, 4, 8)):
        if len(chips) % (data * tensor) == 0:
            yield (data, len(chips) // data // tensor, tensor), make_mesh(MeshConfig(data=data, tensor=tensor), chips)


def check_every_mesh(chips):
    for sizes, mesh in meshes_of(chips):
        assert mesh.devices.shape == sizes
        assert sorted(chip.id for chip in mesh.devices.flat) == sorted(chip.id for chip in chips)
        # JAX builds a batch from the hosts' own rows only if any two hosts hold the same rows, or none in common.
        rows = defaultdict(set)
        for place, chip in enumerate(mesh.devices.flat):
            rows[chip.process_index].add(place // sizes[2])
        distinct = set(map(frozenset, rows.values()))
        assert sum(map(len, distinct)) == math.prod(sizes[:2])


@pytest.mark.parametrize("name", [*NAMES, "v5p-640", "v5p-896", "v4-1408"])
def test_every_mesh_builds_on_every_slice(name):
    check_every_mesh(chips_of(name))


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("name", NAMES)
def test_every_mesh_builds_on_the_devices_of_the_compiler(name):
    check_every_mesh(compiler_chips_of(name))


def is_ring(chips):
    pairs = zip(chips, np.roll(chips, 1), strict=True)
    return len(chips) == 1 or all(math.dist(first.coords, second.coords) == 1 for first, second in pairs)


@pytest.mark.parametrize("name", [name for name in NAMES if parse_slice(name).chips <= 32])
def test_on_a_small_slice_the_innermost_axis_runs_around_rings_of_neighbours(name):
    for (_, fsdp, tensor), mesh in meshes_of(chips_of(name)):
        assert all(map(is_ring, mesh.devices.reshape(-1, tensor if tensor > 1 else fsdp)))


def test_v6e_8_gets_the_ring_around_its_edge_and_v5e_16_keeps_the_ring_of_jax():
    assert [chip.id for chip in make_mesh(MeshConfig(), chips_of("v6e-8")).devices.flat] == [0, 2, 4, 6, 7, 5, 3, 1]
    mesh = make_mesh(MeshConfig(), chips := chips_of("v5e-16"))
    assert mesh.devices.tolist() == jax.make_mesh((1, 16, 1), mesh.axis_names, devices=chips).devices.tolist()


@pytest.mark.parametrize("name", ["v4-128", "v5p-256", "v6e-256"])
def test_on_a_large_slice_the_order_of_jax_is_used(name):
    chips, compared = chips_of(name), 0
    for sizes, mesh in meshes_of(chips):
        try:
            expected = jax.make_mesh(sizes, mesh.axis_names, devices=chips)
        except NotImplementedError:
            continue
        assert mesh.devices.tolist() == expected.devices.tolist()
        compared += 1
    assert compared


def slices_of(devices):
    return {chip.slice_index for chip in devices.flat}


def test_only_the_data_axis_crosses_slices(caplog):
    mesh = make_mesh(MeshConfig(data=4, tensor=2), chips_of("v6e-16", slices=2))
    assert [slices_of(replica) for replica in mesh.devices] == [{0}, {0}, {1}, {1}]
    assert len(set(mesh.devices.flat)) == 32
    assert not caplog.text


def test_weights_split_over_slices_get_a_warning_and_layers_a_refusal(caplog):
    chips = chips_of("v6e-4", slices=4)
    mesh = make_mesh(MeshConfig(data=2, tensor=4), chips)
    assert [[slices_of(group) for group in replica] for replica in mesh.devices] == [[{0}, {1}], [{2}, {3}]]
    assert "Set mesh.data=4" in caplog.text
    with pytest.raises(UserError, match=r"several TPU slices. Set mesh.data=4"):
        make_mesh(MeshConfig(tensor=8), chips)
    with pytest.raises(UserError, match="slices of one size"):
        make_mesh(MeshConfig(), chips[:-2])


def test_experts_stay_within_a_slice():
    chips = chips_of("v6e-4", slices=2)
    mesh = make_mesh(MeshConfig(expert=4), chips)
    assert [slices_of(group) for group in mesh.devices[0]] == [{0}, {1}]
    with pytest.raises(UserError, match=r"mesh.expert times mesh.tensor is 8, .* several TPU slices"):
        make_mesh(MeshConfig(expert=8), chips)


def test_experts_that_stay_whole_are_warned_of_and_routers_and_biases_are_not():
    model = Pretrained(ModelConfig(name=str(SHAPES / "gpt-oss-20b"))).model("tpu")

    def warnings(count, **sizes):
        return sharding_warnings(model, make_mesh(MeshConfig(**sizes), chips_of(f"v6e-{count}")))

    assert not warnings(8) + warnings(8, tensor=2) + warnings(64, expert=8, tensor=4)
    assert "make their product divide 32" in warnings(64, expert=16, tensor=4)[0]
    assert "mesh.data=-1 mesh.fsdp=64 mesh.expert=1 mesh.tensor=1" in warnings(256, expert=2)[0]
    assert not warnings(256, data=-1, fsdp=64)


def test_moving_weights_costs_more_tokens_with_experts_unless_they_stay_on_their_chips():
    model, chips = Pretrained(ModelConfig(name=str(SHAPES / "gpt-oss-20b"))).model("tpu"), chips_of("v5e-8")
    gathered, kept = (make_mesh(MeshConfig(expert=size), chips) for size in (1, 8))
    dense = microbatch_overhead(gathered)
    # Of its 20.9B weights, a token uses 3.6B and the embedding's 0.6B.
    assert microbatch_overhead(gathered, *expert_shares(model)) == pytest.approx(dense * 20.9 / 4.2, rel=0.01)
    assert microbatch_overhead(kept, *expert_shares(model)) < dense


def test_a_width_that_the_mesh_does_not_divide_is_split_another_way_or_warned_of():
    model, chips = Pretrained(ModelConfig(name=str(SHAPES / "gemma-3-1b-it"))).model("tpu"), chips_of("v6e-256")
    mesh = make_mesh(MeshConfig(), chips)
    for weight in jax.tree.leaves(model.abstract_params(mesh)["layers"]):
        if weight.ndim == 3:
            assert 256 * math.prod(weight.sharding.shard_shape(weight.shape)) == weight.size
    (warning,) = sharding_warnings(model, mesh)
    assert "embed_tokens.weight [262144, 1152] over 256 devices" in warning
    assert "mesh.data=-1 mesh.fsdp=128 mesh.tensor=1" in warning
    assert not sharding_warnings(model, make_mesh(MeshConfig(data=-1, fsdp=128), chips))


@pytest.mark.slow
def test_weights_that_are_split_along_their_other_side_give_the_same_gradient_and_samples(model_dir):
    def results(mesh_config):
        model, params, mesh = load(model_dir, mesh_config)

        def run(params, ids):
            rows = decoder_rows(Packed(ids, jnp.zeros_like(ids), jnp.full_like(ids, -1), ids >= 0))
            return jax.grad(lambda params: model.score(params, rows).logps.sum())(params)

        drawn = draw((model, params, mesh), Sampling(3))
        return params, (jax.device_get(model.jit(run, mesh)(params, np.reshape(TOKENS, (3, 8)))), drawn.tokens)

    params, split = results(MeshConfig(fsdp=3, tensor=2))
    assert params["layers"]["mlp"]["up_proj"]["weight"].addressable_shards[0].data.shape == (2, 48 // 6, 32)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), split, results(MeshConfig(fsdp=1))[1])
