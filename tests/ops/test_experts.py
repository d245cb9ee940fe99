"""Against every expert applied to every token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops.experts import kernels, loops
from jaxrl.ops.experts.dispatch import through_experts
from jaxrl.ops.experts.grouped import grouped_product


def assert_same_with_gradients(ours, plain, *arguments):
    def results(function):
        out, pull_back = jax.vjp(function, *arguments)
        return out, pull_back(jnp.cos(jnp.arange(out.size)).reshape(out.shape))

    for actual, expected in zip(
        *(jax.tree.leaves(jax.jit(results, static_argnums=0)(f)) for f in (ours, plain)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("kernel", "transpose", "rows", "sizes"),
    [
        ("xla", True, 200, [0, 131, 3, 40]),
        ("xla", False, 200, [17, 0, 96, 87]),
        ("xla", True, 5, [1, 0, 0, 3]),
        ("interpreted", True, 200, [0, 131, 3, 40]),
        ("interpreted", False, 300, [17, 0, 9, 0]),
    ],
)
def test_the_grouped_product(kernel, transpose, rows, sizes):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(rows, 6)), rng.normal(size=(4, 10, 6) if transpose else (4, 6, 10))
    member = np.eye(5)[np.repeat(range(5), [*sizes, rows - sum(sizes)]), :4]
    assert_same_with_gradients(
        lambda x, weights: grouped_product(x, weights, jnp.array(sizes), transpose, kernel),
        lambda x, weights: jnp.einsum("tg,ti,goi->to" if transpose else "tg,ti,gio->to", member, x, weights),
        np.float32(x),
        np.float32(weights),
    )


@pytest.mark.parametrize("capacity", [60, 16])
def test_no_token_is_dropped_when_nearly_all_want_one_expert(capacity):
    rng = np.random.default_rng(0)
    # -1 is padding, and 3 is another device's.
    choices = np.stack([np.where(np.arange(30) < 28, 1, -1), rng.choice([0, 2, 3], 30)], axis=1)

    def ours(x, gates, weights):
        def compute(rows):
            return (
                jnp.tanh(grouped_product(rows.x, weights, rows.sizes, True, "xla")) * rows.gates + rows.experts[:, None]
            )

        return through_experts(compute, x, jnp.array(choices), gates, 3, capacity)

    def plain(x, gates, weights):
        outputs = jnp.tanh(jnp.einsum("ti,eoi->teo", x, weights))[:, None] * gates[..., None, None]
        return jnp.einsum("tke,tkeo->to", jax.nn.one_hot(choices, 3), outputs + jnp.arange(3)[:, None])

    assert_same_with_gradients(ours, plain, *(np.float32(rng.normal(size=s)) for s in [(30, 5), (30, 2), (3, 5, 5)]))


@pytest.mark.parametrize("tokens", [256, 1000, 4096])
@pytest.mark.parametrize("concentration", [0.1, 1, 100])
def test_128_experts_with_8_active_take_at_most_one_and_a_half_times_their_rows(tokens, concentration):
    rng, rows = np.random.default_rng(0), 8 * tokens
    sizes = rng.multinomial(rows, rng.dirichlet(np.full(128, concentration)))
    counts = loops.tile_counts(jnp.array(sizes), rows)
    assert rows <= sum(height * int(count.sum()) for height, count in counts.items()) <= 1.5 * rows
    if tokens >= 4096:
        # Megablox computes a tile once for each group that has rows in it.
        height, _, _ = kernels.tiling(np.zeros((rows, 8), "float32"), 8, 128)
        ends = sizes.cumsum()
        assert height * (np.ceil(ends / height) - (ends - sizes) // height)[sizes > 0].sum() <= 1.5 * rows


@pytest.mark.parametrize("transpose", [True, False])
def test_the_kernels_lower_for_a_tpu_at_gpt_oss_sizes(transpose):
    x = jax.ShapeDtypeStruct((16384, 2880), jnp.bfloat16)
    weights = jax.ShapeDtypeStruct((32, 5760, 2880) if transpose else (32, 2880, 5760), jnp.bfloat16)

    def loss(x, weights, sizes):
        return grouped_product(x, weights, sizes, transpose, "pallas").sum()

    traced = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(x, weights, jnp.zeros(32, int))
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") == 3
