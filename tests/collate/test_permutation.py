import itertools
import json
from collections import Counter
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from scipy import stats

from jaxrl.collate.permutation import local_perm, permutation_batch

# From `_local_perm` of zihangdai/xlnet at bbaa3a6 on TensorFlow 2.22, by `python -m tests.recorded.local_perm`.
CASES = [json.loads(line) for line in Path(__file__).with_name("local_perm.jsonl").read_text().splitlines()]
CLS, SEP, PAD = 3, 4, 5
KEY = jax.random.key(0)

compiled = jax.jit(local_perm, static_argnames="perm_size")


def as_text(mask):
    return ["".join(str(int(value)) for value in row) for row in np.asarray(mask)]


def test_the_worked_example():
    inputs, targets = np.array([10, 20, 30, 4, 40, 50, 4, 3]), np.array([20, 30, 40, 40, 50, 60, 3, 3])
    result = compiled(KEY, inputs, targets, np.isin(range(8), [4, 5]), 8, order=np.arange(8))
    assert as_text(result.perm_mask) == [*["00011111"] * 3, *["00001111"] * 2, "00000111", "00000001", "00000000"]
    assert result.new_targets.tolist() == [10, 20, 30, 40, 40, 50, 60, 3]
    assert result.target_mask.tolist() == result.inputs_q.tolist() == [0, 0, 0, 0, 1, 1, 0, 0]
    assert result.inputs_k.tolist() == inputs.tolist()


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{len(case['inputs'])}-{case['perm_size']}")
def test_equals_the_original(case):
    arrays = [np.array(case[name]) for name in ("inputs", "targets", "is_masked")]
    result = compiled(KEY, *arrays, case["perm_size"], order=np.array(case["order"]))
    assert as_text(result.perm_mask) == case["perm_mask"]
    assert result.new_targets.tolist() == case["new_targets"]
    assert result.target_mask.tolist() == result.inputs_q.tolist() == case["target_mask"]
    assert result.inputs_k.tolist() == case["inputs"]


def test_vmap_gives_each_row_its_own_result():
    cases = [case for case in CASES if len(case["inputs"]) == 8]
    arrays = [np.array([case[name] for case in cases]) for name in ("inputs", "targets", "is_masked", "order")]
    result = jax.jit(jax.vmap(lambda *row: local_perm(None, *row[:3], 8, order=row[3])))(*arrays)
    assert [as_text(mask) for mask in result.perm_mask] == [case["perm_mask"] for case in cases]


def test_orders_are_uniform_and_every_block_follows_the_same_one_in_its_turn():
    ids = jnp.arange(10, 22)
    draw = jax.jit(jax.vmap(lambda key: local_perm(key, ids, ids, jnp.ones(12), 4).perm_mask))
    # When all tokens are targets, a token's rank is the number that it sees.
    orders = np.asarray(1 - draw(jax.random.split(KEY, 12_000))).sum(-1).astype(int).reshape(-1, 3, 4)
    assert (orders == orders[:, :1] + [[0], [4], [8]]).all()
    counts = Counter(map(tuple, orders[:, 0].tolist()))
    assert set(counts) == set(itertools.permutations(range(4)))
    assert stats.chisquare(list(counts.values())).pvalue > 0.01


def test_padding_and_special_tokens_are_never_targets_and_padding_is_never_seen():
    ids = np.array([10, 11, SEP, CLS, PAD, PAD])
    result = compiled(KEY, ids, ids, np.ones(6), 6, pad_id=PAD, order=np.arange(6)[::-1])
    assert result.target_mask.tolist() == [1, 1, 0, 0, 0, 0]
    assert as_text(result.perm_mask)[:4] == ["100011", "110011", "110011", "111011"]
    assert result.perm_mask[:, 4:].all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"perm_size": 2}, "perm_size is 2, which does not divide the row, of 7 tokens"),
        ({"perm_size": 14}, "perm_size is 14, which is larger than the row"),
        ({"perm_size": 0}, "perm_size is 0"),
        ({"inputs": np.ones((2, 7), int)}, "use jax.vmap"),
        ({"order": np.arange(6)}, "rows of one length"),
        ({"key": None}, "neither a key nor an order"),
    ],
)
def test_local_perm_refuses(changes, message):
    row = np.ones(7, int)
    with pytest.raises(ValueError, match=message):
        local_perm(**{"key": KEY, "inputs": row, "targets": row, "is_masked": row, "perm_size": 7} | changes)


IDS = np.tile([*range(10, 26), SEP, *range(30, 35), SEP, CLS], (64, 1))
draw_batch = jax.jit(partial(permutation_batch, num_predict=9, reuse_len=12, perm_size=6, pad_id=PAD))


@pytest.fixture(scope="module")
def batch():
    return jax.device_get(draw_batch(KEY, IDS))


def test_each_slot_names_a_position_and_is_labelled_with_its_token(batch):
    assert (batch["target_mapping"].sum(-1) == 1).all()
    assert (batch["target_mask"] == 1).all()
    positions = batch["target_mapping"].argmax(-1)
    assert (np.diff(positions) > 0).all()
    assert ((positions < 12).sum(1) == 5).all()
    assert (batch["labels"] == np.take_along_axis(IDS, positions, 1)).all()
    assert not np.isin(batch["labels"], [SEP, CLS]).any()
    assert (batch["input_ids"] == IDS).all()


def test_the_reused_part_cannot_see_the_new_one_which_sees_all_of_it(batch):
    assert batch["perm_mask"][:, :12, 12:].all()
    assert not batch["perm_mask"][:, 12:, :12].any()


@pytest.mark.parametrize("part", [slice(0, 12), slice(12, 24)])
def test_each_part_has_the_mask_of_local_perm_with_its_blocks_in_turn(batch, part):
    for ids, mask, mapping in zip(IDS[:, part], batch["perm_mask"], batch["target_mapping"], strict=True):
        mask, is_masked = mask[part, part], mapping.any(0)[part]
        seen_before = (~mask & ~np.eye(12, dtype=bool)).sum(1)
        order = np.lexsort([seen_before, np.arange(12) // 6]).argsort()
        assert (compiled(KEY, ids, ids, is_masked, 6, order=order).perm_mask == mask).all()


def test_the_parts_have_independent_orders():
    draw = jax.jit(partial(permutation_batch, num_predict=6, reuse_len=3))
    seen = ~np.asarray(draw(KEY, np.full((7200, 6), 10))["perm_mask"])
    counts = Counter(map(tuple, seen.sum(-1).tolist()))
    assert len(counts) == 36
    assert stats.chisquare(list(counts.values())).pvalue > 0.01


def test_a_key_gives_the_same_targets_again_and_another_gives_fresh_ones(batch):
    np.testing.assert_equal(jax.device_get(draw_batch(KEY, IDS)), batch)
    assert (draw_batch(jax.random.key(1), IDS)["labels"] != batch["labels"]).any(1).all()
    assert len(np.unique(batch["labels"], axis=0)) == len(IDS)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_with_a_key_for_each_row_its_neighbours_do_not_matter(batch, make_key):
    keys = jax.random.split(make_key(0), len(IDS))
    np.testing.assert_equal(jax.device_get(draw_batch(keys[::-1], IDS)), {k: v[::-1] for k, v in batch.items()})


def test_a_padded_row_leaves_slots_unused():
    ids = np.where(np.arange(24) < 19, PAD, IDS)
    batch = jax.device_get(draw_batch(KEY, ids))
    assert (batch["labels"] == [32, 33, 34, *[-100] * 6]).all()
    assert (batch["target_mask"] == batch["target_mapping"].sum(-1)).all()
    assert (batch["target_mask"] == (batch["labels"] != -100)).all()
    assert batch["perm_mask"][:, :, :19].all()


def test_rows_may_be_split_over_explicit_mesh_axes(batch):
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        sharded = draw_batch(jax.random.key(0), jax.device_put(IDS, PartitionSpec("rows")))
    np.testing.assert_equal(jax.device_get(sharded), batch)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"perm_size": 8, "reuse_len": 12}, "perm_size is 8, which does not divide the reused part, of 12"),
        ({"perm_size": 16, "reuse_len": 16}, "perm_size is 16, which is larger than the new part, of 8"),
        ({"num_predict": 25}, "num_predict is 25"),
        ({"reuse_len": 24}, "reuse_len is 24"),
        ({"mask_beta": 0}, "mask_beta must be at least 1"),
        ({"word_starts": np.ones(24)}, r"must both be \[rows, length\]"),
        ({"key": jax.random.split(KEY, 3)}, "one for each of the 64 rows"),
    ],
)
def test_permutation_batch_refuses(changes, message):
    with pytest.raises(ValueError, match=message):
        permutation_batch(**{"key": KEY, "input_ids": IDS, "num_predict": 4} | changes)
