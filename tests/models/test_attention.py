import jax
import numpy as np
import pytest

from jaxrl.collate.rows import decoder_rows
from jaxrl.data.batching.packing import fill_rows
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.models.decoder.attention import attend_rows
from jaxrl.models.decoder.context import KeyValues
from jaxrl.objectives.formats.base import blank_example


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["xla", "interpreted"])
def test_a_traced_window_goes_by_position_with_a_soft_cap_in_pairs_and_groups_on_a_mesh(kernel):
    rows = decoder_rows(fill_rows([blank_example(90, 70, 60), blank_example(30, 50, 9, 80)], [[0], [1]], 256))
    positions, until = np.asarray(rows.positions), np.asarray(rows.until)
    q, k, v = (
        np.random.default_rng(heads + n).normal(0, 0.5, (2, 256, heads, 16)) for n, heads in enumerate([4, 2, 2])
    )
    with jax.set_mesh(make_mesh(MeshConfig(fsdp=2, tensor=2), jax.devices())):
        attend = jax.jit(attend_rows, static_argnums=(4, 6))
        ours = np.asarray(attend(q, KeyValues(k, v), until, positions, kernel, 40, 2.0))

    for row, query, head in [(0, 100, 0), (0, 165, 3), (0, 219, 1), (1, 95, 2), (1, 150, 3), (1, 255, 0)]:
        keys = [key for key in range(query + 1) if query < until[row, key]][-40:]
        weights = np.exp(2 * np.tanh(k[row, keys, head // 2] @ q[row, query, head] / 2))
        np.testing.assert_allclose(ours[row, query, head], weights @ v[row, keys, head // 2] / weights.sum(), atol=1e-5)
