import gc
import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.tools.demo import MODEL, preference_pairs
from jaxrl.training.job import Job
from tests import tiny
from tests.parity.peer import trl_trainer
from tests.tiny import assistant, user

pytestmark = pytest.mark.parity
pytest.importorskip("trl")

COMPARED = ["logps/chosen", "logps/rejected", "logits/chosen", "logits/rejected", "entropy", "mean_token_accuracy"]
COMPARED += ["rewards/chosen", "rewards/rejected", "rewards/margins", "num_tokens", "learning_rate", "epoch"]


def both_logs(kind, config, rows, **settings):
    trainer = trl_trainer(kind, config, rows, **settings)
    trainer.train()
    theirs = trainer.state.log_history[:-1]
    weights = {name: weight.numpy() for name, weight in trainer.model.state_dict().items()}
    del trainer
    ours = tiny.read_metrics(Path(jaxrl.train(config, train_data=rows).output_dir))
    assert all(set(theirs[0]) <= set(line) for line in ours)
    return *({key: np.array([line[key] for line in log]) for key in theirs[0]} for log in (ours, theirs)), weights


def test_six_dpo_steps_of_real_weights(configure):
    """Set JAXRL_PARITY_PAIRS to a JSON Lines file to compare on its first pairs."""
    path = os.environ.get("JAXRL_PARITY_PAIRS")
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()] if path else preference_pairs()
    settings = "train.steps=6", "train.batch_size=2", "optimizer.learning_rate=5e-6", "data.max_length=512"
    ours, theirs, _ = both_logs("DPO", configure(f"model.name={MODEL}", "data.shuffle=false", *settings), rows[:12])
    print({key: np.abs(ours[key] - theirs[key]).max() for key in theirs}, theirs["loss"], theirs["grad_norm"])
    np.testing.assert_allclose(ours["loss"], theirs["loss"], atol=5e-5, rtol=0)
    np.testing.assert_allclose(ours["grad_norm"], theirs["grad_norm"], atol=0.01, rtol=0)
    for key in COMPARED:
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-3, rtol=1e-5, err_msg=key)


@pytest.mark.skipif(not os.environ.get("JAXRL_PARITY_GRANITE"), reason="takes minutes, a 2.7 GB download and 12 GB")
def test_logits_and_dpo_steps_of_a_real_mixture_of_experts(configure, tmp_path):
    import peft
    import torch

    rows, name = preference_pairs()[:8], "ibm-granite/granite-3.1-1b-a400m-instruct"
    settings = "train.steps=4", "train.batch_size=2", "optimizer.learning_rate=1e-4", "data.max_length=512"
    config = configure(f"model.name={name}", f"model.adapter={tmp_path / 'start'}", "data.shuffle=false", *settings)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    trainer = trl_trainer("DPO", config, rows, {"peft_config": lora})
    trainer.model.save_pretrained(tmp_path / "start")
    ids = np.array([trainer.train_dataset[0]["prompt_ids"]])
    with torch.no_grad():
        logits = trainer.model(torch.tensor(ids)).logits.numpy()
        greedy = trainer.model.generate(input_ids=torch.tensor(ids), max_new_tokens=16, do_sample=False)[0, ids.size :]
    trainer.train()
    theirs = trainer.state.log_history[:-1]
    del trainer
    gc.collect()

    model = jaxrl.load_model(name, mesh={"fsdp": 1})
    error = np.abs(model.apply(model.params, ids) - logits).max()
    drawn = jaxrl.sample(model, [rows[0]["prompt"]], jax.random.key(0), max_new_tokens=16, temperature=0.0)
    del model
    ours = tiny.read_metrics(Path(jaxrl.train(config, train_data=rows).output_dir))
    errors = {key: max(abs(a[key] - b[key]) for a, b in zip(ours, theirs, strict=True)) for key in theirs[0]}
    print(error, errors, [(line["loss"], line["grad_norm"]) for line in theirs])
    assert error < 1e-3
    assert drawn.completion_ids[0, : len(greedy)].tolist() == greedy.tolist()
    assert errors["loss"] < 2e-4
    assert errors["grad_norm"] < 0.02
    assert max(errors[key] for key in COMPARED) < 0.01


def test_a_mixture_with_decay_and_a_schedule_ends_at_the_same_weights(configure, tmp_path):
    mixture = {"loss_type": ["robust", "ipo", "sft"], "loss_weights": [1, 0.01, 0.5], "label_smoothing": 0.1}
    schedule = "optimizer.schedule=cosine", "optimizer.warmup_steps=2", "optimizer.weight_decay=0.1"
    config = configure(*(f"objective.{key}={value}" for key, value in mixture.items()), *schedule, "data.shuffle=false")
    ours, theirs, weights = both_logs("DPO", config, tiny.text_pairs(10), **mixture)
    for key in ["loss", "grad_norm", *COMPARED]:
        np.testing.assert_allclose(ours[key], theirs[key], rtol=1e-4, atol=1e-4, err_msg=key)
    for name, weight in tiny.read_weights(tmp_path / "run" / "model").items():
        np.testing.assert_allclose(weight, weights[name], atol=2e-5, err_msg=name)


@pytest.mark.parametrize("form", ["text", "completion"])
def test_sft_steps(configure, form):
    rows = [{"prompt": x["prompt"], form: x["rejected"]} for x in tiny.text_pairs(10)]
    rows = [{"text": x["prompt"] + x["text"]} for x in rows] if form == "text" else rows
    ours, theirs, _ = both_logs("SFT", configure("objective.name=sft", "data.shuffle=false"), rows)
    for key in theirs:
        np.testing.assert_allclose(ours[key], theirs[key], rtol=1e-4, atol=1e-4, err_msg=key)


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "Cost: ", "chosen": "5", "rejected": "$5"}, {"prompt": "Hi.\n", "chosen": "\nOk", "rejected": ""}],
        [
            {
                "prompt": [user("é?")],
                "chosen": [assistant("\n a")],
                "rejected": [assistant("b"), user("c"), assistant("")],
            }
        ],
        [{"chosen": [user("a"), assistant("b")], "rejected": [user("a"), assistant("c")]}],
    ],
    ids=["text", "messages", "implicit"],
)
def test_token_ids_with_a_real_tokenizer(configure, tmp_path, rows):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder := tiny.write_model(tmp_path / "m", vocab_size=49152))
    config = configure(f"model.name={folder}", "data.max_length=128")
    ours = Job(config, jax.devices()).read("train", train_data=rows)["train"].examples
    theirs = trl_trainer("DPO", config, rows).train_dataset
    assert [[ids.tolist() for ids in (x.prompt, *x.answers)] for x in ours] == [
        [row["prompt_ids"], row["chosen_ids"], row["rejected_ids"]] for row in theirs
    ]
