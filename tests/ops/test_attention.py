import re
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl.ops.attention.attention import blocked_visibility, blockwise_attention
from jaxrl.ops.attention.tiles import list_tiles

# A row is a list of examples, and an example is (prompt length, *answer lengths). A plain document has no answers.
PADDING = (1,)
FORMATS = ["causal", "left_padded", "packed", "pairs", "groups"]
GENERATIONS = ["v4:2x2x1", "v5e:2x2", "v5p:2x2x1", "v6e:2x2"]


class Batch(NamedTuple):
    until: np.ndarray
    positions: np.ndarray
    mask: np.ndarray


def random_row(rng, row_format, length):
    if row_format == "causal":
        return [(length,)]
    if row_format == "left_padded":
        padding = int(rng.integers(1, length // 2))
        return [PADDING] * padding + [(length - padding,)]
    parts = {"packed": 1, "pairs": 3, "groups": 6}[row_format]
    row, room = [], length
    while room > length // 8:
        row.append(tuple(rng.integers(1, room // parts + 1, parts).tolist()))
        room -= sum(row[-1])
    return row + [PADDING] * room


def encode(row):
    """The kernel's description of a row."""
    until, positions = [], []
    for prompt, *answers in row:
        until += [len(until) + prompt + sum(answers)] * prompt
        positions += range(prompt)
        for answer in answers:
            until += [len(until) + answer] * answer
            positions += range(prompt, prompt + answer)
    return until, positions


def dense_mask(row, window):
    """[queries, keys]: each answer, joined to its prompt, is an ordinary causal sequence."""
    length = sum(map(sum, row))
    mask, end = np.zeros((length, length), bool), 0
    for prompt, *answers in row:
        prompt_tokens = list(range(end, end + prompt))
        end += prompt
        for answer in answers or [0]:
            sequence = prompt_tokens + list(range(end, end + answer))
            end += answer
            causal = np.tri(len(sequence), dtype=bool)
            mask[np.ix_(sequence, sequence)] = causal if window is None else np.triu(causal, 1 - window)
    return mask


def make_batch(rows, window=None):
    until, positions = np.array([encode(row) for row in rows], np.int32).swapaxes(0, 1)
    return Batch(until, positions, np.stack([dense_mask(row, window) for row in rows]))


def random_inputs(rows, length, heads=2, kv_heads=1, head_dim=16, dtype=jnp.float32):
    """q, k, v and a cotangent. The scores spread widely enough for the running maximum to matter."""
    rng = np.random.default_rng(0)
    q, k, v, d_out = (rng.normal(size=(rows, length, n, head_dim)) for n in (heads, kv_heads, kv_heads, heads))
    return tuple(jnp.asarray(x, dtype) for x in (2 * q / head_dim**0.5, k, v, d_out))


def dense_attention(q, k, v, mask, cap=None):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("rqhd,rkhd->rhqk", q, k)
    scores = jnp.where(mask[:, None], scores if cap is None else cap * jnp.tanh(scores / cap), -jnp.inf)
    return jnp.einsum("rhqk,rkhd->rqhd", jax.nn.softmax(scores), v)


def output_and_gradients(attention, q, k, v, d_out):
    out, pullback = jax.vjp(attention, q, k, v)
    return out, *pullback(d_out)


@jax.jit
def run_dense(inputs, mask, cap=None):
    return output_and_gradients(partial(dense_attention, mask=mask, cap=cap), *(x.astype(jnp.float32) for x in inputs))


@partial(jax.jit, static_argnames=("kernel", "cap"))
def run_blockwise(inputs, until, positions, window=None, kernel="interpreted", cap=None):
    attention = partial(
        blockwise_attention, until=until, positions=positions, window=window, soft_cap=cap, kernel=kernel
    )
    return output_and_gradients(attention, *inputs)


def assert_close(actual, expected, tolerance=1e-5):
    for name, got, want in zip(["out", "dq", "dk", "dv"], actual, expected, strict=True):
        atol = tolerance * max(1.0, np.abs(want).max())
        np.testing.assert_allclose(np.asarray(got, np.float32), want, rtol=0, atol=atol, equal_nan=False, err_msg=name)


def assert_matches_dense(rows, inputs, window=None, tolerance=1e-5, cap=None):
    batch = make_batch(rows, window)
    expected = run_dense(inputs, batch.mask, cap)
    for kernel in ("interpreted", "xla"):
        actual = run_blockwise(inputs, batch.until, batch.positions, window, kernel, cap)
        assert {x.dtype for x in actual} == {inputs[0].dtype}
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("window", [None, 1, 100, 1100])
@pytest.mark.parametrize("row_format", FORMATS)
def test_matches_dense_attention_on_random_packings(row_format, window):
    rng = np.random.default_rng([FORMATS.index(row_format), window or 0])
    rows = [random_row(rng, row_format, 1536) for _ in range(2)]
    assert_matches_dense(rows, random_inputs(2, 1536), window)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "heads", "kv_heads", "head_dim"),
    [(128, 2, 2, 256), (640, 6, 2, 64), (1152, 1, 1, 128)],
    ids=["one block", "padded blocks and grouped heads", "blocks of 384"],
)
def test_matches_dense_attention_at_other_shapes(length, heads, kv_heads, head_dim):
    rng = np.random.default_rng(length)
    rows = [random_row(rng, row_format, length) for row_format in ["causal", "pairs", "groups"]]
    assert_matches_dense(rows, random_inputs(3, length, heads, kv_heads, head_dim))


@pytest.mark.slow
@pytest.mark.parametrize("window", [600, 2000])
def test_a_soft_cap_matches_dense_attention_in_masked_and_unmasked_tiles(window):
    assert_matches_dense([[(1100, 200, 236)]], random_inputs(1, 1536), window, cap=1.5)


@pytest.mark.parametrize("kernel", ["interpreted", "xla"])
def test_a_sink_is_one_more_score_with_no_value(kernel):
    # Heads of 512 also take the smaller blocks.
    batch, (*inputs, d_out) = make_batch([[(300, 40, 44)]]), random_inputs(1, 384, head_dim=512)

    def dense(q, k, v, sinks):
        scores = jnp.where(batch.mask[:, None], jnp.einsum("rqhd,rkd->rhqk", q, k[:, :, 0]), -jnp.inf)
        with_sinks = jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None, None], (1, 2, 384, 1))], axis=-1)
        return jnp.einsum("rhqk,rkd->rqhd", jax.nn.softmax(with_sinks)[..., :-1], v[:, :, 0])

    def blockwise(q, k, v, sinks):
        return blockwise_attention(q, k, v, batch.until, batch.positions, sinks=sinks, kernel=kernel)

    def results(attention):
        out, pullback = jax.vjp(attention, *inputs, jnp.array([-1.0, 6.0]))
        return out, *pullback(d_out)

    for actual, expected in zip(*(jax.jit(results, static_argnums=0)(f) for f in (blockwise, dense)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("kernel", "window"), [("interpreted", None), ("interpreted", 200), ("xla", 200)])
def test_the_tokens_of_an_image_see_each_other_in_both_directions(kernel, window):
    # One image covers a whole tile above the diagonal, and one lies in an answer.
    batch, inputs = make_batch([[(1100, 200, 236)], [(700,), (836,)]], window), random_inputs(2, 1536)
    since, mask = np.tile(np.arange(1536), (2, 1)), batch.mask.copy()
    for row, start, stop in [(0, 0, 1030), (0, 1310, 1400), (1, 505, 520), (1, 900, 1100)]:
        since[row, start:stop] = start
        mask[row, start:stop, start:stop] |= ~np.tri(stop - start, dtype=bool)
    attention = partial(blockwise_attention, until=batch.until, positions=batch.positions, window=window, since=since)
    assert_close(
        jax.jit(partial(output_and_gradients, partial(attention, kernel=kernel)))(*inputs), run_dense(inputs, mask)
    )


@pytest.mark.slow
def test_bfloat16_stays_within_its_rounding_error():
    inputs = random_inputs(1, 1024, heads=4, kv_heads=2, dtype=jnp.bfloat16)
    assert_matches_dense([[(300, 400, 324)]], inputs, tolerance=1e-2)


def test_the_largest_window_is_no_window():
    batch, inputs = make_batch([[(1536,)], [(600, 500, 436)]]), random_inputs(2, 1536)
    actual = run_blockwise(inputs, batch.until, batch.positions - 5, 2**31 - 1)
    assert_close(actual, run_dense(inputs, batch.mask))


@pytest.mark.slow
def test_works_under_shard_map_scan_and_checkpoint_with_a_window_per_layer():
    rows, windows = [[(40, 50, 38)], [(100,), (28,)]], [7, 128]
    until, positions, _ = make_batch(rows)
    masks = np.stack([make_batch(rows, window).mask for window in windows])
    mesh = Mesh(jax.devices()[:2], ("data",))
    inputs = random_inputs(2, 128)

    def dense_layers(q, k, v):
        return jax.lax.scan(lambda x, mask: (dense_attention(x, k, v, mask), None), q, masks)[0]

    def blockwise_layers(q, k, v):
        return sharded_layers(mesh, q, k, v, until, positions, jnp.array(windows), kernel="interpreted")

    run = jax.jit(output_and_gradients, static_argnums=0)
    assert_close(run(blockwise_layers, *inputs), run(dense_layers, *inputs))


def sharded_layers(mesh, q, k, v, until, positions, windows, kernel="pallas"):
    """The way a model calls the kernel."""
    by_row = PartitionSpec("data")

    @jax.checkpoint
    @jax.shard_map(mesh=mesh, in_specs=(PartitionSpec(), *[by_row] * 5), out_specs=by_row, check_vma=False)
    def layer(window, *arrays):
        return blockwise_attention(*arrays, window=window, kernel=kernel)

    return jax.lax.scan(lambda x, window: (layer(window, x, k, v, until, positions), None), q, windows)[0]


@pytest.mark.slow
def test_matches_dense_attention_on_a_simulated_two_core_tpu():
    # Here memory starts as NaN, two cores share the heads in random order, and returning to an output block raises.
    batch = make_batch([[(384, 384, 384)], [(500,), (200, 300, 152)]])
    inputs = random_inputs(2, 1152, heads=4, kv_heads=2)
    simulator = pltpu.InterpretParams(num_cores_or_threads=2, random_seed=0, uninitialized_memory="nan")
    with pltpu.force_tpu_interpret_mode(simulator):
        actual = jax.block_until_ready(run_blockwise(inputs, batch.until, batch.positions, kernel="pallas"))
    assert_close(actual, run_dense(inputs, batch.mask))


def test_a_rejected_answer_never_reads_the_chosen_one():
    # Masking alone would not pass: a weight of zero times NaN is NaN.
    batch, inputs = make_batch([[(512, 512, 512)]] * 2), random_inputs(2, 1536)
    chosen, rejected = slice(512, 1024), slice(1024, None)
    poisoned = tuple(x.at[:, chosen].set(jnp.nan) for x in inputs)
    actual, expected = run_blockwise(poisoned, batch.until, batch.positions), run_dense(inputs, batch.mask)
    assert_close([x[:, rejected] for x in actual], [x[:, rejected] for x in expected])


@partial(jax.jit, static_argnames="by_key")
def tile_list(until, positions, window, by_key):
    return list_tiles(blocked_visibility(until, positions, window, "pallas"), by_key=by_key)


def listed_and_true_tiles(row, window, by_key=False):
    """Two maps from (query block, key block) to whether the tile needs a mask: the kernel's and the dense mask's."""
    batch = make_batch([row], window)
    tiles, count = tile_list(batch.until, batch.positions, window, by_key)
    listed = {(query, key): bool(flag) for query, key, flag in np.array(tiles).T[: int(count)].tolist()}
    blocks = batch.until.size // 512
    mask = batch.mask.reshape(blocks, 512, blocks, 512).swapaxes(1, 2)
    return listed, {tile: not mask[tile].all() for tile in np.ndindex(blocks, blocks) if mask[tile].any()}


@pytest.mark.parametrize("by_key", [False, True])
@pytest.mark.parametrize("row_format", FORMATS)
def test_lists_exactly_the_tiles_with_a_visible_pair(row_format, by_key):
    row = random_row(np.random.default_rng(by_key), row_format, 4096)
    listed, true = listed_and_true_tiles(row, None, by_key)
    assert listed == true
    assert list(listed) == sorted(listed, key=lambda tile: tile[by_key])


@pytest.mark.parametrize("window", [1, 2, 513, 514, 1023, 1024])
@pytest.mark.parametrize("row", [[(2800,), (1296,)], [(1536, 1800, 760)]], ids=["packed", "pair"])
def test_lists_no_tile_outside_the_window(row, window):
    listed, true = listed_and_true_tiles(row, window)
    assert listed == true


@pytest.mark.parametrize(
    ("length", "kv_shape", "until_shape", "window", "message"),
    [
        (200, (1, 200, 2, 8), (1, 200), None, "multiple of 128, not 200. Pad the rows to 256"),
        (128, (1, 128, 3, 8), (1, 128), None, "4 query heads cannot share 3"),
        (128, (1, 256, 2, 8), (1, 128), None, "q must be"),
        (128, (1, 128, 2, 8), (128,), None, "until and positions must be"),
        (128, (1, 128, 2, 8), (1, 128), 0, "window must be at least 1"),
    ],
)
def test_refuses_bad_arguments(length, kv_shape, until_shape, window, message):
    q, kv, until = np.zeros((1, length, 4, 8)), np.zeros(kv_shape), np.ones(until_shape, np.int32)
    with pytest.raises(ValueError, match=message):
        blockwise_attention(q, kv, kv, until, until, window=window, kernel="pallas")


def abstract_arguments(sharding, rows, length, heads, kv_heads, head_dim, dtype):
    q, kv = (jax.ShapeDtypeStruct((rows, length, n, head_dim), dtype, sharding=sharding) for n in (heads, kv_heads))
    per_token = jax.ShapeDtypeStruct((rows, length), jnp.int32, sharding=sharding)
    return (q, kv, kv, q), per_token, per_token


def compile_for(topology, *shape, cap=None):
    one_chip = Mesh(topologies.get_topology_desc(topology, platform="tpu").devices[:1], ("data",))
    arguments = abstract_arguments(NamedSharding(one_chip, PartitionSpec()), *shape)
    return run_blockwise.lower(*arguments, kernel="pallas", cap=cap).compile()


def kernel_names(compiled):
    return set(re.findall(r"blockwise_attention_(forward|dq|dkv)\S* = .*tpu_custom_call", compiled.as_text()))


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    "shape",
    [
        (1, 6144, 32, 8, 128, jnp.bfloat16),
        (2, 1152, 9, 3, 64, jnp.bfloat16),
        (2, 16384, 16, 8, 256, jnp.float32),
        (8, 32768 - 128, 4, 1, 256, jnp.bfloat16),
        (1, 128, 2, 2, 16, jnp.float32),
    ],
    ids=["8B model", "narrow heads", "most VMEM", "long tile list", "tiny"],
)
@pytest.mark.parametrize("topology", GENERATIONS)
def test_compiles_for_tpu(topology, shape):
    assert kernel_names(compile_for(topology, *shape)) == {"forward", "dq", "dkv"}


@pytest.mark.tpu_compiler
def test_compiles_for_tpu_with_gemma_2s_heads_and_soft_cap():
    assert kernel_names(compile_for("v5e:2x2", 1, 1024, 8, 4, 256, jnp.bfloat16, cap=50.0)) == {"forward", "dq", "dkv"}


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("topology", GENERATIONS)
def test_compiles_for_tpu_under_shard_map_scan_and_checkpoint(topology):
    mesh = Mesh(topologies.get_topology_desc(topology, platform="tpu").devices, ("data",))
    arguments = abstract_arguments(NamedSharding(mesh, PartitionSpec("data")), mesh.size, 1024, 4, 2, 128, jnp.bfloat16)

    def step(inputs, until, positions):
        layers = partial(sharded_layers, mesh, until=until, positions=positions, windows=jnp.array([100, 1024]))
        return output_and_gradients(layers, *inputs)

    assert kernel_names(jax.jit(step).lower(*arguments).compile()) == {"forward", "dq", "dkv"}


@pytest.mark.tpu_compiler
def test_temporaries_on_tpu_are_no_larger_than_a_few_copies_of_q():
    length, heads, head_dim = 32768, 32, 128
    memory = compile_for("v5e:2x2", 1, length, heads, 8, head_dim, jnp.bfloat16).memory_analysis()
    assert memory.temp_size_in_bytes < 4 * (length * heads * head_dim * 2)
