"""What a microbatch costs beside its tokens. On a TPU this is a model, which no hardware has checked."""

from jax.sharding import Mesh

from jaxrl.devices.sharding import shard_count
from jaxrl.devices.slices import chip_of

_PASS_OVER_WEIGHTS = 64
"""Reading the weights and adding to their gradient, in tokens."""
_FLOPS_PER_WEIGHT = 16
"""A token's forward, repeated forward and backward passes, at half of the chip's peak."""


def microbatch_overhead(mesh: Mesh) -> float:
    """The tokens that a device could compute in the time that a microbatch spends on moving weights."""
    if (chip := chip_of(mesh.devices.flat[0].device_kind)) is None:
        return _PASS_OVER_WEIGHTS
    fsdp = shard_count(mesh, "embed")
    # A weight is gathered twice in bfloat16. A decoder's replicas exchange their gradients only once a step.
    moved = 2 * 2 * (fsdp - 1) / fsdp
    seconds = moved / (2 * chip.link_bytes_per_second)
    return _PASS_OVER_WEIGHTS + seconds * chip.peak_flops / _FLOPS_PER_WEIGHT
