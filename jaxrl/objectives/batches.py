"""What passes between an objective and the training step."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Int, Key, PyTree

from jaxrl.losses.weighted import Statistic, WeightedSum
from jaxrl.models.base import Params
from jaxrl.objectives.rollout import Rollout, RolloutSeconds
from jaxrl.objectives.router import RouterSums

R = TypeVar("R", covariant=True)
"""The rows of a format: a tree of arrays whose first axis is split over the devices."""

Carry: TypeAlias = PyTree[Array]
"""Arrays that pass from one microbatch to the next, such as XLNet's memory. None if there are none."""


class Microbatch(NamedTuple, Generic[R]):
    rows: R
    """A host holds only its own."""
    shared: Mapping[str, ArrayLike]
    """Arrays about the whole batch, which every device holds."""


class BatchStats(NamedTuple):
    """The size of a batch, for the metrics."""

    tokens: int = 0
    """As TRL counts them: a prompt once for each of its answers."""
    used_slots: int = 0
    slots: int = 0
    forward_flops: int = 0
    """Of one forward pass, without `frozen_flops`."""
    frozen_flops: int = 0
    """Of the work that is done once for all passes, as a frozen vision tower's is."""

    def plus(self, other: "BatchStats") -> "BatchStats":
        return BatchStats(*map(sum, zip(self, other, strict=True)))


class Batch(NamedTuple, Generic[R]):
    microbatches: Sequence[Microbatch[R]]
    weights: Mapping[str, float]
    """Each loss term's weight over the whole batch, so that no split of it changes the result."""
    stats: BatchStats
    rollout: Rollout | None = None
    """The rewards of what was sampled to make this batch, if anything was."""
    samples: Sequence[dict[str, Any]] = ()
    """Those completions as lines of `completions.jsonl`: some in training, and all in an evaluation."""
    seconds: RolloutSeconds | None = None
    """What sampling and judging them took."""
    passes: Mapping[str, Sequence[R]] = MappingProxyType({})
    """The microbatches' rows for each of the objective's forward passes."""


class Losses(NamedTuple):
    terms: dict[str, WeightedSum]
    """The loss is the sum of these means."""
    metrics: Mapping[str, Statistic]
    carry: Carry = None
    """What the next microbatch gets as `Context.carry`."""
    routing: RouterSums | None = None
    """The policy's, if it has experts. From it the step adds the loss that balances them, and their metrics."""


class Context(NamedTuple):
    """What a loss may need beside the policy's weights and the microbatch."""

    auxiliary: Mapping[str, Params]
    """All the weights of each auxiliary model that is held, by its name."""
    key: Key[Array, ""]
    """Follows from the seed and the batch's number, and so is the same for all of its microbatches."""
    dropout_key: Key[Array, ""] | None
    """None in evaluation."""
    carry: Carry


def training_keys(seed: int, step: Int[ArrayLike, ""]) -> Key[Array, "2"]:
    """`Context.key`, and the source of the dropout keys, after that many steps."""
    return jax.random.split(_batch_key(seed, step, training=True))


def evaluation_key(seed: int, batch: Int[ArrayLike, ""]) -> Key[Array, ""]:
    """`Context.key` for that batch of an evaluation."""
    return _batch_key(seed, batch, training=False)


def _batch_key(seed: int, number: Int[ArrayLike, ""], *, training: bool) -> Key[Array, ""]:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(np.uint32(seed)), training), number)
