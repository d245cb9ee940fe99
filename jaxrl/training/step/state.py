"""The arrays that a step reads and gives."""

from typing import NamedTuple

import optax
from jaxtyping import Array, Float

from jaxrl.models.base import Params
from jaxrl.objectives.batches import Carry


class State(NamedTuple):
    params: Params
    """The weights that are trained."""
    optimizer: optax.OptState


class FrozenParams(NamedTuple):
    """The weights that no step changes."""

    policy: Params
    """Those of the model that is trained."""
    auxiliary: dict[str, Params]
    """Those of each auxiliary model that is held, less any that it shares with the policy."""


class Accumulator(NamedTuple):
    loss: Float[Array, ""]
    grads: Params
    """With a first axis for the replicas, if `Programs.sums_by_replica`."""
    carry: Carry
    """The objective's, which outlasts the step."""
    load: Float[Array, "layers experts"] | None = None
    """The tokens that each expert gets in the whole batch, if the loss balances them."""


class StepResult(NamedTuple):
    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]
    learning_rate: Float[Array, ""]
