import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.inference.completions import Sampling
from jaxrl.inference.drawing import keep_likely
from jaxrl.tools.demo import MODEL
from jaxrl.training.optimizer import OptimizerConfig, make_schedule
from tests import tiny
from tests.models.families import write_random
from tests.models.loading import TOKENS, VARIATIONS, load

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def our_logits(name, ids):
    model, params, mesh = load(name)

    def run(params, ids):
        hidden, _ = model.forward(params, ids, jnp.arange(ids.size)[None], jnp.full_like(ids, ids.size))
        return hidden @ model.bind(params).unembedding.T

    return model.jit(run, mesh)(params, np.array([ids]))


def their_logits(name, ids, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(name, output_loading_info=True, **options)
    assert not any(report.values())
    return model(torch.tensor([ids])).logits.detach()


@pytest.mark.parametrize("name", VARIATIONS)
def test_logits_of_each_variation(tmp_path, name):
    theirs = their_logits(tiny.write_model(tmp_path, **VARIATIONS[name]), TOKENS)
    np.testing.assert_allclose(our_logits(tmp_path, TOKENS), theirs, atol=1e-4)


def test_longrope_changes_its_factors_where_transformers_does(tmp_path):
    model = jaxrl.load_model(write_random(tmp_path, "phi3", original_max_position_embeddings=12), mesh={"fsdp": 1})
    for ids in (TOKENS[:12], TOKENS[:13]):
        np.testing.assert_allclose(model.apply(model.params, np.array([ids])), their_logits(tmp_path, ids), atol=1e-4)


def test_a_recurrent_layer_skips_padding_on_either_side(tmp_path):
    model = jaxrl.load_model(write_random(tmp_path, "qwen3_5_text", num_hidden_layers=3), mesh={"fsdp": 1})
    logits = model.apply(model.params, np.array([[9] * 3 + TOKENS + [9]]), np.array([[0] * 3 + [1] * 24 + [0]]))
    np.testing.assert_allclose(logits[:, 3:-1], their_logits(tmp_path, TOKENS), atol=1e-4)


def test_logits_of_real_weights():
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(
        "The quick brown fox jumps over the lazy dog. " * 3
    ).input_ids
    np.testing.assert_allclose(our_logits(MODEL, ids), their_logits(MODEL, ids, dtype="float32"), atol=1e-3)


def test_transformers_loads_an_export_as_it_is(configure, tmp_path):
    start = tiny.write_model(tmp_path / "start", **VARIATIONS["tied"], torch_dtype="bfloat16")
    (start / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    (tmp_path / "chat.jinja").write_text(template := "!" + tiny.TEMPLATE)
    tuned = jaxrl.train(
        configure(f"model.name={start}", f"model.chat_template_path={tmp_path / 'chat.jinja'}")
    ).model_dir
    np.testing.assert_allclose(our_logits(tuned, TOKENS), their_logits(tuned, TOKENS), atol=1e-4)
    assert np.abs(our_logits(tuned, TOKENS) - our_logits(start, TOKENS)).max() > 0.01
    assert transformers.AutoTokenizer.from_pretrained(tuned).chat_template == template
    assert transformers.GenerationConfig.from_pretrained(tuned).eos_token_id == [2, 3]


def test_greedy_output_of_real_weights_for_prompts_of_mixed_length():
    prompts = [
        "Hi",
        "What is the capital of France?",
        "List three fruits, and say which of them is your favourite. " * 4,
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    expected = []
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template([tiny.user(prompt)], add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        expected.append(tokenizer.decode(output, skip_special_tokens=True))
    assert jaxrl.generate(jaxrl.load_model(MODEL, mesh={"fsdp": 1}), prompts, max_new_tokens=24) == expected


def test_sampling_filters():
    logits = np.asarray(2 * jax.random.normal(jax.random.key(0), (50, 300)))
    theirs = torch.tensor(logits)
    for warper in (
        transformers.TopKLogitsWarper(40),
        transformers.TopPLogitsWarper(0.8),
        transformers.MinPLogitsWarper(0.1),
    ):
        theirs = warper(None, theirs)
    np.testing.assert_array_equal(keep_likely(logits, Sampling(1, top_k=40, top_p=0.8, min_p=0.1)), theirs)


@pytest.mark.parametrize("steps", [37, 100])
@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        ({"schedule": "constant"}, "constant_with_warmup", {}),
        ({"schedule": "linear", "min_lr_ratio": 0.1}, "polynomial", {"lr_end": 0.05}),
        ({"schedule": "cosine", "min_lr_ratio": 0.1}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        (
            {"schedule": "warmup_stable_decay", "min_lr_ratio": 0.1, "decay_steps": 9},
            "warmup_stable_decay",
            {"min_lr_ratio": 0.1, "num_decay_steps": 9},
        ),
    ],
)
def test_the_rate_at_every_step_is_that_of_the_trainer(ours, name, options, steps, tmp_path):
    peak = 0.5
    warmup = transformers.TrainingArguments(tmp_path, warmup_steps=0.07, use_cpu=True).get_warmup_steps(steps)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=peak)
    (factor,) = transformers.get_scheduler(name, optimizer, warmup, steps, options).lr_lambdas
    schedule = make_schedule(OptimizerConfig(warmup_ratio=0.07, **ours), peak, steps)
    np.testing.assert_allclose(schedule(np.arange(steps)), [peak * factor(step) for step in range(steps)], atol=1e-6)
