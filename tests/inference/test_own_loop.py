"""`hidden_states`, `unembedding`, `sample` and a new adapter join up with the losses."""

import json
from contextlib import nullcontext
from functools import partial

import jax
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import UserError
from tests import tiny, tiny_vision
from tests.models import families
from tests.models.loading import RECORDED, TOKENS

# Padded on the left, and on the right.
IDS = np.array([[9] * 3 + TOKENS, TOKENS + [9] * 3])
MASK = np.array([[0] * 3 + [1] * 24, [1] * 24 + [0] * 3])
TARGETS = np.array([[-100] * 3 + TOKENS[1:] + [-100], TOKENS[1:] + [-100] * 4])
STOP_IDS = [tiny.EOS, *range(4, 264, 5)]
PROMPTS = ["Hi", [tiny.user("A longer question?")]]
DRAWS = {"num_generations": 4, "max_new_tokens": 5, "temperature": 0.7}


def logps_of(model, params, ids, mask, targets, *decoder_ids, **options):
    hidden = model.hidden_states(params, ids, mask, *decoder_ids)
    return jaxrl.token_logps(hidden, model.unembedding(params), targets, **options)


def picked(logits, targets):
    logps = np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), np.maximum(targets, 0)[..., None], -1)
    return np.where(targets == -100, 0, logps[..., 0])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Gemma 2, whose logits are capped and whose head is tied, with enough stop tokens for uneven completions."""
    folder = families.write_family(tmp_path_factory.mktemp("gemma2"), "gemma2")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOP_IDS}))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return jaxrl.load_model(folder, mesh={"fsdp": 1}, lora={"rank": 2, "trainable_token_indices": TOKENS[1:3]})


@pytest.fixture(scope="module")
def tuned(model):
    """Weights whose adapter does something."""
    trainable, frozen = model.partition(model.params)
    rng = np.random.default_rng(0)
    return model.combine(jax.tree.map(lambda x: x + rng.normal(0, 0.05, x.shape).astype(x.dtype), trainable), frozen)


@pytest.fixture(scope="module")
def samples(model, tuned):
    return jaxrl.sample(model, PROMPTS, jax.random.key(0), params=tuned, **DRAWS)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_decoder_gives_the_score_recorded_from_transformers_with_padding_on_either_side(tmp_path, family):
    model = jaxrl.load_model(families.write_family(tmp_path, family), mesh={"fsdp": 1})
    logps = jax.jit(lambda params: logps_of(model, params, IDS, MASK, TARGETS))(model.params)
    np.testing.assert_allclose(logps.sum(1), families.RECORDED[family], atol=2e-4)


@pytest.mark.parametrize("family", ["t5", "flan", "bart", "llava"])
def test_other_models_give_the_log_probabilities_of_apply(model_of, tmp_path, family):
    is_decoder = family == "llava"
    model = jaxrl.load_model(
        tiny_vision.write_model(tmp_path, family) if is_decoder else model_of(family), mesh={"fsdp": 1}
    )
    ids, targets = IDS % 12, np.where(TARGETS < 0, TARGETS, TARGETS % 12)
    decoder_ids = () if is_decoder else (ids[::-1],)

    def both(params):
        return logps_of(model, params, ids, MASK, targets, *decoder_ids), model.apply(params, ids, MASK, *decoder_ids)

    logps, logits = jax.jit(both)(model.params)
    np.testing.assert_allclose(logps, picked(logits, targets), atol=1e-5)


@pytest.mark.slow
def test_a_new_adapter_changes_nothing_and_is_all_that_is_trainable(model):
    logps = logps_of(model, model.params, IDS, MASK, TARGETS)
    np.testing.assert_allclose(logps.sum(1), families.RECORDED["gemma2"], atol=2e-4)
    trainable, frozen = (
        {path[-1].key for path, _ in jax.tree.leaves_with_path(x)} for x in model.partition(model.params)
    )
    assert (trainable, frozen) == ({"lora_A", "lora_B", "token_rows"}, {"weight"})


def test_a_new_adapter_is_float32_beside_bfloat16_weights(folder):
    model = jaxrl.load_model(folder, mesh={"fsdp": 1}, lora={}, param_dtype="bfloat16")
    kinds = [{x.dtype.name for x in jax.tree.leaves(part)} for part in model.partition(model.params)]
    assert kinds == [{"float32"}, {"bfloat16"}]


def test_a_tuned_adapter_scores_as_apply_does_once_it_is_saved_and_loaded(model, tuned, tmp_path):
    jaxrl.save_model(model, tmp_path, params=tuned)
    loaded, logps = jaxrl.load_model(tmp_path, mesh={"fsdp": 1}), logps_of(model, tuned, IDS, MASK, TARGETS)
    np.testing.assert_allclose(logps, picked(loaded.apply(loaded.params, IDS, MASK), TARGETS), atol=1e-4)
    assert abs(logps[0].sum() - families.RECORDED["gemma2"]) > 0.1


@pytest.mark.slow
def test_a_model_that_has_diverged_is_not_sampled_from(model, tuned):
    diverged = jax.tree.map(lambda weight: weight * np.nan, tuned)
    with pytest.raises(jaxrl.RunError, match="non-finite"):
        jaxrl.sample(model, PROMPTS, jax.random.key(0), params=diverged, **DRAWS)


@pytest.mark.slow
def test_each_sample_is_its_prompt_and_then_a_completion_up_to_its_stop_token(model, samples):
    assert len(set(samples.mask.sum(1))) > 1
    for row, prompt in enumerate(["Hi"] * 4 + ["A longer question?"] * 4):
        prompt_ids = model.tokenizer.apply_chat_template([tiny.user(prompt)], add_generation_prompt=True)["input_ids"]
        completion = samples.targets[row][samples.mask[row]].tolist()
        assert samples.input_ids[row][samples.attention_mask[row]].tolist() == prompt_ids + completion
        assert samples.completion_ids[row].tolist() == completion + [tiny.EOS] * (5 - len(completion))
        assert not set(completion[:-1]) & set(STOP_IDS)
        assert len(completion) == 5 or completion[-1] in STOP_IDS


def test_the_key_decides_the_samples(model, tuned, samples):
    keys = jax.random.PRNGKey(0), jax.random.key(1)
    same, other = (jaxrl.sample(model, PROMPTS, key, params=tuned, **DRAWS).input_ids for key in keys)
    assert (same == samples.input_ids).all()
    assert (other != samples.input_ids).any()


def test_samples_feed_the_loss_and_a_step_favours_the_better_ones(model, tuned, samples):
    trainable, frozen = model.partition(tuned)
    advantages = np.array([1.0, -1.0] * 4)

    @jax.jit
    @partial(jax.value_and_grad, has_aux=True)
    def loss(trainable, frozen, x):
        params = model.combine(trainable, frozen)
        logps = logps_of(model, params, x.input_ids, x.attention_mask, x.targets, temperature=0.7)
        return jaxrl.grpo_loss(logps, x.old_logps, advantages, x.mask).mean(), logps

    (_, before), grads = loss(trainable, frozen, samples)
    np.testing.assert_allclose(before, samples.old_logps, atol=1e-4)
    (_, after), _ = loss(jax.tree.map(lambda x, grad: x - 1e-4 * grad, trainable, grads), frozen, samples)
    assert (after - before).sum(1) @ advantages > 0


@pytest.mark.parametrize("is_set", [False, True], ids=["inputs alone", "set_mesh"])
def test_inputs_may_lie_on_a_mesh_with_explicit_axes(model_dir, is_set):
    model = jaxrl.load_model(model_dir, mesh={"fsdp": 2})
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices()[:2])
    ids, mask, targets = jax.device_put((IDS, MASK, TARGETS), jax.NamedSharding(mesh, jax.P("rows")))
    with jax.set_mesh(mesh) if is_set else nullcontext():
        logits = model.apply(model.params, ids, mask)
        logps = jax.jit(lambda *inputs: logps_of(model, *inputs))(model.params, ids, mask, targets)
    assert jax.typeof(logits).sharding.spec == jax.P("rows", None, None)
    for values in (picked(np.asarray(logits), TARGETS), np.asarray(logps)):
        np.testing.assert_allclose(values.sum(1), RECORDED["plain"], atol=2e-4)


@pytest.mark.slow
def test_a_whole_loop_runs_under_set_mesh(folder, tmp_path):
    mesh, optimizer = jax.make_mesh((2, 2), ("fsdp", "tensor"), devices=jax.devices()[:4]), optax.sgd(1e-3)
    with jax.set_mesh(mesh):
        model = jaxrl.load_model(folder, mesh=mesh, lora={"rank": 2, "trainable_token_indices": [5]})
        assert model.params["layers"]["mlp"]["up_proj"]["weight"].sharding.spec == jax.P(None, "tensor", "fsdp")
        trainable, frozen = model.partition(model.params)
        samples = jaxrl.sample(model, PROMPTS, jax.random.key(0), **DRAWS)

        def loss(trainable, frozen, x):
            params = model.combine(trainable, frozen)
            logps = logps_of(model, params, x.input_ids, x.attention_mask, x.targets, temperature=0.7)
            return jaxrl.grpo_loss(logps, x.old_logps, np.ones(8), x.mask).mean()

        @jax.jit
        def step(trainable, *inputs):
            value, grads = jax.value_and_grad(loss)(trainable, *inputs)
            return optax.apply_updates(trainable, optimizer.update(grads, optimizer.init(trainable))[0]), value

        samples = jax.device_put(samples, jax.P("fsdp"))
        trainable, first = step(trainable, frozen, samples)
        assert float(first) == pytest.approx(-1, abs=1e-4)
        assert step(trainable, frozen, samples)[1] < first
        jaxrl.save_model(model, tmp_path, params=model.combine(trainable, frozen))
    name = "model.layers.0.mlp.up_proj.weight"
    assert (tiny.read_weights(tmp_path)[name] != tiny.read_weights(folder)[name]).any()


def on_eight_devices(model):
    with jax.set_mesh(jax.make_mesh((8,), ("rows",))):
        model.apply(model.params, IDS)


def in_shard_map(model):
    apply = jax.shard_map(model.apply, mesh=model.mesh, in_specs=jax.P(), out_specs=jax.P())
    jax.eval_shape(apply, model.params, IDS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.hidden_states(model.partition(model.params)[0], IDS), r"model\.combine"),
        (lambda model: model.hidden_states(model.params, IDS, None, IDS), "without decoder_input_ids"),
        (lambda model: jaxrl.sample(model, ["hi"], 0), "one random key"),
        (lambda model: jaxrl.sample(model, [], jax.random.key(0)), "prompts is empty"),
        (lambda model: jaxrl.sample(model, ["hi"], jax.random.key(0), num_generations=0), "num_generations is 0"),
        (lambda model: jaxrl.sample(model, ["hi"], jax.random.key(0), max_new_tokens=600), "512 positions"),
        (lambda model: jaxrl.load_model("any", lora={"lora_alpha": 8}), "Did you mean 'alpha'"),
        (lambda model: jaxrl.load_model("any", lora={"rank": 0}), "rank=0"),
        (lambda model: jaxrl.load_model("any", lora=True), "Give a dict"),
        (on_eight_devices, "Give that mesh to load_model"),
        (in_shard_map, "Call it under jit"),
    ],
)
def test_a_mistake_is_named(model, call, message):
    with pytest.raises(UserError, match=message):
        call(model)


def test_a_second_cap_and_a_temperature_of_0_are_refused(model):
    for options, message in [({"final_logit_softcapping": 5.0}, "the model's is 3"), ({"temperature": 0}, "than 0")]:
        with pytest.raises(ValueError, match=message):
            logps_of(model, model.params, IDS, MASK, TARGETS, **options)


def test_an_encoder_decoder_has_no_samples(model_of):
    model = jaxrl.load_model(model_of("t5"), mesh={"fsdp": 1})
    with pytest.raises(UserError, match="Use generate"):
        jaxrl.sample(model, ["a"], jax.random.key(0))
