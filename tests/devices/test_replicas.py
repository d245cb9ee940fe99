"""Under `mesh.data`, a step's gradient crosses between the replicas once."""

import jax
import numpy as np
import pytest

from jaxrl.devices import replicas
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.devices.sharding import abstract_array, bytes_on_a_device
from jaxrl.devices.slices import parse_slice
from jaxrl.tools.plan import blueprint as blueprints
from tests.devices.traffic import traffic


@pytest.mark.slow
def test_only_scalars_cross_between_replicas_until_the_last_microbatch(configure, monkeypatch):
    monkeypatch.setattr(blueprints, "slice_devices", lambda _: jax.devices()[:4])
    config = configure("objective.name=sft", "mesh={data: 2, fsdp: 2}")
    blueprint = blueprints.Blueprint(config, parse_slice("v5e-4"))

    def crossing(lowered):
        moves = traffic(lowered.compile())
        return sum(x.total() for x in moves if any(min(group) < 2 <= max(group) for group in x.groups))

    moved = {name: crossing(lowered) for name, lowered, _ in blueprint.lowered()}
    weights = bytes_on_a_device(blueprint.programs.abstract_state.params)
    assert moved.pop("accumulate") < 64
    assert moved == {"exchange": weights, "update": 0}
    assert bytes_on_a_device(blueprint.programs.abstract_accumulator.grads) == weights


def test_large_sums_are_exchanged_in_pieces_with_no_second_copy(monkeypatch):
    monkeypatch.setattr(replicas, "_PIECE", 1000)
    mesh = make_mesh(MeshConfig(data=3, fsdp=2), jax.devices())
    abstract = [abstract_array(mesh, (rows, 200), np.float32, (None, "embed")) for rows in (307, 2)]
    stacked = replicas.one_for_each_replica(abstract)
    sums = [jax.device_put(np.random.default_rng(0).random(x.shape, np.float32), x.sharding) for x in stacked]
    expected = [np.asarray(x).sum(0) for x in sums]
    with jax.set_mesh(mesh):
        exchange = jax.jit(lambda x: replicas.exchanged(x, abstract), donate_argnums=0).lower(sums).compile()
        results = exchange(sums)
    for result, total in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, [total] * 3, rtol=1e-6)
    assert exchange.memory_analysis().temp_size_in_bytes < bytes_on_a_device(abstract) / 4
