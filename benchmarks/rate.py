"""This machine's float32 rate on large matrix products, on all cores."""

import statistics
from collections.abc import Callable
from functools import partial

from benchmarks.harness import Side, Timing, time_calls

SIZES, SAMPLES = (1024, 2048, 4096), 4
FLOPS_IN_A_SAMPLE = 2 * max(SIZES) ** 3


def product_in_jax(size: int) -> Callable[[int], object]:
    import jax

    a, b = jax.random.normal(jax.random.key(0), (2, size, size), "float32")
    # The result takes the place of the last one, so that no page is new.
    product, result = jax.jit(lambda a, b, _: a @ b, donate_argnums=2, keep_unused=True), a + b

    def run(_: int) -> None:
        nonlocal result
        result = product(a, b, result).block_until_ready()

    return run


def product_in_torch(size: int) -> Callable[[int], object]:
    import torch

    a, b, result = torch.randn(3, size, size)
    return lambda _: torch.mm(a, b, out=result)


def time_best_size(product: Callable[[int], Callable[[int], object]]) -> Timing:
    timings = [time_calls(product(size), SAMPLES, FLOPS_IN_A_SAMPLE // (2 * size**3)) for size in SIZES]
    return Timing(min((timing.seconds for timing in timings), key=statistics.median), [FLOPS_IN_A_SAMPLE] * SAMPLES)


SIDES = [Side("jax", partial(time_best_size, product_in_jax)), Side("torch", partial(time_best_size, product_in_torch))]
