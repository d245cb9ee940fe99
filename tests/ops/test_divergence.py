from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

from jaxrl import distillation_loss
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.devices.placement import row_sharding
from jaxrl.devices.sharding import partition
from jaxrl.ops.divergence import Logits, token_divergences
from jaxrl.ops.output_head import CappedUnembedding
from tests.devices.traffic import traffic

CAP, TEACHER_CAP, TEMPERATURE = 4.0, 6.0, 0.7


def draw(shape, rows=(11, 11), widths=(8, 12)):
    """The student's hidden states and table, the teacher's, and a mask."""
    rng = np.random.default_rng(0)
    sizes = [size for count, width in zip(rows, widths, strict=True) for size in [(*shape, width), (count, width)]]
    return *(np.float32(rng.normal(size=size)) for size in sizes), rng.random(shape) > 0.4


def dense(beta, hidden, table, teacher_hidden, teacher_table, mask):
    """Equation 1 of arXiv:2306.13649, and the student's entropy."""
    shared = min(len(table), len(teacher_table))
    p = jax.nn.softmax(CAP * jnp.tanh(hidden @ table[:shared].T / CAP) / TEMPERATURE)
    q = jax.nn.softmax(TEACHER_CAP * jnp.tanh(teacher_hidden @ teacher_table[:shared].T / TEACHER_CAP) / TEMPERATURE)

    def kl(a, b):
        return (a * jnp.log(a / b)).sum(-1)

    m = beta * q + (1 - beta) * p
    divergence = {0: kl(q, p), 1: kl(p, q)}.get(beta, beta * kl(q, m) + (1 - beta) * kl(p, m))
    return divergence * mask, -kl(p, 1) * mask


def tiled(beta, hidden, table, teacher_hidden, teacher_table, mask):
    student, teacher = Logits(hidden, table, CAP), Logits(teacher_hidden, teacher_table, TEACHER_CAP)
    return token_divergences(student, teacher, mask, beta, TEMPERATURE)


def results(function, beta, hidden, table, *others):
    divergence, pull_back, entropy = jax.vjp(lambda *x: tuple(function(beta, *x, *others)), hidden, table, has_aux=True)
    return divergence, entropy, *pull_back(jnp.cos(jnp.arange(divergence.size)).reshape(divergence.shape))


def assert_dense(ours, beta, arrays):
    for result, expected in zip(ours, jax.jit(partial(results, dense, beta))(*arrays), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("beta", "rows"), [(0, (8300, 8300)), (0.3, (8400, 8300)), (1, (8300, 8400))])
def test_values_and_gradients_are_the_papers_over_the_rows_that_both_tables_have(beta, rows):
    arrays = draw((1, 260), rows)
    assert_dense(jax.jit(partial(results, tiled, beta))(*arrays), beta, arrays)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh_config", "beta", "widths"),
    [
        (MeshConfig(fsdp=4), 0, (8, 12)),
        (MeshConfig(data=2, tensor=2), 0.5, (8, 12)),
        (MeshConfig(fsdp=2, tensor=2), 1, (8, 6)),
        (MeshConfig(fsdp=2, tensor=2), 1, (7, 12)),
    ],
    ids=["fsdp", "every axis", "only the student is split by tensor", "only the teacher is split"],
)
def test_on_a_mesh_the_results_are_the_dense_ones_and_no_tile_communicates(mesh_config, beta, widths):
    mesh = make_mesh(mesh_config, jax.devices())
    arrays = draw((mesh.size // mesh_config.tensor, 260), (304, 301), widths)
    # So that the devices visit different numbers of chunks.
    arrays[-1][1] = False

    def on_mesh(*arrays):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return results(tiled, beta, *arrays)

    own, other = (NamedSharding(mesh, partition(mesh, arrays[n].shape, (None, "table"))) for n in (1, 3))
    rows = row_sharding(mesh)
    placed = jax.device_put(arrays, (rows, own, rows, other, rows))
    compiled = jax.jit(on_mesh).lower(*placed).compile()
    assert_dense(compiled(*placed), beta, arrays)
    moves = traffic(compiled)
    assert moves
    assert not [move for move in moves if None in move.trips]


def test_neither_pass_holds_the_logits():
    shapes = [jax.ShapeDtypeStruct(x, jnp.float32) for x in [(2, 2048, 16), (65536, 16), (2, 2048, 24), (65536, 24)]]
    gradient = jax.jit(jax.grad(lambda *x: distillation_loss(*x, beta=0.5).total, (0, 1)))
    memory = gradient.lower(*shapes, jnp.ones((2, 2048), bool)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * 2048 * 65536 * 4 / 4


def test_the_teacher_and_a_frozen_table_cost_no_product_for_a_gradient():
    def products(argnums, beta):
        gradient = jax.grad(lambda *x: distillation_loss(*x, beta=beta).total, argnums)
        return str(jax.make_jaxpr(gradient)(*draw((2, 5)))).count("dot_general")

    # Both models' logits in each walk, and one product for each of the student's gradients.
    assert [products((0,), 1), products((0, 1, 2, 3), 0), products((0, 1), 0.5)] == [5, 6, 8]


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_masked_nans_and_distributions_that_do_not_overlap_stay_finite(beta):
    # Each model is sure of another token, by 200 nats.
    hidden, table = np.float32([[100], [np.nan]]), np.float32([[1], [-1]])

    def loss(hidden, table):
        return distillation_loss(hidden, table, hidden, -table, np.array([True, False]), beta=beta).mean()

    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(hidden, table)
    assert value == pytest.approx(np.log(2) if beta == 0.5 else 200, rel=1e-5)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_the_public_loss_takes_capped_heads_and_bfloat16():
    hidden, table, teacher_hidden, teacher_table, mask = draw((2, 5))
    student, teacher = CappedUnembedding(table, CAP), CappedUnembedding(teacher_table, TEACHER_CAP)
    loss = jax.jit(partial(distillation_loss, beta=0.3, temperature=TEMPERATURE))
    expected = jax.jit(partial(dense, 0.3))(hidden, table, teacher_hidden, teacher_table, mask)[0][mask].mean()
    np.testing.assert_allclose(loss(hidden, student, teacher_hidden, teacher, mask).mean(), expected, atol=1e-5)
    rounded = loss(hidden, student, jnp.bfloat16(teacher_hidden), teacher, mask).mean()
    assert rounded.dtype == jnp.float32
    np.testing.assert_allclose(rounded, expected, atol=1e-2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"beta": 1.5}, "from 0 to 1"),
        ({"beta": float("nan")}, "from 0 to 1"),
        ({"temperature": 0}, "greater than 0"),
        ({"temperature": np.ones(()), "unembedding": CappedUnembedding(np.ones((11, 8)), CAP)}, "a Python number"),
        ({"teacher_unembedding": np.ones((11, 8))}, r"teacher_unembedding \[V, D\]"),
        ({"mask": np.ones((2, 4), bool)}, r"mask \[...\]"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    names = "hidden", "unembedding", "teacher_hidden", "teacher_unembedding", "mask"
    with pytest.raises(ValueError, match=message):
        distillation_loss(**dict(zip(names, draw((2, 5)), strict=True)) | changes)
