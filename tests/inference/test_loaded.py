import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import UserError
from tests import tiny
from tests.models.loading import RECORDED, TOKENS


@pytest.fixture(scope="module")
def model(model_dir):
    return jaxrl.load_model(model_dir, mesh=jax.make_mesh((2, 2), ("fsdp", "tensor"), devices=jax.devices()[:4]))


def test_only_what_is_promised_is_public(model):
    def public(instance):
        return {name for name in dir(instance) if not name.startswith("_")}

    assert public(model) == {
        "params",
        "mesh",
        "tokenizer",
        "apply",
        "hidden_states",
        "unembedding",
        "partition",
        "combine",
    }
    assert public(jaxrl.Seq2SeqCollator(model.tokenizer)) == set()


def test_apply_gives_the_recorded_score_with_padding_on_either_side(model):
    labels = np.array([[-100] * 4 + TOKENS[1:], [-100] + TOKENS[1:] + [-100] * 3])
    ids, mask = np.array([[9] * 3 + TOKENS, TOKENS + [9] * 3]), np.array([[0] * 3 + [1] * 24, [1] * 24 + [0] * 3])
    np.testing.assert_allclose(
        jaxrl.sequence_logps(model.apply(model.params, ids, mask), labels), RECORDED["plain"], atol=1e-3
    )
    assert model.params["layers"]["mlp"]["up_proj"]["weight"].addressable_shards[0].data.shape == (2, 24, 16)


@pytest.mark.parametrize("invalid", [-100, 264])
def test_an_id_outside_the_vocabulary_gives_nan_unless_it_is_masked(model, invalid):
    logits = model.apply(model.params, np.array([[5, invalid, 6]] * 2), np.array([[1, 1, 1], [1, 0, 1]]))
    assert np.isnan(logits).any(-1).tolist() == [[False, True, True], [False] * 3]


def test_sampling_under_jit_is_refused(model):
    with pytest.raises(UserError, match="Call it outside"):
        jax.jit(lambda key: jaxrl.sample(model, ["Hi"], key))(jax.random.key(0))


def test_a_users_own_gradient_keeps_every_float32_product_exact(model):
    gradient = jax.grad(lambda params: model.apply(params, np.ones((8, 8), np.int32)).sum())
    products = [line for line in jax.jit(gradient).lower(model.params).as_text().splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.slow
def test_generate_takes_the_likeliest_token_of_apply(model):
    ids = model.tokenizer("xy")["input_ids"]
    for _ in range(3):
        ids.append(int(model.apply(model.params, np.array([ids + [0] * (8 - len(ids))]))[0, len(ids) - 1].argmax()))
    assert jaxrl.generate(model, ["xy"], raw=True, max_new_tokens=3) == [
        model.tokenizer.decode(ids[3:], skip_special_tokens=True)
    ]
    as_text, as_messages = jaxrl.generate(model, ["hi", [tiny.user("hi")]], max_new_tokens=3)
    assert as_text == as_messages


def test_other_weights_are_saved_and_nothing_is_overwritten(model, model_dir, tmp_path):
    jaxrl.save_model(model, tmp_path / "out", params=jax.tree.map(lambda x: 2 * np.asarray(x), model.params))
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a, 2 * b),
        tiny.read_weights(tmp_path / "out"),
        tiny.read_weights(model_dir),
    )
    with pytest.raises(UserError, match="already exists"):
        jaxrl.save_model(model, tmp_path / "out")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: jaxrl.generate(model, "hi"), "Put a single one in a list"),
        (lambda model: jaxrl.generate(model, ["hi"], temperature=-1), "temperature=-1"),
        (lambda model: jaxrl.generate(model, ["hi"], num_beams=2), "encoder-decoder models only"),
        (lambda model: jaxrl.generate(model, ["hi"], images=[["a.png"]]), "reads text only"),
        (lambda model: jaxrl.generate(model, ["hi"], params={}), "other names or shapes"),
        (lambda model: jaxrl.load_model(model.tokenizer.name_or_path, mesh={"model": 2}), "model=2"),
        (
            lambda model: jaxrl.load_model(model.tokenizer.name_or_path, mesh=jax.make_mesh((8,), ("x",))),
            "Name them from",
        ),
        (lambda model: jaxrl.load_model(model.tokenizer.name_or_path, dtype="float16"), "dtype='float16'"),
    ],
)
def test_a_mistake_is_named(model, call, message):
    with pytest.raises(UserError, match=message):
        call(model)
