"""How many of a model's weights a token uses."""

from flax.traverse_util import flatten_dict

from jaxrl.models.base import Model, Spec
from jaxrl.models.decoder.spec import DecoderSpec, ExpertsSpec


def experts_of(model: Model[Spec]) -> ExpertsSpec | None:
    return model.spec.experts if isinstance(model.spec, DecoderSpec) else None


def expert_shares(model: Model[Spec]) -> tuple[float, float]:
    """The share of the weights that lie in experts, and the share of those that a token uses."""
    if not (experts := experts_of(model)):
        return 0.0, 1.0
    count = sum(x.size for path, x in flatten_dict(model.shapes).items() if "experts" in path)
    return count / model.parameter_count, experts.active / experts.count


def active_parameter_count(model: Model[Spec]) -> int:
    """The weights without the experts that a token does not use, or the layers' embeddings, which are looked up."""
    spec, (in_experts, used) = model.spec, expert_shares(model)
    looked_up = spec.vocabulary * spec.layers * spec.layer_embedding_width if isinstance(spec, DecoderSpec) else 0
    return round(model.parameter_count * (1 - in_experts * (1 - used))) - looked_up
