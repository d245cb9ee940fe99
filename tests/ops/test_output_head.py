import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrl import token_logps
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.devices.placement import row_sharding
from jaxrl.devices.sharding import partition
from jaxrl.ops.output_head import token_scores
from tests.devices.traffic import traffic


def draw(shape, vocabulary, ignored=0.4):
    rng = np.random.default_rng(0)
    targets = np.where(rng.random(shape) < ignored, -100, rng.integers(vocabulary, size=shape))
    hidden, unembedding = rng.normal(size=(*shape, 8)), rng.normal(size=(vocabulary, 8))
    return jnp.float32(hidden), jnp.float32(unembedding), jnp.int32(targets)


def dense_logps(hidden, unembedding, targets, final_logit_softcapping=None):
    logits, cap = hidden @ unembedding.T, final_logit_softcapping
    logits = cap * jnp.tanh(logits / cap) if cap else logits
    return (jax.nn.log_softmax(logits) * jax.nn.one_hot(targets, len(unembedding))).sum(-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "vocabulary", "cap"),
    [
        ((), 5, None),
        ((7,), 11, None),
        ((2, 3, 5), 130, None),
        ((2, 300), 8300, None),
        ((1, 1100), 50, None),
        ((2, 150), 8300, 3.0),
    ],
)
def test_value_and_gradients_match_the_dense_formula(shape, vocabulary, cap):
    hidden, unembedding, targets = draw(shape, vocabulary)
    weights = jax.random.normal(jax.random.key(0), shape)

    def run(function):
        logps, pull_back = jax.vjp(lambda *x: function(*x, targets, final_logit_softcapping=cap), hidden, unembedding)
        return logps, *pull_back(weights)

    for ours, dense in zip(*jax.jit(lambda: (run(token_logps), run(dense_logps)))(), strict=True):
        np.testing.assert_allclose(ours, dense, rtol=1e-4, atol=2e-5)


@pytest.mark.slow
def test_statistics_match_the_dense_logits():
    hidden, unembedding, targets = draw((2, 150), 8300)
    logits = hidden @ unembedding.T
    targets = targets.at[0].set(logits[0].argmax(-1))
    scores, scored = token_scores(hidden, unembedding, targets), targets >= 0
    entropy = -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)
    np.testing.assert_allclose(scores.entropy, entropy * scored, atol=1e-4)
    np.testing.assert_allclose(scores.mean_logit, logits.mean(-1) * scored, atol=1e-5)
    np.testing.assert_array_equal(scores.is_top, logits.argmax(-1) == targets)


@pytest.mark.parametrize(
    ("mesh_config", "vocabulary"),
    [(MeshConfig(fsdp=4), 8300), (MeshConfig(data=2, tensor=2), 301), (MeshConfig(fsdp=3, tensor=2), 11)],
    ids=["fsdp", "every axis", "a width that is not divided"],
)
def test_on_a_mesh_the_results_are_the_dense_ones_and_no_tile_communicates(mesh_config, vocabulary):
    mesh = make_mesh(mesh_config, jax.devices())
    hidden, unembedding, targets = draw((mesh.size // mesh_config.tensor, 260), vocabulary)
    # So that the devices visit different numbers of chunks.
    targets = np.where(np.arange(len(targets))[:, None] == 1, -100, targets)
    table = NamedSharding(mesh, partition(mesh, unembedding.shape, (None, "table")))

    def tiled(hidden, unembedding, targets):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return results(lambda *x: token_scores(*x, targets, soft_cap=5.0)[:3], hidden, unembedding, targets)

    def dense(hidden, unembedding):
        logits = 5 * jnp.tanh(hidden @ unembedding.T / 5)
        entropy = -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)
        return dense_logps(hidden, unembedding, targets, 5.0), *(x * (targets >= 0) for x in (entropy, logits.mean(-1)))

    def results(function, hidden, unembedding, targets):
        scores, pull_back = jax.vjp(function, hidden, unembedding)
        return *scores, *pull_back((jnp.cos(targets), jnp.sin(targets), jnp.zeros(targets.shape)))

    arrays = jax.device_put((hidden, unembedding, targets), (row_sharding(mesh), table, row_sharding(mesh)))
    compiled = jax.jit(tiled).lower(*arrays).compile()
    for result, expected in zip(
        compiled(*arrays), jax.jit(results, static_argnums=0)(dense, hidden, unembedding, targets), strict=True
    ):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=2e-5)
    moves = traffic(compiled)
    assert moves
    assert not [move for move in moves if None in move.trips]
    if mesh_config.tensor == 1:
        # The table is gathered for each pass, and its gradient is reduced once.
        assert sum(move.total() for move in moves) == pytest.approx(3 * unembedding.nbytes, rel=0.03)


def test_neither_pass_holds_the_logits():
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(2, 2048, 16), (65536, 16)]]
    gradient = jax.jit(jax.grad(lambda h, w, targets: token_logps(h, w, targets).sum(), (0, 1)))
    memory = gradient.lower(*shapes, jnp.zeros((2, 2048), int)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * 2048 * 65536 * 4 / 6


def test_a_frozen_unembedding_costs_no_product_and_changes_no_other_gradient():
    arrays = draw((2, 5), 11)
    frozen, trained = (jax.grad(lambda *x: jax.jit(token_logps)(*x).sum(), argnums) for argnums in [(0,), (0, 1)])
    # The logits in each pass, and one product for each gradient.
    assert [str(jax.make_jaxpr(f)(*arrays)).count("dot_general") for f in (frozen, trained)] == [3, 4]
    np.testing.assert_allclose(frozen(*arrays)[0], jax.grad(lambda *x: dense_logps(*x).sum())(*arrays), atol=1e-5)


@pytest.mark.parametrize(("vocabulary", "cap"), [(11, None), (8300, 3.0)])
def test_the_entropy_has_the_dense_formulas_gradient(vocabulary, cap):
    hidden, unembedding, targets = draw((2, 5), vocabulary)

    def dense(hidden, unembedding):
        logits = hidden @ unembedding.T
        logps = jax.nn.log_softmax(cap * jnp.tanh(logits / cap) if cap else logits)
        return jnp.square(-(jnp.exp(logps) * logps).sum(-1) * (targets >= 0)).sum()

    def tiled(hidden, unembedding):
        return jnp.square(token_scores(hidden, unembedding, targets, soft_cap=cap).entropy).sum()

    ours, expected = (jax.jit(jax.grad(f, (0, 1)))(hidden, unembedding) for f in (tiled, dense))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4), ours, expected)


@pytest.mark.parametrize("cap", [0, -1.0, np.inf, np.nan])
def test_a_cap_that_would_give_nan_is_refused(cap):
    with pytest.raises(ValueError, match="Pass None for no cap"):
        token_logps(*draw((2,), 5), final_logit_softcapping=cap)


def test_a_temperature_may_be_traced_unless_the_logits_are_capped():
    hidden, unembedding, targets = draw((2,), 5)

    @jax.jit(static_argnums=1)
    def logps(temperature, cap):
        return token_logps(hidden, unembedding, targets, final_logit_softcapping=cap, temperature=temperature)

    np.testing.assert_allclose(logps(0.5, None), dense_logps(2 * hidden, unembedding, targets), atol=1e-5)
    with pytest.raises(ValueError, match="temperature must be a Python number"):
        logps(0.5, 30.0)


def test_no_targets_and_nan_hidden_states_give_zeros():
    hidden, unembedding, targets = draw((2, 5), 11, ignored=1)
    total, grads = jax.value_and_grad(lambda *x: token_logps(*x, targets).sum(), (0, 1))(hidden * np.nan, unembedding)
    assert total == 0
    assert not any(grad.any() for grad in grads)


def test_bfloat16_inputs_give_float32_results():
    hidden, unembedding, targets = draw((2, 5), 11)
    hidden, unembedding = jnp.bfloat16(hidden), jnp.bfloat16(unembedding)
    expected = dense_logps(jnp.float32(hidden), jnp.float32(unembedding), targets)
    np.testing.assert_allclose(token_logps(hidden, unembedding, targets), expected, atol=1e-5)


@pytest.mark.slow
def test_vmap_of_the_gradient():
    hidden, unembedding, targets = draw((3, 5), 11)
    ours, dense = (
        jax.vmap(jax.grad(lambda *x, f=f: f(*x).sum(), 1), (0, None, 0))(hidden, unembedding, targets)
        for f in (token_logps, dense_logps)
    )
    np.testing.assert_allclose(ours, dense, atol=1e-5)


def test_a_target_outside_the_vocabulary_is_nan():
    assert jnp.isnan(token_logps(jnp.ones((2, 3)), jnp.ones((4, 3)), jnp.array([4, -1]))).all()


@pytest.mark.parametrize(
    ("axes", "check_vma"),
    [
        (("a", None, "a"), True),
        (("a", None, "a"), False),
        (("a", None, None), True),
        ((None, None, "a"), True),
        (("a", "b", "a"), True),
    ],
)
def test_gradients_through_shard_map_whichever_inputs_are_replicated(axes, check_vma):
    """An input with an axis differs between the devices along it; one without is the same on all."""
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    arrays = draw((2, 5), 11)
    arrays = [jnp.stack([x, x[::-1]]) if axis else x[None] for x, axis in zip(arrays, axes, strict=True)]

    def run(function):
        @jax.shard_map(mesh=mesh, in_specs=tuple(map(P, axes)), out_specs=P(("a", "b")), check_vma=check_vma)
        def logps(hidden, unembedding, targets):
            return function(hidden[0], unembedding[0], targets[0])

        return jax.value_and_grad(lambda *x: jnp.square(logps(*x)).mean(), (0, 1))(*arrays)

    ours, dense = jax.tree.map(np.asarray, jax.jit(lambda: (run(token_logps), run(dense_logps)))())
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), ours, dense)


def test_a_replicated_unembeddings_gradient_inside_shard_map_is_that_of_the_whole_batch():
    mesh = jax.make_mesh((8,), ("batch",))
    hidden, unembedding, targets = draw((8, 5), 11)
    gradient = jax.grad(lambda *x: token_logps(*x).sum(), 1)
    specs = P("batch"), P(), P("batch")
    with jax.set_mesh(mesh):
        arrays = jax.device_put((hidden, unembedding, targets), specs)
        ours = jax.jit(jax.shard_map(gradient, in_specs=specs, out_specs=P()))(*arrays)
    dense = jax.grad(lambda *x: dense_logps(*x).sum(), 1)(hidden, unembedding, targets)
    np.testing.assert_allclose(ours, dense, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "setting", "expected"),
    [("float32", None, "HIGHEST"), ("float32", "high", "HIGH"), ("bfloat16", None, "DEFAULT")],
)
def test_the_precision_that_a_tpu_is_asked_for(dtype, setting, expected):
    hidden, unembedding, targets = draw((2, 5), 11)
    gradient = jax.jit(jax.grad(lambda *x: token_logps(*x).sum(), (0, 1)))
    with jax.default_matmul_precision(setting):
        program = gradient.trace(hidden.astype(dtype), unembedding, targets).lower(lowering_platforms=("tpu",))
    products = [line for line in program.as_text().splitlines() if "dot_general" in line]
    assert len(products) == 4
    assert all(f"precision = [{expected}, {expected}]" in line for line in products)
