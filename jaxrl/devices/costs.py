"""What a microbatch costs beside its tokens. On a TPU this is a model, which no hardware has checked."""

from jax.sharding import Mesh

from jaxrl.devices.sharding import EXPERT, shard_count
from jaxrl.devices.slices import chip_of

_PASS_OVER_WEIGHTS = 64
"""Reading the weights and adding to their gradient, in tokens."""
_FLOPS_PER_WEIGHT = 16
"""A token's forward, repeated forward and backward passes, at half of the chip's peak."""


def microbatch_overhead(mesh: Mesh, in_experts: float = 0.0, active: float = 1.0) -> float:
    """The tokens that a device could compute in the time that a microbatch spends on moving weights.

    `in_experts` is the share of the weights that lie in experts, and `active` the share of those that a token uses.
    """
    dense, own_experts = 1 - in_experts, in_experts / mesh.shape.get(EXPERT, 1)
    tokens = _PASS_OVER_WEIGHTS * (dense + own_experts)
    if chip := chip_of(mesh.devices.flat[0].device_kind):
        fetched = dense * (1 - 1 / shard_count(mesh, "embed"))
        fetched += own_experts * (1 - 1 / shard_count(mesh, "expert_embed"))
        # A weight is gathered twice in bfloat16. A decoder's replicas exchange their gradients only once a step.
        seconds = 2 * 2 * fetched / (2 * chip.link_bytes_per_second)
        tokens += seconds * chip.peak_flops / _FLOPS_PER_WEIGHT
    return tokens / (dense + in_experts * active)
