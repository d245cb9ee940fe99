import copy
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import UserError
from jaxrl.collate.rows import decoder_rows
from jaxrl.data.batching.packing import fill_rows
from jaxrl.data.example import Example
from jaxrl.devices.mesh import MeshConfig
from jaxrl.inference.completions import Sampling
from jaxrl.models import layers
from jaxrl.models.decoder.families import read_spec
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.sizes import active_parameter_count
from tests.inference.engines import draw
from tests.models.families import FAMILIES, RECORDED, settings_of, write_family
from tests.models.loading import TOKENS, load

SHAPES = Path(__file__).parents[2] / "configs" / "tpu" / "shapes"


def example(prompt, *answers):
    return Example(np.int32(prompt), tuple(map(np.int32, answers)), np.ones(sum(map(len, answers)), bool))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_sequence_packed_behind_others_scores_as_it_did_in_transformers(tmp_path, model_type):
    model, params, mesh = load(write_family(tmp_path, model_type))
    examples = [example([9, 8], [7] * 6), example(TOKENS[:10], [6] * 8, TOKENS[10:])]
    packed = fill_rows(examples, [[0, 1]], 48)
    scored = (packed.example == 1) & (packed.answer != 0)
    logps = model.jit(model.score, mesh)(params, decoder_rows(packed._replace(trained=scored))).logps
    assert logps.sum() == pytest.approx(RECORDED[model_type], abs=1e-4)


@pytest.mark.slow
def test_the_tpu_kernel_on_a_mesh_with_rematerialisation_gives_the_same_gradient(tmp_path):
    folder = write_family(tmp_path, "gemma2")
    rows = decoder_rows(fill_rows([example(TOKENS[:9], TOKENS[9:], TOKENS[::2])] * 3, [[0, 1], [2]], 128))

    def gradient(model, params, mesh):
        return jax.device_get(model.jit(jax.grad(lambda x: model.score(x, rows).logps.sum()), mesh)(params))

    ours = gradient(*load(folder, MeshConfig(fsdp=2, tensor=2), kernel="interpreted", remat="elementwise"))
    for actual, expected in zip(*map(jax.tree.leaves, (ours, gradient(*load(folder)))), strict=True):
        assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "on_cpu"), [("gemma2", False), ("gemma3_text", True)])
def test_sampler_and_scorer_divide_the_capped_logits_by_the_temperature(tmp_path, model_type, on_cpu, monkeypatch):
    monkeypatch.setattr(layers, "runs_on_cpu", lambda: on_cpu)
    model, params, mesh = load(write_family(tmp_path, model_type))
    drawn = draw((model, params, mesh), Sampling(9, temperature=0.5), group=2, prompts=[TOKENS[:8], TOKENS[:2]])
    groups = [example(TOKENS[:length], *tokens) for length, tokens in zip([8, 2], drawn.tokens, strict=True)]
    rows = decoder_rows(packed := fill_rows(groups, [[0, 1]], 48))

    def by_definition_and_scored(params):
        logits = model.logits(params, model.forward(params, rows.input_ids, rows.positions, rows.until)[0])
        tempered = jnp.take_along_axis(jax.nn.log_softmax(logits / 0.5), packed.tokens[..., None], -1)[..., 0]
        return tempered, model.score(params, rows, 0.5).logps

    for logps in model.jit(by_definition_and_scored, mesh)(params):
        np.testing.assert_allclose(drawn.logps.ravel(), np.asarray(logps)[packed.trained], atol=1e-4)


@pytest.mark.slow
def test_float32_weights_score_as_their_bfloat16_copy_does_in_a_bfloat16_run(tmp_path):
    # Otherwise the first DPO loss would not be ln 2.
    model, params, mesh = load(write_family(tmp_path, "gemma3_text"), dtype=jnp.bfloat16)
    rows, score = decoder_rows(fill_rows([example(TOKENS[:1], TOKENS[1:])], [[0]], 32)), model.jit(model.score, mesh)
    logps = score(params, rows).logps
    np.testing.assert_array_equal(logps, score(jax.tree.map(jnp.bfloat16, params), rows).logps)
    assert logps.sum() == pytest.approx(RECORDED["gemma3_text"], abs=1)


@pytest.mark.parametrize(
    ("model_type", "changes", "windows"),
    [
        ("mistral", {}, [5, 5]),
        ("mistral", {"sliding_window": None}, [None, None]),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, [None, 5]),
        ("qwen2", {}, [None, 5]),
        ("qwen2", {"use_sliding_window": False}, [None, None]),
        ("gemma2", {}, [5, None]),
        ("gemma3_text", {"sliding_window_pattern": 3}, [5, 5, None]),
    ],
)
def test_which_layers_have_a_window(model_type, changes, windows):
    assert [kind.window for kind in read_spec(settings_of(model_type, **changes)).layer_kinds] == windows


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("llama", {"sliding_window": 5}, "sliding_window=5"),
        ("llama", {"layer_types": ["sliding_attention"] * 2}, "sliding_window above 0"),
        ("llama", {"num_key_value_heads": 0}, "num_key_value_heads above 0"),
        ("llama", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("mistral", {"sliding_window": 0}, "sliding_window above 0"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "layer_types='chunked_attention'"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": None}}, "factor"),
        ("qwen3", {"rope_scaling": {"rope_type": "llama3", "factor": 2.0}}, "low_freq_factor"),
        ("gemma2", {"hidden_activation": "relu2"}, "hidden_activation='relu2'"),
        ("gemma2", {"final_logit_softcapping": 0.0}, "final_logit_softcapping above 0"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ("gemma4_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
    ],
)
def test_a_setting_that_we_would_misread_is_refused_by_name(model_type, changes, message):
    with pytest.raises(UserError, match=message):
        read_spec(settings_of(model_type, **changes))


def test_a_gemma_3_checkpoint_with_a_vision_tower_is_read_as_its_decoder():
    text = settings_of("gemma3_text")
    model = LanguageModel(read_spec({"model_type": "gemma3", "text_config": text, "image_token_index": 263}))
    assert read_spec(text).layer_kinds == model.spec.layer_kinds
    assert model.never_sampled == (263,)
    with pytest.raises(UserError, match="final_logit_softcapping=30"):
        read_spec({"model_type": "gemma3", "text_config": text | {"final_logit_softcapping": 30.0}})


@pytest.mark.parametrize(
    ("outer", "inner", "tied"),
    [(None, None, False), (None, False, False), (None, True, True), (False, True, False), (True, False, True)],
)
def test_mistral_3_is_tied_only_if_its_config_says_so(outer, inner, tied):
    def with_key(settings, value):
        return settings if value is None else settings | {"tie_word_embeddings": value}

    text = with_key({"model_type": "mistral"}, inner)
    assert read_spec(with_key({"model_type": "mistral3", "text_config": text}, outer)).tied == tied


def test_reading_the_settings_leaves_them_as_they_were():
    settings = settings_of("qwen3", rope_scaling={"type": "linear", "factor": 2.0})
    before = copy.deepcopy(settings)
    read_spec(settings)
    assert settings == before


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("Llama-3.1-8B-Instruct", 8_030_261_248),
        ("Mistral-7B-Instruct-v0.3", 7_248_023_552),
        ("Qwen2.5-1.5B-Instruct", 1_543_714_304),
        ("Qwen3-4B", 4_022_468_096),
        ("gemma-2-2b-it", 2_614_341_888),
        ("gemma-3-1b-it", 999_885_952),
        ("Qwen3-30B-A3B-Thinking-2507", 30_532_122_624),
        ("Qwen3.5-9B", 8_953_803_264),
        # Each layer also has a scalar, which transformers holds as a buffer.
        ("gemma-4-E4B-it", 7_463_013_376 + 42),
        ("gpt-oss-20b", 20_914_757_184),
    ],
)
def test_a_recipes_shape_has_the_real_models_number_of_weights(name, published):
    assert (
        LanguageModel(read_spec(json.loads((SHAPES / name / "config.json").read_text()))).parameter_count == published
    )


@pytest.mark.parametrize(
    ("name", "published"),
    # OpenAI's 3.6B leaves out the embedding's 0.6B, and Google's 4.5B is what it calls effective.
    [("Qwen3-30B-A3B-Thinking-2507", 3.3), ("gpt-oss-20b", 3.6 + 0.6), ("gemma-4-E4B-it", 4.5), ("Qwen3-4B", 4.0)],
)
def test_the_active_weights_are_the_published_billions(name, published):
    model = LanguageModel(read_spec(json.loads((SHAPES / name / "config.json").read_text())))
    assert active_parameter_count(model) / 1e9 == pytest.approx(published, rel=0.04)


def test_keys_outside_the_window_count_no_flops():
    # 100 tokens with 5 keys each, in 2 layers of 4 heads of 12, for the scores and for the values.
    model = LanguageModel(read_spec(settings_of("mistral")))
    assert model.forward_flops(100, 0, 5000) - model.forward_flops(100, 0, 0) == 2 * 500 * 2 * 48 * 2
