"""Against the rule as the paper writes it, run on each sequence alone in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.collate.rows import decoder_rows
from jaxrl.data.batching.packing import fill_rows
from jaxrl.data.example import Example
from jaxrl.ops.delta_rule import DeltaInputs, gated_delta_rule
from jaxrl.ops.lineage import FOR_EVER, causal_convolution, continued

LENGTH, HEADS, KEY_DIM, VALUE_DIM = 200, 2, 4, 3


def random_inputs(rng, rows, length=LENGTH):
    q, k = rng.normal(size=(2, rows, length, HEADS, KEY_DIM))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    # One head forgets slowly, so that a state from the wrong place shows. The other's decay would underflow a product.
    log_decay = -rng.uniform(size=(rows, length, HEADS)) * [0.02, 8]
    arrays = q, k, rng.normal(size=(rows, length, HEADS, VALUE_DIM)), log_decay, rng.uniform(size=log_decay.shape)
    return DeltaInputs(*map(np.float32, arrays))


def random_rows(rng, rows=12):
    """Examples with up to four answers, whose parts begin anywhere in a chunk and may span several."""
    examples, members = [], []
    for _ in range(rows):
        members.append([])
        room, longest = LENGTH, rng.choice([3, 20, 90])
        while (sizes := rng.integers(1, longest + 1, rng.integers(2, 6))).sum() <= room or not members[-1]:
            if sizes.sum() <= room:
                prompt, *answers = (np.ones(size, np.int32) for size in sizes)
                members[-1].append(len(examples))
                examples.append(Example(prompt, tuple(answers), np.ones(sizes[1:].sum(), bool)))
                room -= sizes.sum()
    packed = np.asarray(decoder_rows(fill_rows(examples, members, LENGTH)).until)
    with_holes = np.where(rng.uniform(size=(2, LENGTH)) < [[0.9], [0.02]], LENGTH, np.arange(LENGTH) + 1)
    return np.int32(np.concatenate([packed, with_holes]))


def ancestors(until, slot):
    return [earlier for earlier in range(slot + 1) if until[earlier] > slot]


def token_by_token(inputs, until):
    out = np.zeros(inputs.v.shape)
    for row, own in enumerate(until):
        states = {}
        for slot in range(len(own)):
            q, k, v, log_decay, beta = (np.float64(x[row, slot]) for x in inputs)
            before = ancestors(own, slot)[-2:-1]
            state = states[before[0]] if before else np.zeros((HEADS, KEY_DIM, VALUE_DIM))
            state = state * np.exp(log_decay)[:, None, None]
            update = beta[:, None] * (v - np.einsum("hk,hkv->hv", k, state))
            states[slot] = state + k[:, :, None] * update[:, None]
            out[row, slot] = np.einsum("hk,hkv->hv", q, states[slot])
    return out


def test_an_example_starts_from_no_state_and_an_answer_from_its_prompts():
    rng = np.random.default_rng(0)
    until = random_rows(rng)
    inputs, direction = random_inputs(rng, len(until)), random_inputs(rng, len(until))
    weights = rng.normal(size=inputs.v.shape)

    def weighted(inputs):
        out, _ = gated_delta_rule(inputs, until)
        return (out * weights).sum(), out

    grads, out = jax.jit(jax.grad(weighted, has_aux=True))(inputs)
    np.testing.assert_allclose(out, token_by_token(inputs, until), atol=2e-4)

    def moved(by):
        return (
            token_by_token(jax.tree.map(lambda x, d: x + by * np.float64(d), inputs, direction), until) * weights
        ).sum()

    slope = sum(np.vdot(grad, d) for grad, d in zip(grads, direction, strict=True))
    assert slope == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, rel=1e-3)


def test_the_convolution_reads_a_tokens_true_predecessors():
    rng = np.random.default_rng(1)
    until = random_rows(rng)
    x, weight = rng.normal(size=(len(until), LENGTH, 2)), rng.normal(size=(2, 4))
    out = np.asarray(jax.jit(causal_convolution)(x, weight, until)[0])
    for row, slot in np.ndindex(until.shape):
        read = x[row, ancestors(until[row], slot)[-4:]]
        np.testing.assert_allclose(out[row, slot], (read * weight.T[-len(read) :]).sum(0), atol=1e-5)


def test_a_sequence_that_is_read_in_padded_pieces_gives_what_it_gives_whole():
    rng = np.random.default_rng(2)
    inputs, weight = random_inputs(rng, 1, 80), rng.normal(size=(HEADS, 4))
    whole = np.full((1, 80), 80)
    expected = token_by_token(inputs, whole), causal_convolution(inputs.beta, weight, whole)[0]

    @jax.jit
    def read(piece, count, state, tail):
        slots = jnp.arange(piece.beta.shape[1])[None]
        until = continued(jnp.where(slots < count, count, slots + 1), slots < count)
        out, state = gated_delta_rule(piece, until, state)
        convolved, tail = causal_convolution(piece.beta, weight, until, tail)
        return (out, convolved), state, tail

    start, state, tail = 0, None, None
    for count, width in [(2, 70), (1, 1), (0, 1), (0, 70), (66, 70), (1, 1), (10, 70)]:
        piece = jax.tree.map(lambda x, start=start, width=width: np.roll(x, -start, 1)[:, :width], inputs)
        results, state, tail = read(piece, count, state, tail)
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual[:, :count], wanted[:, start : start + count], atol=1e-4)
        start += count


def test_the_gradients_memory_is_linear_in_the_length():
    def temporaries(length):
        inputs, until = random_inputs(np.random.default_rng(0), 1, length), np.full((1, length), FOR_EVER, np.int32)
        gradient = jax.jit(jax.grad(lambda inputs: gated_delta_rule(inputs, until)[0].sum()))
        return gradient.lower(inputs).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(16384) < 8.5 * temporaries(2048)
