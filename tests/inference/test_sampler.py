import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl.devices.mesh import MeshConfig
from jaxrl.inference.sampler import Sampling, keep_likely, sample
from tests.models.loading import TOKENS, load

PROMPTS = [TOKENS[:9], TOKENS[9:11], TOKENS[11:16], []]


def draw(loaded, sampling, stop_ids=(), group=3, prompts=PROMPTS):
    model, params, mesh = loaded
    padded, lengths = np.array([x + [5] * (16 - len(x)) for x in prompts]), np.array([len(x) for x in prompts])
    keys = jax.random.split(jax.random.key(0), (len(prompts), group))
    return jax.device_get(
        model.jit(lambda *x: sample(model, sampling, stop_ids, *x), mesh)(params, padded, lengths, keys)
    )


def uncached_logps(loaded, tokens, temperature=1.0):
    """Every position's distribution, from one causal pass."""
    model, params, mesh = loaded

    def run(params, ids):
        hidden, _ = model.forward(params, ids, jnp.arange(ids.size)[None], jnp.full_like(ids, ids.size))
        return jax.nn.log_softmax(hidden[0] @ model.bind(params).unembedding.T / temperature)

    return np.asarray(model.jit(run, mesh)(params, np.array([[*tokens] + [0] * (24 - len(tokens))])))[: len(tokens)]


@pytest.fixture(scope="module")
def loaded(model_dir):
    return load(model_dir)


@pytest.mark.slow
def test_greedy_takes_the_likeliest_token_after_prompts_of_mixed_length(loaded):
    for prompt, tokens in zip(PROMPTS[:3], draw(loaded, Sampling(6, temperature=0.0)).tokens[:, 0], strict=False):
        logps = uncached_logps(loaded, [*prompt, *tokens[:-1]])[len(prompt) - 1 :]
        assert logps.argmax(-1).tolist() == tokens.tolist()


def test_reported_logps_are_those_of_an_uncached_pass_at_the_same_temperature(loaded):
    drawn = draw(loaded, Sampling(6, temperature=0.5))
    for row, member in [(0, 0), (1, 2), (2, 1)]:
        prompt, tokens = PROMPTS[row], drawn.tokens[row, member]
        logps = uncached_logps(loaded, [*prompt, *tokens[:-1]], 0.5)[len(prompt) - 1 :]
        np.testing.assert_allclose(drawn.logps[row, member], logps[np.arange(6), tokens], atol=1e-4)
    assert len({tuple(tokens) for tokens in drawn.tokens[0]}) == 3


@pytest.mark.slow
def test_any_stop_id_ends_a_completion_and_is_part_of_it(loaded):
    free = draw(loaded, Sampling(4)).tokens
    stops = (int(free[0, 0, 1]), int(free[1, 0, 3]))
    drawn = draw(loaded, Sampling(4), stops)
    assert drawn.tokens[0, 0].tolist() == [*free[0, 0, :2], 0, 0]
    assert drawn.lengths[:, 0].tolist() == [2, 4, 4, 0]
    assert drawn.finished[:3, 0].tolist() == [True, True, False]


@pytest.mark.slow
def test_a_mesh_draws_the_same_tokens(loaded, model_dir):
    sharded = draw(load(model_dir, MeshConfig(data=2, fsdp=2, tensor=2)), Sampling(4))
    np.testing.assert_array_equal(sharded.tokens, draw(loaded, Sampling(4)).tokens)


@pytest.mark.slow
def test_frequencies_fit_the_distribution_and_later_tokens_are_drawn_afresh(loaded):
    drawn = draw(loaded, Sampling(2, temperature=0.7, top_k=12), group=6000, prompts=PROMPTS[:1]).tokens[0]
    first = np.bincount(drawn[:, 0]).argmax()
    for context, tokens in [(PROMPTS[0], drawn[:, 0]), ([*PROMPTS[0], first], drawn[drawn[:, 0] == first, 1])]:
        probabilities = np.exp(np.float64(uncached_logps(loaded, context, 0.7)[-1]))
        top = np.argsort(-probabilities)[:12]
        expected = len(tokens) * probabilities[top] / probabilities[top].sum()
        assert stats.chisquare(np.bincount(tokens, minlength=264)[top], expected).pvalue > 0.01


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_k": 2}, [1, 2]),
        ({"top_k": 9}, [0, 1, 2, 3]),
        ({"top_p": 0.85}, [0, 1, 2]),
        ({"top_p": 0.75}, [1, 2]),
        ({"top_p": 0.0}, [1]),
        ({"min_p": 0.2}, [0, 1, 2]),
        ({"top_k": 2, "top_p": 0.6}, [1]),
    ],
)
def test_filters_on_a_worked_example(options, kept):
    logits = keep_likely(jnp.log(jnp.array([0.15, 0.5, 0.3, 0.05])), Sampling(1, **options))
    assert np.flatnonzero(np.isfinite(logits)).tolist() == kept
