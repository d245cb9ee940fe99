"""One batch's loss, gradient and metrics, through the programs that training runs."""

from typing import NamedTuple

import jax
import numpy as np

from jaxrl.objectives.router import added_up
from jaxrl.training.auxiliary import load_frozen
from jaxrl.training.job import Job
from jaxrl.training.metrics import pool
from jaxrl.training.step import State


class Outcome(NamedTuple):
    loss: float
    grads: dict
    metrics: dict
    microbatches: int
    length: int


def nudged(params):
    """A policy that differs from the reference, in the same way on every mesh."""
    return jax.tree.map(lambda x: jax.device_put(np.asarray(x) + 0.03 * np.sin(np.float32(x) * 50), x.sharding), params)


def first_batch(config, rows=None, *, prepare=nudged):
    job = Job(config, jax.devices())
    dataset, programs = job.read("train", train_data=rows)["train"], job.programs(steps=1)
    shape = job.microbatch_shape(dataset)
    fixed, (dataset,) = load_frozen(job, programs, shape, [dataset])
    batch = job.objective.collate(dataset.examples[: config.train.batch_size], shape)
    params = prepare(job.load_starting_weights(programs.abstract_state.params))
    state = State(params, ())
    accumulator, parts = jax.device_get(programs.add_batch(programs.start_accumulator(), state, fixed, batch))
    for name, weight in batch.weights.items():
        assert sum(part.terms[name].weight for part in parts) == weight
    grads = jax.tree.map(lambda x: x[-1], accumulator.grads) if programs.sums_by_replica else accumulator.grads
    metrics = pool(x.metrics for x in parts)
    if routing := added_up(x.routing for x in parts):
        metrics |= job.objective.balancing.metrics(routing)
    return Outcome(float(accumulator.loss), grads, metrics, len(parts), shape.length)


def assert_same(outcome, expected):
    np.testing.assert_allclose(outcome.loss, expected.loss, rtol=1e-5)
    for ours, theirs in zip(jax.tree.leaves(outcome.grads), jax.tree.leaves(expected.grads), strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-5 * np.linalg.norm(theirs) > 0
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), outcome.metrics, expected.metrics)
