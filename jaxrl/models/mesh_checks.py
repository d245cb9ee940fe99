"""How a model's weights suit a mesh, and what a user is told of those that it cannot split."""

import math

from flax.traverse_util import flatten_dict
from jax.sharding import AbstractMesh, Mesh

from jaxrl.devices.sharding import EXPERT, shard_count
from jaxrl.errors import UserError
from jaxrl.models.base import Model, Spec, dotted
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.lora import is_factor
from jaxrl.models.sizes import experts_of

# Norms, biases and tables of positions are never split all ways, and are too small to matter.
_LARGE_WEIGHT = 2**22
# Routers and experts' biases are large when stacked, yet add little to a device's share.
_TOLERATED_SHARE = 1.1


def require_expert_axis_fits(model: Model[Spec], mesh: Mesh | AbstractMesh) -> None:
    """Refuses a `mesh.expert` that cannot split the model's experts evenly."""
    if (size := mesh.shape.get(EXPERT, 1)) == 1:
        return
    if not (experts := experts_of(model)):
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
    share = ways * sum(held.values()) / sum(x.size for x in large.values()) if undivided else 1
    if share < _TOLERATED_SHARE:
        return []
    worst = max(undivided, key=held.__getitem__)
    return [
        f"The mesh cannot split {worst} {list(large[worst].shape)} over {ways} devices, so each holds {share:.1f} "
        "times its share of the weights and of their optimiser state. "
        + _remedy(model, mesh, [large[name].shape[-1] for name in undivided])
    ]


def _remedy(model: Model[Spec], mesh: Mesh, widths: list[int]) -> str:
    """`widths` are the last axes of the weights that stay whole."""
    if isinstance(spec := model.spec, DecoderSpec) and spec.experts:
        if spec.experts.count % shard_count(mesh, "experts"):
            return (
                "mesh.expert and mesh.tensor give each device whole experts, "
                f"so make their product divide {spec.experts.count}."
            )
        widths = [spec.width]
    expert = " mesh.expert=1" if EXPERT in mesh.shape else ""
    return (
        "Choose sizes that divide the model's widths, such as "
        f"mesh.data=-1 mesh.fsdp={math.gcd(mesh.size, *widths)}{expert} mesh.tensor=1."
    )
