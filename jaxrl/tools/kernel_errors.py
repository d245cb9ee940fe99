"""How far each kernel is from a plain version on one device: the largest relative error of its result and gradients."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl.collate.rows import decoder_rows
from jaxrl.data.batching.packing import fill_rows
from jaxrl.objectives.formats.base import blank_example
from jaxrl.ops.attention.attention import Kernel, blockwise_attention
from jaxrl.ops.delta_rule import DeltaInputs, gated_delta_rule
from jaxrl.ops.experts.grouped import grouped_product

_exact_einsum = partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)


def attention(kernel: Kernel) -> float:
    """On packed pairs in bfloat16, against the same tiles in XLA."""
    examples = [blank_example(300, 260, 90), blank_example(5, 1, 200), blank_example(1, 1000)]
    rows = decoder_rows(fill_rows(examples, [[0, 1], [2]], 1024))
    attend = partial(blockwise_attention, until=rows.until, positions=rows.positions)
    inputs = _random(*((2, 1024, heads, 128) for heads in (4, 2, 2)))
    return _error(partial(attend, kernel=kernel), partial(attend, kernel="xla"), *inputs)


def attention_with_sinks(kernel: Kernel) -> float:
    """With gpt-oss's head size and window, in bfloat16, against a softmax with one more column."""
    length, window = 256, 128
    slots = jnp.arange(length)

    def ours(q: Array, k: Array, v: Array, sinks: Array) -> Array:
        until = jnp.full((1, length), length)
        return blockwise_attention(q, k, v, until, slots[None], window=window, sinks=sinks, kernel=kernel)

    def plain(q: Array, k: Array, v: Array, sinks: Array) -> Array:
        sees = (slots <= slots[:, None]) & (slots[:, None] - slots < window)
        scores = jnp.where(sees, _exact_einsum("rqhd,rkhd->rhqk", q, k), -jnp.inf)
        column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
        return _exact_einsum("rhqk,rkhd->rqhd", jax.nn.softmax(jnp.append(scores, column, axis=-1))[..., :-1], v)

    return _error(ours, plain, *_random(*[(1, length, 8, 64)] * 3), jnp.linspace(0, 5, 8))


def grouped(kernel: Kernel) -> float:
    """In bfloat16, with an empty group, rows in no group, and a width that ends within a tile."""
    sizes = np.array([200, 0, 3, 150], np.int32)
    is_member = np.repeat(np.eye(5, 4), [*sizes, 31], axis=0)

    def plain(x: Array, weights: Array) -> Array:
        return _exact_einsum("rg,rgo->ro", is_member, _exact_einsum("ri,goi->rgo", x, weights))

    return _error(
        lambda x, weights: grouped_product(x, weights, sizes, True, kernel),
        plain,
        *_random((384, 1088), (4, 256, 1088)),
    )


def delta_rule() -> float:
    """On a prompt with two answers, against the rule token by token."""
    fork, second, length = 70, 110, 200
    until = np.full((1, length), length)
    until[:, fork:second] = second

    def step(state: Float[Array, "heads key value"], token: DeltaInputs) -> tuple[Array, Array]:
        state *= jnp.exp(token.log_decay)[:, None, None]
        update = token.beta[:, None] * (token.v - _exact_einsum("hk,hkv->hv", token.k, state))
        state += token.k[..., None] * update[:, None]
        return state, _exact_einsum("hk,hkv->hv", token.q, state)

    def plain(inputs: DeltaInputs) -> Array:
        def read(state: Array, start: int, stop: int) -> tuple[Array, Array]:
            return jax.lax.scan(step, state, jax.tree.map(lambda x: x[0, start:stop], inputs))

        state, prompt = read(jnp.zeros((2, 128, 128)), 0, fork)
        return jnp.concatenate([prompt, read(state, fork, second)[1], read(state, second, length)[1]])[None]

    q, k, v = map(jnp.float32, _random(*[(1, length, 2, 128)] * 3, scale=128**-0.5))
    forgetting, beta = np.random.default_rng(0).random((2, 1, length, 2), np.float32)
    inputs = DeltaInputs(q, k, v, jnp.asarray(-0.05 * forgetting), jnp.asarray(beta))
    return _error(lambda inputs: gated_delta_rule(inputs, jnp.asarray(until))[0], plain, inputs)


def _random(*shapes: tuple[int, ...], scale: float = 0.4) -> list[Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(0, scale, shape).astype(jnp.bfloat16)) for shape in shapes]


def _error(ours: Callable[..., Array], plain: Callable[..., Array], *inputs: Array | DeltaInputs) -> float:
    def results(function: Callable[..., Array]) -> list[np.ndarray]:
        @jax.jit
        def run(*inputs: Array | DeltaInputs) -> list[Array]:
            out, pull_back = jax.vjp(function, *inputs)
            cotangent = np.random.default_rng(1).normal(size=out.shape).astype(jnp.bfloat16)
            return jax.tree.leaves((out, pull_back(cotangent.astype(out.dtype))))

        return [np.asarray(x, np.float32) for x in run(*inputs)]

    pairs = zip(results(ours), results(plain), strict=True)
    # Unlike `max`, NumPy's keeps a NaN.
    return float(np.max([np.linalg.norm(found - expected) / np.linalg.norm(expected) for found, expected in pairs]))
