from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl import UserError
from jaxrl.collate.permutation import permutation_batch
from jaxrl.losses.likelihood import cross_entropy
from jaxrl.models.xlnet.memory import Memory
from jaxrl.models.xlnet.model import PermutationModel
from tests import tiny_xlnet
from tests.tiny_xlnet import CLS, EOD, MEMORY, PIECES, RECORDED, REUSE, SEP, SETTINGS, SPECIAL, VARIATIONS, inputs, load


def compiled(folder, **options):
    model, params = load(folder, **options)
    return partial(jax.jit(partial(model.predict, reuse_len=REUSE)), params)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_xlnet.write_model(tmp_path_factory.mktemp("xlnet"))


@pytest.fixture(scope="module")
def predict(folder):
    return compiled(folder)


@pytest.mark.parametrize(("name", "kernel"), [("plain", "xla"), ("untied", "xla"), ("plain", "pallas")])
def test_the_loss_is_that_of_transformers(tmp_path, name, kernel):
    logits, _ = compiled(tiny_xlnet.write_model(tmp_path, **VARIATIONS[name]), kernel=kernel)(*inputs())
    assert cross_entropy(logits, inputs().batch["labels"]).mean() == pytest.approx(RECORDED[name], abs=1e-4)


draw_batch = jax.jit(partial(permutation_batch, reuse_len=REUSE), static_argnames=("num_predict", "perm_size"))


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**31 - 1),
    remembered=st.integers(0, MEMORY),
    # With 12, every token is a target, and with no memory the first in the order sees nothing.
    sizes=st.sampled_from([{"num_predict": 5, "perm_size": 3}, {"num_predict": 12}]),
)
def test_a_target_changes_the_logits_of_later_targets_and_of_no_others(predict, seed, remembered, sizes):
    rest = inputs(seed, remembered=remembered)[1:]
    ids = np.random.default_rng(seed).integers(len(SPECIAL), len(PIECES), (4, 12))
    ids[:, [7, 10, 11]] = [SEP, SEP, CLS]
    batch = jax.device_get(draw_batch(jax.random.key(seed), ids, **sizes))
    logits, memory = jax.device_get(predict(batch, *rest))
    positions, used = batch["target_mapping"].argmax(-1), batch["labels"] != -100
    # A target sees more tokens than any that comes before it in the order.
    ranks = np.take_along_axis((~batch["perm_mask"]).sum(-1), positions, 1)
    for slot in np.flatnonzero(used.all(0)):
        changed = np.where(np.arange(12) == positions[:, [slot]], EOD, ids)
        new_logits, new_memory = jax.device_get(predict(batch | {"input_ids": changed}, *rest))
        assert ((new_logits != logits).any(-1) == (ranks > ranks[:, [slot]]))[used].all()
        # The new part is the next row's start, so memory must not know it.
        assert ((new_memory.states != memory.states).any((0, 2, 3)) == (positions[:, slot] < REUSE)).all()


@pytest.mark.slow
def test_a_query_that_sees_nothing_knows_nothing_and_has_finite_gradients(folder):
    model, params = load(folder, remat="full")
    batch, *rest = inputs(remembered=0)
    batch["perm_mask"][:] = True

    def loss_of(params):
        logits, _ = model.predict(params, batch, *rest, reuse_len=REUSE)
        return cross_entropy(logits, batch["labels"]).mean(), logits

    grads, logits = jax.device_get(jax.jit(jax.grad(loss_of, has_aux=True))(params))
    np.testing.assert_allclose(logits, np.broadcast_to(logits[0, 0], logits.shape), atol=1e-6)
    assert all(np.isfinite(grad).all() for grad in jax.tree.leaves(grads))
    assert not grads["layers"]["rel_attn"]["v"].any()


def test_an_empty_memory_is_no_memory_which_zeros_are_not(predict):
    *rest, empty = inputs(remembered=0)
    without = predict(*rest, Memory(empty.states[:, :, :0], empty.valid[:, :0]))[0]
    np.testing.assert_allclose(predict(*rest, empty)[0], without, atol=1e-5)
    assert np.abs(predict(*rest, Memory(0 * empty.states, ~empty.valid))[0] - without).max() > 0.01


def test_padding_is_never_seen(predict):
    batch, *rest = inputs()
    changed = batch | {"input_ids": np.where(batch["input_ids"] == tiny_xlnet.PAD, EOD, batch["input_ids"])}
    np.testing.assert_array_equal(predict(changed, *rest)[0], predict(batch, *rest)[0])


def test_direction_belongs_to_the_row_and_not_to_its_place_in_the_batch(predict):
    batch, segments, is_reversed, memory = inputs()
    logits, _ = predict(batch, segments, is_reversed, memory)
    turned = jax.tree.map(lambda array: array[::-1], (batch, segments, is_reversed))
    np.testing.assert_allclose(
        predict(*turned, Memory(memory.states[:, ::-1], memory.valid))[0][::-1], logits, atol=1e-5
    )
    assert np.abs(predict(batch, segments, ~is_reversed, memory)[0] - logits).max((1, 2)).min() > 0.01


@pytest.mark.parametrize(
    ("new", "states", "valid"), [([3], [0, 2, 3], [0, 1, 1]), ([3, 4, 5, 6], [4, 5, 6], [1, 1, 1])]
)
def test_memory_keeps_the_newest_states(new, states, valid):
    memory = Memory(jnp.array([0.0, 0, 2]).reshape(1, 1, 3, 1), jnp.array([[False, False, True]]))
    after = memory.followed_by(jnp.array(new, float).reshape(1, 1, -1, 1))
    assert (after.states.ravel().tolist(), after.valid.ravel().tolist()) == (states, valid)


def test_a_row_that_overflows_starts_afresh_and_alone():
    memory = Memory(jnp.ones((1, 2, 3, 1)), jnp.ones((2, 3), bool))
    after = memory.followed_by(jnp.array([jnp.inf, 1.0]).reshape(1, 2, 1, 1))
    assert after.states.reshape(2, 3).tolist() == after.valid.tolist() == [[0, 0, 0], [1, 1, 1]]


def test_dropout_follows_its_key_and_needs_one(tmp_path, predict):
    dropping = compiled(tiny_xlnet.write_model(tmp_path, dropout=0.1))
    same, again, other = (dropping(*inputs(), dropout_key=jax.random.key(seed))[0] for seed in (0, 0, 1))
    assert (same == again).all()
    assert np.abs(same - other).max() > 0.01
    np.testing.assert_array_equal(dropping(*inputs())[0], predict(*inputs())[0])


def test_in_bfloat16_logits_and_memory_are_float32(folder, predict):
    logits, memory = compiled(folder, dtype=jnp.bfloat16)(*inputs())
    assert logits.dtype == memory.states.dtype == jnp.float32
    np.testing.assert_allclose(logits, predict(*inputs())[0], atol=0.15)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attn_type": "uni"}, "attn_type='uni'"),
        ({"ff_activation": "mish"}, "ff_activation='mish'"),
        ({"n_head": 5}, "config.json is not valid"),
        ({"d_model": 15, "n_head": 3}, "d_model must be even"),
        ({"dropout": 1.0}, "dropout must be"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, message):
    with pytest.raises(UserError, match=message):
        PermutationModel.read_spec(SETTINGS | changes)
