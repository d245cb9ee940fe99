"""T5, BART and mBART against transformers: logits, training steps, searches and exports."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl.data.seq2seq.collator import Seq2SeqCollator
from jaxrl.inference.search.config import GenerationConfig, read_search
from jaxrl.models.seq2seq.positions import relative_buckets
from jaxrl.training.config_file import load_config
from jaxrl.training.evaluation import evaluate
from tests import tiny_seq2seq as tiny
from tests.objectives.seq2seq.running import Loaded
from tests.tiny import read_metrics

pytestmark = pytest.mark.parity

TEXTS = [
    {"source": "translate English to Romanian: The house is very old.", "target": "Casa este foarte veche."},
    {"source": "translate English to Romanian: Thank you.", "target": "Vă mulțumesc frumos pentru tot ajutorul."},
]


def peer(name, **options):
    from transformers import AutoModelForSeq2SeqLM

    model, loading = AutoModelForSeq2SeqLM.from_pretrained(name, output_loading_info=True, **options)
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]
    return model.eval()


def peer_batch(name, rows, **languages):
    """With no decoder inputs, so that transformers shifts the labels itself."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, **languages)
    sources, targets = ([row[key] for row in rows] for key in ("source", "target"))
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return batch


def assert_same_logits(name, rows, **languages):
    ours, batch = Loaded(name), peer_batch(name, rows, **languages)
    expected, real = peer(name)(**batch), batch["labels"].numpy() != -100
    collated = Seq2SeqCollator(ours.pretrained.tokenizer, max_source_length=24, max_target_length=24, **languages)(rows)
    logits = ours.logits(collated)
    np.testing.assert_allclose(logits[:, : real.shape[1]][real], expected.logits.detach().numpy()[real], atol=1e-3)
    assert float(jaxrl.cross_entropy(logits, collated["labels"]).mean()) == pytest.approx(
        expected.loss.item(), abs=1e-4
    )


def assert_same_steps(config, rows, tolerance, **languages):
    """The losses and gradient norms of three AdamW steps, and then the export's logits in transformers."""
    import torch

    result, model, size = jaxrl.train(config, train_data=rows), peer(config.model.name), config.train.batch_size
    optimizer = torch.optim.AdamW(model.parameters(), config.optimizer.learning_rate, weight_decay=0.0)
    lines = read_metrics(Path(result.output_dir))
    assert len(lines) == 3
    for step, line in enumerate(lines):
        batch = peer_batch(config.model.name, rows[step * size :][:size], **languages)
        logits, smoothing = model(**batch).logits, config.objective.label_smoothing
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"], label_smoothing=smoothing)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        assert line["loss"] == pytest.approx(loss.item(), abs=tolerance)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=10 * tolerance)
    with torch.no_grad():
        assert peer(result.model_dir)(**batch).loss.item() == pytest.approx(model(**batch).loss.item(), abs=tolerance)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_tiny_models_give_the_same_logits(tmp_path, family):
    assert_same_logits(tiny.write_model(tmp_path, family), tiny.pairs(3), **tiny.languages(family))


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-base"])
def test_real_models_give_the_same_logits(name):
    assert_same_logits(name, TEXTS)


@pytest.mark.parametrize("family", ["flan", "mt5", "bart"])
def test_a_model_that_transformers_built_and_saved_loads(tmp_path, family):
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    config = AutoConfig.for_model(**tiny.FAMILIES[family], vocab_size=24)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path)
    tiny.tokenizer(family).save_pretrained(tmp_path)
    assert_same_logits(tmp_path, tiny.pairs(3))


@pytest.mark.parametrize(("family", "smoothing"), [("flan", 0.0), ("mbart25", 0.2)])
def test_three_steps_and_the_export_agree(tmp_path, family, smoothing):
    settings = tiny.settings(tmp_path, tiny.write_model(tmp_path / "model", family), family)
    config = load_config(settings, [f"objective.label_smoothing={smoothing}"])
    assert_same_steps(config, tiny.pairs(12), 1e-4, **tiny.languages(family))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("count", "distance"), [(32, 128), (8, 12), (64, 256), (32, 1024)])
def test_every_distance_falls_in_the_same_bucket(count, distance, causal):
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    offsets = np.arange(-1100, 1100)
    expected = T5Attention._relative_position_bucket(torch.tensor(offsets), not causal, count, distance)
    np.testing.assert_array_equal(relative_buckets(offsets, count, distance, causal=causal), expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("flan", {"min_length": 5, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3}),
        ("flan", {"num_beams": 3}),
        ("t5", {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 3}),
        ("flan", {"num_beams": 2, "length_penalty": 0.6, "early_stopping": "never", "eos_token_id": [1, 5]}),
        ("flan", {"num_beams": 3, "length_penalty": -0.5, "min_new_tokens": 3, "repetition_penalty": 1.5}),
        ("bart", {"num_beams": 4, "forced_bos_token_id": 0, "forced_eos_token_id": 2, "no_repeat_ngram_size": 1}),
    ],
)
def test_searches_choose_the_same_tokens(tmp_path, family, options):
    import transformers

    ours, rows = Loaded(tiny.write_model(tmp_path, family)), tiny.pairs(24)
    settings = ours.pretrained.generation_settings | {"max_length": 14} | options
    search = read_search(settings, GenerationConfig(), ours.model.spec, 99)
    found = ours.search(search, ours.pretrained.tokenizer([row["source"] for row in rows]).input_ids)

    model, batch = peer(tmp_path), peer_batch(tmp_path, rows)
    del batch["labels"]
    model.generation_config = transformers.GenerationConfig(**settings)
    for tokens, expected in zip(found, model.generate(**batch)[:, 1:].tolist(), strict=True):
        end = next((place + 1 for place, id in enumerate(expected) if id in search.stop_ids), len(expected))
        assert tokens == expected[:end]


@pytest.mark.parametrize(("family", "key"), [("mbart25", "decoder_start_token_id"), ("mbart50", "forced_bos_token_id")])
def test_mbart_predicts_in_the_target_language(tmp_path, family, key):
    model = tiny.write_model(tmp_path / "model", family)
    # Left to itself, a random model only repeats its input.
    search = {"num_beams": 2, "no_repeat_ngram_size": 1, "min_new_tokens": 24, "max_new_tokens": 30}
    rows, tokenizer = tiny.pairs(6), tiny.tokenizer(family)
    config = load_config(tiny.settings(tmp_path, model, family), [f"objective.generation_config={search}"])
    metrics = evaluate(config, eval_data=rows, predictions=str(tmp_path / "out.jsonl"))
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]

    batch, reference = peer_batch(model, rows, **tiny.languages(family)), peer(model)
    assert metrics["loss"] == pytest.approx(reference(**batch).loss.item(), abs=1e-4)
    del batch["labels"]
    expected = reference.generate(**batch, **search, **{key: tokenizer.lang_code_to_id["ro_RO"]})
    texts = [text.strip() for text in tokenizer.decode(expected, skip_special_tokens=True)]
    assert [line["prediction"] for line in lines] == texts
    assert any(texts)


def test_t5_small_translates_alike():
    ours, sources = jaxrl.load_model("google-t5/t5-small"), [row["source"] for row in TEXTS]
    changes, tokenizer = {"num_beams": 4, "max_new_tokens": 16}, ours.tokenizer
    expected = peer("google-t5/t5-small").generate(**tokenizer(sources, padding=True, return_tensors="pt"), **changes)
    assert jaxrl.generate(ours, sources, **changes) == tokenizer.decode(expected, skip_special_tokens=True)


def test_dpo_scores_each_answer_as_transformers_does(tmp_path):
    model, rows = tiny.write_model(tmp_path / "model", "bart"), tiny.pairs(6)
    pairs = [{"prompt": x["source"], "chosen": x["target"], "rejected": "a " + x["target"]} for x in rows]
    metrics = evaluate(load_config(tiny.settings(tmp_path, model) | {"objective": {"name": "dpo"}}), eval_data=pairs)
    for side in ("chosen", "rejected"):
        batch = peer_batch(model, [{"source": pair["prompt"], "target": pair[side]} for pair in pairs])
        total = peer(model)(**batch).loss.item() * (batch["labels"] != -100).sum().item()
        assert metrics[f"logps/{side}"] == pytest.approx(-total / len(pairs), rel=1e-5)
