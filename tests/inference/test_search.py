import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxrl import UserError
from jaxrl.inference.completions import Sampling
from jaxrl.inference.search.config import GenerationConfig, Search, read_search
from jaxrl.inference.search.rules import apply_rules
from jaxrl.inference.search.search import _largest
from jaxrl.models import layers
from jaxrl.models.seq2seq.model import EncoderDecoder
from tests import tiny_seq2seq as tiny
from tests.objectives.seq2seq.running import Loaded

EOS, VOCABULARY = 1, 12
SOURCES = [[4, 5, 6, 7, 8, EOS], [9, EOS], [11, 10, 4, EOS]]
BART = EncoderDecoder.read_spec(tiny.FAMILIES["bart"] | {"vocab_size": 22})


@pytest.fixture(scope="module")
def flan(model_of):
    return Loaded(model_of("flan"))


def logps_without_a_cache(loaded, source, targets, start=0):
    """The log-probabilities at each place of targets of one length."""
    sources = np.array([source] * len(targets))
    inputs = np.array([[start, *target[:-1]] for target in targets])
    batch = {"input_ids": sources, "attention_mask": np.ones_like(sources), "decoder_input_ids": inputs}
    return np.asarray(jax.nn.log_softmax(loaded.logits(batch)))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "on_cpu"), [("flan", False), ("bart", True)])
def test_greedy_search_takes_the_top_token_of_a_whole_pass(model_of, family, on_cpu, monkeypatch):
    monkeypatch.setattr(layers, "runs_on_cpu", lambda: on_cpu)
    loaded = Loaded(model_of(family))
    *found, filler = loaded.search(Search(0, (), 9), [SOURCES[0], SOURCES[0][::-1], []])
    assert filler == []
    for source, tokens in zip([SOURCES[0], SOURCES[0][::-1]], found, strict=True):
        assert logps_without_a_cache(loaded, source, [tokens])[0].argmax(-1).tolist() == tokens
        assert len(tokens) == 9


@pytest.mark.slow
def test_beams_wide_enough_for_every_text_find_the_best_one(flan):
    search = Search(0, (EOS,), 3, num_beams=VOCABULARY**2, length_penalty=0.5, early_stopping="never")
    texts = list(itertools.product(range(VOCABULARY), repeat=3))
    for source, found in zip(SOURCES, flan.search(search, SOURCES), strict=True):
        logps = np.take_along_axis(logps_without_a_cache(flan, source, texts), np.array(texts)[..., None], -1)[..., 0]
        ends = [text.index(EOS) + 1 if EOS in text else 3 for text in texts]
        best = max(range(len(texts)), key=lambda n: logps[n, : ends[n]].sum() / ends[n] ** 0.5)
        assert found == list(texts[best][: ends[best]])


def test_samples_follow_the_tempered_top_k_distribution(flan):
    search = Search(0, (EOS,), 1, sampling=Sampling(1, temperature=2.0, top_k=4))
    counts = np.bincount(np.ravel(flan.search(search, [SOURCES[1]] * 2000)), minlength=VOCABULARY)
    logps = logps_without_a_cache(flan, SOURCES[1], [[0]])[0, 0]
    expected = np.exp(logps / 2) * (logps >= np.sort(logps)[-4])
    np.testing.assert_allclose(counts / 2000, expected / expected.sum(), atol=0.04)
    assert np.count_nonzero(counts) == 4


@pytest.mark.parametrize(
    ("options", "time", "allowed"),
    [
        ({"no_repeat_ngram_size": 1}, 2, [1, 4, 5]),
        ({"no_repeat_ngram_size": 2}, 5, [0, 1, 2, 4, 5]),
        ({"no_repeat_ngram_size": 3}, 6, [0, 1, 2, 3, 5]),
        ({"no_repeat_ngram_size": 3}, 0, [0, 1, 2, 3, 4, 5]),
        ({"min_new_tokens": 3}, 2, [0, 2, 3, 4, 5]),
        ({"min_new_tokens": 3}, 3, [0, 1, 2, 3, 4, 5]),
        ({"forced_bos_token_id": 0, "no_repeat_ngram_size": 1}, 0, [0]),
        ({"forced_bos_token_id": 4, "forced_eos_ids": (1,)}, 7, [1]),
    ],
)
def test_the_rules_allow_these_tokens(options, time, allowed):
    history = jax.numpy.array([0, 2, 3, 4, 5, 2, 3, 0, 0])
    scores = apply_rules(Search(0, (1,), 8, **options), jax.numpy.zeros(6), history, jax.numpy.array(time))
    assert np.flatnonzero(np.isfinite(scores)).tolist() == allowed


def test_the_blocked_top_k_is_exact_even_with_ties():
    values = np.random.default_rng(0).integers(0, 900, 5000).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(_largest, static_argnums=1)(values, 9), jax.lax.top_k(values, 9))


def test_the_model_s_config_is_followed_unless_it_is_changed():
    settings = {"decoder_start_token_id": 2, "eos_token_id": 2, "forced_bos_token_id": 0, "forced_eos_token_id": 2}
    settings |= {"max_length": 42, "min_length": 6, "num_beams": 4, "length_penalty": 2.0, "temperature": 0.7}
    own = Search(2, (2,), 41, 5, 4, 2.0, forced_bos_token_id=0, forced_eos_ids=(2,))
    assert read_search(settings, GenerationConfig(), BART, 9) == own
    changed = read_search(settings, GenerationConfig(num_beams=1, do_sample=True, max_new_tokens=7), BART, 9)
    assert changed == replace(own, num_beams=1, max_new_tokens=7, sampling=Sampling(7, 0.7, top_k=50))
    assert read_search({"eos_token_id": [2, 3]}, GenerationConfig(), BART, 9) == Search(2, (2, 3), 9)


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"bad_words_ids": [[3]]}, {}, r"bad_words_ids=\[\[3\]\], which jaxrl does not implement"),
        ({"num_beams": 0}, {}, "generation config has num_beams=0"),
        ({"num_beams": 4}, {"do_sample": True}, "does not sample beams"),
        ({}, {"top_k": 5}, "top_k has no effect without do_sample"),
        ({}, {"length_penalty": 2}, "length_penalty has no effect without num_beams"),
        ({}, {"max_new_tokens": 65}, "max_new_tokens is 65, but the model has 64 positions"),
        ({}, {"min_new_tokens": 10}, "min_new_tokens is above max_new_tokens"),
        ({}, {"forced_bos_token_id": 22}, "forced_bos_token_id is 22, but the model has only 22"),
    ],
)
def test_a_search_that_cannot_be_done_is_refused_by_name(settings, changes, message):
    with pytest.raises(UserError, match=message):
        read_search(settings, GenerationConfig(**changes), BART, 9)
