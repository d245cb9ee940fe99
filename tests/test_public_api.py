import inspect
import operator
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrl
from tests.stored import surface

LOADED_MODEL_METHODS = [name for name in surface.METHODS if name.startswith("LoadedModel.")]
RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(8, 6, 11)).astype("float32")
LABELS = np.where(RNG.random((8, 6)) < 0.3, -100, RNG.integers(11, size=(8, 6)))
TABLE = RNG.normal(size=(11, 11)).astype("float32")
LOGPS = tuple(RNG.normal(size=(4, 8)).astype("float32"))
LENGTHS = RNG.integers(1, 9, size=(2, 8))
PAIRS = {
    f"{side}_{name}": values[:, :width]
    for side, width in [("chosen", 6), ("rejected", 4)]
    for name, values in [("input_ids", abs(LABELS) % 11), ("attention_mask", LABELS * 0 + 1), ("labels", LABELS)]
}


def model(table, input_ids, attention_mask):
    return jax.nn.one_hot(input_ids, 11) @ table


def with_gradient(loss):
    return jax.value_and_grad(lambda *args: jax.tree.leaves(loss(*args))[0].sum())


CALLS = {
    "pad_to_length": (lambda x: jaxrl.pad_to_length(x, 9, 5, side="left"), LABELS),
    "concatenated_inputs": (partial(jaxrl.concatenated_inputs, max_length=7), PAIRS | {"pixel_values": LOGITS}),
    "concatenated_forward": (partial(jaxrl.concatenated_forward, model, TABLE), PAIRS),
    "sequence_logps": (with_gradient(jaxrl.sequence_logps), LOGITS, LABELS),
    "cross_entropy": (with_gradient(partial(jaxrl.cross_entropy, label_smoothing=0.1)), LOGITS, LABELS),
    "token_logps": (with_gradient(lambda hidden, targets: jaxrl.token_logps(hidden, TABLE, targets)), LOGITS, LABELS),
    "distillation_loss": (
        with_gradient(lambda x, mask: jaxrl.distillation_loss(x, TABLE, x[..., :3], TABLE[:, :3], mask, beta=0.5)),
        LOGITS,
        LABELS >= 0,
    ),
    "truncate_with_protected_tokens": (lambda x: jaxrl.truncate_with_protected_tokens(x, x >= 0, 3, [1, 2]), LABELS),
    "local_perm": (jax.vmap(lambda x: jaxrl.local_perm(jax.random.key(0), x, x, x > 6, 3)), abs(LABELS)),
    "permutation_batch": (lambda x: jaxrl.permutation_batch(jax.random.key(0), x, num_predict=2), abs(LABELS)),
    "shift_tokens_right": (lambda x: jaxrl.shift_tokens_right(x, 0, wrap=True), LABELS),
    "simpo_loss": (with_gradient(jaxrl.simpo_loss), *-np.abs(LOGPS[:2]), *LENGTHS),
    "orpo_loss": (with_gradient(jaxrl.orpo_loss), *-np.abs(LOGPS[:2]), *LENGTHS),
    "cpo_loss": (with_gradient(lambda a, b, n: jaxrl.cpo_loss(a, b, chosen_lengths=n)), *LOGPS[:2], LENGTHS[0]),
    "reward_loss": (with_gradient(lambda a, b, margin: jaxrl.reward_loss(a, b, margin=margin)), *LOGPS[:3]),
    "dpo_loss": (with_gradient(jaxrl.dpo_loss), *LOGPS),
    "kto_loss": (with_gradient(partial(jaxrl.kto_loss, kl=0.3)), *LOGPS[:2], LENGTHS[0] > 4),
    "group_advantages": (jaxrl.group_advantages, LOGITS[..., 0]),
    "group_advantages-batch": (partial(jaxrl.group_advantages, scale_rewards="batch"), LOGITS[..., 0]),
    "grpo_loss": (with_gradient(jaxrl.grpo_loss), LOGITS[..., 0], LOGITS[..., 1], LOGPS[0], LABELS >= 0),
    "dpo_loss-aot": (with_gradient(partial(jaxrl.dpo_loss, loss_type="aot")), *LOGPS),
}


def test_every_public_function_has_a_sharded_case():
    assert {name for name in jaxrl.__all__ if name.islower()} - {
        "train",
        "evaluate",
        "load_model",
        "generate",
        "sample",
        "save_model",
    } <= set(CALLS)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", CALLS)
def test_jit_on_eight_devices_gives_the_eager_result(name, axis_type):
    function, *inputs = CALLS[name]
    mesh = jax.make_mesh((8,), ("batch",), axis_types=(axis_type,))
    eager = function(*jax.tree.map(jnp.asarray, inputs))
    sharded = jax.jit(function)(*jax.device_put(inputs, NamedSharding(mesh, P("batch"))))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), sharded, eager)


@pytest.mark.parametrize("name", CALLS)
def test_under_shard_map_each_device_gets_the_result_of_its_rows(name):
    function, *inputs = CALLS[name]
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Auto,))
    halves = jax.tree.map(lambda x: x.reshape(2, 4, *x.shape[1:]), inputs)
    each = jax.vmap(function)
    sharded = jax.shard_map(each, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), jax.jit(sharded)(*halves), jax.jit(each)(*halves))


def test_the_pure_functions_load_nothing_that_jax_does_not():
    script = """
import sys, jax
before = {name.split(".")[0] for name in sys.modules}
from jaxrl import dpo_loss, concatenated_inputs
print(*{name.split(".")[0] for name in sys.modules} - before - sys.stdlib_module_names)
"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert set(loaded.split()) <= {"jaxrl", "jaxtyping", "wadler_lindig"}


def test_every_public_name_resolves():
    assert all(callable(getattr(jaxrl, name)) for name in jaxrl.__all__)


@pytest.mark.parametrize("name", [x for x in jaxrl.__all__ if x.islower() and x != "train"] + LOADED_MODEL_METHODS)
def test_a_docstring_lists_the_arguments_and_the_result(name):
    function = operator.attrgetter(name)(jaxrl)
    signature = inspect.signature(function)
    arguments, _, result = inspect.getdoc(function).partition("\nReturns:\n")
    assert re.findall(r"^    (\w+): ", arguments, re.MULTILINE) == [x for x in signature.parameters if x != "self"]
    assert bool(result) == (signature.return_annotation is not None)


def test_nothing_public_was_removed_renamed_or_given_another_default():
    assert sorted(surface.stored() - surface.current()) == []
