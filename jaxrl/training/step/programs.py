"""A step is `accumulate` for each of its microbatches, then `update`.

Two programs, not one, let a batch take as few microbatches as its packing needs, each of one of a few static shapes.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.devices import replicas, stopping
from jaxrl.devices.placement import abstract_like, on_devices, replicated, row_sharding, shardings_of
from jaxrl.devices.platform import platform_of
from jaxrl.devices.tuning import step_options
from jaxrl.losses.weighted import Largest, Smallest, Statistic
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.base import REFERENCE, AnyObjective
from jaxrl.objectives.batches import Batch, Carry, Context, Losses, Microbatch, evaluation_key, training_keys
from jaxrl.training.step.models import Models
from jaxrl.training.step.passes import COUNT_LOAD, Passes
from jaxrl.training.step.state import Accumulator, FrozenParams, State, StepResult


class Programs:
    """Each method that is jitted here compiles once, when it is first called."""

    def __init__(
        self, objective: AnyObjective, optimizer: optax.GradientTransformation, schedule: optax.Schedule, mesh: Mesh
    ) -> None:
        self.objective, self.optimizer, self.schedule, self.mesh = objective, optimizer, schedule, mesh
        self.everywhere, self.by_rows = replicated(mesh), row_sharding(mesh)
        self.models = Models(objective, mesh)
        self.auxiliary = self.models.auxiliary
        self._queued: Losses | None = None

        model = objective.setup.model
        params, _ = model.split(model.abstract_params(mesh))
        self.abstract_state = State(params, self._abstract_optimizer(params))
        scalar: Any = jax.ShapeDtypeStruct((), jnp.float32, sharding=self.everywhere)
        # A replica then takes its rows as a microbatch of their own. That would change other models' dropout masks.
        is_separable = isinstance(model, LanguageModel) and not objective.config.needs_whole_batch
        self.sums_by_replica = is_separable and mesh.shape["data"] > 1
        grads = replicas.one_for_each_replica(params) if self.sums_by_replica else params
        balancing, load = objective.balancing, None
        if balancing and balancing.coefficient:
            load = scalar.update(shape=(balancing.layers, balancing.experts))
        self.counts_load = load is not None
        self.abstract_accumulator = Accumulator(scalar, grads, objective.format.abstract_carry(mesh), load)
        self.abstract_frozen = self.models.abstract_frozen()
        state, accumulator = shardings_of(self.abstract_state), shardings_of(self.abstract_accumulator)

        # XLA may skip a rounding to bfloat16 in the policy and not in its reference, and the two then differ by noise.
        rounds_alike = REFERENCE in self.auxiliary and model.dtype != jnp.float32
        exact = {"xla_allow_excess_precision": False} if rounds_alike else {}
        jit = partial(model.jit, mesh=mesh, compiler_options=step_options(mesh) | exact)
        self.start_optimizer = jit(optimizer.init, out_shardings=state.optimizer)
        self.start_accumulator = jit(self._start_accumulator, out_shardings=accumulator)
        # The optimiser's state is passed in unused, so that the compiler knows how much memory is really free.
        self.accumulate = jit(
            self._accumulate, out_shardings=(accumulator, self.everywhere), donate_argnums=0, keep_unused=True
        )
        self.passes = Passes(self.models, jit, self.place, self.counts_load)
        # Without this analysis, XLA's CPU backend copies the whole state twice instead of changing it in place.
        in_place = {"xla_cpu_copy_insertion_use_region_analysis": True} if platform_of(mesh) == "cpu" else None
        self.update = jit(
            self._update,
            out_shardings=(state, accumulator, self.everywhere),
            donate_argnums=(0, 1),
            compiler_options=in_place,
        )
        # Not part of `update`, so that the totals can take the place of the replicas' sums.
        self.exchange = jit(self._exchange, out_shardings=accumulator, donate_argnums=0, compiler_options=in_place)
        self.start_carry = jit(lambda: self._start_accumulator().carry, out_shardings=accumulator.carry)
        self.evaluate = jit(self._evaluate, out_shardings=(accumulator.carry, self.everywhere))
        self.precompute = {
            name: jit(each.precompute, out_shardings=self.everywhere)
            for name, each in self.auxiliary.items()
            if each.precompute
        }

    def compile_ahead(
        self, accumulator: Accumulator, state: State, frozen: FrozenParams, batch: Batch[object], shape: MicrobatchShape
    ) -> None:
        """Compiles a microbatch's programs for every shape of the run, with the arrays of this batch's first."""
        rows, shared = batch.microbatches[0]
        shared = {**shared, **self.passes.empty_sums()}
        blanks = [self.place(Microbatch(each, shared)) for each in self.objective.format.blanks_like(rows, shape)]
        calls = [(accumulator, state, frozen, *self._inputs(batch, blank, 0, 0)) for blank in blanks]
        stopping.compile_each(self.accumulate, calls)
        for name, program in self.passes.programs.items():
            calls = [self.passes.arguments(name, accumulator, state, frozen, blank) for blank in blanks]
            stopping.compile_each(program, calls)
        if self.sums_by_replica:
            stopping.compile_once(self.exchange, accumulator)

    def add_batch(
        self, accumulator: Accumulator, state: State, frozen: FrozenParams, batch: Batch[object], step: int = 0
    ) -> tuple[Accumulator, list[Losses]]:
        """Queues the microbatches, each while the one before it runs, and does not wait for the last."""
        batch = self.passes.with_sums(batch, state.params, frozen)
        if accumulator.load is not None:
            # The first microbatch adds its own load, before its backward pass.
            load = self.passes.add_up(COUNT_LOAD, accumulator.load, state.params, frozen, batch.microbatches[1:], step)
            accumulator = accumulator._replace(load=load)
        parts = []
        for index, microbatch in enumerate(batch.microbatches):
            arguments = accumulator, state, frozen, *self._inputs(batch, microbatch, step, index)
            # A step can be given up half-way, unless it has already changed the carry.
            if index == 0 or accumulator.carry is None:
                accumulator, losses = stopping.launch(self.accumulate, *arguments)
            else:
                accumulator, losses = self.accumulate(*arguments)
            # Not further ahead, since a stop must wait for all that is queued.
            jax.block_until_ready(self._queued)
            self._queued = losses
            parts.append(losses)
        return self.exchange(accumulator) if self.sums_by_replica else accumulator, parts

    def abstract_microbatch(self, rows: object, shared: Mapping[str, Any]) -> Microbatch[object]:
        """The shapes of all hosts' microbatch as a step gets it, with precomputed scores and the passes' sums."""
        unscored = Microbatch(abstract_like(rows, self.by_rows), abstract_like(shared, self.everywhere))
        scores = {
            name: program.eval_shape(self.abstract_scorer(name), unscored) for name, program in self.precompute.items()
        }
        return unscored._replace(
            shared=abstract_like({**shared, **scores, **self.passes.empty_sums()}, self.everywhere)
        )

    def abstract_scorer(self, name: str) -> Params:
        """The shapes of all the weights of that auxiliary model."""
        return self.models.whole(name, self.models.abstract_own(name), self.abstract_frozen.policy)

    def place(self, microbatch: Microbatch[object]) -> Microbatch[object]:
        """Puts this host's part of a microbatch on its devices."""
        return Microbatch(on_devices(microbatch.rows, self.by_rows), on_devices(microbatch.shared, self.everywhere))

    def _inputs(self, batch: Batch[object], microbatch: Microbatch[object], step: int, index: int) -> tuple[Any, ...]:
        weights = {name: np.float32(weight) for name, weight in batch.weights.items()}
        return self.place(microbatch), weights, np.array([step, index], np.uint32)

    def _start_accumulator(self) -> Accumulator:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self.abstract_accumulator)

    def _accumulate(
        self,
        accumulator: Accumulator,
        state: State,
        frozen: FrozenParams,
        microbatch: Microbatch[object],
        weights: Mapping[str, Float[Array, ""]],
        number: Int[Array, "2"],
    ) -> tuple[Accumulator, Losses]:
        """`number` is that of the step and of its microbatch."""
        if not self.sums_by_replica:
            return self._add_gradient(accumulator, state.params, frozen, microbatch, weights, number)

        def own_rows(
            sums: Params, load: Array | None, params: Params, frozen: FrozenParams, *inputs: Any
        ) -> tuple[Params, Any]:
            trained = replicas.specs_of(self.abstract_state.params)
            specs = trained, trained, replicas.specs_of(self.abstract_frozen)
            sums, params, frozen = jax.lax.with_sharding_constraint((replicas.own_entry(sums), params, frozen), specs)
            (loss, sums, _, load), losses = self._add_gradient(
                Accumulator(jnp.zeros(()), sums, None, load), params, frozen, *inputs
            )
            sums = jax.lax.with_sharding_constraint(sums, trained)
            losses = jax.tree.map(_over_replicas, losses, is_leaf=lambda node: isinstance(node, Statistic))
            return jax.tree.map(lambda x: x[None], sums), (jax.lax.psum(loss, replicas.REPLICA), load, losses)

        own, same = PartitionSpec(replicas.REPLICA), PartitionSpec()
        add = replicas.in_each_replica(
            own_rows, (own, same, same, same, Microbatch._make([own, same]), same, same), (own, same)
        )
        grads, (loss, load, losses) = add(
            accumulator.grads, accumulator.load, state.params, frozen, microbatch, weights, number
        )
        return Accumulator(accumulator.loss + loss, grads, None, load), losses

    def _exchange(self, accumulator: Accumulator) -> Accumulator:
        return accumulator._replace(grads=replicas.exchanged(accumulator.grads, self.abstract_state.params))

    def _add_gradient(
        self,
        accumulator: Accumulator,
        params: Params,
        frozen: FrozenParams,
        microbatch: Microbatch[object],
        weights: Mapping[str, Float[Array, ""]],
        number: Int[Array, "2"],
    ) -> tuple[Accumulator, Losses]:
        key, dropout_key = training_keys(self.objective.setup.seed, number[0])
        context = Context({}, key, jax.random.fold_in(dropout_key, number[1]), accumulator.carry)
        loss_of = self.models.loss_function(frozen, microbatch, context)

        def share_of_loss(params: Params) -> tuple[Float[Array, ""], tuple[Losses, Array | None]]:
            losses, load = loss_of(params), accumulator.load
            shares = [term._replace(weight=weights[name]).mean() for name, term in losses.terms.items()]
            if load is not None:
                share, load = self._balancing_share(load, losses, is_first=number[1] == 0)
                shares.append(share)
            return jnp.stack(shares).sum(), (losses, load)

        loss, pull_back, others = jax.vjp(share_of_loss, params, has_aux=True)
        losses, load = others
        # Each layer's gradient is added in place, so no second copy of the whole gradient is ever held.
        sums = jax.tree.map(jax.new_ref, accumulator.grads)
        pull_back.with_refs(sums)(jnp.ones_like(loss))  # type: ignore[attr-defined]
        grads = jax.tree.map(jax.freeze, sums)
        return Accumulator(accumulator.loss + loss, grads, losses.carry, load), losses._replace(carry=None)

    def _balancing_share(
        self, load: Float[Array, "layers experts"], losses: Losses, is_first: Bool[Array, ""]
    ) -> tuple[Float[Array, ""], Float[Array, "layers experts"]]:
        """A microbatch's share of the loss that balances the experts, and the whole batch's load."""
        balancing, routing = self.objective.balancing, losses.routing
        assert balancing
        assert routing, "The loss of a model with experts must return its routing."
        own = jax.lax.psum(routing.load, replicas.REPLICA) if self.sums_by_replica else routing.load
        load += jnp.where(is_first, own, 0.0)
        return balancing.coefficient * jnp.asarray(balancing.loss(load, routing.probability)), load

    def _evaluate(
        self, carry: Carry, params: Params, frozen: FrozenParams, microbatch: Microbatch[object], number: Int[Array, ""]
    ) -> tuple[Carry, Losses]:
        context = Context({}, evaluation_key(self.objective.setup.seed, number), None, carry)
        losses = self.models.loss_function(frozen, microbatch, context)(params)
        return losses.carry, losses._replace(carry=None)

    def _update(
        self, state: State, accumulator: Accumulator, step: Int[Array, ""]
    ) -> tuple[State, Accumulator, StepResult]:
        loss, grads, carry, _ = accumulator
        if self.sums_by_replica:
            grads = replicas.totals(grads, self.abstract_state.params)
        grad_norm, rate = optax.tree.norm(grads), jnp.asarray(self.schedule(step), jnp.float32)

        direction, optimizer = self.optimizer.update(grads, state.optimizer, state.params)
        updated = State(optax.tree.add_scale(state.params, -rate, direction), optimizer)
        # Not `lax.cond`, whose branches would need copies of the state.
        state = optax.tree.where(jnp.isfinite(loss) & jnp.isfinite(grad_norm), updated, state)
        return state, self._start_accumulator()._replace(carry=carry), StepResult(loss, grad_norm, rate)

    def _abstract_optimizer(self, params: Params) -> optax.OptState:
        """A moment is split as its weight is. Counters and Adafactor's small factors are not split."""
        weights = dict(jax.tree.leaves_with_path(params))

        def describe(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            weight = weights.get(tuple(key for key in path if isinstance(key, jax.tree_util.DictKey)))
            sharding = weight.sharding if weight is not None and weight.shape == leaf.shape else self.everywhere
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(describe, jax.eval_shape(self.optimizer.init, params))


def _over_replicas(statistic: Statistic) -> Statistic:
    if isinstance(statistic, Smallest):
        return jax.lax.pmin(statistic, replicas.REPLICA)
    return (jax.lax.pmax if isinstance(statistic, Largest) else jax.lax.psum)(statistic, replicas.REPLICA)
