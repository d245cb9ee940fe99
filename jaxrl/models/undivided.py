"""What a user is told of weights that a mesh cannot split."""

import math

from flax.traverse_util import flatten_dict
from jax.sharding import AbstractMesh, Mesh

from jaxrl.devices.sharding import EXPERT, shard_count
from jaxrl.errors import UserError
from jaxrl.models.base import Model, Spec, dotted
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.lora import is_factor

# Norms, biases and tables of positions are never split all ways, and are too small to matter.
_LARGE_WEIGHT = 2**22


def require_expert_axis_fits(model: Model[Spec], mesh: Mesh | AbstractMesh) -> None:
    """Refuses a `mesh.expert` that cannot split the model's experts evenly."""
    if (size := mesh.shape.get(EXPERT, 1)) == 1:
        return
    if not isinstance(model.spec, DecoderSpec) or not (experts := model.spec.experts):
        raise UserError("mesh.expert has no effect, since the model has no experts. Use mesh.fsdp.")
    if experts.count % size:
        raise UserError(f"mesh.expert is {size}, but a layer has {experts.count} experts. Choose a divisor of that.")


def sharding_warnings(model: Model[Spec], mesh: Mesh) -> list[str]:
    """Says so if large weights stay whole on devices that were meant to split them."""
    ways = shard_count(mesh, "table")
    weights = {dotted(path): weight for path, weight in flatten_dict(model.abstract_params(mesh)).items()}
    large = {name: x for name, x in weights.items() if x.size >= _LARGE_WEIGHT and not is_factor(name)}
    held = {name: math.prod(x.sharding.shard_shape(x.shape)) for name, x in large.items()}
    undivided = [name for name, x in large.items() if held[name] * ways > x.size]
    if not undivided:
        return []
    worst = max(undivided, key=held.__getitem__)
    even_share = sum(x.size for x in large.values()) / ways
    fsdp = math.gcd(mesh.size, *(large[name].shape[-1] for name in undivided))
    return [
        f"The mesh cannot split {worst} {list(large[worst].shape)} over {ways} devices, so each holds "
        f"{sum(held.values()) / even_share:.1f} times its share of the weights and of their optimiser state. "
        f"Choose sizes that divide the model's widths, such as mesh.data=-1 mesh.fsdp={fsdp} mesh.tensor=1."
    ]
