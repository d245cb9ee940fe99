"""Decoders with several stacks, experts and recurrent layers. `tests/parity` compares them with transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import UserError
from jaxrl.collate.rows import decoder_rows
from jaxrl.data.batching.packing import fill_rows
from jaxrl.data.example import Example
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.models.decoder.families import read_spec
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.decoder.segments import segments_of
from jaxrl.training.job import Job
from tests.models.families import settings_of, write_random
from tests.models.loading import TOKENS, load

LINEAR, FULL = "linear_attention", "full_attention"


def example(prompt, *answers):
    return Example(np.int32(prompt), tuple(map(np.int32, answers)), np.ones(sum(map(len, answers)), bool))


def scores_and_gradient(loaded, examples, members, length):
    model, params, mesh = loaded
    packed = fill_rows(examples, members, length)

    def total(params):
        logps = model.score(params, decoder_rows(packed)).logps
        return logps.sum(), logps

    grads, logps = jax.device_get(model.jit(jax.grad(total, has_aux=True), mesh)(params))
    return logps[packed.trained], grads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh", "options"),
    [
        ("qwen3_5_moe_text", {"fsdp": 2, "expert": 2, "tensor": 2}, {"remat": "full"}),
        ("gpt_oss", {"data": 2, "fsdp": 1, "expert": 2}, {"kernel": "interpreted", "remat": "elementwise"}),
    ],
)
def test_scores_and_gradients_are_the_same_alone_and_packed_on_a_mesh(tmp_path, family, mesh, options):
    folder = write_random(tmp_path, family)
    pairs = [example(TOKENS * 3, TOKENS[3:9], TOKENS[::2]), example(TOKENS[:2], [5], TOKENS[5:]), example([4], [7, 8])]
    alone = [example(pair.prompt, answer) for pair in pairs for answer in pair.answers]
    expected, wanted = scores_and_gradient(load(folder), alone, [[n] for n in range(len(alone))], 96)
    logps, grads = scores_and_gradient(load(folder, MeshConfig(**mesh), **options), pairs, [[0, 1], [], [2], []], 128)
    np.testing.assert_allclose(logps, expected, atol=2e-4)
    for actual, each in zip(*map(jax.tree.leaves, (grads, wanted)), strict=True):
        assert np.linalg.norm(actual - each) <= 1e-3 * np.linalg.norm(each) > 0


def test_the_load_counts_a_prompt_once_for_each_answer_and_no_padding(tmp_path):
    model, params, mesh = load(write_random(tmp_path, "mixtral"))
    rows = decoder_rows(fill_rows([example(TOKENS[:5], TOKENS[5:9], TOKENS[9:11])], [[0]], 16))

    def routing(params):
        return model.forward(params, rows.input_ids, rows.positions, rows.until, copies=rows.copies)[1][""].routing

    _, load_of_experts, probability = model.jit(routing, mesh)(params)
    # The two sequences have 9 and 7 tokens, and the last of each is never read.
    np.testing.assert_array_equal(load_of_experts.sum(1), [2 * 14] * 2)
    np.testing.assert_allclose(probability.sum(1), 14, rtol=1e-5)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("LLLFLLLFLLLF", [([3, 1], 3)]),
        ("LLFLLFL", [([2, 1], 2), ([1], 1)]),
        ("FFLFLF", [([2], 1), ([1, 1], 2)]),
        ("LFLLFLFLLF", [([1, 1, 2, 1], 2)]),
        ("LL", [([2], 1)]),
    ],
)
def test_layers_are_scanned_in_the_longest_stretches_that_repeat(layers, expected):
    types = [LINEAR if letter == "L" else FULL for letter in layers]
    spec = read_spec(settings_of("qwen3_5_text", layer_types=types, num_hidden_layers=len(types)))
    assert [([run.length for run in period], repeats) for period, repeats in segments_of(spec)] == expected


def test_depth_adds_nothing_to_the_program():
    def equations(layers):
        model = LanguageModel(read_spec(settings_of("qwen3_5_text", num_hidden_layers=layers)))
        ids = jnp.zeros((1, 16), int)
        return jax.jit(model.forward).lower(model.shapes, ids, ids, ids).as_text().count("stablehlo.")

    assert equations(6) == equations(48)


@pytest.mark.slow
def test_a_step_holds_no_second_copy_of_the_gradient_of_mixed_layers(configure, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 24}
    folder = write_random(tmp_path / "model", "qwen3_5_text", **sizes)
    job = Job(configure(f"model.name={folder}", "objective.loss_type=cpo", "train.remat=full"), jax.devices())
    dataset, programs = job.read("train")["train"], job.programs()
    batch = job.objective.collate(dataset.examples[:1], job.microbatch_shape(dataset))
    arguments = programs.abstract_accumulator, programs.abstract_state, programs.abstract_frozen
    inputs = programs.abstract_microbatch(*batch.microbatches[0]), jax.tree.map(np.float32, batch.weights)
    memory = programs.accumulate.lower(*arguments, *inputs, np.zeros(2, np.uint32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.5 * 4 * job.model.parameter_count


def test_longrope_takes_its_long_factors_in_a_run_whose_limit_is_past_the_original_context(configure, tmp_path):
    folder = write_random(tmp_path / "model", "phi3")
    short, long = (
        Job(configure(f"model.name={folder}", f"data.max_length={n}"), jax.devices()).model for n in (256, 257)
    )
    plain = 500.0 ** (-np.arange(3) / 3)
    np.testing.assert_allclose(short.spec.layer_kinds[1].rope.frequencies, plain / [1, 1.5, 2])
    np.testing.assert_allclose(long.spec.layer_kinds[1].rope.frequencies, plain / [2, 5, 9])
    assert not short.warnings
    assert "long factors" in long.warnings[0]


@pytest.mark.parametrize(("family", "message"), [("olmo2", "has no experts"), ("mixtral", "a layer has 4 experts")])
def test_an_expert_axis_that_cannot_split_the_experts_is_refused(configure, tmp_path, family, message):
    folder = write_random(tmp_path / "model", family)
    with pytest.raises(UserError, match=message):
        Job(configure(f"model.name={folder}", "mesh.expert=8"), jax.devices())
    with pytest.raises(UserError, match=message):
        jaxrl.load_model(folder, mesh={"expert": 8})


def test_every_large_weight_is_split_over_a_mesh_with_an_expert_axis():
    mesh = make_mesh(MeshConfig(fsdp=2, expert=2, tensor=2), jax.devices())
    layers = LanguageModel(read_spec(settings_of("mixtral"))).abstract_params(mesh)["layers"]
    experts, queries = layers["mlp"]["experts"]["gate_up_proj"]["weight"], layers["self_attn"]["q_proj"]["weight"]
    assert experts.sharding.shard_shape(experts.shape) == (2, 1, 96, 16)
    assert queries.sharding.shard_shape(queries.shape) == (2, 16, 8)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("smollm3", {"no_rope_layers": [1], "layer_types": [FULL] * 2}, "no_rope_layers"),
        ("smollm3", {"use_sliding_window": False, "layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ("olmo2", {"sliding_window": 4}, "sliding_window=4"),
        ("olmo3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("granite", {"logits_scaling": 0.0}, "logits_scaling above 0"),
        ("phi3", {"partial_rotary_factor": 0.5}, "short_factor"),
        ("ministral3", {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, "llama_4_scaling_beta"),
        ("mixtral", {"num_experts_per_tok": 5}, "only 4 experts"),
        ("mixtral", {"layer_types": ["sliding_attention", FULL]}, "layer_types='full_attention'"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step above 0"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 6}, "layer_types='sliding_attention'"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "linear_num_key_heads must divide"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 6}, "num_kv_shared_layers"),
        ("gemma4_text", {"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input"),
        ("gemma4_text", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config='intermediate_size'"),
    ],
)
def test_a_setting_that_we_would_misread_is_refused_by_name(family, changes, message):
    with pytest.raises(UserError, match=message):
        read_spec(settings_of(family, **changes))


def test_only_a_tokens_active_experts_count_as_flops():
    def flops(**changes):
        return LanguageModel(read_spec(settings_of("mixtral", **changes))).forward_flops(1, 0, 0)

    # In each of 2 layers, three matrices of 32 x 48 for an active expert, and a row of the router for any.
    assert flops(num_experts_per_tok=3) - flops() == 2 * 2 * 3 * 32 * 48
    assert flops(num_local_experts=5) - flops() == 2 * 2 * 32
