import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl.devices.mesh import MeshConfig
from jaxrl.inference.completions import Sampling
from jaxrl.inference.drawing import keep_likely
from jaxrl.inference.engine.scheduler import Hooks
from jaxrl.models.decoder.context import routing_of
from tests.inference.engines import PROMPTS, ScriptedTurns, draw
from tests.models.families import write_family, write_random
from tests.models.loading import load


def uncached_logps(loaded, tokens, temperature=1.0):
    """Every position's distribution, from one causal pass."""
    model, params, mesh = loaded

    def run(params, ids):
        hidden, _ = model.forward(params, ids, jnp.arange(ids.size)[None], jnp.full_like(ids, ids.size))
        return jax.nn.log_softmax(hidden[0] @ model.bind(params).unembedding.T / temperature)

    return np.asarray(model.jit(run, mesh)(params, np.array([[*tokens] + [0] * (48 - len(tokens))])))[: len(tokens)]


def uncached_routes(loaded, drawn):
    """What `drawn.routes` should be, from one causal pass over all the sequences."""
    model, params, mesh = loaded
    ids, places = np.zeros((drawn.lengths.size, 48), int), list(np.ndindex(drawn.lengths.shape))
    for row, place in zip(ids, places, strict=True):
        tokens = [*PROMPTS[place[0]], *drawn.tokens[place]]
        row[: len(tokens)] = tokens

    def run(params, ids):
        _, outputs = model.forward(params, ids, jnp.broadcast_to(jnp.arange(48), ids.shape), jnp.full_like(ids, 48))
        return routing_of(outputs).fingerprints()

    every, time = np.asarray(model.jit(run, mesh)(params, ids)), drawn.tokens.shape[-1]
    routes = [row[len(PROMPTS[prompt]) - 1 :][:time] for row, (prompt, _) in zip(every, places, strict=True)]
    return np.reshape(routes, drawn.routes.shape) * drawn.sampled[..., None]


@pytest.fixture(scope="module")
def loaded(model_dir):
    return load(model_dir)


@pytest.mark.slow
def test_greedy_takes_the_likeliest_token_after_prompts_of_mixed_length(loaded):
    for prompt, tokens in zip(PROMPTS, draw(loaded, Sampling(6, temperature=0.0)).tokens[:, 0], strict=False):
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
    assert drawn.lengths[:, 0].tolist() == [2, 4, 4]
    assert drawn.finished[:, 0].tolist() == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize(("write", "family"), [(write_family, "gemma3_text"), (write_random, "qwen3_5_moe_text")])
def test_turns_and_evictions_give_the_logps_of_an_uncached_pass_on_any_mesh(tmp_path, write, family):
    folder, sampling, stops = write(tmp_path, family), Sampling(36), tuple(range(0, 264, 6))

    def converse(loaded, delay, **sizes):
        turns = ScriptedTurns(sampling.max_new_tokens, delay)
        return draw(loaded, sampling, stops, hooks=Hooks(turns=turns), has_turns=True, **sizes)

    loaded = load(folder)
    drawn = converse(loaded, delay=0, first_cache_tokens=120)
    assert (drawn.sampled.sum(-1) < drawn.lengths).sum() > 4
    for row, member in np.ndindex(drawn.lengths.shape):
        prompt, length = PROMPTS[row], drawn.lengths[row, member]
        tokens, sampled = drawn.tokens[row, member, :length], drawn.sampled[row, member, :length]
        logps = uncached_logps(loaded, [*prompt, *tokens[:-1]])[len(prompt) - 1 :][np.arange(length), tokens]
        np.testing.assert_allclose(drawn.logps[row, member, :length], logps * sampled, atol=1e-4)
    if loaded[0].spec.experts:
        np.testing.assert_array_equal(drawn.routes, uncached_routes(loaded, drawn))

    # Two replicas, each with two key heads over four devices, few slots and the least cache.
    split, tight = load(folder, MeshConfig(data=2, fsdp=2, tensor=2)), {"cache_tokens": 2, "slots": 2}
    crowded = converse(split, delay=0, **tight)
    np.testing.assert_array_equal(crowded.tokens, drawn.tokens)
    np.testing.assert_array_equal(crowded.routes, drawn.routes)
    np.testing.assert_allclose(crowded.logps, drawn.logps, atol=1e-4)
    # When the replies come changes no bit.
    jax.tree.map(np.testing.assert_array_equal, converse(split, delay=5, **tight), crowded)


@pytest.mark.slow
def test_prefilling_does_not_gather_the_recurrent_states_at_every_layer(tmp_path, capfd):
    loaded = load(write_random(tmp_path, "qwen3_5_text", num_hidden_layers=3), MeshConfig(fsdp=4, tensor=2))
    assert draw(loaded, Sampling(1)).lengths.all()
    assert "jit(_prefill)/while" not in capfd.readouterr().err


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
