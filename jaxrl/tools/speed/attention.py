"""Our attention kernel against JAX's splash attention, forward and backward, on one chip."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl.models.layers import Heads
from jaxrl.ops.attention.attention import blockwise_attention
from jaxrl.tools.speed.timing import median_seconds

Numbers = Int[Array, "1 length"]
Attend = Callable[[Heads, Heads, Heads, Numbers, Numbers], Heads]

_HEAD_DIM = 128
# Large blocks and a fused backward pass are what make splash fast.
_SPLASH_BLOCK = 1024


class Comparison(NamedTuple):
    ours_seconds: float
    splash_seconds: float
    difference: float
    """The largest relative distance between the two, over the output and the three gradients."""


@dataclass(frozen=True)
class Kernels:
    """The two kernels for one row. By default it has the heads of Llama 3.1 8B."""

    length: int = 8192
    heads: int = 32
    kv_heads: int = 8
    interpret: bool = False
    calls: int = 10
    """How many passes are queued before the host waits, so that its wait is a small part of the time."""

    def compare(self, documents: int) -> Comparison:
        """On a row of that many causal documents. Each host uses its own first chip."""
        inputs = jax.device_put(self.inputs(documents), jax.local_devices()[0])
        ours, splash = (self._time(partial(program, *inputs)) for program in self.programs)
        results = [jax.device_get(program(*inputs)) for program in self.programs]
        distances = [_relative_distance(*pair) for pair in zip(*results, strict=True)]
        return Comparison(ours, splash, float(np.max(distances)))

    @cached_property
    def programs(self) -> tuple[jax.stages.Wrapped, jax.stages.Wrapped]:
        """Ours and splash. The documents are arguments, as in training, so each compiles once."""
        return _both_passes(self._ours), _both_passes(self._splash)

    def inputs(self, documents: int) -> tuple[np.ndarray, ...]:
        """The output's cotangent, queries, keys and values, then each token's `until` and position."""
        rng, size = np.random.default_rng(0), self.length // documents
        counts = self.heads, self.heads, self.kv_heads, self.kv_heads
        arrays = [rng.standard_normal((1, self.length, count, _HEAD_DIM), np.float32) for count in counts]
        arrays[1] *= _HEAD_DIM**-0.5
        document, positions = np.divmod(np.arange(self.length, dtype=np.int32)[None], size)
        return *(array.astype(jnp.bfloat16) for array in arrays), (document + 1) * size, positions

    def _time(self, call: Callable[[], tuple[Heads, ...]]) -> float:
        return median_seconds(lambda: [call() for _ in range(self.calls)]) / self.calls

    def _ours(self, q: Heads, k: Heads, v: Heads, until: Numbers, positions: Numbers) -> Heads:
        return blockwise_attention(q, k, v, until, positions, kernel="interpreted" if self.interpret else "pallas")

    def _splash(self, q: Heads, k: Heads, v: Heads, until: Numbers, _positions: Numbers) -> Heads:
        # Imported late: it is experimental, and no other figure should depend on it.
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        block = min(_SPLASH_BLOCK, self.length)
        blocks = splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_kv_compute=min(block, 512),
            block_q_dkv=block,
            block_kv_dkv=block,
            block_kv_dkv_compute=min(block, 512),
            use_fused_bwd_kernel=True,
        )
        mask = splash.MultiHeadMask([splash.CausalMask((self.length, self.length))] * self.heads)
        kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks, interpret=self.interpret)
        heads_first = [x[0].swapaxes(0, 1) for x in (q, k, v)]
        return kernel(*heads_first, splash.SegmentIds(until[0], until[0])).swapaxes(0, 1)[None]


def _both_passes(attend: Attend) -> jax.stages.Wrapped:
    def run(cotangent: Heads, q: Heads, k: Heads, v: Heads, until: Numbers, positions: Numbers) -> tuple[Heads, ...]:
        out, pull_back = jax.vjp(lambda *heads: attend(*heads, until, positions), q, k, v)  # type: ignore[call-arg]
        return out, *pull_back(cotangent)

    return jax.jit(run)


def _relative_distance(ours: Float[np.ndarray, "*shape"], theirs: Float[np.ndarray, "*shape"]) -> float:
    ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
