import json
import re

import jax
import numpy as np
import pytest
import sacrebleu

import jaxrl
from jaxrl.devices.slices import parse_slice
from jaxrl.objectives.seq2seq.scores import text_scores
from jaxrl.tools.plan.blueprint import Blueprint
from jaxrl.tools.plan.planner import plan
from jaxrl.training.config_file import dump_config, load_config
from jaxrl.training.evaluation import evaluate
from tests import tiny_seq2seq as tiny
from tests.tiny import read_metrics, write_lines
from tests.training.processes import finish, hosts
from tests.training.runs import assert_same_run, interrupted

ROWS = tiny.pairs(7)
BEAMS = "objective.generation_config={num_beams: 3, no_repeat_ngram_size: 2, min_new_tokens: 6}"


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_a_run_with_dropout_learns_resumes_bit_for_bit_and_keeps_its_languages(configure, tmp_path):
    rows = [{"source": letter, "target": f"{letter} a b c"} for letter in "defg"]
    settings = "objective.disable_dropout=false", "train.steps=60", "train.log_every=20", "optimizer.learning_rate=1e-2"
    whole = configure(*settings, f"output_dir={tmp_path / 'whole'}", family="mbart25")
    result = jaxrl.train(whole, train_data=rows, eval_data=rows)
    assert result.metrics["eval/bleu"] == pytest.approx(100)
    assert result.metrics["eval/gen_len"] == 5
    assert [line["prediction"] for line in read_lines(tmp_path / "whole/predictions.jsonl")] == [
        x["target"] for x in rows
    ]

    interrupted(configure(*settings, family="mbart25"), 20, train_data=rows, eval_data=rows)
    jaxrl.train(configure(*settings, family="mbart25"), train_data=rows, eval_data=rows)
    assert_same_run(tmp_path / "run", tmp_path / "whole")

    tuned = jaxrl.load_model(result.model_dir)
    assert (tuned.tokenizer.src_lang, tuned.tokenizer.tgt_lang) == ("en_XX", "ro_RO")
    assert jaxrl.generate(tuned, ["f"], max_new_tokens=3) == ["f a b"]


@pytest.mark.slow
@pytest.mark.parametrize("search", [BEAMS, "objective.generation_config={do_sample: true, top_p: 0.9}"])
def test_predictions_keep_the_input_order_and_are_the_same_on_a_mesh(configure, tmp_path, search):
    def predict(name, *overrides):
        metrics = evaluate(
            configure(search, *overrides, family="flan"), eval_data=ROWS, predictions=str(tmp_path / name)
        )
        return metrics, read_lines(tmp_path / name)

    metrics, lines = predict("alone")
    assert [(line["place"], line["source"], line["target"]) for line in lines] == [
        (f"eval_data row {n}", *x.values()) for n, x in enumerate(ROWS)
    ]
    texts = [line["prediction"] for line in lines]
    assert len(set(texts)) > 2
    assert metrics["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, [[row["target"] for row in ROWS]]).score)
    assert predict("mesh", "mesh={fsdp: 2, tensor: 2}", "train.batch_size=2") == (
        pytest.approx(metrics, rel=1e-5),
        lines,
    )


@pytest.mark.slow
@pytest.mark.long
def test_two_hosts_train_and_predict_as_one_process_does(configure, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", ROWS)
    settings = BEAMS, f"data.train={data}", f"data.eval={data}", "model.lora={rank: 2}"
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'alone'}", family="flan"))
    (tmp_path / "config.yaml").write_text(dump_config(configure(*settings, "mesh={fsdp: 2}", family="flan")))
    with hosts(tmp_path / "config.yaml", count=2) as processes:
        finish(processes, 0, 0)
    assert_same_run(tmp_path / "run", tmp_path / "alone", tolerance=1e-4)
    assert read_lines(tmp_path / "run/predictions.jsonl") == read_lines(tmp_path / "alone/predictions.jsonl")
    assert read_metrics(tmp_path / "run")[-1]["grad_norm"] > 0


def test_a_model_that_gives_nan_is_an_error_and_not_a_text(model_of):
    model = jaxrl.load_model(model_of("t5"), mesh={"fsdp": 1})
    broken = jax.tree.map(lambda weight: weight * np.nan, model.params)
    with pytest.raises(jaxrl.RunError, match="non-finite"):
        jaxrl.generate(model, ["a"], params=broken, max_new_tokens=2)


def test_generating_again_with_another_seed_compiles_nothing(model_of, monkeypatch):
    model = jaxrl.load_model(model_of("t5"), mesh={"fsdp": 1})
    first = jaxrl.generate(model, ["a"], max_new_tokens=6, temperature=5.0)
    monkeypatch.setattr("jaxrl.inference.search.inputs.run_search", lambda *_, **__: pytest.fail("it was traced again"))
    again, other = (jaxrl.generate(model, ["a"], max_new_tokens=6, temperature=5.0, seed=seed) for seed in (0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    ("prompt", "message"), [(" ", "source is empty"), ("a " * 70, "73 tokens, but the model has 64")]
)
def test_a_prompt_that_cannot_be_read_is_refused(model_of, prompt, message):
    model = jaxrl.load_model(model_of("bart"), mesh={"fsdp": 1})
    with pytest.raises(jaxrl.UserError, match=message):
        jaxrl.generate(model, [prompt])


def test_rouge_is_a_mean_f_measure_and_bleu_splits_chinese():
    scores = text_scores(["the cats sat", ""], ["the cat sat down", "a dog"], None)
    assert [scores[name] for name in ("rouge1", "rouge2", "rougeL")] == pytest.approx([300 / 7, 40, 300 / 7])
    assert text_scores(["我今天很高兴"], ["我今天很高兴"], "zh_CN")["bleu"] == pytest.approx(100)


@pytest.fixture
def shaped(tmp_path):
    """A config whose model folder holds nothing but `config.json`, and whose data does not exist."""

    def shaped(family, objective, *overrides):
        (tmp_path / "config.json").write_text(json.dumps(tiny.FAMILIES[family] | {"vocab_size": 1024, "d_model": 128}))
        data = {"train": "-", "eval": "-", "max_source_length": 64, "max_target_length": 24}
        return load_config({"model": {"name": tmp_path}, "objective": {"name": objective}, "data": data}, overrides)

    return shaped


@pytest.mark.tpu_compiler
def test_a_plan_covers_training_and_beam_search(shaped):
    result = plan(shaped("mbart50", "seq2seq", BEAMS, "objective.label_smoothing=0.1"), "v5e-4")
    assert result.fits
    assert set(result.program_peak_bytes) == {"accumulate", "update", "evaluate", "generate"}
    # Keys and values of 2 layers and 2 rows, over the source and 3 beams, in bfloat16.
    assert result.kv_cache_bytes == 2 * 2 * 2 * (64 + 3 * 24) * 128 * 2


@pytest.mark.tpu_compiler
def test_beam_search_on_a_tpu_never_copies_or_gathers_its_cache(shaped):
    blueprint = Blueprint(
        shaped("flan", "seq2seq", BEAMS, "mesh.tensor=2", "train.batch_size=10"), parse_slice("v6e-4")
    )
    text = next(lowered for name, lowered, _ in blueprint.lowered() if name == "generate").compile().as_text()
    cache = r"= bf16\[2,5,2,72,4\]\S* "
    assert re.search(cache + r"dynamic-update-slice\(", text)
    assert not re.search(cache + r"(copy|gather|all-gather)\(", text)


@pytest.mark.tpu_compiler
def test_dpo_compiles_for_a_tpu(shaped):
    assert plan(shaped("t5", "dpo", "data.eval=null"), "v4-8").fits
