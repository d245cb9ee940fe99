"""The shape annotations are true. The programs here are traced, and never compiled."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import jaxrl
from jaxrl.collate import rows, seq2seq
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.inference import completions, reward_model
from jaxrl.inference.completions import Sampling
from jaxrl.inference.engine.engine import traced_programs
from jaxrl.inference.engine.programs import EnginePrograms, PromptRows
from jaxrl.inference.engine.shape import engine_shape
from jaxrl.inference.loaded import ModelHandle
from jaxrl.inference.search import search
from jaxrl.inference.search.config import Search
from jaxrl.losses import dpo, grpo
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.lora import EMBEDDING, Lora
from jaxrl.models.registry import MODELS
from jaxrl.models.vision.model import VisionLanguageModel
from tests import shapes, tiny, tiny_seq2seq, tiny_vision, tiny_xlnet
from tests.models.families import settings_of
from tests.test_public_api import CALLS, PAIRS

PACKAGES = ["losses", "collate", "ops", "models", "inference"]
# These work on text and finished arrays, which cannot be traced.
ON_THE_HOST = {
    f"jaxrl.inference.{name}" for name in ("engine.scheduler", "generation", "rows", "samples", "search.inputs")
} | {"jaxrl.models.vision.tiling"}
# No two of these are equal, so that an annotation cannot take one axis for another.
ROWS, GROUP, LENGTH, STEPS = 3, 5, 128, 7


def ints(*shape):
    return jnp.zeros(shape, jnp.int32)


def keys(*shape):
    return jax.random.split(jax.random.key(0), shape)


def model_and_params(settings, model_class=None, **options):
    model_class = model_class or MODELS[settings["model_type"]]
    model = model_class(model_class.read_spec(settings), **options)
    return model, jax.tree.map(jnp.zeros_like, model.shapes)


def public_functions():
    for name, (function, *inputs) in CALLS.items():
        # Some cases hold the function as it was before it was checked.
        function = getattr(jaxrl, name) if getattr(function, "__name__", None) == name else function
        function(*jax.tree.map(jnp.asarray, inputs))


def losses():
    pairs, tokens, lengths = jnp.zeros(ROWS), jnp.zeros((ROWS, STEPS)), ints(ROWS)
    for name, variant in dpo.VARIANTS.items():
        options = {"loss_type": name, "label_smoothing": 0.1 if variant.uses_smoothing else 0.0}
        jaxrl.dpo_loss(*[pairs] * 4, chosen_lengths=lengths, rejected_lengths=lengths, **options)
    for name in dpo.DIVERGENCES:
        jaxrl.dpo_loss(*[pairs] * 4, f_divergence_type=name, example_mask=pairs == 0)
    for loss in (jaxrl.simpo_loss, jaxrl.orpo_loss):
        loss(pairs, pairs, lengths, lengths)
    jaxrl.cpo_loss(pairs, pairs, chosen_lengths=lengths)
    jaxrl.kto_loss(pairs, pairs, pairs == 0, 0.0, example_mask=pairs == 0)
    jaxrl.cross_entropy(tokens, lengths)
    for name in grpo.VARIANTS:
        for advantages, level in [(pairs, "token"), (tokens, "sequence")]:
            options = {"loss_type": name, "importance_sampling_level": level, "epsilon_high": 2.0, "beta": 0.1}
            jaxrl.grpo_loss(tokens, tokens, advantages, tokens == 0, ref_logps=tokens, **options).mean()


def score_and_sample(model, params, image_inputs=None):
    ids = ints(ROWS, LENGTH)
    packed = rows.Packed(ids, ids, ids, ids == 0, image_inputs)

    def loss(params):
        logps = model.score(params, rows.decoder_rows(packed)).logps
        return rows.sum_by_answer(logps, packed, 2, GROUP).sum() + rows.by_answer(logps, packed, GROUP, STEPS).sum()

    jax.grad(loss)(params)
    mesh = make_mesh(MeshConfig(fsdp=1), jax.devices())
    sizes = {"prompts": ROWS, "prompt_width": LENGTH, "group": GROUP, "new_tokens": STEPS, "has_turns": True}
    sampling = Sampling(STEPS, top_k=9, top_p=0.9, min_p=0.1)
    shape = engine_shape(model, mesh, **sizes, image_tokens=STEPS)
    programs, prompts = EnginePrograms(model, mesh, shape, sampling, (2,)), PromptRows(ids, ints(ROWS), image_inputs)
    block = jax.tree.map(lambda x: x[:1], image_inputs and image_inputs._replace(sources=ints(1, shape.image_tokens)))
    list(traced_programs(programs, model.abstract_params(mesh), prompts, block))
    completions.no_images((ROWS, GROUP))


def decoder(family, kernel):
    lora = Lora(rank=6, alpha=1, token_rows=((EMBEDDING, (8, 9)),))
    score_and_sample(*model_and_params(settings_of(family), kernel=kernel, lora=lora))


def loaded_model():
    model, params = model_and_params(tiny.SETTINGS)
    mesh = make_mesh(MeshConfig(fsdp=1), jax.devices())
    model.random_params(jax.random.key(0), model.abstract_params(mesh), 0.02)
    loaded = jaxrl.LoadedModel(ModelHandle(None, model, mesh), params)
    jaxrl.concatenated_forward(loaded.apply, params, jax.tree.map(jnp.asarray, PAIRS))
    jaxrl.token_logps(loaded.hidden_states(params, ints(ROWS, STEPS)), loaded.unembedding(params), ints(ROWS, STEPS))


def score_head():
    model = LanguageModel(LanguageModel.read_spec(tiny.SETTINGS).with_score_head())
    ids = ints(ROWS, LENGTH)
    packed = rows.Packed(ids, ids, ids, ids == 0)
    reward_model.score_rows(model, jax.tree.map(jnp.zeros_like, model.shapes), packed)


def vision(family):
    settings, *_ = tiny_vision.NEWER_FAMILIES.get(family) or tiny_vision.settings_of(family)
    model, params = model_and_params(settings, VisionLanguageModel)
    spec = model.spec.vision
    pixels, places = (
        jnp.zeros((ROWS, 2, 3, spec.tile_size, spec.tile_size)),
        ints(ROWS, 2, 4) if spec.is_packed else None,
    )
    score_and_sample(model, params, rows.ImageInputs(ints(ROWS, LENGTH), ints(ROWS), pixels, places=places))


def encoder_decoder(family, options):
    model, params = model_and_params(tiny_seq2seq.FAMILIES[family] | {"vocab_size": 50})
    sources = seq2seq.Padded(ints(ROWS, 11), ints(ROWS))
    targets = seq2seq.Padded(ints(ROWS, GROUP, STEPS), ints(ROWS, GROUP))
    batch = seq2seq.seq2seq_inputs(seq2seq.Seq2SeqRows(sources, targets, ints(ROWS)), 0, None)
    hidden = model.forward(params, batch, jax.random.key(0))
    model.score(params, hidden, batch["labels"])
    model.lead_over_mean(params, hidden, batch["labels"])
    rules = Search(0, (1,), STEPS, no_repeat_ngram_size=2, **options)
    search.run_search(model, rules, params, sources, keys(ROWS))


def xlnet():
    model, params = model_and_params(tiny_xlnet.SETTINGS)
    batch = jaxrl.permutation_batch(jax.random.key(0), ints(ROWS, 12), num_predict=GROUP)
    model.predict(params, batch, ints(ROWS, 12), ints(ROWS) == 0, model.empty_memory(ROWS, STEPS), reuse_len=6)


PROGRAMS = [
    public_functions,
    losses,
    partial(decoder, "llama", "xla"),
    partial(decoder, "gemma2", "interpreted"),
    partial(decoder, "qwen3_5_moe_text", "xla"),
    partial(decoder, "gpt_oss", "interpreted"),
    partial(vision, "idefics3"),
    partial(vision, "llava_next"),
    partial(vision, "qwen3_vl"),
    partial(vision, "gemma3"),
    partial(vision, "gemma4"),
    partial(encoder_decoder, "flan", {"num_beams": GROUP}),
    partial(encoder_decoder, "bart", {"sampling": Sampling(STEPS)}),
    xlnet,
    loaded_model,
    score_head,
]


def test_the_annotations_hold_in_every_module_that_can_be_traced(monkeypatch):
    functions = shapes.annotated_functions(PACKAGES)
    mistakes = shapes.check_calls(functions, monkeypatch)
    for program in PROGRAMS:
        jax.eval_shape(program)
    wrong = [text for found in mistakes.values() for text in found.values()]
    assert not wrong, "\n".join(wrong)
    assert {x.__module__ for x in functions} - {x.__module__ for x in mistakes} == ON_THE_HOST


def test_a_wrong_annotation_is_caught():
    def transpose(x: Float[Array, "rows columns"]) -> Float[Array, "rows columns"] | None:
        return x.T

    mistakes = {}
    shapes.checked(transpose, mistakes)(jnp.zeros((2, 2)))
    assert not mistakes[transpose]
    shapes.checked(transpose, mistakes)(jnp.zeros((2, 3)))
    assert list(mistakes[transpose]) == ["return"]
