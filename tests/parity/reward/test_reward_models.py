"""Reward models against TRL's trainers, transformers' sequence classifiers and PEFT."""

import json
import re

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.data.records.record import Record
from jaxrl.objectives.grpo.rewards.models import score_groups
from jaxrl.tools.demo import MODEL
from jaxrl.training.job import Job
from tests import tiny, tiny_reward, tiny_vision
from tests.models.families import write_random
from tests.parity.peer import assert_same_training, record_completions, trl_trainer
from tests.tiny import assistant, user
from tests.tiny_reward import scorer_of

pytestmark = pytest.mark.parity
trl = pytest.importorskip("trl")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

REWARD = "objective={name: reward}", "data.shuffle=false"
PAIRS = tiny.text_pairs(10)
CHATS = [{side: [user(x["prompt"]), assistant(x[side])] for side in ("chosen", "rejected")} for x in PAIRS]


def load_theirs(folder):
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def assert_same_scores(metrics, scores):
    chosen, rejected = np.reshape(scores, (-1, 2)).T
    expected = {"margin": np.mean(chosen - rejected), "mean_reward": np.mean(scores)}
    expected |= {"min_reward": np.min(scores), "max_reward": np.max(scores)}
    assert {name: metrics[f"eval/{name}"] for name in expected} == pytest.approx(expected, abs=2e-5)


def scores_in_a_batch(model, tokenizer):
    texts = [x["prompt"] + x[side] + "</s>" for x in PAIRS for side in ("chosen", "rejected")]
    with torch.no_grad():
        return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0].numpy()


@pytest.mark.parametrize(
    ("pad", "rows", "options"),
    [
        ("</s>", [x | {"margin": n / 4} for n, x in enumerate(PAIRS)], {"center_rewards_coefficient": 0.05}),
        ("<pad>", CHATS, {}),
    ],
    ids=["text-margins-pad-is-eos", "implicit-prompts-some-too-long"],
)
def test_five_steps_give_trls_metrics_and_weights(configure, tmp_path, pad, rows, options):
    folder = tiny_reward.write_model(tmp_path / "start", pad=pad)
    overrides = (f"objective.{key}={value}" for key, value in options.items())
    config = configure(*REWARD, f"model.name={folder}", "optimizer.weight_decay=0.1", *overrides)
    trainer = trl_trainer("Reward", config, rows, max_length=48, **options)
    assert (len(trainer.train_dataset) < len(rows)) == (rows is CHATS)
    trainer.train()
    jaxrl.train(config, train_data=rows)
    assert_same_training(tmp_path / "run", trainer)


@pytest.mark.parametrize(("family", "pad"), [("gemma2", "</s>"), ("qwen3_5_text", None)])
def test_transformers_loads_the_export_and_gives_the_same_scores(configure, tmp_path, family, pad):
    folder = tiny.write_tokenizer(write_random(tmp_path / "start", family), pad=pad)
    metrics = jaxrl.train(configure(*REWARD, f"model.name={folder}", "train.steps=1"), eval_data=PAIRS).metrics
    model, tokenizer = load_theirs(tmp_path / "run" / "model")
    model.set_attn_implementation("eager")
    assert_same_scores(metrics, scores_in_a_batch(model, tokenizer))


def test_peft_loads_the_adapter_as_its_card_says_and_jaxrl_loads_pefts(configure, tmp_path, model_dir, monkeypatch):
    tiny.write_tokenizer(folder := tiny.write_model(tmp_path / "start"), pad="<pad>")
    config = configure(*REWARD, f"model.name={folder}", "model.lora={rank: 2}", "train.steps=2")
    metrics = jaxrl.train(config, eval_data=PAIRS).metrics
    monkeypatch.chdir(tmp_path / "run" / "adapter")
    program = re.search(r"```python\n(.*?)```", (tmp_path / "run/adapter/README.md").read_text(), re.DOTALL)[1]
    exec(program.replace("BASE", str(folder)), loaded := {})
    scores = scores_in_a_batch(loaded["model"], loaded["tokenizer"])
    assert_same_scores(metrics, scores)

    loaded["model"].save_pretrained(tmp_path / "peft")
    groups = [(Record(x, 0, "row"), [x["chosen"], x["rejected"]]) for x in PAIRS]
    ours = score_groups(scorer_of(tmp_path / "peft", {"fsdp": 1}, 128), groups, pytest.fail)
    np.testing.assert_allclose(np.ravel(ours), scores, atol=2e-5)


def test_transformers_gives_the_same_scores_with_images(configure, tmp_path):
    folder, rows = tiny_vision.write_newer_model(tmp_path / "start", "gemma3"), tiny_vision.mixed_pairs()[:3]
    config = configure(*REWARD, f"model.name={folder}", "model.vision=true", "data.max_length=256", "train.steps=1")
    metrics = jaxrl.train(config, train_data=rows, eval_data=rows).metrics
    model, _ = load_theirs(tmp_path / "run" / "model")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "run" / "model")
    scores = []
    for row in rows:
        parts = [{"type": "image"}] * len(row["images"]) + [{"type": "text", "text": row["prompt"][0]["content"]}]
        for (answer,) in (row["chosen"], row["rejected"]):
            text = processor.apply_chat_template(
                [user(parts), assistant([{"type": "text", "text": answer["content"]}])]
            )
            inputs = processor(text=[text], images=[row["images"]] if row["images"] else None, return_tensors="pt")
            scores.append(model(**inputs).logits.item())
    assert_same_scores(metrics, scores)


def test_token_ids_with_a_real_tokenizer(configure, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder := tiny.write_model(tmp_path / "m", vocab_size=49152))
    config = configure(*REWARD, f"model.name={folder}", "data.max_length=128")
    texts = [{"prompt": "Cost: ", "chosen": "5", "rejected": "$5"}, {"prompt": "Hel", "chosen": "lo", "rejected": ""}]
    for rows in (texts, [{"chosen": "Up", "rejected": "Down"}], CHATS[:2]):
        ours = Job(config, jax.devices()).read("train", train_data=rows)["train"].examples
        assert [[[*x.prompt, *answer] for answer in x.answers] for x in ours] == [
            [row["chosen_ids"], row["rejected_ids"]] for row in trl_trainer("Reward", config, rows).train_dataset
        ]


def test_grpo_takes_trls_steps_with_a_model_of_another_tokenizer_beside_a_function(configure, tmp_path, monkeypatch):
    judge = tiny_reward.write_model(tmp_path / "judge", template=tiny_reward.OTHER_TEMPLATE)
    tokenizer = json.loads((judge / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {token: id if id < 4 else 266 - id for token, id in vocabulary.items()}
    (judge / "tokenizer.json").write_text(json.dumps(tokenizer))

    def even(completion_ids, **_):
        return [float(ids[0] % 2) for ids in completion_ids]

    options = {"num_generations": 4, "max_completion_length": 6, "reward_weights": [2.0, 0.5]}
    objective = f"objective={json.dumps({'name': 'grpo'} | options)}"
    config = configure(objective, "data.shuffle=false", "data.max_length=64", "train.steps=2", "train.batch_size=2")
    rows = [{"prompt": [user(x["prompt"])]} for x in PAIRS[:4]]
    drawn = record_completions(monkeypatch)
    jaxrl.train(config, train_data=rows, reward_funcs=[str(judge), even])
    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", lambda *_, **__: (drawn.pop(0), None, None))
    settings = options | {"per_device_train_batch_size": 8, "shuffle_dataset": False}
    trainer = trl_trainer("GRPO", config, rows, {"reward_funcs": [str(judge), even]}, **settings)
    trainer.train()
    for line, theirs in zip(tiny.read_metrics(tmp_path / "run"), trainer.state.log_history[:-1], strict=True):
        for key in ("loss", "grad_norm", "reward", "rewards/judge/mean", "rewards/judge/std", "rewards/even/mean"):
            np.testing.assert_allclose(line[key], theirs[key], rtol=1e-3, atol=1e-4, err_msg=key)
