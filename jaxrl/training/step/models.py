"""The policy and the auxiliary models, each put together from the weights that a step holds."""

from collections.abc import Callable

from jax.sharding import Mesh

from jaxrl.models.base import Params, merge
from jaxrl.objectives.base import AnyObjective
from jaxrl.objectives.batches import Context, Losses, Microbatch
from jaxrl.training.step.state import FrozenParams


class Models:
    """An auxiliary model that starts from the policy's files shares its frozen weights, which are held once."""

    def __init__(self, objective: AnyObjective, mesh: Mesh) -> None:
        self.objective, self.mesh = objective, mesh
        self.auxiliary = objective.auxiliary_models()

    def abstract_frozen(self) -> FrozenParams:
        held = {name: self.abstract_own(name) for name, each in self.auxiliary.items() if not each.precompute}
        model = self.objective.setup.model
        return FrozenParams(model.split(model.abstract_params(self.mesh, model.dtype))[1], held)

    def abstract_own(self, name: str) -> Params:
        """The shapes of the weights that this auxiliary model does not share."""
        model = self.auxiliary[name].model
        params = model.abstract_params(self.mesh, model.dtype)
        return model.split(params)[0] if self._shares_frozen_weights(name) else params

    def whole(self, name: str, own: Params, policy_frozen: Params) -> Params:
        """All the weights of that auxiliary model."""
        return merge(own, policy_frozen) if self._shares_frozen_weights(name) else own

    def loss_function(
        self, frozen: FrozenParams, microbatch: Microbatch[object], context: Context
    ) -> Callable[[Params], Losses]:
        """The objective's loss as a function of the trained weights alone."""
        # A model with frozen weights of its own cannot use what the policy's have computed.
        if all(map(self._shares_frozen_weights, frozen.auxiliary)):
            rows = self.objective.setup.model.precompute(frozen.policy, microbatch.rows)
            microbatch = microbatch._replace(rows=rows)
        auxiliary = {name: self.whole(name, own, frozen.policy) for name, own in frozen.auxiliary.items()}
        context = context._replace(auxiliary=auxiliary)
        return lambda params: self.objective.loss(merge(params, frozen.policy), microbatch, context)

    def _shares_frozen_weights(self, name: str) -> bool:
        return self.auxiliary[name].pretrained is self.objective.setup.pretrained
