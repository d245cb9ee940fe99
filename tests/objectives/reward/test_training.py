"""Training a reward model. `tests/parity/reward` compares it with TRL, transformers and PEFT."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.errors import UserError
from jaxrl.training.job import Job
from tests import tiny, tiny_reward, tiny_seq2seq, tiny_vision
from tests.models.families import write_random
from tests.objectives.gradients import assert_same, first_batch
from tests.tiny import BOS, EOS, assistant, user
from tests.training.runs import assert_same_run, interrupted

REWARD = "objective={name: reward}"
PAIRS = [pair | {"margin": n / 4} for n, pair in enumerate(tiny.text_pairs(8))]


def read(config, rows=None):
    return Job(config, jax.devices()).read("train", train_data=rows)["train"]


def scored_tokens(example):
    return np.concatenate(example.answers)[example.trained].tolist()


@pytest.mark.slow
def test_a_batch_has_the_loss_of_its_texts_one_by_one_however_it_is_split(configure, tmp_path):
    folder = tiny_reward.write_model(tmp_path / "m")
    rows = [
        *PAIRS[:3],
        {"prompt": "Empty?", "chosen": "", "rejected": "no"},
        {"chosen": "The sky is blue", "rejected": "The sky is red"},
        {"chosen": "Nothing", "rejected": "in common"},
        {"prompt": [user("Hi")], "chosen": [assistant("a")], "rejected": [assistant("b"), user("c")]},
        {"chosen": [user("one"), assistant("a")], "rejected": [user("two"), assistant("a")]},
    ]
    settings = REWARD, "objective.center_rewards_coefficient=0.1", f"model.name={folder}", "train.batch_size=8"
    whole = first_batch(configure(*settings, "data.row_length=384"), rows, prepare=lambda params: params)

    texts = [x.get("prompt", x[side][:0]) + x[side] for x in rows for side in ("chosen", "rejected")]
    chosen, rejected = tiny_reward.scores_of(folder, texts).reshape(-1, 2).T
    lead = chosen - rejected
    losses = np.logaddexp(0, [row.get("margin", 0) for row in rows] - lead) + 0.1 * (chosen + rejected) ** 2
    expected = {"accuracy": np.mean(lead > 0), "margin": lead.mean(), "mean_reward": np.mean([chosen, rejected])}
    expected |= {"min_reward": np.min([chosen, rejected]), "max_reward": np.max([chosen, rejected])}
    assert whole.loss == pytest.approx(losses.mean(), rel=1e-5)
    assert whole.metrics == pytest.approx(expected, abs=1e-5)

    other = configure(*settings, "data.packing=false", "mesh={data: 2, fsdp: 2, tensor: 2}")
    split = first_batch(other, rows, prepare=lambda params: params)
    assert (whole.microbatches, split.microbatches) == (1, 2)
    assert_same(split, whole)


@pytest.mark.parametrize(("pad", "text"), [("</s>", "yz"), (None, "yz"), ("<pad>", ["</s>", "</s>"])])
def test_the_last_token_that_is_not_padding_is_scored(configure, tmp_path, pad, text):
    folder = tiny.write_tokenizer(tiny.write_model(tmp_path / "m"), pad=pad)
    rows = [{"prompt": "x", "chosen": "y", "rejected": "z</s>"}]
    (example,) = read(configure(REWARD, f"model.name={folder}"), rows).examples
    assert (example.prompt[0], *(answer[1:].tolist() for answer in example.answers)) == (BOS, [EOS], [EOS])
    assert scored_tokens(example) == [tiny.VOCABULARY[token] for token in text]


def test_a_classifiers_own_pad_token_wins_over_its_tokenizers(configure, tmp_path):
    folder = tiny_reward.write_model(tmp_path / "m", pad=None, pad_token_id=tiny.PAD)
    assert scored_tokens(read(configure(REWARD, f"model.name={folder}"), PAIRS[:1]).examples[0]) == [EOS, EOS]


def test_a_pair_over_the_limit_is_dropped_unless_it_may_be_cut(configure):
    rows = [{"prompt": "p" * n, "chosen": "c", "rejected": "rr"} for n in (44, 45)]
    dropped, cut = (read(configure(REWARD, *more), rows) for more in ([], ["data.if_too_long=cut"]))
    assert [len(example.prompt) for example in dropped.examples] == [45]
    assert "over the length limit" in "".join(dropped.report.warnings())
    assert [len(example.prompt) for example in cut.examples] == [45, 45]
    assert scored_tokens(cut.examples[1]) == [tiny.VOCABULARY[token] for token in "cr"]


def test_margins_are_read_from_a_tables_column(configure, tmp_path):
    (path := tmp_path / "pairs.csv").write_text("prompt,chosen,rejected,gap\na,b,c,1.5\nd,e,f,\n")
    dataset = read(configure(REWARD, f"data.train={path}", "data.columns={margin: gap}"))
    assert [float(example.extras["margin"]) for example in dataset.examples] == [1.5, 0.0]
    assert "margin is empty" in "".join(dataset.report.warnings())


def test_margins_are_read_as_a_spreadsheet_saves_them(configure, tmp_path):
    rows = [f"a;b;c;{cell}" for cell in ("1,5", "0,125", "\N{MINUS SIGN}2.5", "2E+00")]
    (path := tmp_path / "pairs.csv").write_text("\r\n".join(["Prompt;Chosen;Rejected;Margin", *rows]), "utf-8-sig")
    dataset = read(configure(REWARD, f"data.train={path}"))
    assert [float(example.extras["margin"]) for example in dataset.examples] == [1.5, 0.125, -2.5, 2.0]


def test_labelled_answers_are_pointed_to_kto(configure):
    with pytest.raises(UserError, match=r"'chosen': it is missing.*objective\.name=kto"):
        read(configure(REWARD), [{"messages": [user("Hi"), assistant("No")], "label": False}])


@pytest.mark.parametrize("margin", ["high", True, [1.0], "inf", 1e39, "1,500", "1_0"])
def test_a_margin_that_is_no_number_is_refused_with_its_line(configure, tmp_path, margin):
    path = tiny.write_lines(tmp_path / "bad.jsonl", [PAIRS[0], PAIRS[1] | {"margin": margin}])
    with pytest.raises(UserError, match="line 2, field 'margin': expected a finite number"):
        read(configure(REWARD, f"data.train={path}"))


def test_a_new_head_follows_the_seed_and_not_the_mesh(configure, tmp_path):
    folder = tiny.write_model(tmp_path / "m", initializer_range=0.5)

    def head(*overrides):
        job = Job(configure(REWARD, f"model.name={folder}", *overrides), jax.devices())
        wanted = {"score": job.model.abstract_params(job.mesh)["score"]}
        return np.asarray(job.load_starting_weights(wanted)["score"]["weight"])

    assert np.array_equal(head(), head("mesh={fsdp: 4, tensor: 2}", "model.lora={}"))
    assert not np.allclose(head(), head("train.seed=1"))
    assert 0.3 < head().std() < 0.7


@pytest.mark.slow
@pytest.mark.shares_programs
def test_a_lora_run_resumes_and_exports_an_adapter_with_its_head(configure, tmp_path, command):
    held_out = tiny.write_lines(tmp_path / "eval.jsonl", PAIRS[:4])
    settings = REWARD, "model.lora={rank: 2}", f"data.eval={held_out}", "train.steps=3", "train.eval_every=3"
    settings += ("train.metric_for_best_model=eval/accuracy",)
    metrics = jaxrl.train(configure(*settings)).metrics
    interrupted(again := configure(*settings, f"output_dir={tmp_path / 'again'}"), after=1)
    jaxrl.train(again)
    assert_same_run(tmp_path / "again", run := tmp_path / "run")

    chosen, rejected = (
        tiny_reward.scores_of(run / "model", [x["prompt"] + x[side] for x in PAIRS[:4]])
        for side in ("chosen", "rejected")
    )
    assert metrics["eval/margin"] == pytest.approx(np.mean(chosen - rejected), abs=1e-5)
    weights, adapter = tiny.read_weights(run / "model"), tiny.read_weights(run / "adapter")
    assert "lm_head.weight" not in weights
    assert np.array_equal(adapter["base_model.model.score.weight"], weights["score.weight"])
    assert "pipeline_tag: text-classification" in (run / "model" / "README.md").read_text()

    from_adapter = jaxrl.evaluate(configure(REWARD, f"model.name={run / 'adapter'}", f"data.eval={held_out}"))
    assert from_adapter["margin"] == pytest.approx(metrics["eval/margin"], abs=1e-5)
    command("export", run)
    np.testing.assert_equal(tiny.read_weights(run / "model-3"), weights)
    assert "is a reward model" in command("generate", run / "adapter", "Hi", status=2).err


@pytest.mark.slow
def test_the_card_offers_no_class_that_transformers_lacks(configure, tmp_path):
    jaxrl.train(configure(REWARD, f"model.name={write_random(tmp_path / 'm', 'granite')}", "train.steps=1"))
    card = (tmp_path / "run" / "model" / "README.md").read_text()
    assert "# Model trained with reward modelling" in card
    assert "--reward ." in card
    assert "AutoModel" not in card


def test_inspect_marks_the_scored_tokens(config_path, tmp_path, command):
    path = tiny.write_lines(tmp_path / "one.jsonl", [{"prompt": "x", "chosen": "cd", "rejected": "ef"}])
    shown = json.loads(command("inspect", config_path, REWARD, f"data.train={path}", "--json").out)
    tokens = [token for part in shown["rows"][0]["entries"][0]["parts"] for token in part["tokens"]]
    assert [token["text"] for token in tokens if token["kind"] == "trained"] == ["d", "f"]


@pytest.mark.slow
def test_images_change_the_scores_and_packing_does_not(configure, tmp_path):
    folder, rows = tiny_vision.write_model(tmp_path / "m", "idefics3"), tiny_vision.mixed_pairs()[:4]
    settings = REWARD, f"model.name={folder}", "data.max_length=256"
    packed = first_batch(configure(*settings), rows)
    alone = first_batch(configure(*settings, "data.packing=false"), rows)
    assert packed.microbatches < alone.microbatches
    assert packed.loss == pytest.approx(alone.loss, rel=1e-5)
    assert packed.metrics == pytest.approx(alone.metrics, abs=1e-5)
    assert np.abs(jax.tree.leaves(packed.grads["connector"])[0]).max() > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id2label": {"0": "a", "1": "b", "2": "c"}}, "LlamaForSequenceClassification with 3 labels"),
        ({"id2label": None}, "LlamaForSequenceClassification with 2 labels"),
        ({"architectures": ["Qwen2ForRewardModel"]}, "Qwen2ForRewardModel, which jaxrl does not implement"),
        ({"auto_map": {"AutoModelForSequenceClassification": "own.Model"}}, "with code of its own"),
        ({"model_type": "t5", "architectures": ["T5ForSequenceClassification"]}, "T5ForSequenceClassification, which"),
        ({"model_type": "deberta-v2", "architectures": ["DebertaV2ForSequenceClassification"]}, "is a DebertaV2For"),
    ],
)
def test_other_classifiers_are_refused_by_name(configure, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        jaxrl.train(configure(REWARD, f"model.name={tiny_reward.write_model(tmp_path / 'm', **changes)}"))


def test_a_classifier_whose_files_lack_the_head_does_not_get_a_random_one(configure, tmp_path, model_dir):
    shutil.copy(model_dir / "model.safetensors", folder := tiny_reward.write_model(tmp_path / "m"))
    with pytest.raises(UserError, match=r"score\.weight is missing"):
        jaxrl.train(configure(REWARD, f"model.name={folder}"))


def test_a_reward_model_is_refused_wherever_text_is_needed(configure, tmp_path, command):
    folder = tiny_reward.write_model(tmp_path / "m")
    for key in ("model.name", "objective.ref_model"):
        with pytest.raises(UserError, match=f"{key}: .* is a reward model"):
            jaxrl.train(configure(f"{key}={folder}"))
    assert "is a reward model" in command("generate", folder, "Hi", status=2).err
    with pytest.raises(UserError, match="gives no text"):
        jaxrl.generate(jaxrl.load_model(folder, mesh={"fsdp": 1}), ["Hi"])
    with pytest.raises(UserError, match=r"train\.sample_prompts: .* gives no text"):
        jaxrl.train(configure(REWARD, "train.sample_prompts=Hi"))
    with pytest.raises(UserError, match="reward, which cannot train a t5"):
        jaxrl.train(configure(REWARD, f"model.name={tiny_seq2seq.write_model(tmp_path / 't5', 't5')}", "data={}"))
