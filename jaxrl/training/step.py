"""The compiled programs of a run. A step is `accumulate` for each of its microbatches, then `update`.

Two programs, not one, let a batch take as few microbatches as its packing needs, each of one static shape.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Int, Key

from jaxrl.devices import stopping
from jaxrl.devices.placement import on_devices, shardings_of
from jaxrl.devices.platform import platform_of
from jaxrl.devices.sharding import RULES
from jaxrl.models.base import Params, merge
from jaxrl.objectives.base import Batch, Context, Losses, Microbatch, Objective


class State(NamedTuple):
    params: Params
    """The weights that are trained."""
    optimizer: optax.OptState


class FrozenParams(NamedTuple):
    """The weights that no step changes."""

    frozen: Params
    reference: Params | None
    """The starting values of the trained weights. With the frozen ones, they make the reference model."""


class Accumulator(NamedTuple):
    loss: Float[Array, ""]
    grads: Params
    carry: Any
    """The objective's, which outlasts the step."""


class Update(NamedTuple):
    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]
    learning_rate: Float[Array, ""]


class Programs:
    """Each method that is jitted here compiles once, when it is first called."""

    def __init__(
        self, objective: Objective[Any], optimizer: optax.GradientTransformation, schedule: optax.Schedule, mesh: Mesh
    ) -> None:
        self.objective, self.optimizer, self.schedule, self.mesh = objective, optimizer, schedule, mesh
        self.everywhere = NamedSharding(mesh, PartitionSpec())
        self.by_rows = NamedSharding(mesh, PartitionSpec(RULES["batch"]))
        self._queued: Losses | None = None

        model = objective.model
        params, _ = model.split(model.abstract_params(mesh))
        self.abstract_state = State(params, self._abstract_optimizer(params))
        scalar: Any = jax.ShapeDtypeStruct((), jnp.float32, sharding=self.everywhere)
        self.abstract_accumulator = Accumulator(scalar, params, objective.abstract_carry(mesh))
        self.abstract_reference, frozen = model.split(model.abstract_params(mesh, model.dtype))
        self.abstract_fixed = FrozenParams(frozen, self.abstract_reference if objective.reference == "held" else None)
        state, accumulator = shardings_of(self.abstract_state), shardings_of(self.abstract_accumulator)

        # XLA may skip a rounding to bfloat16 in the policy and not in its reference, and the two then differ by noise.
        exact = {"xla_allow_excess_precision": False} if objective.reference and model.dtype != jnp.float32 else None
        jit = partial(model.jit, mesh=mesh, compiler_options=exact)
        self.start_optimizer = jit(optimizer.init, out_shardings=state.optimizer)
        self.start_accumulator = jit(self._start_accumulator, out_shardings=accumulator)
        # The optimiser's state is passed in unused, so that the compiler knows how much memory is really free.
        self.accumulate = jit(
            self._accumulate, out_shardings=(accumulator, self.everywhere), donate_argnums=0, keep_unused=True
        )
        # Without this analysis, XLA's CPU backend copies the whole state twice instead of changing it in place.
        in_place = {"xla_cpu_copy_insertion_use_region_analysis": True} if platform_of(mesh) == "cpu" else None
        self.update = jit(
            self._update,
            out_shardings=(state, accumulator, self.everywhere),
            donate_argnums=(0, 1),
            compiler_options=in_place,
        )
        self.start_carry = jit(lambda: self._start_accumulator().carry, out_shardings=accumulator.carry)
        self.evaluate = jit(self._evaluate, out_shardings=(accumulator.carry, self.everywhere))
        self.answer_logps = jit(objective.answer_logps, out_shardings=self.everywhere)

    def add_batch(
        self, accumulator: Accumulator, state: State, fixed: FrozenParams, batch: Batch, step: int = 0
    ) -> tuple[Accumulator, list[Losses]]:
        """Queues the microbatches, each while the one before it runs, and does not wait for the last."""
        weights = {name: np.float32(weight) for name, weight in batch.weights.items()}
        parts = []
        for index, microbatch in enumerate(batch.microbatches):
            arguments = accumulator, state, fixed, self.place(microbatch), weights, np.array([step, index], np.uint32)
            # A step can be given up half-way, unless it has already changed the carry.
            if index == 0 or accumulator.carry is None:
                accumulator, losses = stopping.launch(self.accumulate, *arguments)
            else:
                accumulator, losses = self.accumulate(*arguments)
            # Not further ahead, since a stop must wait for all that is queued.
            jax.block_until_ready(self._queued)
            self._queued = losses
            parts.append(losses)
        return accumulator, parts

    def place(self, microbatch: Microbatch) -> Microbatch:
        """Puts this host's part of a microbatch on its devices."""
        return Microbatch(on_devices(microbatch.rows, self.by_rows), on_devices(microbatch.shared, self.everywhere))

    def local_rows(self, rows: int) -> tuple[int, ...]:
        """Which of a microbatch's rows this host's devices hold."""
        shards = self.by_rows.addressable_devices_indices_map((rows,)).values()
        return tuple(sorted({row for index in shards if index for row in range(rows)[index[0]]}))

    def keys(self, step: Int[ArrayLike, ""]) -> Key[Array, "2"]:
        """`Context.key`, and the source of the dropout keys, after that many steps."""
        return jax.random.split(self._key(step, training=True))

    def _start_accumulator(self) -> Accumulator:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self.abstract_accumulator)

    def _accumulate(
        self,
        accumulator: Accumulator,
        state: State,
        fixed: FrozenParams,
        microbatch: Microbatch,
        weights: Mapping[str, Float[Array, ""]],
        number: Int[Array, "2"],
    ) -> tuple[Accumulator, Losses]:
        """`number` is that of the step and of its microbatch."""
        key, dropout_key = self.keys(number[0])
        context = Context(None, key, jax.random.fold_in(dropout_key, number[1]), accumulator.carry)
        loss_of = self._loss_function(fixed, microbatch, context)

        def share_of_loss(params: Params) -> tuple[Float[Array, ""], Losses]:
            losses = loss_of(params)
            shares = [term._replace(weight=weights[name]).mean() for name, term in losses.terms.items()]
            return jnp.stack(shares).sum(), losses

        loss, pull_back, losses = jax.vjp(share_of_loss, state.params, has_aux=True)
        # Each layer's gradient is added in place, so no second copy of the whole gradient is ever held.
        sums = jax.tree.map(jax.new_ref, accumulator.grads)
        pull_back.with_refs(sums)(jnp.ones_like(loss))  # type: ignore[attr-defined]
        grads = jax.tree.map(jax.freeze, sums)
        return Accumulator(accumulator.loss + loss, grads, losses.carry), losses._replace(carry=None)

    def _evaluate(
        self, carry: Any, params: Params, fixed: FrozenParams, microbatch: Microbatch, number: Int[Array, ""]
    ) -> tuple[Any, Losses]:
        context = Context(None, self._key(number, training=False), None, carry)
        losses = self._loss_function(fixed, microbatch, context)(params)
        return losses.carry, losses._replace(carry=None)

    def _loss_function(
        self, fixed: FrozenParams, microbatch: Microbatch, context: Context
    ) -> Callable[[Params], Losses]:
        microbatch = microbatch._replace(rows=self.objective.model.precompute(fixed.frozen, microbatch.rows))
        context = context._replace(reference=fixed.reference and merge(fixed.reference, fixed.frozen))
        return lambda params: self.objective.loss(merge(params, fixed.frozen), microbatch, context)

    def _key(self, number: Int[ArrayLike, ""], training: bool) -> Key[Array, ""]:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(np.uint32(self.objective.seed)), training), number)

    def _update(
        self, state: State, accumulator: Accumulator, step: Int[Array, ""]
    ) -> tuple[State, Accumulator, Update]:
        loss, grads, carry = accumulator
        grad_norm, rate = optax.tree.norm(grads), jnp.asarray(self.schedule(step), jnp.float32)

        direction, optimizer = self.optimizer.update(grads, state.optimizer, state.params)
        updated = State(optax.tree.add_scale(state.params, -rate, direction), optimizer)
        # Not `lax.cond`, whose branches would need copies of the state.
        state = optax.tree.where(jnp.isfinite(loss) & jnp.isfinite(grad_norm), updated, state)
        return state, self._start_accumulator()._replace(carry=carry), Update(loss, grad_norm, rate)

    def _abstract_optimizer(self, params: Params) -> optax.OptState:
        """A moment is split as its weight is. Counters and Adafactor's small factors are not split."""
        weights = dict(jax.tree.leaves_with_path(params))

        def describe(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            weight = weights.get(tuple(key for key in path if isinstance(key, jax.tree_util.DictKey)))
            sharding = weight.sharding if weight is not None and weight.shape == leaf.shape else self.everywhere
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(describe, jax.eval_shape(self.optimizer.init, params))
