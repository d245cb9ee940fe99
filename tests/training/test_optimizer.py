import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.training.optimizer import OptimizerConfig, make_optimizer, make_schedule

PARAMS = {"layers": {"norm": jnp.ones((2, 3)), "matrix": jnp.ones((2, 3, 3))}, "table": jnp.ones((3, 3))}


@pytest.mark.parametrize(
    ("name", "warmup", "expected"),
    [
        ("constant", 0, [8, 8, 8, 8, 8, 8]),
        ("constant", 2, [0, 4, 8, 8, 8, 8]),
        ("linear", 2, [0, 4, 8, 6, 4, 2]),
        ("cosine", 3, [0, 8 / 3, 16 / 3, 8, 6, 2]),
    ],
)
def test_schedules_on_worked_examples(name, warmup, expected):
    schedule = make_schedule(OptimizerConfig(schedule=name, warmup_steps=warmup), peak=8.0, steps=6)
    np.testing.assert_allclose([schedule(step) for step in range(6)], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup_ratio": 0.25}, [0, 4, 8, 8, 8, 8]),
        ({"schedule": "linear", "min_lr_ratio": 0.25}, [8, 7, 6, 5, 4, 3, 2]),
        ({"schedule": "cosine", "warmup_ratio": 0.5, "min_lr_ratio": 0.5}, [0, 8 / 3, 16 / 3, 8, 7, 5, 4]),
        ({"schedule": "warmup_stable_decay", "warmup_steps": 2, "decay_steps": 3}, [0, 4, 8, 8, 6, 2, 0]),
        ({"schedule": "warmup_stable_decay", "warmup_steps": 2, "min_lr_ratio": 0.5}, [4, 6, 8, 8, 8, 8, 4]),
    ],
)
def test_shares_floors_and_a_stable_stage_on_worked_examples(settings, expected):
    schedule = make_schedule(OptimizerConfig(**settings), peak=8.0, steps=6)
    np.testing.assert_allclose([schedule(step) for step in range(len(expected))], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_decay_spares_norms_although_stacking_makes_them_matrices(name):
    optimizer = make_optimizer(OptimizerConfig(name=name, weight_decay=0.5))
    zeros = {"layers": {key: 0 * value for key, value in PARAMS["layers"].items()}, "table": 0 * PARAMS["table"]}
    direction, _ = optimizer.update(zeros, optimizer.init(PARAMS), PARAMS)
    assert [float(x.max()) for x in (*direction["layers"].values(), direction["table"])] == [0.5, 0, 0.5]


@pytest.mark.parametrize(("limit", "expected"), [(1.0, [0.06, 0.08]), (None, [0.3, 0.4]), (0, [0.3, 0.4])])
def test_clipping_comes_before_the_moments(limit, expected):
    optimizer, params = make_optimizer(OptimizerConfig(max_grad_norm=limit)), {"w": jnp.zeros(2)}
    _, state = optimizer.update({"w": jnp.array([3.0, 4.0])}, optimizer.init(params), params)
    np.testing.assert_allclose(state[1].mu["w"], expected, rtol=1e-5)


def test_adafactor_clips_each_layer_on_its_own():
    optimizer = make_optimizer(OptimizerConfig(name="adafactor", max_grad_norm=None))
    params = {"layers": {"norm": jnp.ones((2, 3))}}
    _, state = optimizer.update(params, optimizer.init(params), params)
    direction, _ = optimizer.update({"layers": {"norm": jnp.array([[100.0] * 3, [1.0] * 3])}}, state, params)
    np.testing.assert_allclose(direction["layers"]["norm"], 1, rtol=1e-5)
