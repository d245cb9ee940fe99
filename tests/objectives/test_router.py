"""Balancing the experts' load, and its metrics. `tests/parity/experts` compares the loss with transformers'."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import UserError
from jaxrl.models.decoder.context import Routing
from jaxrl.objectives.feed import TrainerState
from jaxrl.objectives.router import ROUTER_METRICS, LoadBalancing, RouterSums
from jaxrl.training.job import Job
from jaxrl.training.metrics import pool
from jaxrl.training.step import FrozenParams, Programs, State
from jaxrl.training.step.passes import Passes
from tests import tiny
from tests.models.families import write_random
from tests.objectives.gradients import assert_same, first_batch
from tests.training.runs import assert_same_run, interrupted

DIFFERENCE = "sampling/routing_difference"
GRPO = "objective={name: grpo, num_generations: 3, max_completion_length: 5, num_iterations: 2}", "train.batch_size=2"
PROMPTS = [{"prompt": x["prompt"]} for x in tiny.text_pairs(4)]


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return f"model.name={write_random(tmp_path_factory.mktemp('mixtral'), 'mixtral', router_aux_loss_coef=0.5)}"


def uneven(completion_ids, **columns):
    return [sum(ids) % 7 for ids in completion_ids]


def test_the_metrics_of_a_worked_example():
    # Four tokens that each pick one expert. The first layer is even, and the second sends all to one.
    load = np.array([[1.0, 1, 1, 1], [4, 0, 0, 0]])
    metrics = LoadBalancing(0.0, layers=2, experts=4, active=1).metrics(RouterSums(load, probability=load))
    assert metrics == {"aux_loss": 4 * (25 + 3) / 64, "experts/max_load": (1 + 4) / 2, "experts/frac_unused": 3 / 8}


def test_a_fingerprint_ignores_the_order_of_experts_and_tells_sets_apart():
    def fingerprints(sets):
        return np.ravel(Routing(jnp.array([sets]), jnp.zeros(1), jnp.zeros(1)).fingerprints())

    assert len(set(fingerprints(list(itertools.permutations([3, 90, 511]))))) == 1
    assert len(set(fingerprints([[0, 1, other] for other in range(2, 1024)]))) == 1022
    # Among the 35,960 sets of gpt-oss-20b, two are alike about as rarely as two random numbers of 16 bits.
    counts = np.bincount(fingerprints(list(itertools.combinations(range(32), 4))))
    assert (counts * (counts - 1)).sum() / counts.sum() ** 2 < 1.5 / 2**16


def test_the_coefficient_is_the_models_unless_it_is_given(configure, mixtral):
    def balancing(*overrides):
        return Job(configure(*overrides), jax.devices()).objective.balancing

    assert balancing(mixtral).coefficient == 0.5
    assert "adds about 1 to the loss" in balancing(mixtral).warnings[0]
    assert not balancing(mixtral, "objective.router_aux_loss_coef=0.5").warnings
    assert balancing(mixtral, "objective.router_aux_loss_coef=0").coefficient == 0
    assert balancing("objective.router_aux_loss_coef=0") is None
    with pytest.raises(UserError, match="router_aux_loss_coef has no effect, since the model has no experts"):
        balancing("objective.router_aux_loss_coef=0.01")


@pytest.mark.slow
def test_layout_microbatches_and_mesh_change_neither_loss_nor_gradient(configure, mixtral, monkeypatch):
    settings = mixtral, "objective.loss_type=orpo", "train.batch_size=10"
    with monkeypatch.context() as patch:
        patch.setattr(Passes, "_count_load", lambda *_: pytest.fail("One microbatch counts its own load."))
        whole = first_batch(configure(*settings, "data.row_length=192", "train.microbatch_size=4"))
    split = first_batch(configure(*settings, "objective.layout=concatenated", "mesh.data=2", "mesh.expert=2"))
    assert (whole.microbatches, split.microbatches) == (1, 3)
    assert_same(split, whole)


@pytest.mark.slow
def test_an_evaluation_takes_the_whole_set_as_one_batch(configure, mixtral, tmp_path, monkeypatch, caplog):
    rows = [{"text": x["prompt"] + x["chosen"]} for x in tiny.text_pairs(6)]
    settings = mixtral, "objective={name: sft}", "data.packing=false", "train.steps=1"
    traced, count_load, add_batch = [], Passes._count_load, Programs.add_batch
    monkeypatch.setattr(Passes, "_count_load", lambda *x: traced.append("count") or count_load(*x))
    monkeypatch.setattr(Programs, "add_batch", lambda *x: traced.append("step") or add_batch(*x))
    trained = jaxrl.train(configure(*settings, "train.batch_size=6"), train_data=rows).metrics
    assert traced == ["count", "step"]
    assert "sets router_aux_loss_coef to 0.5" in caplog.text

    held_out = jaxrl.evaluate(configure(*settings, "train.batch_size=4"), eval_data=rows)
    off = jaxrl.evaluate(configure(*settings, "objective.router_aux_loss_coef=0"), eval_data=rows)
    for name in ROUTER_METRICS:
        assert held_out[name] == pytest.approx(trained[name], rel=1e-5) == off[name]
    assert held_out["loss"] == pytest.approx(trained["loss"], rel=1e-5) == off["loss"] + 0.5 * off["aux_loss"]


def test_counting_the_load_computes_no_logits_and_no_reference(configure, mixtral):
    job = Job(configure(mixtral), jax.devices())
    dataset, programs = job.read("train")["train"], job.programs()
    batch = job.objective.collate(dataset.examples[:1], job.microbatch_shape(dataset))
    arguments = programs.abstract_state.params, programs.abstract_frozen
    inputs = programs.abstract_microbatch(*batch.microbatches[0]), np.uint32(0)
    kept = job.model.jit(programs.passes._count_load, job.mesh).lower(*arguments, *inputs).as_text()
    # Of four such tables, in the policy and the reference, only the policy's embeddings remain an argument.
    assert next(line for line in kept.splitlines() if "@main" in line).count("tensor<264x") == 1
    assert not Job(configure(mixtral, "objective.router_aux_loss_coef=0"), jax.devices()).programs().counts_load


@pytest.mark.slow
@pytest.mark.shares_programs
def test_grpo_balances_groups_with_equal_rewards_and_sees_a_router_that_differs(configure, mixtral):
    job = Job(configure(mixtral, *GRPO), jax.devices(), lambda prompts, **columns: [1] * len(prompts))
    dataset, programs = job.read("train", train_data=PROMPTS)["train"], job.programs(steps=1)
    params = job.load_starting_weights(programs.abstract_state.params)
    feed = job.objective.make_feed(job.mesh, job.microbatch_shape(dataset), [dataset])
    batch = feed.prepare(dataset.examples[:2], 0, training=True)(params, TrainerState(0, 1, 0)).batches[0]

    def step(params):
        state = State(params, programs.start_optimizer(params))
        accumulator, parts = programs.add_batch(programs.start_accumulator(), state, FrozenParams({}, {}), batch)
        return accumulator, pool(part.metrics for part in jax.device_get(parts))

    accumulator, metrics = step(params)
    assert metrics[DIFFERENCE] == 0
    assert optax.tree.norm(jax.device_get(accumulator.grads)) > 0
    # Each of a layer's two choices, for every token of every sequence but its last.
    tokens = batch.rollout.lengths.sum() + 3 * sum(len(x.prompt) - 1 for x in dataset.examples[:2])
    assert accumulator.load.sum(1).tolist() == [2 * tokens] * 2

    # The last layer's router picks the two other experts, and the first layer's is as it was.
    router = params["layers"]["mlp"]["router"]
    router["weight"] = jax.device_put(
        np.asarray(router["weight"]) * np.float32([[[1]], [[-1]]]), router["weight"].sharding
    )
    assert step(params)[1][DIFFERENCE] == 0.5


@pytest.mark.slow
@pytest.mark.shares_programs
def test_only_a_rollouts_first_step_compares_with_the_sampler_also_when_it_is_resumed(configure, mixtral, tmp_path):
    settings, arguments = (mixtral, *GRPO, "train.steps=3"), {"train_data": PROMPTS, "reward_funcs": uneven}
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'unbroken'}"), **arguments)
    lines = tiny.read_metrics(tmp_path / "unbroken")
    assert [line.get(DIFFERENCE) for line in lines] == [0, None, 0]
    assert ["sampling/sampling_logp_difference/max" in line for line in lines] == [True, False, True]
    assert lines[0]["loss"] > 0.4 * lines[0]["aux_loss"] > 0

    interrupted(configure(*settings), after=1, **arguments)
    jaxrl.train(configure(*settings), **arguments)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
